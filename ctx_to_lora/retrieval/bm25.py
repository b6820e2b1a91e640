"""BM25 in one sorted array. With no vocabulary, it takes eight bytes for each term occurrence."""

from array import array
from collections.abc import Iterable

import numpy as np
from xxhash import xxh32_intdigest

_UNIT_BITS = 32
_UNIT_MASK = 2**_UNIT_BITS - 1


class Bm25Index:
    """Lucene's variant of BM25. A posting is a term's 32-bit hash, followed by the index of the unit that holds it."""

    def __init__(self, units: Iterable[list[str]], k1: float, b: float) -> None:
        """
        Args:
            units: The terms of each passage or sentence.
            k1: How slowly repeats of a term saturate.
            b: How strongly a unit's length is normalized, from 0 to 1.
        """
        postings = array("Q")
        lengths = array("i")
        for index, terms in enumerate(units):
            postings.extend([xxh32_intdigest(term.encode()) << _UNIT_BITS | index for term in terms])
            lengths.append(len(terms))
        self._postings = np.frombuffer(postings, np.uint64)
        self._postings.sort()
        self._saturation = k1 * (1 - b + b * np.array(lengths) / (np.mean(lengths) or 1))

    @property
    def nbytes(self) -> int:
        return self._postings.nbytes + self._saturation.nbytes

    def score_terms(self, terms: Iterable[str]) -> np.ndarray:
        """Return each unit's score. A repeated term counts once."""
        scores = np.zeros(len(self._saturation))
        keys = np.unique(np.array([xxh32_intdigest(term.encode()) << _UNIT_BITS for term in terms], np.uint64))
        starts = self._postings.searchsorted(keys)
        ends = self._postings.searchsorted(keys | _UNIT_MASK)
        for start, end in zip(starts[starts < ends], ends[starts < ends], strict=True):
            units, counts = np.unique(self._postings[start:end] & _UNIT_MASK, return_counts=True)
            idf = np.log1p((len(scores) - len(units) + 0.5) / (len(units) + 0.5))
            scores[units] += idf * counts / (counts + self._saturation[units])
        return scores
