"""The text layer of a PDF, with the values of its form fields."""

import io
import logging
import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

from pypdf import PageObject, PdfReader, mult
from pypdf.errors import FileNotDecryptedError
from pypdf.generic import DictionaryObject, NameObject, RectangleObject

from ctx_to_lora.errors import CtxToLoraError, require

log = logging.getLogger(__name__)

_MAX_SCRIPT_SIZE_RATIO = 0.85  # of a superscript's font size to that of the text before it
_MAX_BLANK_PAGE_OPERATORS = 200  # a border or a rule; text converted to outlines takes far more
_MAX_LISTED_PAGES = 20


class _TextRun(NamedTuple):
    start: int  # offsets into the page's text
    end: int
    x: float
    y: float
    font_size: float


def extract_pdf_text(content: bytes, name: str, skip_scanned_pages: bool) -> str:
    """A page that is an image with no text is an error, unless `skip_scanned_pages`. `name` is used in messages."""
    try:
        pages = PdfReader(io.BytesIO(content)).pages
        texts = [_extract_page_text(page) for page in pages]
        scanned = [index + 1 for index, text in enumerate(texts) if _is_scanned(pages[index], text)]
    except FileNotDecryptedError as error:
        raise CtxToLoraError(f"{name} needs a password. Save a copy without one.") from error
    except Exception as error:  # a damaged file can raise nearly anything
        raise CtxToLoraError(f"Cannot read the PDF {name} ({error}). Save it again, or as text.") from error
    require(any(texts) and len(scanned) < len(texts), f"{name} holds no text. If it is a scan, run OCR on it first.")
    if scanned:
        listed = ", ".join(map(str, scanned[:_MAX_LISTED_PAGES])) + ", ..." * (len(scanned) > _MAX_LISTED_PAGES)
        problem = f"{name} has no text on {len(scanned)} of its {len(texts)} pages ({listed})."
        require(
            skip_scanned_pages,
            f"{problem} Run OCR on it, or leave those pages out with --skip-scanned-pages "
            "(in selfgen, selfgen.skip_scanned_pages=true).",
        )
        log.warning("%s They are left out.", problem)
    text = "\n\n".join(filter(None, texts))
    # A font's encoding can yield NULs and lone surrogates.
    return text.replace("\0", "").encode(errors="replace").decode()


def _is_scanned(page: PageObject, text: str) -> bool:
    """Whether a page shows an image or a drawing, and no text but its number."""
    if len(text) > 10 or any(map(str.isalpha, text)) or (contents := page.get_contents()) is None:
        return False
    operators = [operator for _, operator in contents.operations]
    return b"Do" in operators or b"INLINE IMAGE" in operators or len(operators) > _MAX_BLANK_PAGE_OPERATORS


def _extract_page_text(page: PageObject) -> str:
    text, runs = _extract_runs(page)
    insertions = sorted(
        [*_mark_scripts(text, runs), *_position_annotations(page, text, runs)], key=lambda pair: pair[0]
    )
    parts = []
    start = 0
    for offset, inserted in insertions:
        parts += [text[start:offset], inserted]
        start = offset
    return "".join([*parts, text[start:]]).strip()


def _extract_runs(page: PageObject) -> tuple[str, list[_TextRun]]:
    """The page's text, and the position of each of its runs in one font."""
    fragments = []

    def record_fragment(fragment: str, page_matrix: Any, text_matrix: Any, font: Any, font_size: float) -> None:
        _, _, skew, scale, x, y = mult(text_matrix, page_matrix)
        fragments.append((fragment.strip(), x, y, font_size * math.hypot(skew, scale)))

    text = page.extract_text(visitor_text=record_fragment)
    runs = []
    end = 0
    for fragment, *geometry in fragments:
        if fragment and (start := text.find(fragment, end, end + len(fragment) + 64)) >= 0:
            end = start + len(fragment)
            runs.append(_TextRun(start, end, *geometry))
    return text, runs


def _mark_scripts(text: str, runs: list[_TextRun]) -> Iterator[tuple[int, str]]:
    """Yield insertions that separate a number from adjacent digits in a smaller font: an exponent or footnote mark."""
    for previous, run in pairwise(runs):
        if previous.end == run.start and text[run.start - 1 : run.start + 1].isdigit():
            if run.font_size < _MAX_SCRIPT_SIZE_RATIO * previous.font_size:
                yield run.start, "_" if run.y < previous.y else "^"
            elif previous.font_size < _MAX_SCRIPT_SIZE_RATIO * run.font_size:
                yield run.start, " "


def _position_annotations(page: PageObject, text: str, runs: list[_TextRun]) -> Iterator[tuple[int, str]]:
    """Yield an insertion for each form value: after the text on its left, or else with its name at the page's end."""
    seen = set()
    for reference in page.annotations or []:
        annotation = reference.get_object()
        if not isinstance(annotation, DictionaryObject) or not (value := _get_annotation_value(annotation)):
            continue
        left, bottom, _, top = RectangleObject(_get_field_entry(annotation, "/Rect"))
        labels = [run for run in runs if min(bottom, top) - 2 <= run.y <= max(bottom, top) and run.x <= left]
        field_name = _get_field_entry(annotation, "/TU") or _get_field_entry(annotation, "/T")
        if labels and _get_field_entry(annotation, "/FT") != "/Btn":  # a checkbox's label is usually on its right
            yield max(labels, key=lambda run: run.x).end, f" {value}"
        elif (field_name, value) not in seen:  # each button of a radio group has the group's value
            seen.add((field_name, value))
            yield len(text), f"\n{field_name}: {value}" if field_name else f"\n{value}"


def _get_annotation_value(annotation: DictionaryObject) -> str:
    """The value of a form field, or the text that was typed onto the page."""
    if annotation.get("/Subtype") == "/FreeText":
        value = _get_field_entry(annotation, "/Contents")
    else:
        value = _get_field_entry(annotation, "/V")
    if isinstance(value, NameObject):  # a button's state, such as /Yes or /Off
        return value.removeprefix("/")
    return ", ".join(item.strip() for item in (value if isinstance(value, list) else [value]) if isinstance(item, str))


def _get_field_entry(annotation: DictionaryObject, key: str) -> Any:
    value = annotation.get_inherited(key)
    return None if value is None else value.get_object()
