"""The training targets of each document, and the options that change them."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from ctx_to_lora.data.config import DataConfig
from ctx_to_lora.data.hashing import hash_text
from ctx_to_lora.data.readers.conversations import get_system_prompt
from ctx_to_lora.data.records import QA, Document, Message

REPEAT_PROMPT = "Repeat the document word for word."
PARAPHRASE_PROMPT = "Say the document in other words."


@dataclass(frozen=True)
class TrainingDocument:
    """A text to encode, and the QAs to predict with its adapter. Plain text is a QA with an empty question."""

    context: str
    qas: list[QA]
    origins: list[int]  # for each QA, the hash of the document whose content it reveals
    source: Document | None  # None for a paraphrase
    added: int = 0  # the number of trailing QAs that are kept only once per document, even if it spans shards

    @property
    def digest(self) -> int:
        return hash_text(self.source.identity if self.source else self.context)

    @property
    def group(self) -> int:
        """The key of sequences that should be adjacent in a pack: a hash of the document, or else the system prompt."""
        return hash_text(self.context or get_system_prompt(self.qas[0].messages))


@dataclass(frozen=True)
class Targets:
    """The part of `DataConfig` that decides which tokens are stored."""

    answer_space: bool
    add_ctx_to_chat: bool
    add_repeat_prompt: bool
    repeat_prob: float
    add_negative_prompt: bool
    use_kl_loss: bool
    is_pretrain: bool
    is_paraphrased: bool

    @classmethod
    def from_data_config(cls, data: DataConfig) -> "Targets":
        return cls(**{option.name: getattr(data, option.name) for option in fields(cls)})

    @property
    def needs_qas(self) -> bool:
        return not (self.is_pretrain or self.is_paraphrased or self.add_repeat_prompt)

    @property
    def needs_context(self) -> bool:
        return not self.needs_qas or self.add_negative_prompt

    def build_documents(self, documents: Sequence[Document]) -> list[TrainingDocument]:
        """Apply the target options. Random choices are seeded by each document's text, so all workers agree."""
        training_documents = []
        answered = [document for document in documents if document.qas]
        for document in documents:
            origin = hash_text(document.identity)
            qas, added = self._build_qas(document.context, document.variation, document.qas)
            origins = [origin] * len(qas)
            if self.add_negative_prompt and (
                other := _sample_other_document(document, answered, random.Random(origin))
            ):
                qas.append(_prepend_qa_context(other.context, other.qas[origin % len(other.qas)]))
                origins.append(hash_text(other.context))
                added += 1
            training_documents.append(TrainingDocument(document.context, qas, origins, document, added))
            if document.variation is not None:
                qas, added = self._build_qas(document.variation, document.context, document.qas)
                training_documents.append(TrainingDocument(document.variation, qas, [origin] * len(qas), None, added))
        return training_documents

    def _build_qas(self, context: str, other_wording: str | None, given: Sequence[QA]) -> tuple[list[QA], int]:
        """Return the QAs for `context`, and 1 if the last is the repeat prompt, else 0."""
        if self.is_pretrain:
            parts = [other_wording or context, *map(_format_plain_text, given)]
            return [QA("", ("\n\n".join(parts),))], 0
        qas = list(given)
        if other_wording is not None:
            qas.append(QA(PARAPHRASE_PROMPT, (other_wording,)))
        repeats = self.add_repeat_prompt and random.Random(context).random() < self.repeat_prob
        if repeats:
            qas.append(QA(REPEAT_PROMPT, (context,)))
        if self.add_ctx_to_chat and context:
            qas = [_prepend_qa_context(context, qa) for qa in qas]
        return qas, int(repeats)


def prepend_context(context: str, question: str) -> str:
    """Return the user message for a question whose document is in the prompt.

    Args:
        context: The document's text.
        question: The question about it.
    """
    return f"{context}\n\n{question}"


def insert_context(context: str, messages: Sequence[Message]) -> list[Any]:
    """Return `messages` with `context` at the start of the first user message."""
    index = [message["role"] for message in messages].index("user")
    first_question = {"role": "user", "content": prepend_context(context, messages[index]["content"])}
    return [*messages[:index], first_question, *messages[index + 1 :]]


def _prepend_qa_context(context: str, qa: QA) -> QA:
    messages = insert_context(context, qa.messages) if qa.messages else ()
    return QA(prepend_context(context, qa.question), qa.answers, messages=tuple(messages))


def _format_plain_text(qa: QA) -> str:
    return "\n".join([*(message["content"] for message in qa.prompt), qa.answers[0]])


def _sample_other_document(document: Document, candidates: Sequence[Document], rng: random.Random) -> Document | None:
    sampled = rng.sample(candidates, min(2, len(candidates)))
    return next((other for other in sampled if other.context != document.context), None)
