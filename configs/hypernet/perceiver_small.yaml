# A Perceiver that a CPU can train: one sequence of features, and narrow layers.
defaults:
  - perceiver_schema

features: early_exit
layers: [-13, -10, -7, -4, -1]
width: 128
latents: 32
blocks: 2
heads: 4
key_value_heads: 4
head_width: 32
