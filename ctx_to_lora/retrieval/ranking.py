"""The probability that each passage answers a question, from three BM25 scores.

The scores are for character 4-grams of the passage, word stems of its best sentence, and pairs of adjacent stems.
Their weights are a softmax regression's, fitted on training articles by `experiments/studies/retrieval_accuracy.py`.
"""

import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np
import regex
import Stemmer
from tqdm.auto import tqdm

from ctx_to_lora.retrieval.bm25 import Bm25Index
from ctx_to_lora.retrieval.splitting import UNSPACED_SCRIPTS, Passage

FEATURE_WEIGHTS = {"character_ngrams": 0.3, "best_sentence": 0.67, "stem_pairs": 0.53, "is_first_passage": 0.54}
NGRAM_LENGTH = 4
FOLLOW_UP_PROBABILITY = 0.4  # the prior probability that a turn of a chat is about the previous turn's passage

_ACCENT = regex.compile(r"[\u0300-\u036f\u064b-\u0655]")
_WORD = regex.compile(rf"[{UNSPACED_SCRIPTS}]\p{{M}}*|[[\p{{L}}\p{{N}}\p{{M}}]--[{UNSPACED_SCRIPTS}]]+", regex.V1)
_SENTENCE_BREAK = regex.compile(
    r"\n|(?<=[\u3002\uff01\uff1f])|(?<=(?:\w{3}|[\d)\"\u201d%])[.!?\u061f\u0964][\"\u201d)]?)\s+(?=[^\p{Ll}\s])"
)
_STOP_WORDS = frozenset(
    "a about after all also an and any are as at be been being but by can could did do document does for from had has "
    "have he her him his how i if in into is it its many me much my of on or our please s she should so some summarise "
    "summarize tell than that the their them then there these they this those to us was we were what when where which "
    "who whom whose why will with would you your".split()
)


class PassageRanker:
    """An inverted index of one document's passages."""

    def __init__(self, passages: Sequence[Passage]) -> None:
        sentence_counts = [0]

        def iterate_texts(description: str) -> Iterator[str]:
            return (f"{passage.parent_headings}\n{passage.text}" for passage in _show_progress(passages, description))

        def iterate_sentences() -> Iterator[str]:
            for passage in _show_progress(passages, "sentences"):
                sentences = _SENTENCE_BREAK.split(passage.text)
                sentence_counts.append(len(sentences))
                yield from sentences

        self._ngrams = Bm25Index(map(_extract_ngrams, iterate_texts("n-grams")), k1=0.9, b=0.6)
        self._stem_pairs = Bm25Index(map(_extract_stem_pairs, iterate_texts("word pairs")), k1=0.9, b=0.6)
        self._sentences = Bm25Index(map(_extract_stems, iterate_sentences()), k1=0.5, b=0.3)
        self._sentence_offsets = np.cumsum(sentence_counts[:-1])

    @property
    def nbytes(self) -> int:
        return self._ngrams.nbytes + self._stem_pairs.nbytes + self._sentences.nbytes

    def compute_features(self, query: str) -> np.ndarray:
        """Return the scores [passages, features] of `query`, in the order of `FEATURE_WEIGHTS`."""
        best_sentence = np.maximum.reduceat(self._sentences.score_terms(_extract_stems(query)), self._sentence_offsets)
        columns = [
            self._ngrams.score_terms(_extract_ngrams(query)),
            best_sentence,
            self._stem_pairs.score_terms(_extract_stem_pairs(query)),
            np.arange(len(best_sentence)) == 0,
        ]
        return np.stack(columns, axis=1, dtype=np.float64)

    def compute_probabilities(self, turns: Sequence[str]) -> np.ndarray:
        """Return the probability that each passage answers the last of `turns`.

        This is the forward algorithm of a hidden Markov model whose state is the passage under discussion. A follow-up
        with no distinctive word stays on the previous turn's passage, and a question on another topic leaves it.
        """
        passage_count = len(self._sentence_offsets)
        probabilities = np.full(passage_count, 1 / passage_count)
        for turn in turns:
            prior = FOLLOW_UP_PROBABILITY * probabilities + (1 - FOLLOW_UP_PROBABILITY) / passage_count
            logits = self.compute_features(turn) @ list(FEATURE_WEIGHTS.values())
            probabilities = prior * np.exp(logits - logits.max())
            probabilities /= probabilities.sum()
        return probabilities


def _show_progress(passages: Sequence[Passage], description: str) -> Iterable[Passage]:
    return tqdm(passages, desc=f"Indexing {description}", unit="passage", delay=3, leave=False)


def _extract_words(text: str) -> list[str]:
    """Return words without case or accents. In a script that has no spaces, each character is a word."""
    return _WORD.findall(_ACCENT.sub("", unicodedata.normalize("NFKD", text).casefold()))


def _stem_words(words: list[str]) -> list[str]:
    return Stemmer.Stemmer("english", 0).stemWords(words)  # an instance is not thread-safe, and is cheap to make


def _extract_stems(text: str) -> list[str]:
    return _stem_words([word for word in _extract_words(text) if word not in _STOP_WORDS])


def _extract_stem_pairs(text: str) -> list[str]:
    words = _extract_words(text)
    pairs = zip(pairwise(words), pairwise(_stem_words(words)), strict=True)
    return [" ".join(stems) for word_pair, stems in pairs if not _STOP_WORDS.issuperset(word_pair)]


def _extract_ngrams(text: str) -> list[str]:
    """Character n-grams match misspellings, compounds, and the inflections of languages other than English."""
    words = (f" {word} " for word in _extract_words(text) if word not in _STOP_WORDS)
    return [
        word[start : start + NGRAM_LENGTH] for word in words for start in range(max(1, len(word) - NGRAM_LENGTH + 1))
    ]
