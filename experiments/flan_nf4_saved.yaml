# Does a checkpoint that was saved in NF4, in a subfolder, agree with the model that it came from?
# examples/save_nf4.py makes this one. For your own, set model.name and model.subfolder.
defaults:
  - flan_nf4
  - _self_

model:
  name: outputs/checkpoints/flan-t5-small
  subfolder: nf4

baseline:
  model:
    name: google/flan-t5-small
