"""The server's state, and its operations on documents, apart from HTTP."""

import asyncio
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from anyio import CancelScope, CapacityLimiter, lowlevel, to_thread

from ctx_to_lora.context_model import ContextModel
from ctx_to_lora.data import ChatFormat
from ctx_to_lora.data.tokenization.template import Message
from ctx_to_lora.errors import require
from ctx_to_lora.model.adapter import Adapter
from ctx_to_lora.serve.adapter_store import AdapterStore, Record, get_default_directory
from ctx_to_lora.serve.config import Limits
from ctx_to_lora.serve.engine_loop import EngineLoop
from ctx_to_lora.serve.file_parser import parse_file
from ctx_to_lora.serve.metrics import Metrics
from ctx_to_lora.serve.protocol import ApiError, DocumentOptions, FileOptions
from ctx_to_lora.serve.retriever import Retriever, require_finite
from ctx_to_lora.serve.reward import RewardModel
from ctx_to_lora.serve.threads import run_in_thread

MAX_PARSER_PROCESSES = 4
MAX_DOCUMENT_READS = 4  # of whole documents at once; each holds one chunk's activations


class Service:
    def __init__(
        self,
        model: ContextModel,
        store: Path | None = None,
        *,
        limits: Limits | None = None,
        adapters: Iterable[Path] = (),
        chat_template: Path | None = None,
        reward_model: str | None = None,
        checkpoint: str | None = None,
    ) -> None:
        """
        Args:
            model: The base and the hypernetwork.
            store: The store's directory. By default each base has one under the user's data directory.
            limits: The server's limits.
            adapters: PEFT directories, or directories of them, to serve under their own names.
            chat_template: A Jinja file for every model. By default each has the template that it was trained with.
            reward_model: A directory or Hub id. It ranks the answers of `best_of`.
            checkpoint: The checkpoint name or path to record in a new store.
        """
        base = model.base
        self.model = model
        self.limits = limits or Limits()
        self.reward = run_in_thread(lambda: RewardModel(reward_model, base)) if reward_model else None
        self._chat_formats = {None: model.chat, model.chat.template.source: model.chat}
        self._template_override = (
            ChatFormat.from_pretrained(base.identity.name, template=chat_template).template.source
            if chat_template
            else None
        )
        # Warm up: weights are converted to their runtime layout on first use.
        run_in_thread(model.runtime.runner.pack_weights)
        run_in_thread(lambda: model.generate("Hello", model.internalize("Hello"), max_new_tokens=2))
        self.store = AdapterStore(
            store or get_default_directory(base.identity),
            base,
            self.limits,
            adapters,
            checkpoint,
            model.hypernet.list_shared_factors(),
        )
        self.engine = EngineLoop(base, model.hypernet.encoder, self.limits, model.runtime)
        self.retriever = Retriever(model, self.store, self.engine, self.limits.max_passage_cache_bytes)
        self.metrics = Metrics(self.store, self.engine.scheduler, self.retriever)
        self._reward_limiter = CapacityLimiter(1)
        self._reader_slots = asyncio.Semaphore(MAX_DOCUMENT_READS)
        self._parser_slots = asyncio.Semaphore(MAX_PARSER_PROCESSES)

    def close(self) -> None:
        self.engine.close()
        self.store.close()

    def get_chat_format(self, template: str | None) -> ChatFormat:
        """Return the format for an adapter that was trained with `template`."""
        template = self._template_override or template
        if template not in self._chat_formats:
            settings = self.model.chat.settings | {"template": template}
            self._chat_formats[template] = ChatFormat.from_settings(self.model.base.identity.name, settings)
        return self._chat_formats[template]

    async def compute_rewards(self, messages: Sequence[Message], answers: Sequence[str]) -> list[float]:
        assert self.reward
        return await to_thread.run_sync(
            run_in_thread, partial(self.reward, messages, answers), limiter=self._reward_limiter
        )

    async def add_file(self, content: bytes, options: FileOptions) -> Record:
        """Add the text of any file that `read_document` reads. The suffix of `options.name` indicates its type."""
        async with self._parser_slots:
            text = await parse_file(content, options.name or "The file", options.skip_scanned_pages)
        return await self.add_document(text, options)

    async def add_document(self, text: str, options: DocumentOptions) -> Record:
        """Store `text`, or with `retrieval=False` only its adapter. If the call is cancelled, nothing is kept."""
        if len(text) > (limit := self.limits.max_document_characters):
            message = f"The document has {len(text)} characters, and the limit is {limit}. Split it."
            raise ApiError(413, "document_too_long", message, "text")
        require(text.strip(), "The document is empty. Give it some text.")
        if options.retrieval:
            record, is_new = await to_thread.run_sync(
                self.store.add_text, text.strip(), options.name, options.deduplicate
            )
        else:
            self.store.require_capacity()
            adapter = await self._internalize_text(text)
            record = await to_thread.run_sync(
                run_in_thread, partial(self.store.add_adapter, adapter, options.name, len(text))
            )
            is_new = True
        try:
            await lowlevel.checkpoint()
        except asyncio.CancelledError:  # the client has disconnected, so it would never receive the id
            if is_new:
                with CancelScope(shield=True):
                    await to_thread.run_sync(self.delete_document, record.id)
            raise
        return record

    def delete_document(self, document_id: str) -> None:
        """Remove the document's files and everything cached from it. Answers that have begun still finish."""
        try:
            self.store.delete_document(document_id)
        finally:
            self.retriever.evict_if_deleted(document_id)

    async def archive_adapter(self, document_id: str) -> bytes:
        """Return a zip file of the PEFT adapter of the whole document."""
        record = self.store.get_record(document_id)
        adapter = None
        if record.has_text:
            text = await to_thread.run_sync(self.store.read_text, record)
            adapter = await self._internalize_text(text)
        return await to_thread.run_sync(run_in_thread, partial(self.store.archive_adapter, record.id, adapter))

    async def _internalize_text(self, text: str) -> Adapter:
        async with self._reader_slots:
            return await self.engine.run_task(lambda: require_finite(self.model.internalize_by_chunk(text)))
