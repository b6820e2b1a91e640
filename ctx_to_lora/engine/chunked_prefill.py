"""Prefill of a long prompt in steps that are short enough to interleave with decoding."""

from collections.abc import Generator, Sequence

import numpy as np
import torch
from torch import Tensor

from ctx_to_lora.engine.kv_cache import PrefillResult
from ctx_to_lora.model.attention import Attention, Settings, attend_dense, to_bias
from ctx_to_lora.model.base import Base
from ctx_to_lora.model.layout import Layout
from ctx_to_lora.model.lora import Loras, Routing


@torch.no_grad()
def prefill_in_chunks(
    base: Base, prompts: Sequence[np.ndarray], loras: Loras, chunk_tokens: int
) -> Generator[PrefillResult | None, None, None]:
    """Yield None after each layer of each chunk, and finally the keys and values of `prompts`.

    Args:
        base: The model.
        prompts: The token ids of each sequence. Their common prefix is computed once.
        loras: One document's LoRAs.
        chunk_tokens: The number of tokens in a forward pass.
    """
    layout = Layout.from_groups([prompts])
    tensors: list[Tensor] = []
    for start in range(0, len(layout.ids), chunk_tokens):
        chunk = slice(start, min(start + chunk_tokens, len(layout.ids)))
        attention = _ChunkAttention(base, layout, chunk, tensors)
        hidden = base.decoder.embed_tokens(base.to_tensor(layout.ids[chunk])[None])
        for layer in range(base.depth):
            hidden = base.run(hidden, attention, Routing(loras, [hidden.shape[1]]), layers=[layer])
            yield None
    yield PrefillResult(tensors, layout.sequence_indices)


class _ChunkAttention(Attention):
    """Writes one chunk's keys and values to `tensors`, and attends to everything up to the chunk's end."""

    def __init__(self, base: Base, layout: Layout, chunk: slice, tensors: list[Tensor]) -> None:
        self.positions = base.to_tensor(layout.positions[chunk])[None]
        self._base = base
        self._layout = layout
        self._chunk = chunk
        self._tensors = tensors
        self._biases: dict[int | None, Tensor] = {}  # by sliding window

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Tensor:
        if self._chunk.start == 0:
            self._tensors += [x.new_empty(x.shape[1], len(self._layout.ids), x.shape[3]) for x in (k, v)]
        keys, values = self._tensors[2 * settings.layer : 2 * settings.layer + 2]
        keys[:, self._chunk] = k[0]
        values[:, self._chunk] = v[0]
        if settings.window not in self._biases:
            self._biases[settings.window] = to_bias(self._compute_mask(settings.window), q.dtype)
        end = self._chunk.stop
        return attend_dense(q, keys[None, :, :end], values[None, :, :end], self._biases[settings.window], settings)

    def _compute_mask(self, window: int | None) -> Tensor:
        prefix_start, prefix_end, start = (
            self._base.to_tensor(x[self._chunk, None]) for x in self._layout.compute_visible_ranges(window)
        )
        key = torch.arange(self._chunk.stop, device=self._base.device)
        query = key[self._chunk, None]
        return (((prefix_start <= key) & (key < prefix_end)) | ((start <= key) & (key <= query)))[None, None]
