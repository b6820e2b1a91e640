"""The interface that self-generation needs from a local or remote model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

UNFINISHED = "unfinished answer"
TOO_LONG = "too long for the model"


class Request(NamedTuple):
    messages: list[dict[str, str]]
    seed: int


class Scores(NamedTuple):
    """An answer's T tokens in the teacher's tokenization. Row j is its top-k for token j, in descending order."""

    tokens: list[int]
    ids: np.ndarray  # [T, k]
    logprobs: np.ndarray  # [T, k], at temperature one and not renormalised


@dataclass(frozen=True)
class CompletionOutput:
    text: str
    problem: str | None = None  # why the answer is incomplete, if it is
    scores: Scores | None = None
    scored_by_base: bool = False  # the server returned no usable log-probabilities, so the base computed them


class Backend(Protocol):
    def complete(
        self, groups: Sequence[Sequence[Request]], max_tokens: int, temperature: float, top_k: int = 0
    ) -> list[list[CompletionOutput]]:
        """Return a completion per request, with scores if `top_k` > 0. The requests of a group share a prefix."""
        ...
