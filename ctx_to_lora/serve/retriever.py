"""Building the adapter of the passages of a stored document that match a chat."""

import asyncio
from collections.abc import Sequence
from functools import partial
from threading import Lock

from anyio import to_thread
from cachetools import LRUCache
from torch import Tensor

from ctx_to_lora.context_model import ContextModel
from ctx_to_lora.data.tokenization.template import Message
from ctx_to_lora.model.adapter import Adapter
from ctx_to_lora.retrieval.cache import PassageCache
from ctx_to_lora.retrieval.index import PassageIndex, Selection
from ctx_to_lora.serve.adapter_store import AdapterStore, Record, is_finite
from ctx_to_lora.serve.engine_loop import EngineLoop
from ctx_to_lora.serve.protocol import ApiError

INDEX_CACHE_FRACTION = 0.25  # of the cache's bytes; the rest holds summaries and adapters


class Retriever:
    """A document is indexed at its first question, and a passage is read at the first question that selects it."""

    def __init__(self, model: ContextModel, store: AdapterStore, engine: EngineLoop, max_bytes: int) -> None:
        self._model = model
        self._store = store
        self._engine = engine
        index_bytes = int(max_bytes * INDEX_CACHE_FRACTION)
        self._indexes: LRUCache[str, PassageIndex] = LRUCache(index_bytes, lambda index: index.nbytes)
        self._passages = PassageCache(model.summarize_documents, self._build_adapter, max_bytes - index_bytes)
        self._lock = Lock()
        self._read_lock = asyncio.Lock()  # so that concurrent questions do not each read the same passage

    @property
    def nbytes(self) -> int:
        return int(self._indexes.currsize) + self._passages.nbytes

    async def retrieve_adapter(self, record: Record, messages: Sequence[Message]) -> Adapter:
        selection = await to_thread.run_sync(self._select_passages, record, messages)
        if adapter := self._passages.get_adapter(selection):
            return adapter
        async with self._read_lock:
            return await self._engine.run_task(partial(self._read_passages, record, selection))

    def evict_if_deleted(self, document_id: str) -> None:
        """Call this after a deletion, and after caching anything, since a deletion may have happened meanwhile."""
        with self._lock:
            if not self._store.find_record(document_id):
                self._indexes.pop(document_id, None)
                self._passages.evict_document(document_id)

    def _select_passages(self, record: Record, messages: Sequence[Message]) -> Selection:
        with self._lock:
            index = self._indexes.get(record.id)
        if index is None:
            index = self._model.build_index(self._store.read_text(record))
            index.cache_key = record.id  # its cached passages stay valid if the index is evicted and built again
            if index.nbytes <= self._indexes.maxsize:
                with self._lock:
                    self._indexes[record.id] = index
                self.evict_if_deleted(record.id)
        return Selection(index, index.select_passages(messages))

    def _read_passages(self, record: Record, selection: Selection) -> Adapter:
        try:
            return self._passages.load_adapter(selection)
        finally:
            self.evict_if_deleted(record.id)

    def _build_adapter(self, summaries: Tensor) -> Adapter:
        return require_finite(self._model.build_adapter(summaries))


def require_finite(adapter: Adapter) -> Adapter:
    if not is_finite(adapter):
        raise ApiError(500, "adapter_not_finite", "The adapter holds NaN or infinity. Check the checkpoint.")
    return adapter
