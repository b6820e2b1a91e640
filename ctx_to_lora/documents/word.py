"""The text of a Word document: its body, tables and notes, with tracked changes accepted."""

import io
import logging
import zipfile

import mammoth

from ctx_to_lora.documents.html import extract_html_text
from ctx_to_lora.errors import CtxToLoraError

log = logging.getLogger(__name__)


def extract_word_text(content: bytes, name: str, max_xml_bytes: int) -> str:
    """`content` is a .docx file with at most `max_xml_bytes` of uncompressed XML. `name` is used in messages."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = archive.infolist()
        if not any(member.filename.startswith("word/") for member in members):
            raise ValueError("it is another kind of ZIP archive")
        if sum(member.file_size for member in members if member.filename.endswith((".xml", ".rels"))) > max_xml_bytes:
            raise ValueError(f"its XML is over the limit of {max_xml_bytes:,} bytes")
        result = mammoth.convert_to_html(
            io.BytesIO(content), convert_image=lambda image: [], include_embedded_style_map=False
        )
    except Exception as error:  # a damaged file can raise nearly anything
        raise CtxToLoraError(
            f"Cannot read {name} as a Word document ({error}). Save it as a PDF or as text."
        ) from error
    if any("oMath" in message.message for message in result.messages):
        log.warning("%s: left out its equations. To keep them, save it as a PDF.", name)
    return extract_html_text(result.value, name)
