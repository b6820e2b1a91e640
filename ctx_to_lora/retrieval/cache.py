"""A bounded cache of passages' summaries, and of the adapters that are made from them."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from threading import Lock
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor

from ctx_to_lora.model.adapter import Adapter
from ctx_to_lora.retrieval.index import PassageIndex, Selection

DEFAULT_MAX_BYTES = 2**29


class PassageCache:
    """A thread-safe LRU cache. A passage is encoded at most once while its summary is cached."""

    def __init__(
        self,
        summarize_texts: Callable[[Sequence[str]], Iterable[Tensor]],
        build_adapter: Callable[[Tensor], Adapter],
        max_bytes: int = DEFAULT_MAX_BYTES,
    ) -> None:
        """
        Args:
            summarize_texts: Returns the hypernetwork's summaries [k, ...] of each text.
            build_adapter: Returns the adapter of concatenated summaries.
            max_bytes: The limit on the total size of the cached tensors.
        """
        self._summarize_texts = summarize_texts
        self._build_adapter = build_adapter
        self._entries: LRUCache[tuple[Hashable, Hashable], Any] = LRUCache(max_bytes, lambda value: value.nbytes)
        self._lock = Lock()

    @property
    def nbytes(self) -> int:
        return int(self._entries.currsize)

    def get_adapter(self, selection: Selection) -> Adapter | None:
        """Return the adapter of `selection` if it is cached."""
        return self._get_entry(selection.index, selection.passage_indices)

    @torch.no_grad()
    def load_adapter(self, selection: Selection) -> Adapter:
        """Return the adapter of `selection`, reading only those of its passages that are not cached."""
        index = selection.index
        if adapter := self.get_adapter(selection):
            return adapter
        summaries = {i: self._get_entry(index, i) for i in selection.passage_indices}
        missing = [i for i, summary in summaries.items() if summary is None]
        if missing:
            for i, summary in zip(
                missing, self._summarize_texts([index.passages[i].text for i in missing]), strict=True
            ):
                summaries[i] = summary
                self._put_entry(index, i, summary)
        adapter = self._build_adapter(torch.cat(list(summaries.values())))
        self._put_entry(index, selection.passage_indices, adapter)
        return adapter

    def evict_document(self, cache_key: Hashable) -> None:
        """Drop everything that was computed from the index that has this `cache_key`."""
        with self._lock:
            for key in [key for key in self._entries if key[0] == cache_key]:
                del self._entries[key]

    def _get_entry(self, index: PassageIndex, key: Hashable) -> Any:
        with self._lock:
            return self._entries.get((index.cache_key, key))

    def _put_entry(self, index: PassageIndex, key: Hashable, value: Adapter | Tensor) -> None:
        if value.nbytes <= self._entries.maxsize:
            with self._lock:
                self._entries[index.cache_key, key] = value
