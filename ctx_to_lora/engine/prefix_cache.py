"""The keys and values of the tokens that the chat template puts before every question."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from ctx_to_lora.engine.chunked_prefill import prefill_in_chunks
from ctx_to_lora.model.adapter import Adapter, stack_adapters
from ctx_to_lora.model.base import PROJECTIONS, Base, module_name
from ctx_to_lora.model.shared_factors import SharedFactors

MIN_PREFIX_TOKENS = 8  # inserting a shorter prefix into a step costs as much as computing it


class PrefixCache:
    """One entry for the base, and one for all the adapters of a hypernetwork that give the same keys and values.

    A pointer's adapters do: they differ only in the last MLP, which no attention layer follows.
    """

    def __init__(self, base: Base, prefix_ids: Sequence[int]) -> None:
        self._base = base
        self._prefix_ids = np.array(prefix_ids, np.int64)
        self._entries: WeakKeyDictionary[Base | SharedFactors, Sequence[Tensor]] = WeakKeyDictionary()
        self._modules_after_keys = {
            module_name(base.depth - 1, name) for name in PROJECTIONS if name not in ("k_proj", "v_proj")
        }

    def load_prefix(self, prompts: Sequence[np.ndarray], adapter: Adapter | None) -> Sequence[Tensor] | None:
        """Return each layer's keys, then its values [kv heads, prefix tokens, D], or None if they do not apply."""
        length = len(self._prefix_ids)
        has_prefix = all(len(ids) > length and np.array_equal(ids[:length], self._prefix_ids) for ids in prompts)
        if length < MIN_PREFIX_TOKENS or not has_prefix or (key := self._find_key(adapter)) is None:
            return None
        if key not in self._entries:
            *_, prefill = prefill_in_chunks(
                self._base, [self._prefix_ids], stack_adapters([adapter], self._base), length
            )
            assert prefill
            self._entries[key] = prefill.tensors
        return self._entries[key]

    def _find_key(self, adapter: Adapter | None) -> Base | SharedFactors | None:
        if adapter is None:
            return self._base
        if adapter.shared is None:
            return None
        own = {(name, side): pair[side] for name, pair in adapter.weights.items() for side in (0, 1)}
        shared = adapter.shared.matrices
        keys = (key for key in own | shared if key[0] not in self._modules_after_keys)
        return adapter.shared if all(own.get(key) is shared.get(key) for key in keys) else None
