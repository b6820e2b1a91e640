"""Needle recall at any document length. The haystack is encoded once, and its `Memory` is reused for every needle."""

import random
from collections.abc import Sequence

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from ctx_to_lora.context_model import ContextModel
from ctx_to_lora.data.synthetic import needles
from ctx_to_lora.data.tokenization.chunks import cut_text
from ctx_to_lora.errors import require
from ctx_to_lora.eval.metrics import compute_exact_match

NEEDLE_TOKENS = 24  # reserved in each chunk for the needle
DEPTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
READ_CHUNKS = 32


def needle_recall(
    model: ContextModel, filler: str, lengths: Sequence[int], *, per_depth: int = 20, split: str = "test"
) -> pd.DataFrame:
    """Insert a needle sentence into filler text at five depths, and test whether the adapter recalls its value.

    Args:
        model: The base model and the hypernetwork.
        filler: The haystack text. It needs at least `max(lengths)` tokens.
        lengths: The haystack lengths to test, in tokens from the start of `filler`.
        per_depth: The number of needles at each length and depth, each tested separately.
        split: The split that needles are generated from. It also seeds the generator.

    Returns:
        One row per needle. `found` is 1 if the adapter gave the value exactly, and `found_without` if the adapter of
            the haystack alone did.
    """

    def count_tokens(text: str) -> int:
        return len(model.context_chat.encoder.encode([text]).values)

    capacity = model.hypernet.config.max_chunk_tokens - model.context_chat.header_length - NEEDLE_TOKENS
    chunks = cut_text(filler, capacity, count_tokens)
    ends = model.context_chat.encoder.encode(chunks).lengths.cumsum()
    require(max(lengths) <= ends[-1], f"The filler has {ends[-1]:,} tokens, and {max(lengths):,} are needed. Add text.")
    rng = random.Random(split)
    rows = []
    haystack = None
    read_count = 0
    with tqdm(total=max(lengths), desc="Hiding needles", unit="token") as bar:
        for length in sorted(lengths):
            size = int(np.searchsorted(ends, length)) + 1
            for first in range(read_count, size, READ_CHUNKS):
                last = min(first + READ_CHUNKS, size)
                for memory in model.read(chunks[first:last]):
                    haystack = memory if haystack is None else haystack + memory
                bar.update(min(int(ends[last - 1]), bar.total) - bar.n)
            assert haystack
            read_count = size
            for depth in DEPTHS:
                index, fraction = divmod(min(depth * size, size - 1e-6), 1)
                chunk = chunks[int(index)]
                batch = [needles.generate_needle(rng, split) for _ in range(per_depth)]
                other_chunks = haystack - model.read(chunk)
                memories = model.read([needles.insert_sentence(chunk, needle.statement, fraction) for needle in batch])
                questions = [needle.qa.question for needle in batch]
                answers = model.generate(
                    questions, [model.solve(other_chunks + each) for each in memories], max_new_tokens=8
                )
                controls = model.generate(questions, model.solve(haystack), max_new_tokens=8)
                for needle, answer, control in zip(batch, answers, controls, strict=True):
                    found, found_without = (compute_exact_match(text, needle.qa.answers) for text in (answer, control))
                    rows.append((length, depth, needle.qa.answers[0], answer, found, found_without))
    return pd.DataFrame(rows, columns=["tokens", "depth", "value", "answer", "found", "found_without"])
