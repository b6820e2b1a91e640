"""Padded batches of a pack's chunks, so that the number of operators does not grow with the number of chunks."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ctx_to_lora.model.batching import get_device_type
from ctx_to_lora.model.device import copy_to_device

# The least ratio of the lengths of two chunks in one batch. Padding costs more on a CPU, and operators on a GPU.
MIN_LENGTH_RATIO = {"cpu": 0.8, "cuda": 0.5}


class ChunkBatches:
    """Groups K chunks with N tokens in total into a few batches, each of k chunks with similar lengths of up to T."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        batches: list[list[int]] = []
        min_ratio = MIN_LENGTH_RATIO[get_device_type(device)]
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            if not batches or lengths[index] < min_ratio * lengths[batches[-1][0]]:
                batches.append([])
            batches[-1].append(index)
        self._shapes = [(len(batch), lengths[batch[0]]) for batch in batches]
        self._sizes = [count * length for count, length in self._shapes]
        padded_lengths = [length for count, length in self._shapes for _ in range(count)]
        chunk_indices = np.concatenate(batches).argsort()
        starts = np.cumsum([0, *padded_lengths])[chunk_indices]
        token_indices = np.concatenate(
            [np.arange(start, start + length) for start, length in zip(starts, lengths, strict=True)]
        )
        self._chunk_indices = copy_to_device(chunk_indices, device)
        self._token_indices = copy_to_device(token_indices, device)

    def pad(self, x: Tensor) -> list[Tensor]:
        """Convert `x` [N, ...] to one tensor [k, T, ...] for each batch, with zeros after each chunk's end."""
        padded = x.new_zeros(sum(self._sizes), *x.shape[1:]).index_copy_(0, self._token_indices, x)
        return [part.unflatten(0, shape) for part, shape in zip(padded.split(self._sizes), self._shapes, strict=True)]

    def join_tokens(self, batches: Sequence[Tensor]) -> Tensor:
        """The inverse of `pad`."""
        return torch.cat([batch.flatten(0, 1) for batch in batches]).index_select(0, self._token_indices)

    def join_chunks(self, batches: Sequence[Tensor]) -> Tensor:
        """Convert one tensor [k, ...] for each batch to [K, ...], in the chunks' original order."""
        return torch.cat(list(batches)).index_select(0, self._chunk_indices)
