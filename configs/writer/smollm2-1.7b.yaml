defaults:
  - /model@_here_: smollm2-1.7b
