"""The generation engine: a scheduler, its running batch, the KV cache and sampling."""
