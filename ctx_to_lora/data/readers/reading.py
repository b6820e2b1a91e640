"""Reading documents and QAs as text, without tokenizing them."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ctx_to_lora.data.config import DataConfig, DatasetSpec
from ctx_to_lora.data.readers.benchmarks import resolve_dataset
from ctx_to_lora.data.readers.row_parser import RowReader, format_no_qas_message
from ctx_to_lora.data.readers.sources import find_rows
from ctx_to_lora.data.records import QA, Document, merge_documents
from ctx_to_lora.data.tokenization.chat import ChatFormat
from ctx_to_lora.errors import require

log = logging.getLogger(__name__)


def read_documents(
    source: str | Path,
    split: str | None = None,
    *,
    root: str = DataConfig.root,
    columns: Mapping[str, str] | None = None,
    streaming: bool = False,
    chat: ChatFormat | None = None,
    unanswerable_response: str | None = None,
    needs_qas: bool = True,
) -> list[Document]:
    """Read a dataset as one `Document` per distinct context. Skipped QAs are logged.

    Args:
        source: A file, glob, directory or Hub id.
        split: The split, with an optional slice. None is the validation split, or all of a source with no splits.
        root: The directory in which a relative `source` is also searched for.
        columns: Maps a role, such as "context", "question" or "answer", to the name of its column.
        streaming: Whether to stream a Hub dataset instead of downloading it first.
        chat: The chat format. It is needed only to decode a dataset that is stored as token ids.
        unanswerable_response: The answer to a question that its document does not answer. None skips such questions.
        needs_qas: Whether data without questions is an error.
    """
    spec = DatasetSpec(str(source), split, columns=dict(columns or {}))
    return _read_dataset(
        spec, root, streaming, needs_qas, needs_metadata=True, chat=chat, unanswerable_response=unanswerable_response
    )


def read_contexts(source: str, root: str = DataConfig.root) -> list[str]:
    """The contexts of a source's train split, whether or not they have questions."""
    return [document.context for document in _read_dataset(DatasetSpec(source, "train"), root, needs_qas=False)]


def read_qas(source: str, root: str = DataConfig.root) -> list[QA]:
    """Return the QAs of a source's train split, with or without a document. A chat's QA is its last exchange."""
    return [
        qa for document in _read_dataset(DatasetSpec(source, "train"), root, needs_context=False) for qa in document.qas
    ]


def has_contexts(data: DataConfig) -> bool:
    """Whether the first row of each set in `data.train` has a document. Chats and plain pairs have none."""
    for source in data.list_datasets():
        source = resolve_dataset(source, data.root)
        rows = find_rows(source.source, source.split, root=data.root, columns=source.columns, streaming=data.streaming)
        first_row = next((row for batch in rows.iterate_batches() for _, row in batch), None)
        if isinstance(first_row, dict) and RowReader(source.columns).is_chat(first_row):
            return False
    return True


def _read_dataset(
    spec: DatasetSpec, root: str, streaming: bool = False, needs_qas: bool = True, **options: Any
) -> list[Document]:
    spec = resolve_dataset(spec, root)
    rows = find_rows(spec.source, spec.split, root=root, columns=spec.columns, streaming=streaming)
    reader = RowReader(spec.columns, needs_qas=needs_qas, **options)
    documents = merge_documents(
        document for batch in rows.iterate_batches() for document in reader.parse_documents(batch)
    )
    for reason, count in reader.skipped.items():
        log.warning("%s: skipped %d QAs: %s", rows.name, count, reason)
    require(
        not needs_qas or any(document.qas for document in documents), format_no_qas_message(rows.name, reader.skipped)
    )
    require(documents, f"{rows.name} holds no documents.")
    return documents
