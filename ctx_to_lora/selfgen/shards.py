"""Parquet shards: one row per document, with the teacher's log-probabilities aligned to the student's tokens."""

import json
from collections.abc import Sequence
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ctx_to_lora.data import ChatFormat
from ctx_to_lora.data.ragged import compute_offsets
from ctx_to_lora.data.readers.file_formats import SELFGEN_FORMAT_VERSION
from ctx_to_lora.errors import CtxToLoraError
from ctx_to_lora.files import write_atomically
from ctx_to_lora.selfgen.backend import Scores
from ctx_to_lora.selfgen.qa_generation import GeneratedQA
from ctx_to_lora.selfgen.sources import Text
from ctx_to_lora.top_k import TopKLogprobs

METADATA_KEY = b"ctx_to_lora"


def write_shard(
    path: Path,
    texts: Sequence[Text],
    examples: Sequence[Sequence[GeneratedQA]],
    chat: ChatFormat,
    top_k: int,
    notes: dict[str, Any],
) -> None:
    """Write one shard. A document without QAs gets no row. `notes` are added to the metadata."""
    kept = [(text, qas) for text, qas in zip(texts, examples, strict=True) if qas]
    flat = [example for _, qas in kept for example in qas]
    by_document = compute_offsets([len(qas) for _, qas in kept])
    per_qa = {
        "prompts": pa.array([example.prompt for example in flat], pa.string()),
        "responses": pa.array([example.response for example in flat], pa.string()),
        "kinds": pa.array([example.kind for example in flat], pa.string()),
        **(_build_token_columns(flat, chat, top_k) if top_k else {}),
    }
    columns = {
        "context": pa.array([text.context for text, _ in kept], pa.string()),
        "source": pa.array([text.source for text, _ in kept], pa.string()),
        **{name: _build_list_array(by_document, values) for name, values in per_qa.items()},
    }
    metadata = {
        "format_version": SELFGEN_FORMAT_VERSION,
        "model": chat.name,
        "tokenizer": chat.vocabulary_fingerprint,
        "answer_space": chat.answer_space,
        **notes,
    }
    table = pa.table(columns, metadata={METADATA_KEY: json.dumps(metadata)})
    with write_atomically(path) as temporary_path:
        pq.write_table(table, temporary_path, compression="zstd", write_page_checksum=True)


def read_metadata(path: Path) -> dict[str, Any]:
    try:
        return json.loads(pq.read_schema(path).metadata[METADATA_KEY])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CtxToLoraError(f"{path} is damaged, or is not from selfgen. Move it away and run again.") from error


def align_logprobs(answer: list[int], scores: Scores | None, top_k: int) -> TopKLogprobs:
    """Return the target ids and log-probabilities [len(answer), top_k]. Row j is for the student's token j.

    A token that the teacher also wrote gets the teacher's row; any other gets probability 1. That mostly affects the
    first word: the teacher's "Den", "ver" is the student's " Denver", which the teacher's row for "Den" would penalize.
    """
    ids, logprobs = TopKLogprobs.from_labels(np.array(answer)).pad_to_k(top_k)
    logprobs = logprobs.astype(np.float32)
    if scores:
        matcher = SequenceMatcher(None, answer, scores.tokens, autojunk=False)
        for student_start, teacher_start, length in matcher.get_matching_blocks():
            student_rows = slice(student_start, student_start + length)
            teacher_rows = slice(teacher_start, teacher_start + length)
            ids[student_rows] = scores.ids[teacher_rows]
            logprobs[student_rows] = scores.logprobs[teacher_rows]
    return TopKLogprobs(ids, logprobs)


def _build_token_columns(examples: Sequence[GeneratedQA], chat: ChatFormat, top_k: int) -> dict[str, pa.Array]:
    """The student's ids are exactly those that training would get by tokenizing the text."""
    sequences = []
    spans = []
    ids = [np.empty((0, top_k))]
    logprobs = [np.empty((0, top_k))]
    if examples:
        encoded = chat.encode_qas([e.prompt for e in examples], [e.response for e in examples])
        losses = np.split(encoded.loss, encoded.ids.offsets[1:-1])
        for example, sequence, loss in zip(examples, encoded.ids, losses, strict=True):
            start = int(loss.argmax())
            sequences.append(sequence.tolist())
            spans.append([start, len(sequence)])
            own_ids, own_logprobs = align_logprobs(sequences[-1][start:], example.scores, top_k)
            ids.append(own_ids)
            logprobs.append(own_logprobs)
    by_answer = compute_offsets([end - start for start, end in spans])

    def build_column(parts: list[np.ndarray], dtype: type) -> pa.Array:
        values: np.ndarray = np.concatenate(parts, dtype=dtype, casting="unsafe").ravel()
        return _build_list_array(by_answer, _build_list_array(np.arange(0, len(values) + 1, top_k), pa.array(values)))

    return {
        "input_ids": pa.array(sequences, pa.list_(pa.int32())),
        "response_start_end": pa.array(spans, pa.list_(pa.int32())),
        "logprobs_vals": build_column(logprobs, np.float16),
        "logprobs_indices": build_column(ids, np.int32),
    }


def _build_list_array(offsets: np.ndarray, values: pa.Array) -> pa.Array:
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values)
