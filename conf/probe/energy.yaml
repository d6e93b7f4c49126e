_target_: runner.workloads.energy.Energy
