"""Reading a parquet, Arrow, JSON Lines, JSON, CSV or Excel file as batches of rows."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from ctx_to_lora.data.readers.batches import RowBatch, batch_rows, compute_batch_row_count, iterate_arrow_batches
from ctx_to_lora.data.readers.json_records import is_mrqa_header, parse_json, parse_json_records
from ctx_to_lora.data.readers.spreadsheets import read_delimited_rows, read_workbook_rows
from ctx_to_lora.errors import CtxToLoraError, require
from ctx_to_lora.files import require_format_version

SUFFIXES = (".parquet", ".arrow", ".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx")
MAX_RECORD_CHARACTERS = 64_000_000
MAX_JSON_CHARACTERS = 1_000_000_000  # a JSON file is parsed whole
SELFGEN_FORMAT_VERSION = 1


def get_file_format(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_self_generated(file: str | Path) -> bool:
    """Return whether `file` is Doc-to-LoRA's self-generated data, which is kept in a directory named self_gen."""
    return "self_gen" in Path(file).parts


def read_batches(path: Path, columns: Mapping[str, str]) -> Iterator[RowBatch]:
    """Yield the file's rows in batches, whose boundaries depend only on its content."""
    kind = get_file_format(path)
    require(kind in SUFFIXES, f"{path} is not a kind of file that is read. Save it as one of {', '.join(SUFFIXES)}.")
    try:
        if kind == ".parquet":
            yield from _read_parquet(path)
        elif kind == ".arrow":
            with pa.OSFile(str(path)) as stream:
                yield from iterate_arrow_batches(str(path), pa.ipc.open_stream(stream), {})
        elif kind == ".xlsx":
            for location, rows in read_workbook_rows(path, columns):
                yield from batch_rows(location, "row", rows, _estimate_size)
        else:
            with _open_text(path) as text:
                if kind in (".csv", ".tsv"):
                    rows = read_delimited_rows(path, lambda: _read_lines(path, text), columns)
                    yield from batch_rows(str(path), "line", rows, _estimate_size)
                elif kind == ".json":
                    records = parse_json_records(_read_json(path, text), str(path), columns)
                    yield from batch_rows(str(path), "record", enumerate(records, 1), _estimate_size)
                else:
                    numbered = enumerate(_read_lines(path, text), 1)
                    lines = (pair for pair in numbered if not (pair[1].isspace() or is_mrqa_header(pair[1])))
                    for batch in batch_rows(str(path), "line", lines, len):
                        yield replace(batch, parse=_parse_json_lines)
    except RecursionError as error:
        raise CtxToLoraError(f"The values in {path} are nested too deeply. Flatten them.") from error
    except UnicodeError as error:
        raise CtxToLoraError(f"{path} is not UTF-8 text. Save it again with the encoding UTF-8.") from error
    except (OSError, EOFError, zlib.error, pa.ArrowException) as error:
        raise CtxToLoraError(f"Cannot read {path} as {kind[1:]}: {str(error).strip()}") from error


def _open_text(path: Path) -> IO[str]:
    """UTF-8, or the UTF-16 that Excel and PowerShell write."""
    stream: Any = gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb")  # noqa: SIM115
    return io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)))


def _estimate_size(row: Any) -> int:
    return len(str(row))


def _read_parquet(path: Path) -> Iterator[RowBatch]:
    with pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20, page_checksum_verification=True) as file:
        file_metadata = file.metadata
        size = sum(file_metadata.row_group(group).total_byte_size for group in range(file_metadata.num_row_groups))
        provenance_json = (file.schema_arrow.metadata or {}).get(b"ctx_to_lora")
        provenance = parse_json(provenance_json.decode(), f"{path}, metadata") if provenance_json else {}
        version = provenance.get("format_version", 1) if isinstance(provenance, dict) else None
        require_format_version(path, version, SELFGEN_FORMAT_VERSION)
        yield from iterate_arrow_batches(
            str(path), file.iter_batches(compute_batch_row_count(size, file_metadata.num_rows)), provenance
        )


def _read_lines(path: Path, text: IO[str]) -> Iterator[str]:
    text.seek(0)
    for line_number, line in enumerate(iter(lambda: text.readline(MAX_RECORD_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise CtxToLoraError(f"{path}, line {line_number} is over {MAX_RECORD_CHARACTERS:,} characters. Divide it.")
        yield line


def _parse_json_lines(batch: RowBatch) -> Iterator[Any]:
    remedy = "Put one object on each line, or name the file .json if it is one JSON value."
    for line_number, line in zip(batch.numbers, batch.raw, strict=True):
        # Concatenated files can have a byte order mark on any line.
        yield parse_json(line.lstrip("\ufeff"), f"{batch.file}, line {line_number}", remedy)


def _read_json(path: Path, text: IO[str]) -> str:
    too_long = f"{path} is over {MAX_JSON_CHARACTERS:,} bytes. Save it as JSON Lines (.jsonl), which has no limit."
    require(path.stat().st_size <= MAX_JSON_CHARACTERS, too_long)
    content = text.read(MAX_JSON_CHARACTERS + 1)
    require(len(content) <= MAX_JSON_CHARACTERS, too_long)
    return content
