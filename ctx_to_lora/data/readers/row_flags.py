"""Columns that mark a row or a QA as unusable, such as KTO's `label: false`."""

from collections.abc import Mapping
from typing import Any

_FALSE = ("false", "0", "no")
_TRUE = ("true", "1", "yes")
_REJECTING_VALUES: dict[str, tuple[str, ...]] = {
    "label": ("false", "rejected"),  # a label of 0 may be a class index
    **dict.fromkeys(
        ("accepted", "approved", "chosen", "correct", "is_correct", "valid", "is_valid", "usable", "keep"),
        _FALSE,
    ),
    **dict.fromkeys(("rejected", "is_rejected", "deleted", "is_deleted", "flagged", "exclude", "skip"), _TRUE),
    "weight": ("0", "0.0"),
    "status": ("rejected",),
    "finish_reason": ("length", "content_filter", "error"),
}


def find_rejection(fields: Mapping[str, Any]) -> str | None:
    """The reason to skip a row, such as "label is false", or None if no column rejects it."""
    if _REJECTING_VALUES.keys().isdisjoint(fields):
        return None
    if "completion" in fields and str(fields.get("label")) == "0":  # KTO's layout, with integer labels
        return "label is 0"
    for name, rejecting_values in _REJECTING_VALUES.items():
        value = _normalize_flag(fields.get(name))
        is_class_label = name == "label" and _normalize_flag(fields.get("answer")) in ("no", "false")
        if value in rejecting_values and not is_class_label:
            return f"{name} is {value}"
    return None


def is_unanswerable(answer: Any, fields: Mapping[str, Any]) -> bool:
    """Whether the document does not answer: `answer` is an empty list, or a flag in `fields` says so."""
    if answer == [] or (isinstance(answer, dict) and answer.get("text") == []):
        return True
    return ("is_impossible" in fields and _normalize_flag(fields["is_impossible"]) in _TRUE) or (
        "answerable" in fields and _normalize_flag(fields["answerable"]) in _FALSE
    )


def _normalize_flag(value: Any) -> str:
    """The same text for JSON's `false` and a spreadsheet's `FALSE`."""
    return str(value).strip().lower() if isinstance(value, str | int | float) else ""
