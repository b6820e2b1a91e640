defaults:
  - selfgen_schema
  - run
  - _self_
  - model: gemma-2-2b-it
  - writer: same
  - optional experiment: null
  - override hydra/job_logging: none

writer:
  device: ${model.device}
  dtype: ${model.dtype}
  attention: ${model.attention}
