"""Rows of token ids with a teacher's log-probabilities: Doc-to-LoRA's layout, which `selfgen` shards also use."""

from collections.abc import Mapping
from typing import Any
from unicodedata import normalize

import numpy as np

from ctx_to_lora.data.records import QA, Tokenized
from ctx_to_lora.data.tokenization.chat import ChatFormat
from ctx_to_lora.errors import CtxToLoraError, require
from ctx_to_lora.top_k import TopKLogprobs

_WITHOUT_KL = "or turn data.use_kl_loss off to train on the text"


def decode_context(row: dict[str, Any], chat: ChatFormat) -> str:
    return _decode_user_turn(_parse_ids(row["ctx_ids"], chat), chat)


def decode_qas(row: dict[str, Any], chat: ChatFormat) -> list[QA]:
    return [
        QA(_decode_user_turn(ids[:start], chat), (chat.decode(ids[start:]),))
        for ids, start in _read_sequences(row, chat)
    ]


def read_tokenized_qas(row: dict[str, Any], chat: ChatFormat) -> list[Tokenized]:
    require(
        "logprobs_vals" in row and "logprobs_indices" in row,
        "data.use_kl_loss needs a teacher's logprobs_vals and logprobs_indices, and this row has none. "
        f"Make them with `ctx-to-lora selfgen`, {_WITHOUT_KL}.",
    )
    sequences = _read_sequences(row, chat)
    tops, values = (_read_per_qa_column(row, name, len(sequences)) for name in ("logprobs_indices", "logprobs_vals"))
    qas = []
    for (ids, start), top, value in zip(sequences, tops, values, strict=True):
        teacher = TopKLogprobs(_parse_ids(top, chat, dimensions=2), _parse_logprobs(value))
        require(
            teacher.ids.shape == teacher.logprobs.shape and len(teacher.ids) == len(ids) - start,
            f"An answer has {len(ids) - start} tokens, logprobs_indices of shape {teacher.ids.shape} and "
            f"logprobs_vals of shape {teacher.logprobs.shape}. Give both one row for each token.",
        )
        qas.append(Tokenized(ids, start, teacher))
    return qas


def require_same_tokenizer(provenance: Mapping[str, Any], chat: ChatFormat) -> None:
    """Check `chat` against `provenance`, the metadata of a `selfgen` shard. It is empty for other files."""
    require(
        provenance.get("tokenizer", chat.vocabulary_fingerprint) == chat.vocabulary_fingerprint,
        f"Its token ids are those of {provenance.get('model')}, and {chat.name} has another vocabulary. "
        f"Train that model, {_WITHOUT_KL}.",
    )
    require(
        provenance.get("answer_space", chat.answer_space) == chat.answer_space,
        f"Its token ids were made with answer_space={not chat.answer_space}. "
        f"Set data.answer_space={str(not chat.answer_space).lower()}, {_WITHOUT_KL}.",
    )


def require_same_prompt(qa: QA, chat: ChatFormat) -> None:
    """Check that `chat` reproduces the stored prompt. Training and inference on different prompts fails silently."""
    expected = chat.detokenize(chat.encode_qas([qa.question], qa.answers[:1]).ids.values)
    require(
        qa.tokenized and normalize("NFC", chat.detokenize(qa.tokenized.ids)) == normalize("NFC", expected),
        f"Its input_ids differ from its text as encoded by the tokenizer and chat template of {chat.name}. "
        f"Use the model and data.chat_template that wrote it, {_WITHOUT_KL}.",
    )


def _read_sequences(row: dict[str, Any], chat: ChatFormat) -> list[tuple[np.ndarray, int]]:
    """Each QA's ids up to the end of its answer, and where the answer starts."""
    rows = _read_per_qa_column(row, "input_ids")
    sequences = []
    for values, bounds in zip(rows, _read_per_qa_column(row, "response_start_end", len(rows)), strict=True):
        ids = _parse_ids(values, chat)
        span = _parse_numbers(bounds, "iu", 1).tolist()
        require(
            len(span) == 2 and 0 < span[0] < span[1] <= len(ids),
            f"response_start_end is {span} for {len(ids)} input_ids. It must be a [start, end] within them.",
        )
        sequences.append((ids[: span[1]], span[0]))
    return sequences


def _read_per_qa_column(row: dict[str, Any], name: str, count: int | None = None) -> Any:
    require(name in row, f"There is no {name} column, which rows of token ids need.")
    values = [] if row[name] is None else row[name]
    require(isinstance(values, list | np.ndarray), f"{name} must be a list, with an entry for each QA.")
    require(count in (None, len(values)), f"There are {count} input_ids and {len(values)} {name}. Make them equal.")
    return values


def _parse_numbers(values: Any, kinds: str, dimensions: int) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise CtxToLoraError("The teacher's top k must be equally long for each token of an answer.") from error
    if not (array.size and array.dtype.kind in kinds and array.ndim == dimensions):
        raise CtxToLoraError(
            f"Expected {'a list' if dimensions == 1 else 'lists'} of {'numbers' if 'f' in kinds else 'integers'} "
            f"among the token columns, and found {str(values)[:60]}."
        )
    return array


def _parse_ids(values: Any, chat: ChatFormat, dimensions: int = 1) -> np.ndarray:
    ids = _parse_numbers(values, "iu", dimensions)
    if not 0 <= ids.min() <= ids.max() < chat.logit_count:
        raise CtxToLoraError(
            f"Its token ids run from {ids.min()} to {ids.max()}, and {chat.name} has {chat.logit_count:,} tokens. "
            "Name the model that wrote this data."
        )
    return ids.astype(np.uint32)


def _parse_logprobs(values: Any) -> np.ndarray:
    logprobs = _parse_numbers(values, "iuf", 2)
    require(logprobs.max() <= 1e-3, "logprobs_vals must be log-probabilities, and some are positive or NaN.")
    return logprobs if logprobs.dtype == np.float16 else logprobs.astype(np.float32)


def _decode_user_turn(ids: np.ndarray, chat: ChatFormat) -> str:
    """The text of a chat's one user turn."""
    before, after = chat.template.user_turn
    opening = before.removeprefix(chat.detokenize(np.array(chat.template.opening, int))).strip()
    content, found, _ = chat.detokenize(ids).partition(opening)[2].rpartition(after.strip())
    if not found:
        raise CtxToLoraError(
            f"Its token ids are not a chat in the vocabulary of {chat.name}. Name the model that wrote this data."
        )
    return content.strip()
