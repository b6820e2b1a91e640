"""Splitting a long text at paragraph, line, sentence, clause or word boundaries."""

import re
from collections.abc import Callable

from ctx_to_lora.errors import require

# Best first: paragraph, line, sentence, clause, word. The escapes are the Chinese, Arabic and Hindi marks.
_BOUNDARIES = [
    re.compile(pattern)
    for pattern in (
        r"\n[^\S\n]*\n",
        r"\n",
        r"[.!?\u061f\u0964][\"'\u201d\u2019)]?\s|[\u3002\uff01\uff1f][\u201d\u300d]?",
        r"[,;:\u060c]\s|[\uff0c\uff1b\u3001]",
        r"\s",
    )
]
_TEXT = re.compile(r"\S")


def cut_text(
    text: str, max_tokens: int, count_tokens: Callable[[str], int], token_count: int | None = None
) -> list[str]:
    """Stripped chunks of at most `max_tokens` each. Only the whitespace between them is lost.

    Each ends at the best boundary in the second half of the text that would fit. `token_count` is that of the
    whole text, if it is already known.
    """
    max_width = max(1, len(text) * max_tokens // max(1, token_count or count_tokens(text)))
    chunks = []
    end = 0
    while found := _TEXT.search(text, end):
        start = found.start()
        width = max_width
        while True:
            end = _find_boundary(text, start, width)
            chunk = text[start:end].rstrip()
            tokens = count_tokens(chunk)
            if tokens <= max_tokens:
                break
            require(len(chunk) > 1, f"{chunk!r} alone needs {tokens} tokens. Raise the limit on a chunk's tokens.")
            width = max(1, len(chunk) * max_tokens // tokens)
        chunks.append(chunk)
    return chunks


def _find_boundary(text: str, start: int, width: int) -> int:
    if start + width >= len(text):
        return len(text)
    for pattern in _BOUNDARIES:
        if ends := [match.end() for match in pattern.finditer(text, start + width // 2, start + width)]:
            return ends[-1]
    return start + width
