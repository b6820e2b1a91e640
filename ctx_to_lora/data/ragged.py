"""Rows of unequal length in one flat array."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np


def compute_offsets(lengths: np.ndarray | Sequence[int]) -> np.ndarray:
    """Return the cumulative sum of `lengths`, with a leading zero."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the concatenation of `arange(start, start + length)` for each pair."""
    offsets = compute_offsets(lengths)
    return np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)


@dataclass(frozen=True)
class Ragged:
    values: np.ndarray
    offsets: np.ndarray  # [rows + 1] int64, from zero

    @classmethod
    def from_rows(cls, rows: Sequence[Sequence[int]]) -> "Ragged":
        offsets = compute_offsets([len(row) for row in rows])
        return cls(np.fromiter(chain.from_iterable(rows), np.uint32, offsets[-1]), offsets)

    @classmethod
    def tile_row(cls, row: Sequence[int], times: int) -> "Ragged":
        return cls(np.tile(np.array(row, np.uint32), times), np.arange(times + 1) * len(row))

    @classmethod
    def join_columns(cls, columns: Sequence["Ragged"]) -> "Ragged":
        """Row i of the result is the concatenation of row i of each of `columns`."""
        lengths = np.stack([column.lengths for column in columns], axis=1)
        owner = np.repeat(np.tile(np.arange(len(columns), dtype=np.uint8), len(lengths)), lengths.ravel())
        values = np.empty(len(owner), columns[0].values.dtype)
        for index, column in enumerate(columns):
            values[owner == index] = column.values
        return cls(values, compute_offsets(lengths.sum(axis=1)))

    @classmethod
    def stack_rows(cls, parts: Sequence["Ragged"]) -> "Ragged":
        """Concatenate the rows of `parts`, in order."""
        if len(parts) == 1:
            return parts[0]
        lengths = np.concatenate([part.lengths for part in parts])
        return cls(np.concatenate([part.values for part in parts]), compute_offsets(lengths))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def take(self, rows: np.ndarray) -> "Ragged":
        starts = self.offsets[rows]
        lengths = self.offsets[rows + 1] - starts
        return Ragged(self.values[concatenate_ranges(starts, lengths)], compute_offsets(lengths))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.__getitem__, range(len(self)))


@dataclass(frozen=True)
class Sequences:
    """Tokenized QAs, chats or plain texts."""

    ids: Ragged
    loss: np.ndarray  # bool, one for each of `ids.values`

    @classmethod
    def from_loss_starts(cls, ids: Ragged, starts: np.ndarray) -> "Sequences":
        """Row i carries loss from its token `starts[i]` to its end."""
        runs = np.stack([starts, ids.lengths - starts], axis=1).ravel()
        return cls(ids, np.repeat(np.tile([False, True], len(ids)), runs))

    def take(self, rows: np.ndarray) -> "Sequences":
        return Sequences(self.ids.take(rows), Ragged(self.loss, self.ids.offsets).take(rows).values)

    @classmethod
    def gather_rows(cls, parts: Sequence["Sequences"], indices: Sequence[int]) -> "Sequences":
        """Combine the rows of `parts`, so that the j-th of their concatenated rows becomes row `indices[j]`."""
        if len(parts) == 1:
            return parts[0]
        stacked = cls(Ragged.stack_rows([part.ids for part in parts]), np.concatenate([part.loss for part in parts]))
        return stacked.take(np.argsort(indices))
