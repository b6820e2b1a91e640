# @package _global_
# The memory hypernetwork with search, and the training settings that suit it.
defaults:
  - memory_schema@hypernet

hypernet:
  rank: 128
  search_layers: null # the recall and search layers of experiment=squad_cpu, at the same relative depths
  separate: true
  basis_size: 384
  gain: 0.06
train:
  optimizer: muon
  lr: ${if_checkpoint:1e-3,5e-3} # the first value when training continues from `checkpoint`
  join_share: 0.25
