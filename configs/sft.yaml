defaults:
  - sft_schema
  - run
  - _self_
  - model: gemma-2-2b-it
  - optional packing: null
  - override hydra/job_logging: none

data:
  answer_space: false # keep the base model's native answer format
packing:
  max_input_tokens: 2048 # per step: about 30 short chats
train:
  epochs: 3
  lr: 2e-4
  schedule: cosine
  warmup_steps: 5
  betas: [0.9, 0.999]
