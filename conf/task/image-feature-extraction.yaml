_target_: runner.tasks.image_feature_extraction.ImageFeatureExtraction
name: image-feature-extraction
