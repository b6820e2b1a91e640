"""Extracting records from JSON text, in the container layouts that datasets and pandas write."""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ctx_to_lora.data.readers.columns import JsonFloat, normalize_name, resolve_column_names
from ctx_to_lora.errors import CtxToLoraError

_DECODER = json.JSONDecoder(strict=False, parse_float=JsonFloat)
_NON_SPACE = re.compile(r"\S")
_MRQA_HEADER = re.compile(r'\s*\{\s*"header"\s*:\s*\{[^{}]*\}\s*\}\s*')


def parse_json(text: str, location: str, remedy: str = "") -> Any:
    """One JSON value. An error names `location` and ends with `remedy`."""
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg} at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
        raise CtxToLoraError(f"{location} is not valid JSON: {cause}. {remedy}".strip()) from error


def is_mrqa_header(line: str) -> bool:
    """Whether a line of JSON Lines holds only a `header` object, which describes the file."""
    return _MRQA_HEADER.fullmatch(line) is not None


def parse_json_records(content: str, location: str, columns: Mapping[str, str]) -> Iterator[Any]:
    """The records of one JSON value or several: `datasets` and pandas also write JSON Lines to `.json` files."""
    names = resolve_column_names(columns)
    record_keys = {*names["context"], *names["question"], *names["messages"], "instruction"}
    end = 0
    while match := _NON_SPACE.search(content, end):
        try:
            value, end = _DECODER.raw_decode(content, match.start())
        except (ValueError, RecursionError) as error:
            raise CtxToLoraError(f"{location} is not valid JSON: {error}.") from error
        if not is_mrqa_header(content[match.start() : end]):
            yield from _unwrap_records(value, record_keys)


def _unwrap_records(value: Any, record_keys: Collection[str]) -> Iterator[Any]:
    children = _list_children(value, record_keys) if isinstance(value, dict) else value
    if not isinstance(children, list):
        yield value
        return
    for child in children:
        yield from _unwrap_records(child, record_keys) if isinstance(child, dict) else [child]


def _list_children(value: dict[str, Any], record_keys: Collection[str]) -> list[Any] | None:
    """The records that an object contains, or None if it is a record itself."""
    members = list(value.values())
    has_only_objects = bool(members) and all(isinstance(member, dict) for member in members)
    if _is_record(value, record_keys):
        indexes = members[0].keys() if has_only_objects else None
        if indexes and all(member.keys() == indexes for member in members):  # pandas' default: {column: {index: cell}}
            return [{name: cells[index] for name, cells in value.items()} for index in indexes]
        return None
    lists = {name: items for name, items in value.items() if isinstance(items, list) and items}
    for name, items in lists.items():
        if not isinstance(items[0], dict):
            continue
        is_sole_list = len(lists) == 1 and name not in ("qas", "qa_pairs") and _is_record(items[0], record_keys)
        if normalize_name(name) in ("data", "paragraphs") or is_sole_list:
            title = {"title": value["title"]} if "title" in value else {}  # a SQuAD article's paragraphs inherit it
            return [title | item if isinstance(item, dict) else item for item in items]
    return members if has_only_objects and _is_record(members[0], record_keys) else None  # DROP: {id: record}


def _is_record(value: dict[str, Any], record_keys: Collection[str]) -> bool:
    return any(normalize_name(name) in record_keys for name in value)
