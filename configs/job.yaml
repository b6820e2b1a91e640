# The primary config of train, packing-stats and eval.
defaults:
  - job_schema
  - run
  - _self_
  - model: gemma-2-2b-it
  - hypernet: ${oc.env:CTX_TO_LORA_DEFAULT_HYPERNET,pointer} # `train` sets this to suit its checkpoint
  - optional packing: null
  - optional eval: null
  - optional experiment: null
  - override hydra/job_logging: none
