# @package _global_
# The squad_cpu recipe for Gemma-2-2B on one GPU, with its layers at the same relative depths.
# Name the data with data.train=FILE.
defaults:
  - override /model: gemma-2-2b-it
  - override /hypernet: memory_plain

hypernet:
  rank: 128
  layers: [14, 17, 20, 22]
  search_layers: [15, 17, 21, 23, 24]
  separate: true
  gain: 0.06
packing:
  max_input_tokens: 8192
  max_context_tokens: 8192
train:
  optimizer: muon
  lr: 3e-3
  join_share: 0.25
  warmup_steps: 50
