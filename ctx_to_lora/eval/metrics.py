"""The scores of one answer, from 0 to 1. Each is the best over the gold answers."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

from ctx_to_lora.eval.normalization import normalize_answers, split_words

REFUSAL = "The document does not say."


def compute_exact_match(answer: str, golds: Sequence[str]) -> float:
    return float(any(given == expected for given, expected in normalize_answers(answer, golds)))


def compute_f1(answer: str, golds: Sequence[str]) -> float:
    """The F1 of the two bags of words. It is 1 if both are empty, as for the multiple-choice answer "A"."""
    return max(
        2 * (Counter(given) & Counter(expected)).total() / (len(given) + len(expected)) if given or expected else 1.0
        for given, expected in normalize_answers(answer, golds)
    )


def contains_answer(answer: str, golds: Sequence[str]) -> float:
    """Whether a gold answer's words occur consecutively in the answer, so a verbose answer is not penalized."""
    pairs = normalize_answers(answer, golds)
    return float(any(f" {' '.join(expected)} " in f" {' '.join(given)} " for given, expected in pairs))


def compute_rouge_l(answer: str, golds: Sequence[str]) -> float:
    """The F-measure of the longest common subsequence of stemmed words (Lin 2004)."""
    return _load_rouge_scorer().score_multi(golds, answer)["rougeL"].fmeasure


def is_refusal(answer: str) -> bool:
    """Whether `answer` equals `REFUSAL` after normalization."""
    return bool(compute_exact_match(answer, [REFUSAL]))


class _RougeTokenizer:
    """Equals rouge-score's tokenizer on ASCII text, and keeps the other letters, which that one discards."""

    def __init__(self) -> None:
        from rouge_score.tokenizers import DefaultTokenizer

        self._stem = DefaultTokenizer(use_stemmer=True).tokenize

    def tokenize(self, text: str) -> list[str]:
        return [token for word in split_words(text) for token in (self._stem(word) if word.isascii() else [word])]


@cache
def _load_rouge_scorer() -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer(["rougeL"], tokenizer=_RougeTokenizer())


METRICS = {
    "exact_match": compute_exact_match,
    "f1": compute_f1,
    "rouge_l": compute_rouge_l,
    "contains": contains_answer,
}
