"""The token store. A shard is a memory-mapped Arrow file with one row per `TrainingDocument`."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from ctx_to_lora.data.ragged import Ragged, Sequences, compute_offsets
from ctx_to_lora.data.records import QA, Document
from ctx_to_lora.data.tokenization.targets import TrainingDocument
from ctx_to_lora.errors import CtxToLoraError
from ctx_to_lora.files import write_atomically
from ctx_to_lora.top_k import TopKLogprobs


def write_shard(
    path: Path,
    training_documents: Sequence[TrainingDocument],
    sequences: Sequences,
    chunks: Sequence[Sequence[np.ndarray]],
    teacher: TopKLogprobs | None,
    skipped: Mapping[str, int],
) -> None:
    """Write one shard. `sequences` holds the QAs of `training_documents` in order, and `chunks` their contexts."""
    by_document = compute_offsets([len(training_document.qas) for training_document in training_documents])
    by_sequence = sequences.ids.offsets
    flat_chunks = [chunk for context in chunks for chunk in context]
    sources = [training_document.source for training_document in training_documents]
    qas = [qa for source in sources if source for qa in source.qas]
    by_source = compute_offsets([len(source.qas) if source else 0 for source in sources])
    labelled = np.add.reduceat(sequences.loss, by_sequence[:-1], dtype=np.int32)
    columns = {
        "digest": pa.array([training_document.digest for training_document in training_documents], pa.uint64()),
        "group": pa.array([training_document.group for training_document in training_documents], pa.uint64()),
        "added": pa.array([training_document.added for training_document in training_documents], pa.uint8()),
        "origins": pa.array(
            [training_document.origins for training_document in training_documents], pa.large_list(pa.uint64())
        ),
        "labelled": _build_nested_array(labelled, by_document),
        "ids": _build_nested_array(_narrow_dtype(sequences.ids.values), by_sequence, by_document),
        "loss": _build_nested_array(sequences.loss, by_sequence, by_document),
        "chunks": _build_nested_array(
            _narrow_dtype(np.concatenate([np.empty(0, np.int64), *flat_chunks])),
            compute_offsets([len(chunk) for chunk in flat_chunks]),
            compute_offsets([len(context) for context in chunks]),
        ),
        "context": pa.array([source and source.context for source in sources], pa.large_string()),
        "questions": _build_nested_array(pa.array([qa.question for qa in qas], pa.large_string()), by_source),
        "answers": _build_nested_array(
            pa.array([qa.answers for qa in qas], pa.large_list(pa.large_string())), by_source
        ),
        "messages": _build_nested_array(
            pa.array([json.dumps(qa.messages) if qa.messages else None for qa in qas], pa.large_string()), by_source
        ),
    }
    if teacher is not None:
        by_answer = compute_offsets(labelled) * teacher.ids.shape[1]
        columns["teacher_ids"] = _build_nested_array(_narrow_dtype(teacher.ids.ravel()), by_answer, by_document)
        columns["teacher_logprobs"] = _build_nested_array(teacher.logprobs.ravel(), by_answer, by_document)
    batch = pa.record_batch(columns, metadata={"skipped": json.dumps(skipped)})
    with (
        write_atomically(path) as temporary_path,
        pa.OSFile(str(temporary_path), "wb") as file,
        pa.ipc.new_file(file, batch.schema) as writer,
    ):
        writer.write_batch(batch)


def _narrow_dtype(ids: np.ndarray) -> np.ndarray:
    return ids.astype(np.uint16 if ids.max(initial=0) < 2**16 else np.uint32)


def _build_nested_array(values: np.ndarray | pa.Array, *levels: np.ndarray) -> pa.Array:
    for offsets in levels:
        values = pa.LargeListArray.from_arrays(offsets, values)
    return values


def _to_ragged(lists: pa.LargeListArray) -> Ragged:
    return Ragged(lists.values.to_numpy(), lists.offsets.to_numpy())


class Shard:
    """Each row is a `TrainingDocument`. Sequences are indexed across the whole shard."""

    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with pa.memory_map(str(path)) as file:
                self._batch = pa.ipc.open_file(file).get_batch(0)
        except (OSError, pa.ArrowInvalid) as error:
            raise CtxToLoraError(f"The cached shard {path} is damaged. Delete it and run again.") from error
        self.skipped: Counter[str] = Counter(json.loads(self._batch.schema.metadata[b"skipped"]))
        self.digests: np.ndarray = self._batch["digest"].to_numpy()
        self.groups: np.ndarray = self._batch["group"].to_numpy()
        self.added: np.ndarray = self._batch["added"].to_numpy()
        self.origins = _to_ragged(self._batch["origins"])
        self.labelled: np.ndarray = self._batch["labelled"].values.to_numpy()
        self.ids = _to_ragged(self._batch["ids"].values)
        self._chunks = _to_ragged(self._batch["chunks"].values)
        self._chunk_offsets: np.ndarray = self._batch["chunks"].offsets.to_numpy()

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Shard, (self._path,)  # a spawned DataLoader worker maps the file instead of copying it

    @property
    def context_lengths(self) -> np.ndarray:
        return np.diff(self._chunks.offsets[self._chunk_offsets])

    @property
    def has_text(self) -> np.ndarray:
        return self._batch["context"].is_valid().to_numpy(zero_copy_only=False)

    @property
    def has_teacher(self) -> bool:
        return "teacher_ids" in self._batch.schema.names

    def read_loss_mask(self, sequence: int) -> np.ndarray:
        return self._batch["loss"].values[sequence].values.to_numpy(zero_copy_only=False)

    def read_teacher(self, sequence: int) -> TopKLogprobs:
        ids, logprobs = (self._batch[name].values[sequence].values for name in ("teacher_ids", "teacher_logprobs"))
        shape = (self.labelled[sequence], -1)
        return TopKLogprobs(ids.to_numpy().reshape(shape), logprobs.to_numpy().reshape(shape))

    def read_chunks(self, row: int) -> list[np.ndarray]:
        return [self._chunks[index] for index in range(self._chunk_offsets[row], self._chunk_offsets[row + 1])]

    def read_document(self, row: int) -> Document:
        context, *columns = (self._batch[name][row].as_py() for name in ("context", "questions", "answers", "messages"))
        qas = [
            QA(question, tuple(answers), messages=tuple(json.loads(messages or "[]")))
            for question, answers, messages in zip(*columns, strict=True)
        ]
        return Document(context, tuple(qas))
