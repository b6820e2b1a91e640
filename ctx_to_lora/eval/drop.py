"""DROP's official exact match and F1 (Dua et al. 2019), for answers that are written as one string."""

import re
from collections.abc import Sequence

import numpy as np

from ctx_to_lora.data.readers.columns import SPAN_SEPARATOR
from ctx_to_lora.eval.normalization import REMOVE_ASCII_PUNCTUATION, normalize_english

_LIST_COMMA = re.compile(r"(?:(?<!\d)|(?<=\d{3})),\s+|,\s+(?!\d{4}\b)")  # not that of "April 3, 1988" or of "1,000"


def score_drop(answer: str, golds: Sequence[str]) -> tuple[float, float]:
    """Return the exact match and the F1, each the best over `golds`.

    A gold answer's spans are separated by semicolons. If it has several, `answer` is split at its semicolons, or
    at its commas if it has none. Otherwise `answer` is one span.
    """
    answer_spans = answer.split(SPAN_SEPARATOR) if SPAN_SEPARATOR in answer else _LIST_COMMA.split(answer)
    gold_spans = (gold.split(SPAN_SEPARATOR) for gold in golds)
    scores = [score_spans(answer_spans if len(expected) > 1 else [answer], expected) for expected in gold_spans]
    return max(exact for exact, _ in scores), max(f1 for _, f1 in scores)


def score_spans(predicted: Sequence[str], expected: Sequence[str]) -> tuple[float, float]:
    """Return the exact match of two lists of spans, and their mean F1 under the best one-to-one alignment."""
    from scipy.optimize import linear_sum_assignment

    predicted_words = [_normalize_span(span) for span in predicted]
    expected_words = [_normalize_span(span) for span in expected]
    is_exact = set(predicted_words) == set(expected_words) and len(predicted) == len(expected)
    f1s = np.array([[_score_bags(set(given), set(gold)) for given in predicted_words] for gold in expected_words])
    total = f1s[linear_sum_assignment(f1s, maximize=True)].sum()
    return float(is_exact), float(np.round(total / max(f1s.shape), 2))


def _score_bags(predicted: set[str], expected: set[str]) -> float:
    """The F1 of two sets of words. It is zero if `expected` has numbers and `predicted` has none of them."""
    numbers = set(filter(_is_number, expected))
    if numbers and not numbers & predicted:
        return 0.0
    if not (shared_count := len(predicted & expected)):
        return float(predicted == expected)
    # Another order of operations would round some scores, such as 0.375, differently from the official script.
    precision = shared_count / len(predicted)
    recall = shared_count / len(expected)
    return 2 * precision * recall / (precision + recall)


def _normalize_span(span: str) -> tuple[str, ...]:
    """Apply SQuAD's normalization, except that a hyphen separates words and numbers are compared by value."""
    words = []
    for token in re.split("[ -]", span):
        if not _is_number(token):
            token = token.translate(REMOVE_ASCII_PUNCTUATION)
        words += [str(float(token))] if _is_number(token) else normalize_english(token)
    return tuple(words)


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
