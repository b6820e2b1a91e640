"""Mapping a transformers model to llama.cpp's settings, tensor names and tensor conventions."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from ctx_to_lora.errors import require
from ctx_to_lora.export.export_model import ExportModel
from ctx_to_lora.export.weights import Weight

ARCHITECTURES = {
    "gemma2": gguf.MODEL_ARCH.GEMMA2,
    "gemma3_text": gguf.MODEL_ARCH.GEMMA3,
    "llama": gguf.MODEL_ARCH.LLAMA,
    "mistral": gguf.MODEL_ARCH.LLAMA,
    "qwen2": gguf.MODEL_ARCH.QWEN2,
    "qwen3": gguf.MODEL_ARCH.QWEN3,
}
GEMMA_27B_LAYER_COUNTS = {"gemma2": 46, "gemma3": 62}
GEMMA_FULL_ATTENTION_PERIODS = {"gemma2": 2, "gemma3": 6}  # every Nth layer has no sliding window
GEMMA_3_SLIDING_ROPE = {"rope_type": "default", "rope_theta": 10_000}


class Architecture:
    """llama.cpp hard-codes many settings that a config can vary. A model that it would run differently is rejected."""

    def __init__(self, source: ExportModel) -> None:
        self.source = source
        self.config = config = source.config
        self.kind = ARCHITECTURES[config.model_type]
        self.name = gguf.MODEL_ARCH_NAMES[self.kind]
        self.head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.is_gemma = self.name.startswith("gemma")
        self.rope = config.rope_parameters["full_attention"] if self.name == "gemma3" else config.rope_parameters
        for key, (value, allowed) in self._get_fixed_settings().items():
            require(
                value in allowed,
                f"llama.cpp cannot run {source.identity.name}, whose {key} is {value}. Export it as merged instead.",
            )

    def _get_fixed_settings(self) -> dict[str, tuple[Any, list]]:
        config = self.config
        rope_types = {"llama": ["default", "linear", "llama3"], "gemma3": ["default", "linear"]}
        fixed: dict[str, tuple[Any, list]] = {
            "rope_type": (self.rope["rope_type"], rope_types.get(self.name, ["default"]))
        }
        if not self.is_gemma:
            return fixed | {"hidden_act": (config.hidden_act, ["silu"])}
        period = GEMMA_FULL_ATTENTION_PERIODS[self.name]
        layer_types = [
            "sliding_attention" if (layer + 1) % period else "full_attention"
            for layer in range(config.num_hidden_layers)
        ]
        fixed["hidden_activation"] = (config.hidden_activation, ["gelu_pytorch_tanh"])
        fixed["tie_word_embeddings"] = (config.tie_word_embeddings, [True])
        fixed["layer_types"] = (config.layer_types, [layer_types])
        if self.name == "gemma2":
            fixed["use of soft caps"] = (bool(config.attn_logit_softcapping and config.final_logit_softcapping), [True])
        else:
            fixed["final_logit_softcapping"] = (config.final_logit_softcapping, [None])
            fixed["sliding layers' RoPE"] = (config.rope_parameters["sliding_attention"], [GEMMA_3_SLIDING_ROPE])
        return fixed

    def describe(self, writer: gguf.GGUFWriter) -> None:
        config = self.config
        context = config.max_position_embeddings
        window = getattr(config, "sliding_window", None)
        if self.name == "gemma2":
            writer.add_attn_logit_softcapping(config.attn_logit_softcapping)
            writer.add_final_logit_softcapping(config.final_logit_softcapping)
        if self.name == "gemma3" and self.rope["rope_type"] == "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(self.rope["factor"])
        if self.is_gemma:
            writer.add_sliding_window(config.sliding_window)
        elif window:  # llama.cpp has no sliding window for these, so it is exact only within one window
            context = min(context, window)
        writer.add_context_length(context)
        writer.add_vocab_size(config.vocab_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self.head_dim)
        writer.add_value_length(self.head_dim)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_dimension_count(self.head_dim)
        writer.add_rope_freq_base(self.rope["rope_theta"])

    def map_weights(self) -> dict[str, Weight]:
        """Return the weights by GGUF tensor name."""
        names = gguf.get_tensor_name_map(self.kind, self.config.num_hidden_layers)
        weights = {}
        for key, weight in self.source.weights.items():
            module, _, suffix = key.rpartition(".")
            weights[f"{names[module]}.{suffix}"] = replace(weight, convert=self._get_conversion(module))
        rope = self.rope
        if self.name == "llama" and rope["rope_type"] != "default":  # stored as a divisor of each frequency
            plain = rope["rope_theta"] ** -(torch.arange(0, self.head_dim, 2) / self.head_dim)
            weights["rope_freqs.weight"] = Weight(plain / ROPE_INIT_FUNCTIONS[rope["rope_type"]](self.config)[0])
        return weights

    def _get_conversion(self, module: str) -> Callable[[Tensor], Tensor] | None:
        config = self.config
        if self.name == "llama" and module.endswith(("q_proj", "k_proj")):
            return self._interleave_rows
        if not self.is_gemma:
            return None
        # GGUF has no key for the attention scale, and llama.cpp assumes one. Scaling the queries compensates.
        is_27b = config.num_hidden_layers == GEMMA_27B_LAYER_COUNTS[self.name]
        assumed_scalar = config.hidden_size // config.num_attention_heads if is_27b else self.head_dim
        query_factor = math.sqrt(assumed_scalar / config.query_pre_attn_scalar)
        if module.endswith("q_norm"):  # Gemma-3's, which would cancel a factor on q_proj
            return lambda weight: (weight + 1) * query_factor
        if module.endswith("norm"):
            return partial(torch.add, other=1)
        if self.name == "gemma2" and module.endswith("q_proj"):
            return partial(torch.mul, other=query_factor)
        return None

    def _interleave_rows(self, rows: Tensor) -> Tensor:
        """RoPE in transformers pairs a head's first half with its second; llama.cpp's Llama pairs adjacent rows."""
        return rows.unflatten(0, (-1, 2, self.head_dim // 2)).transpose(1, 2).reshape(rows.shape)
