"""An OpenAI-compatible server for documents."""
