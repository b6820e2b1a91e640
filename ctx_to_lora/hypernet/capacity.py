"""The capacity metadata of a checkpoint: how much text one of its adapters can store."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ctx_to_lora.errors import require


class F1Measurement(NamedTuple):
    tokens: int  # the mean length of the documents
    f1: float  # from 0 to 100, with one adapter for each whole document


@dataclass(frozen=True)
class Capacity:
    """The optional fields `passage_tokens` and `f1_by_length` of checkpoint.json."""

    passage_tokens: int | None = None  # the token budget of the retrieved passages in one adapter
    f1_by_length: tuple[F1Measurement, ...] = ()  # in order of length

    @classmethod
    def from_json(cls, stored: Mapping[str, Any], path: object) -> "Capacity":
        """Read the two fields of `stored`. `path` names the file in error messages."""
        passage_tokens = stored.get("passage_tokens")
        require(
            passage_tokens is None or (type(passage_tokens) is int and passage_tokens > 0),
            f"passage_tokens in {path} is {passage_tokens!r}; it must be a positive integer.",
        )
        points = stored.get("f1_by_length") or []
        require(
            isinstance(points, list) and all(map(_is_measurement, points)),
            f'f1_by_length in {path} must be a list of {{"tokens": a positive number, "f1": a number from 0 to 100}}.',
        )
        measurements = (F1Measurement(math.ceil(point["tokens"]), point["f1"]) for point in points)
        return cls(passage_tokens, tuple(sorted(measurements)))

    def to_json(self) -> dict[str, Any]:
        """Return the fields that are set."""
        fields = {"passage_tokens": self.passage_tokens, "f1_by_length": [each._asdict() for each in self.f1_by_length]}
        return {name: value for name, value in fields.items() if value}

    def describe_f1(self, token_count: int) -> str | None:
        """Return a sentence on the F1 for a document of `token_count` tokens, or None if none was measured.

        Between two measured lengths, it interpolates on the logarithm of the length. It never extrapolates.
        """
        if not self.f1_by_length:
            return None
        lengths, scores = zip(*self.f1_by_length, strict=True)
        f1 = np.interp(np.log(max(token_count, 1)), np.log(lengths), scores)
        if token_count < lengths[0]:
            result = f"{f1:.0f} at {lengths[0]:,} tokens, the shortest length measured"
        elif token_count > lengths[-1]:
            result = f"{f1:.0f} at {lengths[-1]:,} tokens, the longest length measured"
        else:
            result = f"about {f1:.0f} at that length, and {scores[0]:.0f} at {lengths[0]:,} tokens"
        return f"The text has {token_count:,} tokens. With one adapter, this checkpoint's F1 is {result}."


def _is_measurement(point: Any) -> bool:
    if not isinstance(point, dict) or not all(type(point.get(key)) in (int, float) for key in F1Measurement._fields):
        return False
    return 0 < point["tokens"] < math.inf and 0 <= point["f1"] <= 100
