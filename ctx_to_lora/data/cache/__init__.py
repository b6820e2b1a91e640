"""The on-disk cache of tokenized shards."""
