_target_: my_plugin.fill_mask.FillMask
name: fill-mask
top_k: 3
