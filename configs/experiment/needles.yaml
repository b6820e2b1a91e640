# @package _global_
# One needle in any length of text. experiments/studies/needles.py writes the files for data.train and train.filler.
defaults:
  - override /model: smollm2-135m
  - override /hypernet: memory_plain

hypernet:
  max_chunk_tokens: 256 # a document is one chunk, plus three chunks of filler
packing:
  max_input_tokens: 512
  max_context_tokens: 512
train:
  lr: 3e-3
eval:
  held_out: 30
  max_new_tokens: 8
