_target_: my_scheme.Clipped
name: clipped
clip: 0.95
