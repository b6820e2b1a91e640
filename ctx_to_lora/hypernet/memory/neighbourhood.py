"""Token-to-token weights for a search memory: where an answer may start, given a word that the question contains."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

REACH = 32  # in tokens; all greater distances on one side share one weight
SPEED = 5  # multiplies the stored distance weights, and so their effective learning rate
# The initial distance weights are exponential decays, with these lengths in tokens.
ONE_SIDED_DECAY_LENGTH = 4
TWO_SIDED_DECAY_LENGTH = 20
INITIAL_SELF_PENALTY = 0.3  # subtracted from a token's initial weight for itself
BOUNDARY_SCALE = 3  # a token's boundary strength is softplus(BOUNDARY_SCALE * logit - BOUNDARY_OFFSET)
BOUNDARY_OFFSET = 4
MAX_LOG_SHARE = 8  # clamps the magnitude of a token's log weight before exp


class Neighbourhood(nn.Module):
    """Computes, for each head, a weight from each token of a chunk to every other token.

    The weight is a product of three learned factors: one for their distance, one for the boundaries (such as periods)
    between them, and the second token's own weight, normalized over all tokens with the same id.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        offset = torch.arange(-REACH, REACH + 1)  # of the second token from the first
        near = torch.exp(-offset.abs() / ONE_SIDED_DECAY_LENGTH)
        shapes = torch.stack(
            [near * (offset > 0), torch.exp(-offset.abs() / TWO_SIDED_DECAY_LENGTH) / 2, near * (offset < 0)]
        )
        self.by_distance = nn.Parameter(
            (shapes - INITIAL_SELF_PENALTY * (offset == 0))[torch.arange(heads) % len(shapes)] / SPEED
        )
        self.to_heads = nn.Linear(width, 3 * heads)

    def forward(self, mixed: Tensor, ids: Tensor) -> Tensor:
        """Return weights [..., heads, T, T] from chunks' features `mixed` [..., T, width] and token `ids` [..., T]."""
        boundary, gate, share = self.to_heads(mixed).mT.chunk(3, -2)
        indices = torch.arange(ids.shape[-1], device=ids.device)
        distance = SPEED * self.by_distance[:, (indices - indices[:, None]).clamp(-REACH, REACH) + REACH]
        crossed = F.softplus(BOUNDARY_SCALE * boundary - BOUNDARY_OFFSET).cumsum(-1)
        # Logits are per token id, so without this normalization a frequent token would dominate.
        share = (share / 2).clamp(-MAX_LOG_SHARE, MAX_LOG_SHARE).exp()
        share = 2 * gate.sigmoid() * share / (share @ (ids[..., None] == ids[..., None, :]).float())
        return distance * (-(crossed[..., None] - crossed[..., None, :]).abs()).exp() * share[..., None, :]
