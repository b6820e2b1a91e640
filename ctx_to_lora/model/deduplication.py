"""Computing each distinct prefix of a layout's sequences once, in layers where all have the same adapter or none."""

import numpy as np
from torch import Tensor

from ctx_to_lora.model.attention import Attention, PackedAttention, Settings
from ctx_to_lora.model.layout import Layout


def find_distinct_tokens(layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices [U] of the distinct tokens, and for each of the R tokens its index among those.

    Two tokens are duplicates if their sequences are equal up to and including them.
    """
    representatives = np.arange(len(layout.ids))
    previous = representatives[:0]
    # In this order, a sequence's longest common prefix with any earlier sequence is that with the previous one.
    for indices in sorted(layout.sequence_indices, key=lambda indices: layout.ids[indices].tobytes()):
        limit = min(len(indices), len(previous))
        length = np.append(layout.ids[indices[:limit]] == layout.ids[previous[:limit]], False).argmin()
        representatives[indices[:length]] = representatives[previous[:length]]
        previous = indices
    return np.unique(representatives, return_inverse=True)


class DeduplicatedAttention(Attention):
    """`attention` for inputs that hold only the distinct tokens of its layout."""

    def __init__(self, attention: PackedAttention) -> None:
        self._attention = attention
        self._distinct_indices, self._inverse_indices = map(attention.to_tensor, find_distinct_tokens(attention.layout))
        self.positions = self.select_distinct(attention.positions)

    def select_distinct(self, x: Tensor) -> Tensor:
        """Convert [1, R, ...] to [1, U, ...]."""
        return x[0].index_select(0, self._distinct_indices)[None]

    def restore_duplicates(self, x: Tensor) -> Tensor:
        """Convert [1, U, ...] to [1, R, ...]."""
        return x[0].index_select(0, self._inverse_indices)[None]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Tensor:
        q, k, v = (self.restore_duplicates(x.transpose(1, 2)).transpose(1, 2) for x in (q, k, v))
        return self.select_distinct(self._attention(q, k, v, settings))
