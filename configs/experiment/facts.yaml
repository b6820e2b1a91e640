# @package _global_
# Many facts in one document, each asked about by name. The test documents' values are never trained on.
defaults:
  - squad_cpu
  - _self_

data:
  train: generated/facts:4-40
  train_split: train[:300]
  eval: generated/facts:32
  eval_split: test[:25]
packing:
  max_context_tokens: 384
train:
  join_share: 0
eval:
  held_out: 10
  max_new_tokens: 6
