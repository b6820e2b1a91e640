"""The user's own columns (`id`, `title`, `kind`), which evaluation keeps with each document and QA."""

import math
import unicodedata
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ctx_to_lora.data.readers.columns import to_fields, to_list
from ctx_to_lora.data.records import Document

ColumnNames = Mapping[str, Sequence[str]]  # the accepted column names of each role


def attach_metadata(document: Document, row: Mapping[str, Any], column_names: ColumnNames) -> Document:
    """Copy the scalar columns of `row` that have no role to `document` and to each of its QAs.

    A QA also gets the fields of its own record, and its element of each list column that is parallel to the questions.
    """
    shared = _select_scalars(row, column_names)
    by_question: dict[str, deque[dict[str, Any]]] = defaultdict(deque)
    for record in _list_qa_records(row, column_names):
        question = unicodedata.normalize("NFC", str(_get_column(record, column_names["question"])))
        by_question[question].append(_select_scalars(record, column_names))
    qas = tuple(
        replace(qa, metadata=shared | (own.popleft() if (own := by_question[qa.question]) else {}))
        for qa in document.qas
    )
    return replace(document, qas=qas, metadata=shared)


def _list_qa_records(row: Mapping[str, Any], column_names: ColumnNames) -> list[dict[str, Any]]:
    questions = _get_column(row, column_names["question"])
    if not isinstance(questions, list):
        return [to_fields(entry) for entry in to_list(_get_column(row, column_names["qas"])) if isinstance(entry, dict)]
    parallel = {name: values for name, values in row.items() if isinstance(values, list)}
    return [
        {name: values[index] for name, values in parallel.items() if len(values) == len(questions)}
        for index in range(len(questions))
    ]


def _get_column(record: Mapping[str, Any], names: Sequence[str]) -> Any:
    return next((record[name] for name in names if record.get(name) is not None), None)


def _select_scalars(record: Mapping[str, Any], column_names: ColumnNames) -> dict[str, Any]:
    reserved = {name for names in column_names.values() for name in names}
    return {
        "kind" if name == "kinds" else name: value  # selfgen's list column
        for name, value in record.items()
        if name not in reserved
        and (isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)))
    }
