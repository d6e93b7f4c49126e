_target_: runner.tasks.zero_shot_image_classification.ZeroShotImageClassification
name: zero-shot-image-classification
labels: null
hypothesis: null
