"""Doc-to-LoRA's hypernetwork (Sakana AI, arXiv 2602.15902): a Perceiver emits each chunk's A and B."""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ctx_to_lora.errors import require, require_choice
from ctx_to_lora.hypernet.config import PerceiverConfig
from ctx_to_lora.hypernet.contract import Chunks, Hypernet
from ctx_to_lora.hypernet.features import hidden_states
from ctx_to_lora.hypernet.perceiver.resampler import Resampler
from ctx_to_lora.model.base import PROJECTIONS, Base, checked_layers, module_name
from ctx_to_lora.model.lora import Lora, Loras


class PerceiverHypernet(Hypernet):
    """A chunk's summary is [layers, modules, rank, width]: one vector per rank component of each of its LoRAs.

    A document's chunks are concatenated along the rank dimension, followed by the bias.
    """

    config_class = PerceiverConfig

    def __init__(self, config: PerceiverConfig, base: Base) -> None:
        super().__init__(config, base)
        for module in config.modules:
            require_choice("An entry of hypernet.modules", module, PROJECTIONS)
        layers = range(base.depth) if config.layers is None else config.layers
        self.layers = checked_layers("hypernet.layers", layers, base.depth)
        self.names = {m: [module_name(layer, m) for layer in self.layers] for m in sorted(set(config.modules))}
        self.targets = [name for names in self.names.values() for name in names]
        self.alpha = config.alpha or 2 * config.rank**1.5
        self.depths = self._get_depths()

        layer_count = len(self.layers)
        outputs = len(self.targets) * config.rank // len(self.depths)
        self.resampler = Resampler(self.encoder.config.hidden_size, outputs, config)
        copies = layer_count if config.per_layer_output else 1
        self.blocks = nn.Sequential(*(OutputBlock(copies, config.width) for _ in range(config.output_blocks)))
        shapes = {module: base.linears[names[0]].weight.shape for module, names in self.names.items()}
        init_std = 0.5 / math.sqrt(config.width + max(map(sum, shapes.values())) * config.rank)
        # B starts at zero, so an untrained adapter changes nothing.
        self.a = nn.ModuleDict({m: Factor(layer_count, shape[1], config, init_std, 1.0) for m, shape in shapes.items()})
        self.b = nn.ModuleDict({m: Factor(layer_count, shape[0], config, init_std, 0.0) for m, shape in shapes.items()})

    def _get_depths(self) -> list[int]:
        """Return, for each feature sequence, the number of encoder layers that are run before it is taken."""
        config = self.config
        depth = self.encoder.depth
        name = self.encoder.identity.name
        if config.features == "per_layer":
            require(
                depth >= self.base.depth,
                f"per_layer features need an encoder as deep as the base ({self.base.depth} layers), and {name} "
                f"has {depth}. Choose a deeper one, or hypernet.features=early_exit.",
            )
            return self.layers
        if config.features == "embeddings":
            return [0]
        exit_layer = config.exit_layer or max(depth // 4, 1)
        require(exit_layer <= depth, f"hypernet.exit_layer is {exit_layer}, but {name} has {depth} layers.")
        return [exit_layer]

    @property
    def encoding(self) -> str:
        return f"perceiver {self.encoder.identity} {self.config.features} {self.depths}"

    @torch.no_grad()
    def encode(self, chunks: Sequence[np.ndarray]) -> Tensor:
        """Return [C, sequences, hidden]. With per_layer features, encoder layer l's input determines layer l's LoRA."""
        states = hidden_states(self.encoder, chunks, self.depths)
        # Doc-to-LoRA's encoder is a truncated model, so its last hidden state has passed through the final norm.
        features = self.config.features
        if features == "early_exit" or (features == "per_layer" and self.depths[-1] == self.base.depth - 1):
            states[:, -1] = self.encoder.decoder.norm(states[:, -1])
        return states

    def summarize(self, features: Tensor, chunks: Chunks) -> Tensor:
        outputs = self.resampler(features, chunks.lengths, self.base.compiled)
        return outputs.reshape(len(outputs), len(self.layers), len(self.names), self.config.rank, -1)

    def forward(self, documents: Sequence[Tensor]) -> Loras:
        summaries = torch.cat(list(documents)).transpose(0, 1)
        vectors = F.normalize(self.blocks(summaries.flatten(1, 3)), dim=-1).view(summaries.shape)
        counts = np.array([len(chunks) for chunks in documents])
        slots = self.base.to_tensor(np.flatnonzero(np.arange(counts.max()) < counts[:, None]))
        grid = (len(counts), int(counts.max()))
        loras: Loras = {}
        for (module, names), x in zip(self.names.items(), vectors.unbind(2), strict=True):
            a = self.a[module](x, slots, grid)
            b = self.b[module](x, slots, grid, self.alpha)
            loras.update(zip(names, map(Lora, a.mT.unbind(), b.unbind()), strict=True))
        return loras

    def penalty(self, loras: Loras) -> Tensor | None:
        """Return `l1 * (mean |A| + mean |B|)` over each document's total rank, with the bias and without alpha."""
        if not self.config.l1:
            return None
        sizes = []
        for names in self.names.values():
            a = torch.stack([loras[n].a.mT for n in names])
            b = torch.stack([loras[n].b for n in names])
            rows = (_compute_mean_magnitude(a) + _compute_mean_magnitude(b) / self.alpha).mean(0)
            joined_rank = a[0].any(-1).sum(1).clamp(min=1)  # the other rows only pad a document to the batch's rank
            sizes.append(rows.sum(1) / joined_rank)
        return self.config.l1 * torch.stack(sizes).mean(0)


class OutputBlock(nn.Module):
    """A residual MLP on [layers, N, width], with one copy of its weights or one for each layer."""

    def __init__(self, copies: int, width: int) -> None:
        super().__init__()

        def create_uniform_parameter(rows: int, columns: int, fan_in: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(copies, rows, columns).uniform_(-(fan_in**-0.5), fan_in**-0.5))

        self.before = nn.LayerNorm(width)
        self.after = nn.LayerNorm(width)
        self.up = create_uniform_parameter(width, 4 * width, width)
        self.up_bias = create_uniform_parameter(1, 4 * width, width)
        self.down = create_uniform_parameter(4 * width, width, 4 * width)
        self.down_bias = create_uniform_parameter(1, width, 4 * width)

    def forward(self, x: Tensor) -> Tensor:
        rows = self.before(x).reshape(len(self.up), -1, x.shape[2])
        inner = F.silu(self.up_bias.baddbmm(rows, self.up))
        return x + self.after(self.down_bias.baddbmm(inner, self.down)).view(x.shape)


class Factor(nn.Module):
    """Generates the rank components of A, or of B, for one projection in every adapted layer."""

    def __init__(self, layers: int, size: int, config: PerceiverConfig, spread: float, start: float) -> None:
        super().__init__()
        rank = config.rank
        self.head = nn.Parameter(torch.empty(layers, config.width, size).normal_(std=spread))
        self.scale = nn.Parameter(torch.full((layers, rank), start))
        bias_spread = start * 0.2 / math.sqrt(size * rank)
        self.bias = nn.Parameter(bias_spread * torch.randn(layers, rank, size)) if config.bias else None

    def forward(self, x: Tensor, slots: Tensor, grid: tuple[int, int], gain: float = 1.0) -> Tensor:
        """Map `x` [layers, K, rank, width] to [layers, G, total rank, size].

        The K chunks are scattered to the flat indices `slots` of a zero-filled `grid` of shape (G documents, maximum
        chunk count).
        """
        layers, chunks, rank, _ = x.shape
        scaled = x * (gain * self.scale)[:, None, :, None]
        rows = (scaled.flatten(1, 2) @ self.head).view(layers, chunks, rank, -1)
        if chunks < math.prod(grid):
            rows = rows.new_zeros(layers, math.prod(grid), *rows.shape[2:]).index_copy_(1, slots, rows)
        rows = rows.view(layers, grid[0], grid[1] * rank, -1)
        if self.bias is None:
            return rows
        return torch.cat([rows, (gain * self.bias)[:, None].expand(-1, grid[0], -1, -1)], 2)


def _compute_mean_magnitude(rows: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows, 1, dim=-1) / rows.shape[-1]
