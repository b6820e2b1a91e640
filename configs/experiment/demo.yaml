# @package _global_
# Generated fact sheets, on a CPU in a few minutes. The test documents' values are never trained on.
defaults:
  - override /model: smollm2-135m
  - override /hypernet: memory_plain
  - override /packing: small

data:
  train: generated/fact_sheets
  train_split: train[:800]
  eval: generated/fact_sheets
  eval_split: test
eval:
  held_out: 0
  max_new_tokens: 16
