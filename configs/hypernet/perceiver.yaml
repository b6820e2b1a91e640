defaults:
  - perceiver_schema
