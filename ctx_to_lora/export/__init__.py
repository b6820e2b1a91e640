"""Exporting adapters as merged models and GGUF files, for use without this library."""

from ctx_to_lora.export.exporter import Exported, export, export_base

__all__ = ["Exported", "export", "export_base"]
