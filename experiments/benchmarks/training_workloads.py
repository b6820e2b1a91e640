"""Models and packs for the training benchmarks. Random token ids cost the same as real ones."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Gemma2Config

from ctx_to_lora.data import IGNORE, Pack
from ctx_to_lora.data.ragged import compute_offsets
from ctx_to_lora.hypernet import checkpoint
from ctx_to_lora.hypernet.config import PointerConfig
from ctx_to_lora.model.base import Base
from ctx_to_lora.train.config import TrainConfig
from ctx_to_lora.train.pointer_objective import PointerObjective

HEADER_TOKENS = 4
# The tokens that a model's template puts before a question, and between it and the answer.
TEMPLATE_TOKENS = {"llama": (24, 6), "gemma2": (4, 5)}
STOP_ID = 1
FIRST_WORD_ID = 32
REFUSAL_IDS = np.arange(25, FIRST_WORD_ID)
# The shape of the default recipe's data: documents of SQuAD paragraphs.
PARAGRAPH_COUNTS = {1: 0.3, 2: 0.2, 4: 0.22, 8: 0.16, 16: 0.12}
PARAGRAPH_TOKENS = 165
QAS_PER_PARAGRAPH = 5
QUESTION_TOKENS = 14
SPAN_TOKENS = 5
REFUSAL_PERIOD = 16  # one answer in this many is a refusal
ABSTRACTIVE_PERIOD = 40  # and one in this many is not a span of its document
# The parts of a chat format that the objective uses. Each token is a separate word.
MOCK_CHAT: Any = SimpleNamespace(
    stop_ids=[STOP_ID], encoder=SimpleNamespace(reference=SimpleNamespace(id_to_token="\u2581{}".format))
)


def build_random_gemma(device: str, dtype: torch.dtype, attention: str = "auto", **changes: Any) -> Base:
    """Gemma-2-2B, which is what `Gemma2Config` describes by default, with random weights."""
    torch.manual_seed(0)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(Gemma2Config(**changes), dtype=dtype, attn_implementation="eager")
    return Base(model, "random Gemma-2", attention)


def create_objective(base: Base, config: PointerConfig, pack: Pack, chat: Any = MOCK_CHAT) -> PointerObjective:
    """Calibrated on `pack`, with random offsets on its weights so that every one of them has a gradient."""
    torch.manual_seed(0)
    hypernet: Any = checkpoint.build(config, base)
    objective = PointerObjective(hypernet, TrainConfig(cache_gb=0, compile=False), chat)
    objective.start([pack])
    for weight in hypernet.parameters():
        weight.data += 0.002 * torch.randn_like(weight)
    return objective.train()


def copy_objective(objective: PointerObjective, base: Base, **options: Any) -> PointerObjective:
    """The same hypernetwork on `base`, with no activation cache by default. `options` are fields of `TrainConfig`."""
    hypernet: Any = checkpoint.build(objective.hypernet.config, base)
    copied = PointerObjective(hypernet, TrainConfig(**{"cache_gb": 0, **options}), objective.chat)
    copied.load_state_dict(objective.state_dict())
    return copied.train()


def build_recipe_pack(base: Base, context_tokens: int, seed: int) -> Pack:
    """A pack shaped like the default recipe's data, with about `context_tokens` tokens of documents."""
    rng = np.random.default_rng(seed)
    before, between = TEMPLATE_TOKENS[base.config.model_type]

    def sample_length(mean: float, spread: float) -> int:
        return max(1, round(rng.lognormal(np.log(mean) - spread**2 / 2, spread)))

    def sample_words(count: int) -> np.ndarray:
        return rng.integers(FIRST_WORD_ID, base.config.vocab_size, count)

    documents: list[np.ndarray] = []
    qas: list[tuple[int, np.ndarray, np.ndarray]] = []
    remaining_count = max(1, round(context_tokens / PARAGRAPH_TOKENS))
    while remaining_count:
        paragraph_count = min(remaining_count, rng.choice(list(PARAGRAPH_COUNTS), p=list(PARAGRAPH_COUNTS.values())))
        remaining_count -= paragraph_count
        text = sample_words(sum(sample_length(PARAGRAPH_TOKENS, 0.35) for _ in range(paragraph_count)))
        for start in rng.integers(len(text), size=QAS_PER_PARAGRAPH * paragraph_count):
            answer = text[start : start + sample_length(SPAN_TOKENS, 0.7)]
            if len(qas) % REFUSAL_PERIOD == 1:
                answer = REFUSAL_IDS
            elif len(qas) % ABSTRACTIVE_PERIOD == 2:
                answer = sample_words(SPAN_TOKENS)
            question = sample_words(sample_length(QUESTION_TOKENS, 0.3))
            qas.append((len(documents), np.r_[np.arange(before), question, np.arange(between)], np.r_[answer, STOP_ID]))
        documents.append(text)
    return build_pack(documents, qas)


def split_chunks(text: np.ndarray, max_chunk_tokens: int = PointerConfig.max_chunk_tokens) -> list[np.ndarray]:
    """The fewest chunks of about equal length, each with a header."""
    chunk_count = -(-len(text) // (max_chunk_tokens - HEADER_TOKENS))
    return [np.r_[np.arange(HEADER_TOKENS), part] for part in np.array_split(text, chunk_count)]


def build_pack(texts: Sequence[np.ndarray], qas: Sequence[tuple[int, np.ndarray, np.ndarray]]) -> Pack:
    """Each of `qas` is an index into `texts`, a prompt and an answer."""
    lengths = [len(prompt) + len(answer) for _, prompt, answer in qas]
    documents = [split_chunks(text) for text in texts]
    chunks = [chunk for document in documents for chunk in document]
    context_positions = np.concatenate([np.arange(len(chunk)) for chunk in chunks])
    return Pack(
        input_ids=np.concatenate([np.r_[prompt, answer] for _, prompt, answer in qas]),
        labels=np.concatenate([np.r_[np.full(len(prompt), IGNORE), answer] for _, prompt, answer in qas]),
        position_ids=np.concatenate([np.arange(length) for length in lengths]),
        cu_seqlens=compute_offsets(lengths).astype(np.int32),
        qa_document=np.array([document for document, _, _ in qas]),
        context_ids=np.concatenate(chunks),
        context_mask=context_positions >= HEADER_TOKENS,
        context_position_ids=context_positions,
        context_cu_seqlens=compute_offsets([len(chunk) for chunk in chunks]).astype(np.int32),
        chunk_document=np.arange(len(documents)).repeat([len(document) for document in documents]),
    )
