"""A teacher's top-k log-probabilities. The data pipeline holds them as NumPy arrays, and the model as torch tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

ZERO_LOGPROB = -1e4  # its exponential is zero, and float16 can hold it


class TopKLogprobs(NamedTuple):
    """The k most probable tokens at each of N positions. A repeated id is padding, with zero probability."""

    ids: Any  # [N, k]
    logprobs: Any  # [N, k], not renormalized

    @classmethod
    def from_logits(cls, logits: Any, k: int) -> "TopKLogprobs":
        """Return the top `k` of a torch tensor of logits [N, vocabulary]."""
        best = logits.topk(k)
        return cls(best.indices, best.values - logits.logsumexp(-1, keepdim=True))

    @classmethod
    def from_labels(cls, ids: np.ndarray) -> "TopKLogprobs":
        """Return a one-hot teacher for `ids`. The KL divergence from it equals the cross-entropy."""
        return cls(ids[:, None], np.zeros((len(ids), 1), np.float16))

    @classmethod
    def concatenate(cls, teachers: Sequence["TopKLogprobs"]) -> "TopKLogprobs":
        """Concatenate teachers of NumPy arrays, padded to the largest k among them."""
        k = max(teacher.ids.shape[1] for teacher in teachers)
        return cls(*map(np.concatenate, zip(*(teacher.pad_to_k(k) for teacher in teachers), strict=True)))

    def pad_to_k(self, k: int) -> "TopKLogprobs":
        """Return NumPy arrays of `k` columns."""
        if self.ids.shape[1] == k:
            return self
        widths = ((0, 0), (0, k - self.ids.shape[1]))
        return TopKLogprobs(
            np.pad(self.ids, widths, "edge"), np.pad(self.logprobs, widths, constant_values=ZERO_LOGPROB)
        )
