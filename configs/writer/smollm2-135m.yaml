defaults:
  - /model@_here_: smollm2-135m
