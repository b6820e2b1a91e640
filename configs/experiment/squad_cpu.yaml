# @package _global_
# Short extractive QA on a CPU. Name the data with data.train=FILE.
defaults:
  - override /model: smollm2-135m
  - override /hypernet: memory_plain
  - override /packing: small

hypernet:
  rank: 128
  layers: [-13, -10, -7, -4] # counted from the last layer, so that model=smollm2-360m works too
  search_layers: [-12, -10, -5, -3, -2]
  separate: true
  basis_size: 384
  gain: 0.06
train:
  optimizer: muon
  lr: 5e-3
  join_share: 0.25
  cache_gb: 40 # 33 kB per token in float32
eval:
  held_out: 200
