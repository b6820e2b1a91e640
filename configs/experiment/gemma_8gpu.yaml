# @package _global_
# Gemma-2-2B on eight GPUs, one pack each: torchrun --nproc-per-node 8 -m ctx_to_lora train experiment=gemma_8gpu
defaults:
  - gemma_1gpu
  - _self_

train:
  packs_per_step: 8
