"""The keys and values of a batch whose sequences are added and removed between steps.

Adjacent sequences share a partition: a range of slots that holds all their tokens, and their common prefix only once.
A mask says which slots belong to which sequence, so a layer attends for all sequences in one call, in place. Wide
partitions save memory and padding but compute masked scores, so their width is chosen by cost. The cache is copied
only when it is repartitioned: after sequences are added, when half of them are gone, or when it is full.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ctx_to_lora.model.attention import LayerAttention, Settings, attend_dense, to_bias
from ctx_to_lora.model.device import copy_to_device

RESERVED_STEPS = 16  # each sequence can add at least this many tokens before the partitions are full
ALIGN_SLOTS = 32  # attention kernels are faster at aligned lengths, and some compile once for each length
READ_COST = 4  # reading a slot costs about as much as scoring it for this many sequences


class PrefillResult(NamedTuple):
    """The keys and values of some prompts."""

    tensors: Sequence[Tensor]  # each layer's keys, then its values: [kv heads, slots, D]
    slots: Sequence[np.ndarray]  # for each sequence, the slot of each of its tokens


class KeyValueCache:
    """Call `add_sequences` after a prefill, and `allocate_step` before each step's calls of `attend`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._tensors: list[list[Tensor]] = []  # each layer's keys, then its values, in pieces [kv heads, slots, D]
        self._slot_count = 0
        self._slots: list[np.ndarray] = []  # for each sequence, the slot of each token up to the last repartition
        self._partitions: _Partitions | None = None

    @property
    def nbytes(self) -> int:
        return sum(piece.nbytes for pieces in self._tensors for piece in pieces)

    def add_sequences(self, prefill: PrefillResult) -> None:
        """Append the sequences of `prefill` after the existing ones."""
        self._release_partitions()
        earlier = self._tensors or [[] for _ in prefill.tensors]
        self._tensors = [[*pieces, tensor] for pieces, tensor in zip(earlier, prefill.tensors, strict=True)]
        self._slots += [slots + self._slot_count for slots in prefill.slots]
        self._slot_count += prefill.tensors[0].shape[1]

    def export_sequences(self) -> PrefillResult:
        """Return the keys and values of all sequences."""
        self._release_partitions()
        tensors = [torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0] for pieces in self._tensors]
        return PrefillResult(tensors, self._slots)

    def keep_sequences(self, indices: Sequence[int]) -> None:
        self._slots = [self._slots[index] for index in indices]
        if not indices:
            self._tensors = []
            self._slot_count = 0
            self._partitions = None
        elif self._partitions:
            self._partitions.sequence_indices = self._partitions.sequence_indices[list(indices)]

    def allocate_step(self) -> np.ndarray:
        """Allocate a slot for each sequence's next token, and return those tokens' positions."""
        if self._partitions and self._partitions.needs_repartition:
            self._release_partitions()
        if self._partitions is None:
            self._partitions = _Partitions(self._slots, self.device)
            self._slots = self._partitions.slots
            self._slot_count = len(self._partitions.source_slots)
            for pieces in self._tensors:
                joined = torch.cat(pieces, 1) if len(pieces) > 1 else pieces[0]
                pieces[:] = [joined.index_select(1, self._partitions.source_slots)]
        return self._partitions.allocate_step()

    def attend(self, q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Tensor:
        """For S sequences, `q` is [1, heads, S, D], `k` and `v` are [1, kv heads, S, D]; returns [1, S, heads, D]."""
        return self.bind_layer(settings, q.shape[1] // k.shape[1], q.dtype)(q, k, v)

    def bind_layer(self, settings: Settings, queries_per_key: int, dtype: torch.dtype) -> LayerAttention:
        """Return this step's `attend` for one layer as a function of tensors alone, which torch.compile can trace."""
        assert self._partitions
        [keys], [values] = self._tensors[2 * settings.layer : 2 * settings.layer + 2]
        step = self._partitions.get_step_tensors(settings.window, queries_per_key, dtype)
        return partial(_attend_cached, keys, values, step, settings)

    def _release_partitions(self) -> None:
        if partitions := self._partitions:
            decoded = partitions.compute_step_slots(np.arange(partitions.step_count)[:, None]).T
            self._slots = [np.concatenate(pair) for pair in zip(self._slots, decoded, strict=True)]
            self._partitions = None


class _StepTensors(NamedTuple):
    """The index tensors and mask of one decode step for S sequences, in P partitions of width W."""

    slots: Tensor  # [S]: where each sequence's new key and value are written
    batch_indices: Tensor  # [P * W]: the sequence in each column of each partition
    output_indices: Tensor  # [S]: the inverse of `batch_indices`
    bias: Tensor  # [1, P, W * queries per key, capacity]


def _attend_cached(
    keys: Tensor, values: Tensor, step: _StepTensors, settings: Settings, q: Tensor, k: Tensor, v: Tensor
) -> Tensor:
    _, kv_heads, sequence_count, head_dim = k.shape
    _, partition_count, query_count, capacity = step.bias.shape
    queries_per_key = q.shape[1] // kv_heads
    keys.index_copy_(1, step.slots, k[0])
    values.index_copy_(1, step.slots, v[0])
    if step.batch_indices.shape[0] == 1:  # one sequence, so nothing is reordered
        queries = q.view(kv_heads, 1, queries_per_key, head_dim)
        return attend_dense(queries, keys[:, None], values[:, None], step.bias, settings).reshape(1, 1, -1, head_dim)
    # Key heads are the batch axis and partitions the head axis. The query heads of a key head are more queries.
    queries = q.view(kv_heads, queries_per_key, sequence_count, head_dim).transpose(1, 2)
    queries = queries.index_select(1, step.batch_indices).view(kv_heads, partition_count, query_count, head_dim)
    # Unused slots are masked, not sliced off: a matrix product would copy the slice.
    cache_shape = (kv_heads, partition_count, capacity, head_dim)
    output = attend_dense(queries, keys.view(cache_shape), values.view(cache_shape), step.bias, settings)
    by_sequence = output.permute(2, 1, 0, 3).unflatten(1, (-1, queries_per_key)).transpose(2, 3)
    return by_sequence.reshape(1, -1, q.shape[1], head_dim).index_select(1, step.output_indices)


class _Partitions:
    """One partitioning. Sequence s of a partition writes new tokens to slots `start + s`, `start + s + width`, ..."""

    def __init__(self, slots: Sequence[np.ndarray], device: torch.device) -> None:
        self.device = device
        self.width = _choose_width(slots)
        firsts = range(0, len(slots), self.width)
        contents = [np.unique(np.concatenate(slots[first : first + self.width])) for first in firsts]
        self.count = len(contents)
        self.start = max(map(len, contents))
        self.capacity = _align_slots(self.start + RESERVED_STEPS * self.width)
        self.sequence_indices = np.arange(len(slots))  # the original index of each sequence that remains
        self.initial_lengths = np.array([len(sequence_slots) for sequence_slots in slots])
        self.step_count = 0
        self.max_steps = (self.capacity - self.start) // self.width

        sources = np.zeros((self.count, self.capacity), np.int64)  # unused slots repeat slot 0, and so stay finite
        positions = np.zeros((self.count, self.capacity), np.int32)
        visible = np.zeros((self.count * self.width, self.capacity), bool)
        steps = np.arange(self.max_steps)
        self.slots = []
        for sequence_index, old_slots in enumerate(slots):
            partition, column = divmod(sequence_index, self.width)
            offsets = np.searchsorted(contents[partition], old_slots)
            sources[partition, offsets] = old_slots
            visible[sequence_index, offsets] = True
            positions[partition, offsets] = np.arange(len(old_slots))
            positions[partition, self.start + column + steps * self.width] = len(old_slots) + steps
            self.slots.append(partition * self.capacity + offsets)
        self.source_slots = copy_to_device(sources.ravel(), self.device)
        self.positions = copy_to_device(positions, self.device)
        self.visible = copy_to_device(visible, self.device)

    @property
    def needs_repartition(self) -> bool:
        return self.step_count == self.max_steps or 2 * len(self.sequence_indices) <= len(self.initial_lengths)

    def compute_step_slots(self, step: int | np.ndarray) -> np.ndarray:
        partition, column = np.divmod(self.sequence_indices, self.width)
        return partition * self.capacity + self.start + column + step * self.width

    def allocate_step(self) -> np.ndarray:
        batch_indices = np.zeros(len(self.visible), np.int64)  # the output for a removed sequence is discarded
        batch_indices[self.sequence_indices] = np.arange(len(self.sequence_indices))
        self._batch_indices = copy_to_device(batch_indices, self.device)
        self._output_indices = copy_to_device(self.sequence_indices, self.device)
        self._step_slots = copy_to_device(self.compute_step_slots(self.step_count), self.device)
        self.visible[self._output_indices, self._step_slots % self.capacity] = True
        self._step_positions = self.initial_lengths[self.sequence_indices] + self.step_count
        self.step_count += 1
        self._biases: dict[int | None, Tensor] = {}
        return self._step_positions

    def get_step_tensors(self, window: int | None, queries_per_key: int, dtype: torch.dtype) -> _StepTensors:
        if window not in self._biases:
            self._biases[window] = self._compute_bias(window, queries_per_key, dtype)
        return _StepTensors(self._step_slots, self._batch_indices, self._output_indices, self._biases[window])

    def _compute_bias(self, window: int | None, repeats: int, dtype: torch.dtype) -> Tensor:
        visible = self.visible.view(self.count, self.width, -1)
        if window is not None and window <= self._step_positions.max():
            current = copy_to_device(self._step_positions, self.device)[self._batch_indices].view(
                self.count, self.width, 1
            )
            visible = visible & (self.positions[:, None] > current - window)
        return to_bias(visible, dtype).repeat_interleave(repeats, dim=1)[None]


def _choose_width(slots: Sequence[np.ndarray]) -> int:
    """Return the number of sequences in a partition that makes attention cheapest."""
    lengths = np.array([len(sequence_slots) for sequence_slots in slots])
    shared = np.array([0] + [np.count_nonzero(a[: len(b)] == b[: len(a)]) for a, b in pairwise(slots)])

    def estimate_cost(width: int) -> int:
        firsts = np.arange(0, len(slots), width)
        sizes = np.add.reduceat(lengths - shared + RESERVED_STEPS, firsts) + shared[firsts]
        return len(firsts) * sizes.max() * (READ_COST + width)

    return min(range(1, min(len(slots), 64) + 1), key=estimate_cost)


def _align_slots(slot_count: int) -> int:
    return -(-slot_count // ALIGN_SLOTS) * ALIGN_SLOTS
