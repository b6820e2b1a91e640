"""Importing Doc-to-LoRA's `pytorch_model.bin`, the only pickle that this library reads.

It is loaded with `weights_only=True`. Each config class that it references is replaced by an inert object, so nothing
named in the file is imported or called. Several of those class paths start with `ctx_to_lora`.
"""

import pickle
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ctx_to_lora.errors import CtxToLoraError, require
from ctx_to_lora.hypernet.config import PerceiverConfig
from ctx_to_lora.tensor_files import require_finite

WEIGHTS = "pytorch_model.bin"

_CONFIG_MODULES = (
    "ctx_to_lora.configs",
    "ctx_to_lora.modeling.aggregator",
    "ctx_to_lora.modeling.hypernet",
    "ctx_to_lora.modeling_utils",
    "peft.tuners.lora.config",
    "peft.utils.peft_types",
)
_ENTRIES = ("base_model_name_or_path", "hypernet_config", "ctx_encoder_args")
_FEATURES = {"per_layer_activations": "per_layer", "early_exit": "early_exit", "embed_only": "embeddings"}
# Substitutions from Doc-to-LoRA's tensor names to this library's, applied in order.
_RENAMES = {
    r"^aggregator\.perceiver\.": "resampler.",
    r"\.modality_projection\.": ".project.",
    r"\.latents_q$": ".queries",
    r"\.layernorm\.": ".norm.",
    r"\.self_attn\.": ".",
    r"\.input_context_layernorm\.weight$": ".context_gain",
    r"\.input_latents_layernorm\.": ".before_attention.",
    r"\.post_attention_layernorm\.": ".after_attention.",
    r"\.pre_ff_layernorm\.": ".before_mlp.",
    r"\.post_ff_layernorm\.": ".after_mlp.",
}


class ImportedCheckpoint(NamedTuple):
    config: PerceiverConfig
    base: str
    state: dict[str, Tensor]  # of a `PerceiverHypernet`


class _PickledObject:
    """A placeholder for a pickled config, whose fields become attributes, or enum member, stored in `value`."""

    def __init__(self, value: object) -> None:
        self.value = value


def find_checkpoint(path: Path) -> Path | None:
    """Return `path` if it is a weights file, else the weights in that checkpoint directory or a run's last step."""
    steps = [file for file in path.glob(f"checkpoint-*/{WEIGHTS}") if _parse_step(file).isdecimal()]
    steps.sort(key=lambda file: int(_parse_step(file)), reverse=True)
    named = [path] if path.suffix in (".bin", ".pt", ".pth") else []
    return next(filter(Path.is_file, [*named, path / WEIGHTS, *steps]), None)


def read_checkpoint(path: Path) -> ImportedCheckpoint:
    tensors = _unpickle_checkpoint(path)
    base, hypernet, encoder = (tensors.pop(key) for key in _ENTRIES)
    try:
        require(isinstance(base, str), f"{path} does not name its base model. Download it again.")
        config = _convert_config(path, base, hypernet, encoder)
        state = _convert_state({name.removeprefix("_orig_mod."): tensor for name, tensor in tensors.items()}, config)
    except CtxToLoraError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise CtxToLoraError(
            f"{path} does not have a supported Doc-to-LoRA checkpoint layout ({error!r}). "
            "docs/doc-to-lora.md says which can be opened."
        ) from error
    require_finite(state, path)
    if getattr(encoder, "quantize_ctx_encoder", False):
        warnings.warn(
            f"{path} was trained on a 4-bit encoder's activations, and this one is not quantised. Its adapters will "
            "differ from those that Doc-to-LoRA makes: check their answers with `ctx-to-lora eval`.",
            stacklevel=2,
        )
    return ImportedCheckpoint(config, base, state)


def _parse_step(file: Path) -> str:
    return file.parent.name.removeprefix("checkpoint-")


def _unpickle_checkpoint(path: Path) -> dict[str, Any]:
    try:
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        foreign = sorted(name for name in names if name.rpartition(".")[0] not in _CONFIG_MODULES)
        require(
            not foreign,
            f"{path} names {foreign[:3]!a}, which is no part of a Doc-to-LoRA checkpoint. Nothing in it was "
            "run. Get the file again from a source that you trust.",
        )
        with torch.serialization.safe_globals([(_PickledObject, name) for name in names]):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except CtxToLoraError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        cause = (
            "it holds more than tensors and settings" if isinstance(error, pickle.PickleError) else "it is truncated"
        )
        raise CtxToLoraError(
            f"Cannot read {path} as a Doc-to-LoRA checkpoint: {cause}, or torch.save did not write it. Download "
            "it again; in a git clone, run `git lfs pull`."
        ) from error
    require(
        isinstance(content, dict) and all(key in content for key in _ENTRIES),
        f"{path} is not a Doc-to-LoRA checkpoint, which holds {', '.join(_ENTRIES)}. Name a hypernetwork's file.",
    )
    return content


def _convert_config(path: Path, base: str, hypernet: Any, encoder: Any) -> PerceiverConfig:
    aggregator = hypernet.aggregator_config
    lora = hypernet.lora_config
    features = _FEATURES[_to_text(encoder.ctx_encoder_type)]
    layers = list(map(int, hypernet.layer_indices))
    per_layer = features == "per_layer"
    supported = {
        "aggregator_type": _to_text(aggregator.aggregator_type) == "perceiver",
        "per_rank_gen": hypernet.per_rank_gen,
        "extra_modules": not _get_optional(hypernet, "extra_modules", None),
        "layer_indices": layers == list(range(len(layers))),
        "layer_to_layer_ctx_encoder": bool(aggregator.layer_to_layer_ctx_encoder) == per_layer,
        "ctx_encoder_last_layer": not per_layer
        or _get_optional(encoder, "ctx_encoder_last_layer", len(layers)) == len(layers),
    }
    for key, is_supported in supported.items():
        require(is_supported, f"{path} has a value of {key} that cannot be imported. See docs/doc-to-lora.md.")
    encoder_name = _get_optional(encoder, "ctx_encoder_model_name_or_path", base)
    return PerceiverConfig(
        rank=lora.r,
        encoder=None if encoder_name == base else str(encoder_name),
        modules=sorted(lora.target_modules),
        features=features,
        exit_layer=encoder.layer_idx if features == "early_exit" else None,
        width=hypernet.latent_size,
        latents=aggregator.n_latent_queries,
        blocks=aggregator.num_blocks,
        self_attention_layers=aggregator.num_self_attn_per_block,
        output_blocks=_get_optional(hypernet, "num_pre_head_layers", 4),
        per_layer_output=bool(hypernet.per_layer_processing),
        bias=bool(_get_optional(hypernet, "use_bias", True)),
        alpha=float(lora.lora_alpha),
    )


def _get_optional(record: Any, key: str, default: Any) -> Any:
    value = getattr(record, key, None)
    return default if value is None else value


def _to_text(value: Any) -> Any:
    return value.value if isinstance(value, _PickledObject) else value


def _convert_state(source_state: dict[str, Tensor], config: PerceiverConfig) -> dict[str, Tensor]:
    """Convert tensors, popping them from `source_state`. An unknown one keeps its name, so loading rejects it."""
    state = {}
    head = source_state.pop("head.weight")
    for module, weight in zip(config.modules, [head] if head.dim() == 3 else head.unbind(1), strict=True):
        start = 0
        for side in "AB":
            bias = source_state.pop(f"bias_{side}.{module}")
            target_key = f"{side.lower()}.{module}"
            state[f"{target_key}.head"] = weight.narrow(2, start, bias.shape[2])
            state[f"{target_key}.scale"] = source_state.pop(f"scaler_{side}.{module}")[0, :, :, 0]
            if config.bias:
                state[f"{target_key}.bias"] = bias
            start = bias.shape[2]

    kind, indices = ("layers", (0, 1, 3, 4)) if config.per_layer_output else ("mlp", (0, 2, 5, 6))
    for block in range(config.output_blocks):
        for part, index in zip(("before", "up", "down", "after"), indices, strict=True):
            weight, bias = (source_state.pop(f"layers.{block}.{kind}.{index}.{name}") for name in ("weight", "bias"))
            target_key = f"blocks.{block}.{part}"
            if part in ("before", "after"):
                state |= {f"{target_key}.weight": weight, f"{target_key}.bias": bias}
            else:
                state[target_key] = weight if config.per_layer_output else weight.T[None]
                state[f"{target_key}_bias"] = bias.reshape(-1, 1, bias.shape[-1])

    for name, tensor in source_state.items():
        for pattern, replacement in _RENAMES.items():
            name = re.sub(pattern, replacement, name)
        state[name] = tensor
    return state
