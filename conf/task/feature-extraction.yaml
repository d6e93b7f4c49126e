_target_: runner.tasks.feature_extraction.FeatureExtraction
name: feature-extraction
prefix: null
normalize: null
