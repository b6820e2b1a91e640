"""The chunks of a document that best match a question, by BM25."""

from collections.abc import Sequence

import numpy as np

from ctx_to_lora.eval.normalization import normalize_multilingual
from ctx_to_lora.retrieval.bm25 import Bm25Index


def retrieve_chunks(chunks: Sequence[str], questions: Sequence[str], count: int) -> list[str]:
    """For each question, its `count` best chunks in the document's own order. Each repeat of a word counts."""
    index = Bm25Index(map(normalize_multilingual, chunks), k1=1.5, b=0.75)
    texts = []
    for question in questions:
        scores = sum((index.score_terms([word]) for word in normalize_multilingual(question)), np.zeros(len(chunks)))
        best = np.argsort(-scores, kind="stable")[:count]
        texts.append("\n\n".join(chunks[position] for position in sorted(best)))
    return texts
