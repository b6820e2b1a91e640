"""The Perceiver hypernetwork, and the importer of Doc-to-LoRA checkpoints."""
