"""The token mixer of the memory hypernetwork: local context features for each token."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ctx_to_lora.model.device import copy_to_device

REACH = 48  # in tokens; a more distant token would have under 0.25% of an adjacent one's weight
DECAY_LENGTH = 8  # a token's weight is exp(-distance / DECAY_LENGTH) / DECAY_DIVISOR
DECAY_DIVISOR = 6
KERNEL_SIZE = 9  # of the depthwise convolution, in tokens


class Mixer(nn.Module):
    """Computes a feature for each token from both directions within its chunk, in time linear in the token count."""

    decay: Tensor

    def __init__(self, width_in: int, width: int, dropout: float) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.Dropout(dropout), nn.Linear(width_in, width))
        self.nearby = nn.Conv1d(width, width, KERNEL_SIZE, padding=KERNEL_SIZE // 2, groups=width)
        self.combine = nn.Sequential(nn.Linear(4 * width, width), nn.GELU(), nn.LayerNorm(width))
        # [REACH, 3 * REACH]: for each token of a block, the weights of that block and the two adjacent blocks.
        distance = (torch.arange(REACH)[:, None] - torch.arange(-REACH, 2 * REACH)).abs()
        decay = torch.exp(-distance / DECAY_LENGTH) / DECAY_DIVISOR * ((distance > 0) & (distance <= REACH))
        self.register_buffer("decay", decay, persistent=False)

    def forward(self, x: Tensor, lengths: Sequence[int]) -> Tensor:
        """Map `x` [N, width_in], the concatenated chunks of the given `lengths`, to [N, width]."""
        projected = self.project(x)
        # Zero padding between the chunks prevents mixing across them.
        indices = np.arange(len(x)) + REACH * np.repeat(np.arange(1, len(lengths) + 1), lengths)
        padded_indices = copy_to_device(indices, x.device)
        padded = projected.new_zeros(REACH * (indices[-1] // REACH + 2), projected.shape[1]).index_copy(
            0, padded_indices, projected
        )
        decayed = self.decay @ F.pad(padded, (0, 0, REACH, REACH)).unfold(0, 3 * REACH, REACH).mT
        views = [padded.roll(1, 0), self.nearby(padded.T).T, decayed.flatten(0, 1)]
        return self.combine(torch.cat([projected, torch.cat(views, -1).index_select(0, padded_indices)], -1))
