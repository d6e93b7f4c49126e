_target_: runner.tasks.image_classification.ImageClassification
name: image-classification
