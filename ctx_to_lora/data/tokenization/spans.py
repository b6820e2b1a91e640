"""Locating answers in their documents, token by token."""

import string
from collections.abc import Iterator

import numpy as np

from ctx_to_lora.data.tokenization.chat import ChatFormat

# How byte-level and SentencePiece vocabularies write whitespace.
_WHITESPACE = str.maketrans("\u0120\u2581\u010a", "  \n")
_WORD_CHARACTERS = frozenset(string.ascii_letters + string.digits)


class SpanFinder:
    """Finds the tokens of one document that decode to an answer.

    An answer and its occurrence often differ in their tokens: " Hamlet" is one, and `"Hamlet"` has "Ham" and "let".
    """

    def __init__(self, document_ids: np.ndarray, chat: ChatFormat) -> None:
        self.document_ids = document_ids
        self._id_to_token = chat.encoder.reference.id_to_token
        pieces = self._get_pieces(document_ids)
        self._text = "".join(pieces).translate(_WHITESPACE)
        self._token_ends = np.cumsum([len(piece) for piece in pieces])

    def find_spans(self, answer_ids: np.ndarray) -> np.ndarray:
        """[occurrences, length]: indexes of the tokens that cover the answer, or no rows if the document lacks it.

        All rows hold the same ids: those of the first occurrence that needs the fewest extra characters.
        """
        answer = self._detokenize(answer_ids)
        bounds = list(self._find_whole_words(answer)) if answer else []
        if not bounds:
            return np.empty((0, len(answer_ids)), np.int64)
        token_bounds = self._token_ends.searchsorted([(start, end - 1) for start, end in bounds], "right")
        spans = [np.arange(first, last + 1) for first, last in token_bounds]
        best = min(spans, key=lambda span: len(self._detokenize(self.document_ids[span])))
        return np.stack([span for span in spans if np.array_equal(self.document_ids[span], self.document_ids[best])])

    def _find_whole_words(self, answer: str) -> Iterator[tuple[int, int]]:
        start = -1
        while (start := self._text.find(answer, start + 1)) >= 0:
            end = start + len(answer)
            if _WORD_CHARACTERS.isdisjoint(self._text[start - 1 : start] + self._text[end : end + 1]):
                yield start, end

    def _detokenize(self, ids: np.ndarray) -> str:
        return "".join(self._get_pieces(ids)).translate(_WHITESPACE).strip()

    def _get_pieces(self, ids: np.ndarray) -> list[str]:
        return [self._id_to_token(token_id) or "" for token_id in ids.tolist()]
