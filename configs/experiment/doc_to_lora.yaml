# @package _global_
# The first stage of Doc-to-LoRA's main recipe, for eight GPUs. docs/doc-to-lora.md lists what differs.
# Name self-generated data that holds the teacher's log-probabilities with data.train=...
defaults:
  - override /model: gemma-2-2b-it
  - override /hypernet: perceiver

data:
  use_kl_loss: true
  max_qas_per_sample: 1 # null encodes a document once for all its QAs
  answer_space: false
packing:
  max_input_tokens: 4096
  max_context_tokens: 4096
train:
  lr: 4e-5
  schedule: cosine
  warmup_steps: 100
  betas: [0.9, 0.999]
  max_steps: 80000
  epochs: 1000 # max_steps ends the run
  packs_per_step: 64
  average: document
  neftune_alpha: 5
