"""Splitting a document into sentences and words, in any script and without a model."""

import random
import re

from ctx_to_lora.data.tokenization.chunks import cut_text

MIN_PASSAGE_BYTES = 30
PASSAGE_BYTES = 160  # the target length; the maximum is twice this

_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese put no spaces between words
# A blank line, or the end of a sentence. Abbreviations such as "U.S." and "St." do not match.
_BREAK = re.compile(
    r"\n[^\S\n]*\n|(?<=[\u3002\uff01\uff1f])"
    r"|(?:(?<=\w{3}[.!?\u061f\u0964])|(?<=[\d)\]\"\u201d%][.!?])|(?<=[.!?][\"\u201d)]))\s+(?=[^a-z\s])"
)
_CLAUSE_END = re.compile(r"(?<=[,;:\u060c]\s)|(?<=[\uff0c\uff1b])")
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
_NAME_OR_NUMBER = re.compile(r"(?<=[\s(\"\u201c])[A-Z][\w-]+(?: [A-Z][\w-]+)*(?![\w-])|(?<![\w.,])\d+(?:[.,]\d+)*\b")
_LONG_WORD = re.compile(rf"[{_UNSPACED}]{{2,4}}|[^\W{_UNSPACED}]{{5,}}")
_COMMON = frozenset(
    "about after also been before being between could does each from have into many much name other over some such "
    "than that their them there these they this those under were what when where which while whom whose will with "
    "would".split()
)


def count_bytes(text: str) -> int:
    """Return the UTF-8 length, which tracks the token count across scripts better than the character count."""
    return len(text.encode())


def split_passages(text: str) -> list[str]:
    """Return the sentences in order. Long ones are split between clauses, and fragments such as headings dropped."""
    parts = []
    for sentence in _BREAK.split(text):
        runs = [""]
        for clause in _CLAUSE_END.split(sentence):
            if (
                count_bytes(runs[-1] + clause) > PASSAGE_BYTES
                and min(count_bytes(runs[-1]), count_bytes(clause)) >= MIN_PASSAGE_BYTES
            ):
                runs.append("")
            runs[-1] += clause
        parts += [part for run in runs for part in cut_text(run, 2 * PASSAGE_BYTES, count_bytes)]
    return [part for part in parts if count_bytes(part) >= MIN_PASSAGE_BYTES] or parts


def choose_blank(passage: str, rng: random.Random) -> tuple[int, int] | None:
    """Choose a span for a cloze: a name or a number, or else a long word, that occurs only once in `passage`."""
    for pattern in (_NAME_OR_NUMBER, _LONG_WORD):
        spans = [found.span() for found in pattern.finditer(passage) if passage.count(found[0]) == 1]
        if spans := [(start, end) for start, end in spans if 2 * (end - start) < len(passage)]:
            return rng.choice(spans)
    return None


def split_words(text: str) -> tuple[str, ...]:
    """Return the words of `text`, case-folded and without punctuation."""
    return tuple(_WORD.findall(text.casefold()))


def is_grounded(question: str, text: str) -> bool:
    """Whether over half of the question's content words occur in `text`, compared by their first five characters."""
    question_stems = _extract_stems(question)
    return 2 * len(question_stems & _extract_stems(text)) > len(question_stems)


def _extract_stems(text: str) -> set[str]:
    return {
        word[:5] for word in split_words(text) if word not in _COMMON and (count_bytes(word) > 3 or not word.isascii())
    }
