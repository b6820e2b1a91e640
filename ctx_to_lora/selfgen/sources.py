"""Reading a directory, file, glob or Hub dataset as short, distinct texts, split into train and validation."""

import glob
import logging
import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from ctx_to_lora import documents
from ctx_to_lora.data import DataConfig, Document
from ctx_to_lora.data.hashing import hash_text
from ctx_to_lora.data.readers.columns import resolve_column_names, to_context, to_fields
from ctx_to_lora.data.readers.file_formats import read_batches
from ctx_to_lora.data.readers.row_parser import RowReader
from ctx_to_lora.data.readers.sources import METADATA_FILES, find_rows, is_data, is_metadata, list_split_files
from ctx_to_lora.data.records import merge_documents
from ctx_to_lora.data.tokenization.chunks import cut_text
from ctx_to_lora.errors import CtxToLoraError, require
from ctx_to_lora.selfgen.config import SelfgenConfig
from ctx_to_lora.selfgen.passages import count_bytes

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Text:
    """A short document, or one chunk of a long one."""

    context: str
    source: str  # its file, relative to the input directory
    questions: tuple[str, ...] = ()


@dataclass
class Texts:
    splits: dict[str, list[Text]] = field(default_factory=lambda: {"train": [], "validation": []})
    skipped_files: dict[str, str] = field(default_factory=dict)  # the reason, by file name
    skipped: Counter[str] = field(default_factory=Counter)  # rows and chunks, by reason


def read_texts(source: str, config: SelfgenConfig, seed: int = 0) -> Texts:
    """Read `source`. All chunks of a document go to the same split, and duplicate texts are dropped."""
    texts = Texts()
    found = list(_read_documents(source, config, texts))
    names = {document.context: name for name, document in reversed(found)}
    distinct = merge_documents(document for _, document in found)
    # with keep_questions, a text repeats for each of its questions
    if len(distinct) < len(found) and not config.keep_questions:
        texts.skipped["duplicate text"] += len(found) - len(distinct)
    reasons = "".join(f" {reason}" for reason in list(texts.skipped_files.values())[:3])
    require(distinct, f"Found no documents in {source}.{reasons}")

    validation_count = min(math.floor(config.validation_share * len(distinct) + 0.5), len(distinct) - 1)
    validation = set(sorted(names, key=lambda context: hash_text(f"{seed} {context}"))[:validation_count])
    seen = set()
    for document in sorted(distinct, key=lambda document: document.context in validation):  # train keeps a shared chunk
        text = document.context
        split = texts.splits["validation" if document.context in validation else "train"]
        # A question that came with a document may be about any part of it.
        for chunk in [text] if config.keep_questions else cut_text(text, config.max_document_bytes, count_bytes):
            if chunk in seen:
                texts.skipped["duplicate text"] += 1
            else:
                seen.add(chunk)
                split.append(Text(chunk, names[text], tuple(qa.question for qa in document.qas)))
    return texts


def _read_documents(source: str, config: SelfgenConfig, texts: Texts) -> Iterator[tuple[str, Document]]:
    """A file, a Hub dataset or a slice is accepted or rejected whole. In a directory or glob, bad files are skipped."""
    path = Path(source).expanduser()
    files = {} if path.is_file() else _list_files(path)
    if path.is_file():
        yield from ((_to_printable(path.name), document) for document in _read_file(path, config, texts.skipped))
    elif "[" in config.split or not (files or path.is_dir()):
        require(
            all(f.suffix.lower() not in documents.SUFFIXES or f.stem == "README" for f in files.values()),
            f"selfgen.split={config.split} counts a table's rows, and {source} holds text files. Use a glob instead.",
        )
        yield from ((source, document) for document in _read_rows(source, config, texts.skipped))
    else:
        tables = set() if path.is_dir() else set(files.values())
        with suppress(CtxToLoraError):  # the directory has no files for this split
            tables = tables or set(list_split_files(path, config.split))
        is_data_set = any(file.name in METADATA_FILES for file in files.values()) and bool(tables)
        for name, file in tqdm(files.items(), desc="Reading", unit="file", delay=3, leave=False):
            try:
                require(file.is_file(), f"{file} is a broken link, or not a file.")
                require(not (is_data_set and is_metadata(file)), f"{file} is a data set's metadata.")
                require(file in tables or not is_data(file), f"{file} is not in the {config.split} split.")
                yield from ((name, document) for document in _read_file(file, config, texts.skipped))
            except CtxToLoraError as error:
                texts.skipped_files[name] = _to_printable(str(error))


def _list_files(path: Path) -> dict[str, Path]:
    """Return the non-hidden files of a directory or glob, by relative name."""
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    matches = sorted(map(Path, glob.glob(pattern, recursive=True)))  # noqa: PTH207 (may be absolute)
    files = [match for match in matches if not match.is_dir()]
    root = path if path.is_dir() or not files else os.path.commonpath([file.parent for file in files])
    return {_to_printable(file.relative_to(root).as_posix()): file for file in files}


def _to_printable(text: str) -> str:
    """Escape a file name that is not valid Unicode."""
    return text.encode(errors="backslashreplace").decode()


def _read_file(path: Path, config: SelfgenConfig, skipped: Counter[str]) -> list[Document]:
    if not _is_table(path, config):
        require(not config.keep_questions, f"{path} is not a table, so it has no questions for selfgen.keep_questions.")
        return [Document(documents.read_document(path, skip_scanned_pages=config.skip_scanned_pages), ())]
    rows = list(_read_rows(str(path), config, skipped))
    require(rows, f"{path} holds no {'questions' if config.keep_questions else 'documents'}.")
    return rows


def _is_table(path: Path, config: SelfgenConfig) -> bool:
    """Whether each row is a document. A JSON or CSV file without a document column is read as a single text."""
    if config.keep_questions or config.columns or path.suffix.lower() not in (".json", ".csv", ".tsv"):
        return is_data(path)
    try:
        first_row = next((row for batch in read_batches(path, {"text": "text"}) for _, row in batch), None)
        names = to_fields(first_row) if isinstance(first_row, dict) else {}
    except CtxToLoraError:  # a damaged table is reported later; JSON with comments is text
        with path.open("rb") as file:
            names = dict.fromkeys(re.findall(r"\w+", file.read(4096).decode("latin-1").lower()))
    if not names.keys().isdisjoint(_list_document_columns(config)):
        return True
    log.warning("%s has no context or text column, and is read as one text. selfgen.columns can name another.", path)
    return False


def _list_document_columns(config: SelfgenConfig) -> tuple[str, ...]:
    return resolve_column_names(config.columns)["context"] + (() if "context" in config.columns else ("text", "story"))


def _read_rows(source: str, config: SelfgenConfig, skipped: Counter[str]) -> Iterator[Document]:
    columns = {"text": "text", **config.columns}  # a CSV header is detected by its column names
    batches = find_rows(source, config.split, root=DataConfig.root, columns=columns, streaming=True).iterate_batches()
    if config.keep_questions:
        reader = RowReader(config.columns, needs_answers=False)
        yield from (document for batch in batches for document in reader.parse_documents(batch) if document.qas)
        skipped.update(reader.skipped)
        return
    names = _list_document_columns(config)
    for batch in batches:
        for row_number, row in batch:
            try:
                text = _extract_context(to_fields(row), names)
            except CtxToLoraError as error:
                raise CtxToLoraError(f"{batch.file}, {batch.unit} {row_number}: {error}") from error
            if text:
                yield Document(text, ())
            else:
                skipped["empty row"] += 1


def _extract_context(fields: dict[str, Any], names: tuple[str, ...]) -> str:
    """Read only the document column, so that a bad value in another column cannot cause an error."""
    present = [name for name in names if name in fields]
    require(
        present or not fields,
        f"There is no {' or '.join(names)} column, only {', '.join(fields)}. Add +selfgen.columns.context=NAME.",
    )
    return next(filter(None, (to_context(fields[name]) for name in present)), "")
