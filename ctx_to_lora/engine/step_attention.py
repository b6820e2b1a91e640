"""Attention for one step of the running batch: a token of each cached sequence, followed by a pack of new prompts."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ctx_to_lora.engine.kv_cache import KeyValueCache, PrefillResult
from ctx_to_lora.model.attention import Attention, KernelSpec, LayerAttention, PortableAttention, Settings
from ctx_to_lora.model.layout import Layout


class PrefillAttention:
    """Attention within a pack of prompts. The step computes all their tokens but those of cached prefixes."""

    def __init__(self, layout: Layout, prefixes: Sequence[Sequence[Tensor] | None], device: torch.device) -> None:
        """`prefixes[g]` is None, or each layer's keys, then its values, for the first tokens of group g."""
        self._attention = PortableAttention(layout, device)
        self._prefixes = [prefix for prefix in prefixes if prefix]
        self._tensors: list[Tensor] = []
        self.result = PrefillResult(self._tensors, layout.sequence_indices)  # complete after the last layer
        lengths = np.array(layout.group_lengths)
        prefix_lengths = np.array([prefix[0].shape[1] if prefix else 0 for prefix in prefixes])
        is_cached = np.arange(len(layout.ids)) < (lengths.cumsum() - lengths + prefix_lengths).repeat(lengths)
        self.token_counts: list[int] = (lengths - prefix_lengths).tolist()  # computed, in each group
        self.computed_indices = np.flatnonzero(~is_cached)  # in the layout
        # For each token of the layout, its index in the computed tokens followed by the prefixes.
        sources = is_cached.argsort(kind="stable").argsort()
        self.last_token_indices = sources[[indices[-1] for indices in layout.sequence_indices]]
        self._key_sources = self._attention.to_tensor(sources)
        self._query_sources = self._attention.to_tensor(sources * ~is_cached)  # a cached token's output is discarded
        self._output_indices = self._attention.to_tensor(self.computed_indices)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Tensor:
        if not self._prefixes:
            self._tensors += [k[0].contiguous(), v[0].contiguous()]
            return self._attention(q, k, v, settings)
        for index, x in enumerate((k, v), 2 * settings.layer):
            joined = torch.cat([x[0], *(prefix[index] for prefix in self._prefixes)], 1)
            self._tensors.append(joined.index_select(1, self._key_sources))
        keys, values = self._tensors[-2:]
        output = self._attention(q.index_select(2, self._query_sources), keys[None], values[None], settings)
        return output.index_select(1, self._output_indices)


class StepAttention(Attention):
    def __init__(self, cache: KeyValueCache, positions: Tensor, prefill: PrefillAttention | None) -> None:
        self.positions = positions
        self._cache = cache
        self._prefill = prefill
        self._decode_count = positions.shape[1] - (len(prefill.computed_indices) if prefill else 0)

    def bind_layer(self, settings: Settings, spec: KernelSpec) -> LayerAttention:
        if self._prefill is None:
            return self._cache.bind_layer(settings, spec.head_count // spec.kv_head_count, spec.dtype)
        return super().bind_layer(settings, spec)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Tensor:
        if self._prefill is None:
            return self._cache.attend(q, k, v, settings)
        if not self._decode_count:
            return self._prefill(q, k, v, settings)
        decode_q, decode_k, decode_v = (x[:, :, : self._decode_count] for x in (q, k, v))
        q, k, v = (x[:, :, self._decode_count :] for x in (q, k, v))
        return torch.cat(
            [self._cache.attend(decode_q, decode_k, decode_v, settings), self._prefill(q, k, v, settings)], 1
        )
