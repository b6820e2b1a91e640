"""Extracting the text of a plain text, HTML, PDF or Word file."""

import re
import sys
import unicodedata
from pathlib import Path

from ctx_to_lora.errors import CtxToLoraError, require

MAX_DOCUMENT_BYTES = 2**26
HTML_SUFFIXES = (".html", ".htm", ".xhtml")
SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", ".pdf", ".docx", *HTML_SUFFIXES)

_HTML_START = re.compile(r"\s*<(?:!doctype html|html)", re.IGNORECASE)
_DECLARED_CHARSET = re.compile(rb"""<(?:meta[^<>]+charset|\?xml[^<>]+encoding)\s*=\s*["']?([\w:.-]+)""", re.IGNORECASE)
_CHARSET_SEARCH_BYTES = 8192


def read_document(name: str | Path, *, skip_scanned_pages: bool = False) -> str:
    """Return the normalized text of a plain text, HTML, PDF or Word file.

    Args:
        name: The file's path, or "-" for standard input.
        skip_scanned_pages: Whether to skip the pages of a PDF that are images with no text, instead of raising an
            error.
    """
    try:
        with sys.stdin.buffer if name == "-" else Path(name).expanduser().open("rb") as file:
            content = file.read(MAX_DOCUMENT_BYTES + 1)
    except OSError as error:
        raise CtxToLoraError(f"Cannot read {name}: {error.strerror}. Name a text, HTML, PDF or Word file.") from error
    return parse_document(content, str(name), skip_scanned_pages=skip_scanned_pages)


def parse_document(content: bytes, name: str, *, skip_scanned_pages: bool = False) -> str:
    """Return the normalized text of a file's content.

    Args:
        content: The file's bytes. Text is UTF-8, unless a byte order mark or an HTML page's charset says otherwise.
        name: Used for its suffix and in error messages. It is never opened.
        skip_scanned_pages: Read a PDF even though some of its pages are images with no text.
    """
    require(len(content) <= MAX_DOCUMENT_BYTES, f"{name} is over the limit of 64 MiB. Split it.")
    suffix = Path(name).suffix.lower()
    if content.startswith(b"%PDF-") or (content and suffix == ".pdf"):
        from ctx_to_lora.documents.pdf import extract_pdf_text

        text = extract_pdf_text(content, name, skip_scanned_pages)
    elif content.startswith(b"PK\x03\x04") or (content and suffix == ".docx"):
        from ctx_to_lora.documents.word import extract_word_text

        text = extract_word_text(content, name, MAX_DOCUMENT_BYTES)
    else:
        is_html = suffix in HTML_SUFFIXES or bool(_HTML_START.match(content[:1024].decode("latin-1")))
        text = _decode_text(content, name, is_html)
        if is_html or _HTML_START.match(text):
            from ctx_to_lora.documents.html import extract_html_text

            text = extract_html_text(text, name)
    text = normalize_text(text)
    require(text, f"{name} is empty. Give a document with some text in it.")
    return text


def normalize_text(text: str) -> str:
    """Return `text` in Unicode NFC with LF line endings, without trailing or surrounding whitespace."""
    return unicodedata.normalize("NFC", "\n".join(line.rstrip() for line in text.splitlines()).strip())


def _decode_text(content: bytes, name: str, is_html: bool) -> str:
    """Try UTF-8 before the declared charset, because editors convert a page without updating its declaration."""
    import webencodings

    declared = _DECLARED_CHARSET.search(content, 0, _CHARSET_SEARCH_BYTES) if is_html else None
    for encoding in ["utf-8", declared[1].decode()] if declared else ["utf-8"]:
        try:
            text, _ = webencodings.decode(content, encoding, errors="strict")
        except (UnicodeError, LookupError):
            continue
        if "\0" not in text and not text.startswith("{\\rtf"):
            return str(text)
    raise CtxToLoraError(f"{name} is not UTF-8 text. Save it as a PDF, as .docx, or as text or HTML in UTF-8.")
