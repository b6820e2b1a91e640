defaults:
  - /model@_here_: gemma-2-2b-it
