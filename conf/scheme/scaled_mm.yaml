_target_: runner.schemes.packed.ScaledMm
name: scaled_mm
