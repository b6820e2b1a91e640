"""Hypernetworks: from a document's tokens to LoRA matrices."""
