"""A small bidirectional transformer over the base's features of each chunk."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ctx_to_lora.model.device import copy_to_device

HEAD_DIM = 64
MAX_DISTANCE = 48  # tokens; all that are further away on one side share a weight
BIAS_RATE = 10  # tables by distance are learnt this much faster than the rest


class ChunkGrid:
    """Converts between N positions laid end to end and a padded grid of K chunks by T positions."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        is_valid = np.arange(max(lengths)) < np.array(lengths)[:, None]
        self.is_valid = copy_to_device(is_valid, device)  # [K, T]
        self._indexes = copy_to_device(np.flatnonzero(is_valid), device)

    def pad(self, x: Tensor) -> Tensor:
        """[N, ...] to [K, T, ...], with zeros after each chunk's end."""
        padded = x.new_zeros(self.is_valid.numel(), *x.shape[1:]).index_copy(0, self._indexes, x)
        return padded.unflatten(0, self.is_valid.shape)

    def unpad(self, x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, self._indexes)

    def expand_by_distance(self, table: Tensor) -> Tensor:
        """[heads, T, T], whose entry (i, j) is the entry of `table` [heads, 2 * MAX_DISTANCE + 1] for j - i."""
        length = self.is_valid.shape[1]
        offsets = torch.arange(1 - length, length, device=table.device).clamp(-MAX_DISTANCE, MAX_DISTANCE)
        return table[:, offsets + MAX_DISTANCE].unfold(1, length, 1).flip(1)


def list_offsets() -> Tensor:
    """The signed distances that a table by distance has entries for."""
    return torch.arange(-MAX_DISTANCE, MAX_DISTANCE + 1)


class EncoderBlock(nn.Module):
    """A convolution, self-attention with a bias by distance, and an MLP."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.head_count = max(1, width // HEAD_DIM)
        self.convolution = nn.Conv1d(width, width, 7, padding=3, groups=width)
        self.qkv = nn.Linear(width, 3 * width)
        self.output = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 3 * width), nn.GELU(), nn.Linear(3 * width, width))
        self.dropout = nn.Dropout(dropout)
        slopes = 2.0 ** -torch.linspace(1, 4, self.head_count)
        self.distance_bias = nn.Parameter(-slopes[:, None] * list_offsets().abs() / BIAS_RATE)

    def forward(self, x: Tensor, grid: ChunkGrid) -> Tensor:
        x = x + grid.unpad(self.convolution(grid.pad(apply_layer_norm(x)).mT).mT)
        q, k, v = grid.pad(self.qkv(apply_layer_norm(x))).unflatten(-1, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        bias = grid.expand_by_distance(BIAS_RATE * self.distance_bias).to(q.dtype)
        attended = F.scaled_dot_product_attention(q, k, v, bias.where(grid.is_valid[:, None, None], -torch.inf))
        x = x + self.dropout(self.output(grid.unpad(attended.transpose(1, 2)).flatten(1)))
        return x + self.dropout(self.mlp(apply_layer_norm(x)))


class WordWindow(nn.Module):
    """For each position, a weighted sum of the codes of the words that a question about it would contain."""

    CONTENT_DIM = 32

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        offsets = list_offsets()
        weights = torch.exp(-offsets.abs() / 16).where((offsets < 1) | (offsets > 2), 0.0)
        self.distance_weights = nn.Parameter(weights.repeat(head_count, 1) / BIAS_RATE)
        self.to_gates = nn.Linear(width, 3 * head_count)
        self.to_content = nn.Linear(width, 4 * self.CONTENT_DIM)

    def forward(self, hidden: Tensor, codes: Tensor, grid: ChunkGrid) -> Tensor:
        """[N, heads, code size], from `hidden` [N, width] and `codes` [N, heads, code size]."""
        boundary, importance, topic = grid.pad(self.to_gates(hidden)).float().mT.chunk(3, dim=1)  # [K, heads, T]
        crossed = F.softplus(3 * boundary - 4).cumsum(-1)  # such as the number of sentence ends so far
        queries, keys = grid.pad(self.to_content(hidden)).unflatten(-1, (2, 2, -1)).permute(2, 0, 3, 1, 4)
        near_gate, far_gate = (queries @ keys.mT / self.CONTENT_DIM**0.5).float().chunk(2, dim=1)
        near = grid.expand_by_distance(BIAS_RATE * self.distance_weights) * 2 * near_gate.sigmoid()
        near = near * (-(crossed[..., None] - crossed[..., None, :]).abs()).exp()
        far = (far_gate + topic[..., None, :] - 4).sigmoid()  # such as a heading, or what a pronoun stands for
        weighted = 2 * importance.sigmoid()[..., None] * grid.pad(codes).transpose(1, 2)
        return grid.unpad(((near + far) @ weighted).transpose(1, 2))


def apply_layer_norm(x: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:])
