defaults: [generation, _self_]
_target_: runner.workloads.pipeline.Pipeline
name: pipeline
