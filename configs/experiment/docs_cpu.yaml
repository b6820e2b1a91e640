# @package _global_
# `docs` with a smaller hypernetwork and smaller packs, for a CPU.
defaults:
  - docs
  - _self_

hypernet:
  steering_layers: 3
  width: 256
  blocks: 2
packing:
  max_input_tokens: 2048
  max_context_tokens: 3400
train:
  unrelated_prompts: 4
  unrelated_tokens: 16
  cache_gb: 60 # 12 kB a token in float32
