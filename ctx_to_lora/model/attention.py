"""Attention over a packed layout. This is the only module that hooks into transformers.

It defines the portable backend; the CUDA backends are in `flash_attention` and `flex_attention`. All give the same
result, with Gemma-2's soft cap and sliding window. None builds a mask that is quadratic in the pack's length.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from ctx_to_lora.model.device import copy_to_device
from ctx_to_lora.model.layout import Layout

# transformers treats any name that contains "flash" or "sdpa" as one of its own.
IMPLEMENTATION = "ctx_varlen"

LayerAttention = Callable[[Tensor, Tensor, Tensor], Tensor]  # from one layer's queries, keys and values to its output


class Settings(NamedTuple):
    """The attention settings of one layer."""

    layer: int
    scale: float
    softcap: float | None
    window: int | None

    @classmethod
    def from_module(cls, module: Any) -> "Settings":
        """The settings of a transformers attention `module`."""
        config = module.config
        softcap = config.attn_logit_softcapping if config.model_type == "gemma2" else None
        window = config.sliding_window if config.model_type == "mistral" else getattr(module, "sliding_window", None)
        return cls(module.layer_idx, module.scaling, softcap, window)


@dataclass(frozen=True)
class KernelSpec:
    """The shapes and features that a model requires of an attention kernel."""

    device: torch.device
    dtype: torch.dtype
    head_count: int
    kv_head_count: int
    head_dim: int
    scale: float
    softcap: float | None
    has_window: bool


class Attention(ABC):
    """The attention pattern of one forward pass. It is created once and called by every layer."""

    positions: Tensor  # [B, T]

    @abstractmethod
    def __call__(self, q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Tensor:
        """`q` is [B, heads, T, D], `k` and `v` are [B, kv heads, T, D]; the result is [B, T, heads, D]."""

    def bind_layer(self, settings: Settings, spec: KernelSpec) -> LayerAttention:
        """The attention of the layer with these `settings`, in a model of this `spec`.

        By default it runs outside a compiled layer's graph. A backend that overrides this does its host-side work
        here and returns a function of tensors, so that the whole layer is one graph.
        """
        return partial(_attend_outside_graph, self, settings)


@torch.compiler.disable
def _attend_outside_graph(attention: Attention, settings: Settings, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attention(q, k, v, settings)


def attend_dense(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, settings: Settings) -> Tensor:
    """Dense attention under an additive mask [B, 1, Tq, Tk]. Shapes are as in `Attention.__call__`."""
    # torch's fused kernel has no soft cap, and in bfloat16 on the CPU it is several times slower than this.
    if settings.softcap is None and not (q.is_cpu and q.dtype == torch.bfloat16):
        output = F.scaled_dot_product_attention(q, k, v, bias, scale=settings.scale, enable_gqa=True)
        return output.transpose(1, 2)
    batch, heads, length, width = q.shape
    # The query heads that share a key head are stacked as more queries, so keys are not repeated.
    scores = (q.reshape(batch, k.shape[1], -1, width) @ k.mT).view(batch, heads, length, -1)
    scale = settings.scale
    if settings.softcap is not None:
        scores = torch.tanh(scores.float() * (scale / settings.softcap))
        scale = settings.softcap
    weights = (scores * scale if bias is None else torch.add(bias, scores, alpha=scale)).softmax(-1).to(v.dtype)
    return (weights.view(batch, k.shape[1], -1, k.shape[2]) @ v).view(q.shape).transpose(1, 2)


def to_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)


class PackedAttention(Attention):
    def __init__(self, layout: Layout, device: torch.device) -> None:
        self.layout = layout
        self.device = device
        self.positions = self.to_tensor(layout.positions)[None]
        self._plans: dict[int | None, Any] = {}

    def to_tensor(self, array: np.ndarray) -> Tensor:
        return copy_to_device(array, self.device)

    def get_plan(self, window: int | None, make: Callable[[int | None], Any]) -> Any:
        """Return `make(window)`, cached for all layers with the same effective window."""
        if window is not None and window > self.layout.positions.max():
            window = None
        if window not in self._plans:
            self._plans[window] = make(window)
        return self._plans[window]


class PortableAttention(PackedAttention):
    """Splits segments into tiles of queries, and runs tiles of similar size as small padded batches."""

    TILE_TOKENS = 256

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Tensor:
        is_plain_causal = len(self.layout.segments) == 1 and settings.window is None and settings.softcap is None
        if is_plain_causal and q.is_cpu and q.dtype == torch.float32:  # this kernel skips the masked half of the scores
            output = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=settings.scale, enable_gqa=True)
            return output.transpose(1, 2)
        q_indices, k_indices, biases, restore = self.get_plan(settings.window, lambda w: self._build_tiles(w, q.dtype))

        def split_batches(x: Tensor, rows: Tensor, axis: int) -> list[Tensor]:
            gathered = x[0].transpose(0, 1).index_select(0, rows)
            parts = gathered.split([len(bias) * bias.shape[axis] for bias in biases])
            return [p.unflatten(0, (len(b), -1)).transpose(1, 2) for p, b in zip(parts, biases, strict=True)]

        tiles = zip(
            split_batches(q, q_indices, 2),
            split_batches(k, k_indices, 3),
            split_batches(v, k_indices, 3),
            biases,
            strict=True,
        )
        outputs = [attend_dense(*tile, settings).flatten(0, 1) for tile in tiles]
        return torch.cat(outputs).index_select(0, restore)[None]

    def _build_tiles(self, window: int | None, dtype: torch.dtype) -> tuple[Tensor, Tensor, list[Tensor], Tensor]:
        a, b, c = self.layout.compute_visible_ranges(window)
        buckets = defaultdict(list)
        for _, _, start, end in self.layout.segments:
            for first in range(start, end, self.TILE_TOKENS):
                last = min(first + self.TILE_TOKENS, end)
                queries = np.arange(first, last)
                keys = np.r_[a[first] : b[first], c[first] : last]
                buckets[_get_size_class(len(queries)), _get_size_class(len(keys))].append((queries, keys))
        q_indices = []
        k_indices = []
        biases = []
        for tiles in buckets.values():
            queries, keys = (pad_indices(rows) for rows in zip(*tiles, strict=True))
            i = queries[:, :, None]
            j = keys[:, None, :]
            visible = ((a[i] <= j) & (j < b[i])) | ((c[i] <= j) & (j <= i))
            biases.append(to_bias(self.to_tensor(visible[:, None]), dtype))
            q_indices.append(queries.ravel())
            k_indices.append(keys.ravel())
        all_q = np.concatenate(q_indices)
        all_k = np.concatenate(k_indices)
        restore = all_q.argsort()[-len(a) :]  # padding sorts first
        return self.to_tensor(all_q.clip(0)), self.to_tensor(all_k.clip(0)), biases, self.to_tensor(restore)


def pad_indices(rows: "list[np.ndarray] | tuple[np.ndarray, ...]") -> np.ndarray:
    """Stack arrays of token indices into a matrix, padded on the left with -1."""
    padded = np.full((len(rows), max(map(len, rows))), -1)
    for row, values in zip(padded, rows, strict=True):
        row[-len(values) :] = values
    return padded


def _get_size_class(length: int) -> int:
    """Return a bucket for `length`. Lengths in a bucket are within a factor of 1.4, or are all very short."""
    return (max(length, 24) ** 2 - 1).bit_length()


def _forward(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    if layer_attention := kwargs.get("ctx_attention"):
        return layer_attention(q, k, v), None
    return attend_dense(q, k, v, bias, Settings.from_module(module)), None  # a plain transformers forward call


def register_attention() -> None:
    AttentionInterface.register(IMPLEMENTATION, _forward)
    AttentionMaskInterface.register(IMPLEMENTATION, eager_mask)
