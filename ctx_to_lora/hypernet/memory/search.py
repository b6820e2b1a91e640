"""The components that only search memories need.

A search memory is a LoRA on `o_proj`. It stores the tokens around each document word, keyed by that word's attention
value. Attention averages the values of a question's words, so the memory retrieves the tokens that are near many of
them.
"""

import numpy as np
import torch
from torch import Tensor, nn

from ctx_to_lora.hypernet.calibration import Activations
from ctx_to_lora.hypernet.config import MemoryConfig
from ctx_to_lora.hypernet.memory import calibration
from ctx_to_lora.hypernet.memory.neighbourhood import SPEED, Neighbourhood
from ctx_to_lora.model.base import Base, module_name
from ctx_to_lora.model.device import copy_to_device
from ctx_to_lora.model.lora import Lora, Loras

STEERING_RANK = 16
BASIS_SIZE_PER_RANK = 2  # the key basis has at most this many times `rank` directions


class Search(nn.Module):
    """The parameters of S search layers, whose attention values have width V."""

    basis: Tensor  # [S, V, basis]

    def __init__(self, config: MemoryConfig, base: Base) -> None:
        super().__init__()
        layers = config.search_layers or []
        groups = base.config.num_key_value_heads
        self.memories = [module_name(layer, "o_proj") for layer in layers]
        self.values = [module_name(layer, "v_proj") for layer in layers]
        self.steered = [module_name(layer, name) for layer in layers for name in ("q_proj", "k_proj")]
        self.steered += [module_name(layer, "gate_proj") for layer in config.layers or ()]
        width = base.linears[self.values[0]].out_features
        self.register_buffer("basis", torch.zeros(len(layers), width, min(width, BASIS_SIZE_PER_RANK * config.rank)))
        self.projection = nn.Parameter(torch.eye(self.basis.shape[2], config.rank).repeat(len(layers), 1, 1))
        heads = base.config.num_attention_heads // groups
        self.head_weights = nn.Parameter(torch.full((len(layers), groups, heads, 1, 1), 1 / heads / SPEED))
        shapes = [base.linears[name].weight.shape for name in self.steered]
        self.steering_a = nn.ParameterList(torch.randn(1, size, STEERING_RANK) / size**0.5 for _, size in shapes)
        self.steering_b = nn.ParameterList(torch.zeros(1, STEERING_RANK, size) for size, _ in shapes)
        self.neighbourhood = Neighbourhood(config.mixer_width, len(layers))
        self.by_repeats = nn.Parameter(torch.randn(config.mixer_width) / 2)
        self.growth = nn.Parameter(torch.zeros(len(config.layers or ()) + len(layers), 1, 1))

    def calibrate(self, base: Base, documents: Activations) -> None:
        for basis, name in zip(self.basis, self.values, strict=True):
            values = base.linears[name](documents.inputs[name])
            basis.copy_(calibration.compute_key_basis([values], basis.shape[1], self.projection.shape[2]))

    def embed_repeat_counts(self, chunks: list[np.ndarray]) -> Tensor:
        """Return [N, mixer width]: an embedding of how often each token's id occurs in its chunk."""
        counts = np.concatenate([unique.counts[unique.inverse_indices] for unique in map(np.unique_all, chunks)])
        return copy_to_device(counts, self.basis.device).log()[:, None] * self.by_repeats

    def to_keys(self) -> Tensor:
        """Return the matrices [S, V, rank] that map attention values to keys."""
        return self.basis @ self.projection

    def to_queries(self) -> Tensor:
        """Return A, as [S, width of all heads, rank]. Heads that share a value head are summed with learned weights."""
        by_group = self.to_keys().unflatten(1, (self.head_weights.shape[1], 1, -1))
        return (SPEED * self.head_weights * by_group).flatten(1, 3)

    def build_steering_loras(self) -> Loras:
        """Return the document-independent LoRAs, which learn which words to average and when to recall."""
        return dict(zip(self.steered, map(Lora, self.steering_a, self.steering_b), strict=True))
