# @package _global_
# The pointer hypernetwork, with the training settings that suit it.
defaults:
  - pointer_schema@hypernet

train:
  optimizer: muon
  lr: ${if_checkpoint:3e-4,5e-3} # the first value when training continues from `checkpoint`
  warmup_steps: 30
  weight_decay: 0.01
  join_share: 0.1
  unrelated: [bundled/general_prompts.txt]
