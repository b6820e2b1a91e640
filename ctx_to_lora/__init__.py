"""Hypernetworks that turn a document into a LoRA adapter."""

from importlib import import_module
from typing import Any

from ctx_to_lora.errors import CtxToLoraError

__all__ = ["Adapter", "ContextModel", "CtxToLoraError", "Memory", "PassageIndex"]

# Loaded on first use, so that `--help` and data preparation do not wait for torch.
_LAZY = {
    "Adapter": "ctx_to_lora.model.adapter",
    "ContextModel": "ctx_to_lora.context_model",
    "Memory": "ctx_to_lora.hypernet.memory.state",
    "PassageIndex": "ctx_to_lora.retrieval.index",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
