# @package _global_
# The pointer hypernetwork on documents of many lengths, sized for one GPU.
# experiments/recipes/build_documents.py writes its data.
defaults:
  - override /model: smollm2-135m
  - override /hypernet: pointer

packing:
  max_input_tokens: 12288
  max_context_tokens: 10240
data:
  max_qas_len: null
train:
  unrelated_prompts: 24
  unrelated_tokens: 48
