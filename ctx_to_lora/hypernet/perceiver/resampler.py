"""The Perceiver resampler: a fixed number of learned queries attend to each feature sequence, of any length."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from ctx_to_lora.hypernet.config import PerceiverConfig
from ctx_to_lora.model.attention import Settings, attend_dense, pad_indices, to_bias
from ctx_to_lora.model.batching import get_device_type
from ctx_to_lora.model.device import copy_to_device

EPSILON = 1e-6
MAX_PADDING = 1.3  # the maximum ratio of a padded batch's size to its real tokens
# The number of intermediate values that the input MLP computes at once. A GPU needs more for full utilization.
SLICE_VALUES = {"cpu": 2**23, "cuda": 2**28}
# cuDNN's kernel is excluded: it builds a plan for each shape, and every pack has a different shape.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class PaddedBatch(NamedTuple):
    """Sequences to attend to. They are normalized once for all layers, so no layer's gain is applied."""

    tokens: Tensor  # [B, T, width]
    bias: Tensor | None = None  # [B, 1, 1, T]: masks the padding


class Resampler(nn.Module):
    def __init__(self, width_in: int, outputs: int, config: PerceiverConfig) -> None:
        super().__init__()
        block = [True] + [False] * config.self_attention_layers
        self.project = GatedMlp(width_in, config.width)
        self.encoder = Stack(config.latents, block * config.blocks, config)
        self.decoder = Stack(outputs, [True], config)

    def forward(self, features: Tensor, lengths: Sequence[int], compiled: bool = False) -> Tensor:
        """Map `features` [C, S, width_in] to float32 [K, S, outputs, width], for K chunks with S sequences each.

        Each of the K * S sequences is processed independently. Matrix products use the dtype of `features`. `compiled`
        fuses the input MLP's gate, its most expensive elementwise operation.
        """
        device = features.device
        dtype = features.dtype
        views = features.shape[1]
        groups = _group_by_length(np.array(lengths))
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16), sdpa_kernel(_KERNELS):
            tokens = _apply_rms_norm(self.project.forward_in_slices(features.flatten(0, 1), compiled)).to(dtype)
            latents = self.encoder(_pad_batches(tokens, lengths, groups, views))
            outputs = self.decoder([PaddedBatch(_apply_rms_norm(latents))])
        restore = copy_to_device(np.concatenate(groups).argsort(), device)
        return outputs.unflatten(0, (-1, views)).index_select(0, restore)


class Stack(nn.Module):
    """Learned queries, and the layers that they pass through."""

    def __init__(self, queries: int, crosses: Sequence[bool], config: PerceiverConfig) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.randn(queries, config.width))
        self.layers = nn.ModuleList(Layer(cross, config) for cross in crosses)
        self.norm = nn.RMSNorm(config.width, EPSILON)

    def forward(self, batches: Sequence[PaddedBatch]) -> Tensor:
        latents = self.queries.expand(sum(len(batch.tokens) for batch in batches), -1, -1)
        for layer in self.layers:
            latents = layer(latents, batches)
        return self.norm(latents)


class Layer(nn.Module):
    """Cross-attention (or self-attention) from the latents, then an MLP. Each has a pre-norm and a post-norm."""

    def __init__(self, cross: bool, config: PerceiverConfig) -> None:
        super().__init__()
        width = config.width
        self.key_heads = (config.key_value_heads, config.head_width)
        self.settings = Settings(layer=0, scale=config.head_width**-0.5, softcap=None, window=None)
        self.context_gain = nn.Parameter(torch.ones(width)) if cross else None
        self.q_proj = nn.Linear(width, config.heads * config.head_width, bias=False)
        self.k_proj = nn.Linear(width, config.key_value_heads * config.head_width, bias=False)
        self.v_proj = nn.Linear(width, config.key_value_heads * config.head_width, bias=False)
        self.o_proj = nn.Linear(config.heads * config.head_width, width, bias=False)
        self.mlp = GatedMlp(width, width)
        self.before_attention, self.after_attention, self.before_mlp, self.after_mlp = (
            nn.RMSNorm(width, EPSILON) for _ in range(4)
        )

    def forward(self, latents: Tensor, batches: Sequence[PaddedBatch]) -> Tensor:
        attended = self._compute_attention(self.before_attention(latents), batches)
        latents = latents + self.after_attention(attended.float())
        return latents + self.after_mlp(self.mlp(self.before_mlp(latents)).float())

    def _compute_attention(self, latents: Tensor, batches: Sequence[PaddedBatch]) -> Tensor:
        count = latents.shape[1]
        (heads, width) = self.key_heads
        # The query heads that share a key head are stacked as more queries, so keys are not repeated.
        queries = self.q_proj(latents).unflatten(2, (heads, -1, width)).transpose(1, 2).flatten(2, 3)
        weights: list[Tensor] = [self.k_proj.weight, self.v_proj.weight]
        if self.context_gain is None:
            batches = [PaddedBatch(latents)]
        else:  # scaling the weights is cheaper than scaling every token
            weights = [(weight * self.context_gain).to(queries.dtype) for weight in weights]
        parts = []
        for q, (tokens, bias) in zip(queries.split([len(batch.tokens) for batch in batches]), batches, strict=True):
            k, v = (F.linear(tokens, weight).unflatten(2, (heads, width)).transpose(1, 2) for weight in weights)
            parts.append(attend_dense(q, k, v, bias, self.settings))
        return self.o_proj(torch.cat(parts).unflatten(1, (count, -1)).transpose(2, 3).flatten(2))


class GatedMlp(nn.Module):
    def __init__(self, width_in: int, width_out: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width_in, 4 * width_in, bias=False)
        self.up_proj = nn.Linear(width_in, 4 * width_in, bias=False)
        self.down_proj = nn.Linear(4 * width_in, width_out, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(_apply_gate(self.gate_proj(x), self.up_proj(x)))

    def forward_in_slices(self, x: Tensor, compiled: bool) -> Tensor:
        """`forward` for large inputs. The backward pass recomputes the gate, which halves the saved activations."""
        rows = max(1, SLICE_VALUES[get_device_type(x.device)] // self.up_proj.out_features)
        gated = _compile_gate() if compiled else _apply_gate

        def project_down(gate: Tensor, up: Tensor) -> Tensor:
            return self.down_proj(gated(gate, up))

        inner = ((self.gate_proj(part), self.up_proj(part)) for part in x.split(rows))
        return torch.cat(
            [checkpoint(project_down, *pair, use_reentrant=False, preserve_rng_state=False) for pair in inner]
        )


def _apply_gate(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


@cache
def _compile_gate() -> Callable[[Tensor, Tensor], Tensor]:
    return torch.compile(_apply_gate, dynamic=True)


def _apply_rms_norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=EPSILON)


def _group_by_length(lengths: np.ndarray) -> list[list[int]]:
    """Return the chunk indices, longest first, in groups that stay within MAX_PADDING."""
    groups: list[list[int]] = []
    padding = 0.0
    for index in np.argsort(-lengths, kind="stable").tolist():
        if not groups or padding + MAX_PADDING * lengths[index] < lengths[groups[-1][0]]:
            groups.append([])
            padding = 0.0
        groups[-1].append(index)
        padding += MAX_PADDING * lengths[index] - lengths[groups[-1][0]]
    return groups


def _pad_batches(tokens: Tensor, lengths: Sequence[int], groups: list[list[int]], views: int) -> list[PaddedBatch]:
    """Return one padded batch per group, from `tokens` [C * views, width]. A chunk's views are adjacent in it."""
    ends = np.cumsum(lengths)
    grids = [pad_indices([np.arange(ends[n] - lengths[n], ends[n]) for n in group]) for group in groups]
    rows = []
    biases = []
    for grid in grids:
        indices = copy_to_device(grid, tokens.device)[:, None]
        own = torch.where(indices < 0, indices[..., -1:], indices)  # padding repeats the chunk's last token
        rows.append((own * views + torch.arange(views, device=tokens.device)[:, None]).flatten())
        biases.append(to_bias(indices >= 0, tokens.dtype).repeat_interleave(views, 0)[:, None])
    parts = tokens.index_select(0, torch.cat(rows)).split([len(part) for part in rows])
    return [PaddedBatch(part.unflatten(0, (len(bias), -1)), bias) for part, bias in zip(parts, biases, strict=True)]
