# @package _global_
# The `docs` recipe for Gemma-2-2B on one GPU. Name the data with data.train=FILE.
defaults:
  - override /model: gemma-2-2b-it
  - override /hypernet: pointer

packing:
  max_input_tokens: 8192
  max_context_tokens: 8192
data:
  max_qas_len: null
train:
  unrelated_prompts: 16
  unrelated_tokens: 48
