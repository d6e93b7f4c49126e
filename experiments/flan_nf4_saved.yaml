# Does a checkpoint that was saved in NF4, in a subfolder, agree with the model that it came from?
# For a checkpoint of your own, set model.name and model.subfolder.
defaults:
  - flan_nf4
  - _self_

model:
  name: ShinpacheShimura/t5-smaller
  subfolder: optimized-flan-t5-small

baseline:
  model:
    name: google/flan-t5-small
