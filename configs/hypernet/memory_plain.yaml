# The memory hypernetwork without search: enough for documents with a fixed structure. It sets no training settings.
defaults:
  - memory_schema
