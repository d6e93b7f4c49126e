# What does the text-generation pipeline cost over bare generation?
data:
  limit: 4

timing:
  max_seconds: 10

cases:
  - workload=generation
  - workload=pipeline
