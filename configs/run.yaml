# Settings shared by all experiment commands. The defaults are in the dataclasses of ctx_to_lora/cli/schemas.py, and the
# files in this directory contain only overrides.
out: runs/${oc.env:CTX_TO_LORA_COMMAND,job}-${now:%Y%m%d-%H%M%S}

hydra:
  run:
    dir: ${out}
  sweep:
    dir: ${out}
  output_subdir: null
  callbacks:
    sweep_setup: {_target_: ctx_to_lora.cli.hydra_launcher.SweepSetup}
  hydra_logging: # INFO for Hydra, and only warnings for other libraries
    root: {level: WARNING}
    loggers: {hydra: {level: INFO}, hydra_plugins: {level: INFO}}
  job:
    name: ${oc.env:CTX_TO_LORA_COMMAND,job}
  help:
    template: |
      usage: ctx-to-lora ${hydra.job.name} [-m] [GROUP=OPTION ...] [KEY=VALUE ...]

      -m sweeps over comma-separated values: -m hypernet.rank=8,64

      == Groups ==
      $APP_CONFIG_GROUPS
      == Keys and their values ==
      $CONFIG
