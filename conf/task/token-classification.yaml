_target_: runner.tasks.token_classification.TokenClassification
name: token-classification
stride: 128
