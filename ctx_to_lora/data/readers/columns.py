"""The accepted column names for each role, and the conversion of cell values."""

import re
import unicodedata
from collections.abc import Mapping
from datetime import datetime, time
from functools import lru_cache
from typing import Any

from ctx_to_lora.data.tokenization.template import require_unicode
from ctx_to_lora.errors import CtxToLoraError

MAX_TEXT_CHARACTERS = 10_000_000
MAX_ANSWER_DEPTH = 8
SPAN_SEPARATOR = "; "  # between the spans of one DROP answer; not a comma, which many spans contain
_CONTAINER_TYPES = (dict, list, tuple)

_NAMES = {
    "context": ("context", "background", "document", "passage"),
    "question": ("prompts", "prompt", "questions", "question"),
    "answer": ("responses", "response", "answers", "answer", "completion", "answers_spans"),
    "qas": ("qas", "qa_pairs"),
    "variation": ("variation",),
    "messages": ("messages", "conversations", "conversation"),
}
TOKEN_COLUMNS = ("ctx_ids", "input_ids", "response_start_end", "logprobs_vals", "logprobs_indices")


class JsonFloat(float):
    """A JSON number that keeps its source text, so that the answer 3.10 does not become 3.1."""

    __slots__ = ("_text",)

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return str(self._text)


def resolve_column_names(columns: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """Return the normalized column names to look for in each role. `columns` holds the user's overrides."""
    return _NAMES | {role: (normalize_name(name),) for role, name in columns.items()}


@lru_cache(maxsize=1024)
def normalize_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def to_fields(row: Any) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise CtxToLoraError(f"Expected an object with named fields, and found a {type(row).__name__}.")
    fields = {normalize_name(name): value for name, value in row.items()}
    if len(fields) < len(row):  # names that differ only in letter case or spacing
        for name, value in row.items():
            key = normalize_name(name)
            if is_blank(fields[key]):
                fields[key] = value
            elif not is_blank(value) and str(value) != str(fields[key]) and any(key in n for n in _NAMES.values()):
                raise CtxToLoraError(f"There is more than one {key} column. Rename the others.")
    return fields


def is_blank(value: Any) -> bool:
    """Whether a cell is null, NaN or only whitespace."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and value != value)


def to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def to_answers(value: Any, depth: int = 0) -> tuple[str, ...]:
    """Return the alternative answers in a string, a number, a SQuAD, DROP or TriviaQA object, or a list of those."""
    if isinstance(value, _CONTAINER_TYPES):
        if depth == MAX_ANSWER_DEPTH:
            raise CtxToLoraError(f"The answer is nested over {MAX_ANSWER_DEPTH} levels deep. Use a list of texts.")
        items = _unwrap_answer(to_fields(value)) if isinstance(value, dict) else value
        return tuple([text for item in items for text in to_answers(item, depth + 1)])
    text = to_text(value, "answer")
    return (text,) if text and not text.isspace() else ()


def _unwrap_answer(fields: dict[str, Any]) -> list[Any]:
    if "number" in fields or "date" in fields:  # DROP: the spans are the parts of one answer, not alternatives
        date = to_fields(fields.get("date") or {})
        number = to_text(fields.get("number"), "answer").strip()
        spans = SPAN_SEPARATOR.join(to_text(span, "answer") for span in to_list(fields.get("spans")))
        date_parts = [to_text(date.get(part), "answer") for part in ("day", "month", "year")]
        return [number or spans or " ".join(filter(None, date_parts))]
    for name in ("text", "spans"):
        if name in fields:
            return to_list(fields[name])
    if "value" not in fields:
        raise CtxToLoraError(f'An answer has the fields {", ".join(fields)}. Put its text under "text".')
    return [fields["value"], fields.get("aliases")]


def to_context(value: Any) -> str:
    """A text, or a list of paragraphs. HotpotQA gives each paragraph a title and a list of sentences."""
    if isinstance(value, dict) and value.keys() == {"title", "sentences"}:
        titles = to_list(value["title"])
        paragraphs = to_list(value["sentences"])
        if len(titles) == len(paragraphs):
            value = list(zip(titles, paragraphs, strict=True))
    if isinstance(value, list):
        value = "\n\n".join(map(_format_paragraph, value))
    return to_text(value, "context").strip()


def _format_paragraph(paragraph: Any) -> str:
    match paragraph:
        case [title, [*sentences]]:
            body = " ".join(to_text(sentence, "context").strip() for sentence in sentences)
            return f"{to_text(title, 'context')}\n{body}"
    return to_text(paragraph, "context")


def to_text(value: Any, role: str) -> str:
    if not isinstance(value, str):
        if isinstance(value, list | tuple | dict | bytes):
            raise CtxToLoraError(f"The {role} must be text, not a {type(value).__name__}.")
        if value is None or value != value:  # tables store a missing number as NaN
            return ""
        if isinstance(value, datetime) and value.time() == time():  # tables store a date as a datetime at midnight
            value = value.date()
        return str(int(value) if type(value) is float and value.is_integer() else value)
    if len(value) > MAX_TEXT_CHARACTERS:
        raise CtxToLoraError(
            f"The {role} has {len(value):,} characters, and the limit is {MAX_TEXT_CHARACTERS:,}. Divide it."
        )
    if value.isascii():
        return value
    require_unicode(value)
    return unicodedata.normalize("NFC", value)  # decomposed accents, as from macOS, tokenize differently
