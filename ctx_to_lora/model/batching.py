"""Batch size limits for forward passes of the base, and batching within them."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from os.path import commonprefix

import numpy as np
import torch

READ_TOKENS = {"cpu": 4096, "cuda": 32768}
READ_STEP = 256
PROMPT_TOKENS = {"cpu": 8192, "cuda": 65536}  # a group's shared prefix counts once
PROMPT_SEQUENCES = {"cpu": 128, "cuda": 512}
LONG_PREFIX = 96  # prompts whose first LONG_PREFIX tokens are equal are probably about one document


def get_device_type(device: torch.device) -> str:
    """Return "cuda" or "cpu": the key into the tables of per-device sizes."""
    return "cuda" if device.type == "cuda" else "cpu"


def batch_chunks(lengths: Sequence[int], device: torch.device) -> Iterator[slice]:
    start = total = 0
    for end, length in enumerate(lengths):
        total += length
        if end > start and total > READ_TOKENS[get_device_type(device)]:
            yield slice(start, end)
            start = end
            total = length
    if lengths:
        yield slice(start, len(lengths))


def pad_chunks(chunks: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Append a chunk of padding to a large batch, so that a long document's batches have few distinct sizes.

    oneDNN caches a kernel for each size. Those allocations would fragment the heap, which would grow with each batch.
    """
    tokens = sum(map(len, chunks))
    padding = -tokens % READ_STEP if tokens > 12 * READ_STEP else 0
    return [*chunks, np.zeros(padding, np.int64)] if padding else list(chunks)


def group_prompts(prompts: Sequence[Sequence[int]], adapters: Sequence[Hashable]) -> list[list[int]]:
    """Return groups of prompt indices. The prompts of a group share an adapter, and their long prefix if any."""
    groups = defaultdict(list)
    for index, (ids, adapter) in enumerate(zip(prompts, adapters, strict=True)):
        groups[adapter, tuple(ids[:LONG_PREFIX]) if len(ids) > LONG_PREFIX else None].append(index)
    return list(groups.values())


def batch_prompts(
    prompts: Sequence[Sequence[int]], adapters: Sequence[Hashable], device: torch.device
) -> Iterator[list[list[int]]]:
    """Yield the groups of `group_prompts` in batches that fit one teacher-forced forward pass."""
    max_tokens = PROMPT_TOKENS[get_device_type(device)]
    max_prompts = PROMPT_SEQUENCES[get_device_type(device)]
    batch: list[list[int]] = []
    token_count = prompt_count = 0
    for group in group_prompts(prompts, adapters):
        prefix_length = len(commonprefix([list(prompts[index]) for index in group]))  # noqa: RUF071 (not paths)
        group_started = False
        for index in group:
            suffix_length = len(prompts[index]) - prefix_length
            if batch and (
                prompt_count == max_prompts
                or token_count + suffix_length + prefix_length * (not group_started)
                > max(max_tokens, 2 * prefix_length)
            ):
                yield batch
                batch = []
                token_count = 0
                prompt_count = 0
                group_started = False
            if not group_started:
                batch.append([])
                token_count = token_count + prefix_length
                group_started = True
            batch[-1].append(index)
            token_count = token_count + suffix_length
            prompt_count = prompt_count + 1
    if batch:
        yield batch
