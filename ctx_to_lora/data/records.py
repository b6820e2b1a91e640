"""Documents and their QAs, as text."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ctx_to_lora.top_k import TopKLogprobs

Message = Mapping[str, Any]


@dataclass(frozen=True, slots=True)
class Tokenized:
    """A QA that was given as token ids. It is not retokenized, so that the teacher's rows stay aligned."""

    ids: np.ndarray  # [T]: the prompt, the answer and its stop token
    answer_start: int
    teacher: TopKLogprobs  # row j is the distribution of token answer_start + j


@dataclass(frozen=True, slots=True)
class QA:
    """A question with its answers, or a chat.

    Args:
        question: The question. For a chat, the last user message.
        answers: The first is the training target, and all are references for scoring. For a chat, the last answer.
        tokenized: The token ids and the teacher's log-probabilities, if the data has them.
        messages: All messages of a chat. If it is not empty, it is what is trained on.
        metadata: The other scalar columns of its row, which evaluation keeps.
    """

    question: str
    answers: tuple[str, ...]
    tokenized: Tokenized | None = field(default=None, compare=False, repr=False)
    messages: tuple[Message, ...] = field(default=(), hash=False)
    metadata: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)

    @property
    def history(self) -> list[dict[str, str]]:
        """The messages that precede the question. It is empty unless this is a chat."""
        user_indices = [index for index, message in enumerate(self.messages) if message["role"] == "user"]
        earlier = self.messages[: max(user_indices, default=0)]
        return [{"role": message["role"], "content": message["content"]} for message in earlier]

    @property
    def prompt(self) -> list[dict[str, str]]:
        """The messages that ask the question: `history`, and then `question` as the user's."""
        return [*self.history, {"role": "user", "content": self.question}]


@dataclass(frozen=True, slots=True)
class Document:
    """A document with its QAs.

    Args:
        context: The document's text. Empty for a chat that has no document.
        qas: The QAs about it.
        variation: A paraphrase of `context`.
        metadata: The other scalar columns of its row, which evaluation keeps.
    """

    context: str
    qas: tuple[QA, ...]
    variation: str | None = None
    metadata: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)

    @property
    def identity(self) -> str:
        """The key for detecting duplicates: the context, or the messages if there is none."""
        return self.context or json.dumps(self.qas[0].messages)


def merge_documents(documents: Iterable[Document]) -> list[Document]:
    """One document for each context, with the QAs of all its rows, in order of first appearance."""
    groups: dict[tuple[str, str | None], list[Document]] = {}
    for document in documents:
        groups.setdefault((document.identity, document.variation), []).append(document)
    return [
        Document(rows[0].context, tuple(qa for row in rows for qa in row.qas), rows[0].variation, rows[0].metadata)
        for rows in groups.values()
    ]
