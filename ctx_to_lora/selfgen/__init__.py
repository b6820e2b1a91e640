"""Self-generation: a model writes training QAs about documents."""
