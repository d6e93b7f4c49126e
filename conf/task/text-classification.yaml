_target_: runner.tasks.text_classification.TextClassification
name: text-classification
