"""The evaluation conditions. Each supplies a prompt and an adapter for every question."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ctx_to_lora.context_model import ContextModel, Messages
from ctx_to_lora.data import QA
from ctx_to_lora.data.tokenization.chunks import cut_text
from ctx_to_lora.data.tokenization.targets import insert_context
from ctx_to_lora.eval.config import QUESTION_PLACEHOLDER, EvalConfig
from ctx_to_lora.eval.cost import count_adapter_bytes, count_cache_bytes
from ctx_to_lora.eval.distillation import distill_adapter
from ctx_to_lora.eval.likelihood import encode_answers
from ctx_to_lora.eval.retrieval import retrieve_chunks
from ctx_to_lora.eval.ridge import solve_ridge
from ctx_to_lora.eval.sampling import SampledDocument
from ctx_to_lora.model.adapter import Adapter
from ctx_to_lora.retrieval.index import PassageIndex

TOKEN_MARGIN = 8  # for the separator, and for tokens that split differently when truncated text is encoded again


class ConditionInput(NamedTuple):
    prompt: Messages
    adapter: Adapter | None
    document_bytes: int  # of the document's adapter, or of its text's key-value cache


class BaselineAdapters(NamedTuple):
    """Fine-tuned adapters for fair baselines: `reader` for text in the prompt, `closed_book` for the question alone."""

    reader: Adapter | None
    closed_book: Adapter | None

    @classmethod
    def load(cls, config: EvalConfig) -> "BaselineAdapters":
        return cls(*(Adapter.from_pretrained(name) if name else None for name in (config.reader, config.closed_book)))


class Conditions:
    """One method per condition, with the same name. It takes an index into `documents` and yields an input per QA.

    `controls` holds the index of each document's control document.
    """

    def __init__(
        self,
        model: ContextModel,
        documents: Sequence[SampledDocument],
        controls: Sequence[int],
        config: EvalConfig,
        baselines: BaselineAdapters,
    ) -> None:
        self.model = model
        self.documents = documents
        self.controls = controls
        self.config = config
        self.baselines = baselines
        self.cut_document_count = 0  # those that exceeded the prompt's limit under `in_context`
        self._last_use = {control: position for position, control in enumerate(controls)}
        self._adapters: dict[int, Adapter] = {}
        self._indices: dict[int, PassageIndex] = {}

    def internalize_documents(self, positions: Sequence[int]) -> None:
        """Generate the adapters at `positions` in one batch, except those that are already cached."""
        if missing := [position for position in dict.fromkeys(positions) if position not in self._adapters]:
            adapters = self.model.internalize([self.documents[position].context for position in missing])
            self._adapters.update(zip(missing, adapters, strict=True))

    def release_documents(self, end: int) -> None:
        """Free the adapters and indexes of the documents before `end`, unless a later document needs one as control."""
        for position in self._adapters.keys() | self._indices.keys():
            if max(position, self._last_use.get(position, 0)) < end:
                self._adapters.pop(position, None)
                if position in self._indices:
                    self.model.passage_cache.evict_document(self._indices.pop(position).cache_key)

    def adapter(self, position: int) -> Iterator[ConditionInput]:
        return self._attach_adapter(position, self._get_adapter(position))

    def other_adapter(self, position: int) -> Iterator[ConditionInput]:
        return self._attach_adapter(position, self._get_adapter(self.controls[position]))

    def retrieved_adapter(self, position: int) -> Iterator[ConditionInput]:
        return self._retrieve_adapters(position, position)

    def other_retrieved_adapter(self, position: int) -> Iterator[ConditionInput]:
        return self._retrieve_adapters(position, self.controls[position])

    def no_adapter(self, position: int) -> Iterator[ConditionInput]:
        return (ConditionInput(prompt, self.baselines.closed_book, 0) for prompt in self._format_prompts(position))

    def in_context(self, position: int) -> Iterator[ConditionInput]:
        text = self._truncate_document(position, self._compute_token_limit(position))
        self.cut_document_count += text != self.documents[position].context
        return self._prepend_text(self._format_prompts(position), text)

    def truncated(self, position: int) -> Iterator[ConditionInput]:
        """Put in the prompt as much of the document as has a key-value cache no larger than its adapter."""
        base = self.model.base
        budget = count_adapter_bytes(self._get_adapter(position), base) // count_cache_bytes(1, base)
        text = self._truncate_document(position, min(budget, self._compute_token_limit(position)))
        return self._prepend_text(self._format_prompts(position), text)

    def retrieval(self, position: int) -> Iterator[ConditionInput]:
        document = self.documents[position]
        chunks = cut_text(document.context, self.config.retrieved_chunk_tokens, self._count_tokens)
        texts = retrieve_chunks(chunks, [qa.question for qa in document.qas], self.config.retrieved_chunks)
        for prompt, text in zip(self._format_prompts(position), texts, strict=True):
            yield from self._prepend_text([prompt], text)

    def distillation(self, position: int) -> Iterator[ConditionInput]:
        text = self.documents[position].context
        adapter = distill_adapter(self.model, text, self.config.distillation_steps, self.config.distillation_lr)
        return self._attach_adapter(position, adapter)

    def ridge(self, position: int) -> Iterator[ConditionInput]:
        adapter = solve_ridge(self.model, self.documents[position].context, self.config.ridge_penalty)
        return self._attach_adapter(position, adapter)

    def _get_adapter(self, position: int) -> Adapter:
        self.internalize_documents([position])
        return self._adapters[position]

    def _retrieve_adapters(self, position: int, source: int) -> Iterator[ConditionInput]:
        """Answer the questions at `position` from the passages of the document at `source`."""
        if source not in self._indices:
            self._indices[source] = self.model.build_index(self.documents[source].context)
        index = self._indices[source]
        for prompt in self._format_prompts(position):
            adapter = self.model.retrieve_adapter(index, prompt)
            yield ConditionInput(prompt, adapter, count_adapter_bytes(adapter, self.model.base))

    def _format_prompts(self, position: int) -> list[Messages]:
        return [format_prompt(qa, self.config) for qa in self.documents[position].qas]

    def _attach_adapter(self, position: int, adapter: Adapter) -> Iterator[ConditionInput]:
        size = count_adapter_bytes(adapter, self.model.base)
        return (ConditionInput(prompt, adapter, size) for prompt in self._format_prompts(position))

    def _prepend_text(self, prompts: Sequence[Messages], text: str) -> Iterator[ConditionInput]:
        size = count_cache_bytes(self._count_tokens(text), self.model.base)
        return (ConditionInput(insert_context(text, prompt), self.baselines.reader, size) for prompt in prompts)

    def _compute_token_limit(self, position: int) -> int:
        """The most document tokens that fit in the context window with any of its questions and answers."""
        golds = [qa.answers[0] for qa in self.documents[position].qas]
        longest = int(encode_answers(self.model.chat, self._format_prompts(position), golds).ids.lengths.max())
        window = self.model.base.config.max_position_embeddings
        return max(0, window - longest - self.config.max_new_tokens - TOKEN_MARGIN)

    def _truncate_document(self, position: int, max_tokens: int) -> str:
        text = self.documents[position].context
        ids = self.model.chat.encoder.encode([text]).values
        if len(ids) <= max_tokens:
            return text
        tail_length = max_tokens // 2 if self.config.truncation == "middle" else 0
        return self.model.chat.decode(np.r_[ids[: max_tokens - tail_length], ids[len(ids) - tail_length :]])

    def _count_tokens(self, text: str) -> int:
        return len(self.model.chat.encoder.encode([text]).values)


def format_prompt(qa: QA, config: EvalConfig) -> Messages:
    """Return the history, and the question inside `config.question_template`, whose other braces are literal text."""
    question = config.question_template.replace(QUESTION_PLACEHOLDER, qa.question)
    return [*qa.history, {"role": "user", "content": question}]
