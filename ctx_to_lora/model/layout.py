"""The token indices of many sequences in one forward pass, and what each token may attend to."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np


@dataclass(frozen=True)
class Layout:
    """Sequences concatenated into R tokens, in contiguous ranges called segments.

    The sequences of one group use the same adapter, so their common prefix (a system prompt, a document) is one
    segment, computed once. The rest of each sequence is a segment that attends to that prefix and itself.
    """

    ids: np.ndarray  # [R]
    positions: np.ndarray  # [R]
    segments: np.ndarray  # [n, 4]: the start and end token indices of the prefix, then of the segment itself
    group_lengths: list[int]  # the number of tokens in each group
    sequence_indices: list[np.ndarray]  # for each sequence, the index of each of its tokens

    @classmethod
    def from_groups(cls, groups: Sequence[Sequence[np.ndarray]]) -> "Layout":
        """Lay out groups of non-empty sequences."""
        pieces = []
        segments = []
        group_lengths = []
        sequence_indices = []
        end = 0
        for sequences in groups:
            group_start = end
            prefix_length = _find_common_prefix(sequences)
            if prefix_length:
                pieces.append(sequences[0][:prefix_length])
                segments.append((group_start, group_start, group_start, group_start + prefix_length))
                end += prefix_length
            for sequence in sequences:
                start = end
                end = end + len(sequence) - prefix_length
                pieces.append(sequence[prefix_length:])
                segments.append((group_start, group_start + prefix_length, start, end))
                sequence_indices.append(np.r_[group_start : group_start + prefix_length, start:end])
            group_lengths.append(end - group_start)
        positions = [np.arange(stop - start) + (b - a) for a, b, start, stop in segments]
        ids = np.concatenate(pieces).astype(np.int64)
        return cls(ids, np.concatenate(positions), np.array(segments), group_lengths, sequence_indices)

    def compute_visible_ranges(self, window: int | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return three [R] arrays `(a, b, c)`: token i attends to the tokens in `[a[i], b[i])` and in `[c[i], i]`."""
        prefix_start, prefix_end, start, _ = self.segments.repeat(self.lengths, axis=0).T
        if window is None:
            return prefix_start, prefix_end, start
        window_starts = np.maximum(self.positions - window + 1, 0)
        return (
            np.minimum(prefix_start + window_starts, prefix_end),
            prefix_end,
            np.maximum(start, np.arange(len(start)) - window + 1),
        )

    @property
    def lengths(self) -> np.ndarray:
        return self.segments[:, 3] - self.segments[:, 2]


def group_items(items: Sequence[np.ndarray], group_of: Sequence[int] | np.ndarray) -> list[list[np.ndarray]]:
    """Split `items` wherever `group_of` changes."""
    pairs = zip(group_of, items, strict=True)
    return [[item for _, item in run] for _, run in groupby(pairs, key=lambda pair: pair[0])]


def _find_common_prefix(sequences: Sequence[np.ndarray]) -> int:
    """Return the length of the common prefix of `sequences`, excluding any sequence's last token."""
    if len(sequences) < 2:
        return 0
    limit = min(map(len, sequences)) - 1
    heads = np.stack([sequence[:limit] for sequence in sequences])
    return int(np.append((heads == heads[0]).all(axis=0), False).argmin())
