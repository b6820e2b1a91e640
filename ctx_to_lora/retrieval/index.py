"""`PassageIndex`: a document split into passages, and the selection of those that match a prompt."""

import sys
import uuid
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ctx_to_lora.errors import require
from ctx_to_lora.retrieval.ranking import PassageRanker
from ctx_to_lora.retrieval.splitting import Passage, TokenCounter, split_passages

DEFAULT_PASSAGE_TOKENS = 256  # about one paragraph
MIN_BUDGET_TOKENS = 16
MAX_PASSAGE_TOKENS = 320  # a larger budget holds more passages, not longer ones
MIN_PROBABILITY_RATIO = 0.25  # relative to the best passage; a less probable one adds more interference than value
MAX_CHAT_TURNS = 4


class PassageIndex:
    """A searchable document, created by `ContextModel.build_index`. `ContextModel.generate` takes it as `adapter`.

    Args:
        text: The document.
        passage_tokens: The token budget of the passages that are merged into one adapter.
        count_tokens: Returns the number of tokens in a string.

    Attributes:
        passages: The passages, in document order.
        passage_tokens: The token budget, as given.
    """

    def __init__(self, text: str, passage_tokens: int, count_tokens: TokenCounter) -> None:
        validate_passage_tokens(passage_tokens)
        self.cache_key: Hashable = uuid.uuid4()  # a cache keyed by the index itself would keep its text in memory
        self.passage_tokens = passage_tokens
        token_count = count_tokens(text)
        if token_count <= passage_tokens:
            self.passages = [Passage(text, token_count)]
        else:
            self.passages = split_passages(text, min(passage_tokens, MAX_PASSAGE_TOKENS), count_tokens)
        self._ranker = PassageRanker(self.passages) if len(self.passages) > 1 else None

    @cached_property
    def nbytes(self) -> int:
        """The approximate size of the passages and their inverted index."""
        return sum(sys.getsizeof(passage.text) for passage in self.passages) + (
            self._ranker.nbytes if self._ranker else 0
        )

    def __repr__(self) -> str:
        return f"PassageIndex(passages={len(self.passages)}, passage_tokens={self.passage_tokens})"

    def select_passages(self, prompt: str | Sequence[Mapping[str, str]]) -> tuple[int, ...]:
        """Return the indices, in document order, of the passages that best match `prompt` and fit the budget.

        If no word of the prompt is in the document, these are its opening passages.

        Args:
            prompt: A question, or a list of chat messages, whose earlier turns help to resolve a follow-up.
        """
        if self._ranker is None:
            return (0,)
        probabilities = self._ranker.compute_probabilities(_extract_turns(prompt)[-MAX_CHAT_TURNS:])
        best, *others = np.argsort(-probabilities, kind="stable").tolist()
        selected = [best]
        token_count = self.passages[best].token_count
        for index in others:
            token_count += self.passages[index].token_count
            if token_count > self.passage_tokens or probabilities[index] < MIN_PROBABILITY_RATIO * probabilities[best]:
                break
            selected.append(index)
        return tuple(sorted(selected))


@dataclass(frozen=True)
class Selection:
    """Selected passages of one document: a hashable reference to the adapter that is built from them."""

    index: PassageIndex
    passage_indices: tuple[int, ...]


def validate_passage_tokens(passage_tokens: object) -> None:
    require(
        isinstance(passage_tokens, int) and passage_tokens >= MIN_BUDGET_TOKENS,
        f"passage_tokens is {passage_tokens!r}; it must be an integer of at least {MIN_BUDGET_TOKENS}.",
    )


def _extract_turns(prompt: str | Sequence[Mapping[str, str]]) -> list[str]:
    """Return each user message joined with the assistant's reply to it. System messages are left out."""
    if isinstance(prompt, str):
        return [prompt]
    turns: list[str] = []
    for message in prompt:
        if message["role"] == "user":
            turns.append(message["content"])
        elif message["role"] == "assistant" and turns:
            turns[-1] += "\n" + message["content"]
    return turns
