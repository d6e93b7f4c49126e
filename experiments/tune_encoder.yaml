# What is the fastest way to run DistilBERT on comments that keeps 99% of its labels?
# For your own texts, add data.path=comments.csv data.column=body.
defaults:
  - override /model: distilbert_sst2
  - override /workload: tune
