"""Atomic file writes, and reading and validating versioned JSON metadata."""

import hashlib
import json
import math
import os
import reprlib
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin, get_type_hints

import xxhash

from ctx_to_lora.errors import CtxToLoraError, require

Parsed = TypeVar("Parsed")


@contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield a temporary directory inside `parent`, so that its files can be moved there by an atomic rename."""
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=parent, ignore_cleanup_errors=True) as directory:
        yield Path(directory)


def flush_files(directory: Path, *, durable: bool = True) -> None:
    """Reset all files to the default permissions (safetensors restricts them). `durable` also calls fsync on each."""
    files = list(filter(Path.is_file, directory.rglob("*")))
    reference = directory / ".default-mode"
    reference.touch()
    for file in files:
        shutil.copymode(reference, file)
        if durable:
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
    reference.unlink()


def compute_checksum(path: Path) -> str:
    """Return the file's XXH3 hash, which is as fast as disk reads. It detects corruption, not tampering."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


@contextmanager
def write_atomically(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path. If the block succeeds, the file or directory created there is renamed to `path`.

    A file replaces an existing file atomically. A directory requires `path` to be absent or an empty directory.
    `durable` calls fsync first, so that a power failure cannot leave a truncated file.
    """
    with create_staging_directory(path.parent) as directory:
        yield directory / path.name
        flush_files(directory, durable=durable)
        (directory / path.name).replace(path)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def write_json_lines(path: Path, rows: Iterable[Any]) -> None:
    write_text(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))


def read_json(path: Path, *, newest_format: int | None = None) -> dict[str, Any]:
    """Read a JSON object. With `newest_format`, refuse one whose `format_version` is later than that."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise CtxToLoraError(f"Cannot read {path}: {error}") from error
    require(isinstance(content, dict), f"{path} must hold a JSON object.")
    if newest_format is not None:
        require_format_version(path, content.get("format_version"), newest_format)
    return content


def require_format_version(path: str | Path, version: object, newest_format: int) -> None:
    """Raise unless this release can read the file at `path`, whose stored format version is `version`."""
    require(
        isinstance(version, int) and version <= newest_format,
        f"{path} has format version {version}, and this release reads up to {newest_format}. Upgrade ctx-to-lora.",
    )


def parse_dataclass(schema: type[Parsed], values: Any) -> Parsed:
    """Build the dataclass `schema` from a JSON object. Raises `TypeError` if a key or a value does not fit."""
    require_types(values, get_type_hints(schema))
    return schema(**values)


def require_types(values: Any, annotations: Mapping[str, Any]) -> None:
    """Raise `TypeError` unless `values` is a JSON object whose entries match their type `annotations`."""
    if not isinstance(values, dict):
        raise TypeError(f"expected an object, not {reprlib.repr(values)}")
    for key, value in values.items():
        if not _matches_type(value, annotations.get(key)):
            expected = getattr(annotations[key], "__name__", annotations[key])
            raise TypeError(f"{key} is {reprlib.repr(value)}; expected {expected}")


def _matches_type(value: Any, annotation: Any) -> bool:
    """An annotation that is not one of JSON's types matches every value."""
    origin = get_origin(annotation) or annotation
    if origin in (Union, UnionType):
        return any(_matches_type(value, option) for option in get_args(annotation))
    if origin is list and isinstance(value, list):
        return all(_matches_type(item, item_type) for item in value for item_type in get_args(annotation))
    if origin is float:
        return type(value) in (int, float) and math.isfinite(value)
    return type(value) is origin or origin not in (int, bool, str, list, dict, NoneType)
