defaults:
  - /model@_here_: smollm2-360m
