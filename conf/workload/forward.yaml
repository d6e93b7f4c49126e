_target_: runner.workloads.forward.Forward
name: forward
batch_size: 1
input_tokens: 128
resident: []
