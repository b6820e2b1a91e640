"""The frozen base model, packed attention, adapters and the answer loss. Everything here operates on token ids."""
