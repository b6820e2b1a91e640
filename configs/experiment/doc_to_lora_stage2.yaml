# @package _global_
# The second stage of Doc-to-LoRA's main recipe. Name the first stage's run with checkpoint=...
defaults:
  - doc_to_lora

data:
  chunk_count_weights: [8, 2, 1, 1, 1, 1, 1, 1]
  ctx_model_max_len: 512
  max_qas_len: 512
packing:
  max_input_tokens: 1024
  max_context_tokens: 2048
train:
  lr: 2e-5
  warmup_steps: 2000
  max_steps: 20000
  packs_per_step: 128
