"""The input of an export: a base model's memory-mapped weights, and an adapter validated against them."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from ctx_to_lora import hub
from ctx_to_lora.data import ChatFormat
from ctx_to_lora.errors import require, require_choice
from ctx_to_lora.export.weights import PRECISIONS, Weight
from ctx_to_lora.files import read_json
from ctx_to_lora.model.adapter import Adapter
from ctx_to_lora.model.base import MODEL_TYPES, BaseIdentity, hash_weights
from ctx_to_lora.tensor_files import read_tensors


@dataclass(frozen=True)
class ExportModel:
    identity: BaseIdentity
    directory: Path
    config: Any
    chat: ChatFormat
    weights: dict[str, Weight]  # by parameter name; a tied head is omitted
    # A pointer's `down_proj` has columns 10,000 times larger than adjacent ones. Block quantization would zero the
    # adjacent columns, and the rounding error, which is relative to the LoRA's norm, would not show it.
    needs_float32: bool = False

    @classmethod
    def open(cls, base: str | Path) -> "ExportModel":
        """Open the model at a directory or Hub id, without an adapter."""
        directory = Path(base).expanduser()
        require(
            directory.is_dir() or hub.is_hub_id(str(base)),
            f"The base {base} is neither a directory nor a Hub id. If it has moved, give its path with --base.",
        )
        name = str(directory.resolve()) if directory.is_dir() else str(base)
        directory = hub.locate_model(name)
        config = _load_config(directory, name)
        tensors = _map_parameters(directory, config, name)
        identity = BaseIdentity(name, hash_weights(sorted(tensors.items())))
        weights = {key: Weight(tensor) for key, tensor in tensors.items()}
        return cls(identity, directory, config, ChatFormat.from_pretrained(name), weights)

    @classmethod
    def from_adapter(cls, adapter: Adapter, base: str | Path | None) -> "ExportModel":
        """Open the adapter's base model with the adapter attached. `base` overrides the location that it records."""
        source = cls.open(base or adapter.base.name)
        if adapter.base.fingerprint:  # other tools' adapters record only a name, which `base` may override
            adapter.base.require_same(source.identity, "This adapter")
        shapes = {key.removesuffix(".weight"): weight.mapped.shape for key, weight in source.weights.items()}
        adapter.require_shapes(shapes, source.identity.name)
        weights = dict(source.weights)
        for name, (a, b) in adapter.weights.items():
            require(a.isfinite().all() and b.isfinite().all(), f"This adapter's {name} is not finite. Make it again.")
            weights[f"{name}.weight"] = replace(weights[f"{name}.weight"], lora=(a.detach(), b.detach()))
        chat = source.chat
        if adapter.chat_template:
            chat = ChatFormat.from_settings(source.identity.name, chat.settings | {"template": adapter.chat_template})
        return replace(source, weights=weights, chat=chat, needs_float32=not adapter.is_scalable)

    def drop_adapter(self) -> "ExportModel":
        return replace(self, weights={key: Weight(weight.mapped) for key, weight in self.weights.items()})


def _load_config(directory: Path, name: str) -> Any:
    settings = read_json(directory / hub.MODEL.marker)
    require_choice(f"The model type of {name}", settings.get("model_type"), MODEL_TYPES)
    require(not settings.get("quantization_config"), f"{name} is quantized. Name its float weights with --base.")
    return AutoConfig.for_model(**settings)


def _map_parameters(directory: Path, config: Any, name: str) -> dict[str, Tensor]:
    """The tensors that transformers would load, in the model's order."""
    files = [hub.MODEL_WEIGHTS]
    if not (directory / hub.MODEL_WEIGHTS).exists():
        require((directory / hub.MODEL_INDEX).exists(), f"{name} has no weights in the safetensors format.")
        files = sorted(set(read_json(directory / hub.MODEL_INDEX).get("weight_map", {}).values()))
    stored: dict[str, Tensor] = {}
    for file in files:
        stored |= read_tensors(directory / file, check_finite=False)[0]
    with torch.device("meta"):
        meta_parameters = dict(AutoModelForCausalLM.from_config(config, attn_implementation="eager").named_parameters())
    shapes = {key: tensor.shape for key, tensor in stored.items() if tensor.dtype in PRECISIONS}
    mismatched = [key for key in meta_parameters if shapes.get(key) != meta_parameters[key].shape]
    require(
        not mismatched, f"The weights of {name} do not match its config, as in {mismatched[:3]}. Download it again."
    )
    return {key: stored[key] for key in meta_parameters}
