_target_: runner.tasks.zero_shot_classification.ZeroShotClassification
name: zero-shot-classification
labels: null
hypothesis: null
