"""Cutting training documents into a random number of chunks, so that a hypernetwork learns to combine chunks."""

import math
import random
import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ctx_to_lora.data.tokenization.chat import ChatFormat

MIN_CHUNK_TOKENS = 25
_WORD_START = re.compile(r"(?<=\s)\S")
_MAX_WORD_CHARACTERS = 16  # a longer word, or text with no spaces, is cut between any two characters


def encode_random_chunks(
    chat: ChatFormat, texts: Sequence[str], max_tokens: int | None, count_weights: Sequence[float]
) -> list[list[np.ndarray]]:
    """`chat.encode_documents`, with each text first cut into a number of equal parts that is seeded by the text.

    Args:
        chat: The format of documents.
        texts: The documents.
        max_tokens: The limit on a chunk's tokens.
        count_weights: Entry i is the relative probability of i + 1 chunks. A count is excluded if its chunks would
            exceed `max_tokens` or average fewer than `MIN_CHUNK_TOKENS`. If all are, the text is chunked as usual.
    """
    documents = chat.encode_documents(texts, max_tokens)
    if not count_weights:
        return documents
    for index, (text, chunks) in enumerate(zip(texts, documents, strict=True)):
        token_count = sum(len(chunk) - chat.header_length for chunk in chunks)
        counts = range(len(chunks), min(len(count_weights), max(1, token_count // MIN_CHUNK_TOKENS)) + 1)
        weights = [count_weights[count - 1] for count in counts]
        if any(weights) and (count := random.Random(text).choices(counts, weights)[0]) > len(chunks):
            parts = chat.encode_documents(_split_evenly(text.strip(), count), max_tokens)
            documents[index] = [chunk for part in parts for chunk in part]
    return documents


def _split_evenly(text: str, count: int) -> list[str]:
    targets = [math.ceil(len(text) * index / count) for index in range(1, count)]
    starts = (_WORD_START.search(text, target, target + _MAX_WORD_CHARACTERS) for target in targets)
    cuts = [start.start() if start else target for start, target in zip(starts, targets, strict=True)]
    return [part for start, end in pairwise([0, *sorted(cuts), len(text)]) if (part := text[start:end].strip())]
