"""Tools that profile, score and release models through any OpenAI-compatible endpoint."""
