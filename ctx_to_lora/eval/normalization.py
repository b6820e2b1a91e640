"""From answers to comparable words: SQuAD's official rules for English, and MLQA's for other scripts."""

import re
import string
import unicodedata
from collections.abc import Sequence

import regex

from ctx_to_lora.retrieval.splitting import UNSPACED_SCRIPTS

_CHARACTER_WORD = regex.compile(rf"[{UNSPACED_SCRIPTS}]\p{{M}}*")
_WORD = regex.compile(r"[\p{L}\p{M}\p{N}]+")
_LATIN_LETTER = regex.compile(r"\p{Latin}")
_PUNCTUATION = regex.compile(r"\p{P}")
# Guillemets, inverted marks, low quotes, the Greek question mark, and the marks of later Unicode blocks.
_NON_ENGLISH_PUNCTUATION = regex.compile(
    r"[\xa1\xab\xbb\xbf\u201a\u201e\u2039\u203a]|(?![\x00-\xff\u2000-\u2bff])\p{P}"
)
_ARABIC_ARTICLE = re.compile(r"\b\u0627\u0644(?=\w\w)")
_ENGLISH_ARTICLE = re.compile(r"\b(a|an|the)\b")
REMOVE_ASCII_PUNCTUATION = str.maketrans("", "", string.punctuation)


def normalize_english(text: str) -> list[str]:
    """Return the words of `text` in lower case, without ASCII punctuation or articles (Rajpurkar et al. 2016)."""
    return _ENGLISH_ARTICLE.sub(" ", text.lower().translate(REMOVE_ASCII_PUNCTUATION)).split()


def normalize_multilingual(text: str) -> list[str]:
    """Also remove Unicode punctuation and the Arabic article, and split unspaced scripts (Lewis et al. 2020)."""
    text = _PUNCTUATION.sub("", unicodedata.normalize("NFKC", text).casefold())
    return normalize_english(_separate_characters(_ARABIC_ARTICLE.sub("", text)))


def normalize_answers(answer: str, golds: Sequence[str]) -> list[tuple[list[str], list[str]]]:
    """Return the words of `answer` and of each gold answer. A pair gets the English rules if both may be English."""
    normalizers = (
        normalize_english if _may_be_english(answer) and _may_be_english(gold) else normalize_multilingual
        for gold in golds
    )
    return [(normalize(answer), normalize(gold)) for normalize, gold in zip(normalizers, golds, strict=True)]


def split_words(text: str) -> list[str]:
    """Return the runs of letters and digits in lower case. Each character of an unspaced script is one word."""
    return _WORD.findall(_separate_characters(unicodedata.normalize("NFKC", text).casefold()))


def _separate_characters(text: str) -> str:
    return _CHARACTER_WORD.sub(r" \g<0> ", text)


def _may_be_english(text: str) -> bool:
    """English may quote other scripts, so the test is whether at least half of the words are in Latin letters."""
    if text.isascii():
        return True
    words = [word for word in split_words(text) if not word.isnumeric()]
    latin_count = sum(bool(_LATIN_LETTER.search(word)) for word in words)
    return 2 * latin_count >= len(words) and not _NON_ENGLISH_PUNCTUATION.search(text)
