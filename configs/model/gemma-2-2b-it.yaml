# The default model, so its name comes from ModelConfig.
