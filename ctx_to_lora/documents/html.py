"""The text that a browser shows for an HTML page. Nothing that the page links to is fetched."""

import re
from itertools import dropwhile
from typing import Any

from inscriptis.css_profiles import CSS_PROFILES
from inscriptis.html_engine import Inscriptis
from inscriptis.model.config import ParserConfig
from inscriptis.model.table import TableOutputLimitError
from lxml import etree
from lxml.html import HTMLParser

from ctx_to_lora.errors import CtxToLoraError

_DELETED_TAGS = ("del", "s", "strike")
_HIDDEN_TAGS = ("annotation", "annotation-xml", "iframe")  # a formula's source; a frame's fallback text
_BLOCK_TAGS = ("caption", "option", "textarea", "text")
_FORMATTING_TAGS = ("span", "b", "i", "u", "em", "strong", "font", "mark", "wbr")  # may be inside a number
_UNLABELLED_INPUTS = ("hidden", "password", "submit", "reset", "button", "image", "file")
_SCRIPT_MARKS = {"sup": "^", "sub": "_"}
_SCRIPT_STYLE = re.compile(r"vertical-align\s*:\s*(sup|sub)", re.IGNORECASE)
_STRUCK_STYLE = re.compile(r"text-decoration[\w-]*\s*:[^;]*line-through", re.IGNORECASE)
_ORDINAL_SUFFIX = re.compile(r"st|nd|rd|th|er|re|e")
_NUMBER_START = re.compile(r"[\d$€£¥]")
_NON_XML_CHARACTERS = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")  # lxml parses these, but cannot set them
_KEPT_SPACE = "\ufdd0"  # a noncharacter, which replaces the spaces that must not be collapsed
_EMPTY_CELL = "-"


def extract_html_text(html: str, name: str) -> str:
    """Deleted text is left out, 10<sup>3</sup> becomes 10^3, and form controls show their values.

    `name` is used in error messages.
    """
    # Without `huge_tree`, libxml2 silently drops whatever follows a long inline image or 256 unclosed tags.
    root = etree.fromstring(html.encode(), HTMLParser(encoding="utf-8", huge_tree=True, remove_comments=True))
    if root is None:
        return ""
    root.extend(list(root.itersiblings()))  # what follows the first </html>
    _rewrite_elements(root)
    _separate_numbers(root)
    _preserve_layout(root)
    try:
        text = Inscriptis(root, ParserConfig(css=CSS_PROFILES["strict"])).get_text()
    except RecursionError as error:
        raise CtxToLoraError(f"The tags of {name} are nested too deeply. Save it as text.") from error
    except TableOutputLimitError as error:
        raise CtxToLoraError(f"A table in {name} is too large to lay out. Save it as text.") from error
    # Tables are padded into columns, which costs tokens.
    return re.sub(r"  +", "  ", text).replace(_KEPT_SPACE, " ")


def _rewrite_elements(root: Any) -> None:
    """Express in tags and text what the layout engine would otherwise ignore."""
    for element in list(root.iter(etree.Element)):
        style = element.get("style", "")
        if element.tag in _DELETED_TAGS + _HIDDEN_TAGS or _STRUCK_STYLE.search(style):
            del element[:]
            element.text = None
        elif element.tag in _BLOCK_TAGS:
            element.tag = "div"
        elif element.tag == "input":
            element.text = _remove_non_xml(_format_input(element))
        elif element.tag in ("msup", "msub") and len(element) == 2:
            element[1].tag = element.tag.removeprefix("m")
        elif element.tag == "mfrac" and len(element) == 2:
            element[0].tail = "/"
        elif element.tag == "span" and (match := _SCRIPT_STYLE.search(style)):
            element.tag = match[1].lower()


def _preserve_layout(root: Any) -> None:
    """Keep the spaces of preformatted text, and mark empty table cells, so that later cells stay in their columns."""
    pre_depth = 0
    for event, element in etree.iterwalk(root, ("start", "end")):
        if element.tag == "pre":
            pre_depth += 1 if event == "start" else -1
        attribute = "text" if event == "start" else "tail"
        if pre_depth and (text := getattr(element, attribute)):
            setattr(element, attribute, _remove_non_xml(text.replace(" ", _KEPT_SPACE)))
    for row in root.iter("tr"):
        for cell in filter(_is_empty, dropwhile(_is_empty, row.iterchildren("td", "th", reversed=True))):
            cell.text = _EMPTY_CELL


def _is_empty(element: Any) -> bool:
    return not any(text.strip() for text in element.itertext())


def _format_input(element: Any) -> str:
    kind = element.get("type", "text").lower()
    if kind in ("checkbox", "radio"):
        return "[x] " if "checked" in element.attrib else "[ ] "
    return "" if kind in _UNLABELLED_INPUTS else f" {element.get('value', '')} "


def _separate_numbers(root: Any) -> None:
    """Mark superscripts and subscripts, and put a space between numbers that only markup separates."""
    previous = " "  # the last character so far
    script_tag = None  # of a superscript or subscript that has started and has no text yet
    at_boundary = False
    for event, element in etree.iterwalk(root, ("start", "end")):
        if element.tag in _SCRIPT_MARKS:
            script_tag = element.tag if event == "start" else None
        at_boundary |= element.tag not in _FORMATTING_TAGS or "class" in element.attrib
        attribute = "text" if event == "start" else "tail"
        if not (text := getattr(element, attribute)):
            continue
        if script_tag and _needs_script_mark(script_tag, previous, text):
            mark = _SCRIPT_MARKS[script_tag]
            is_compound = re.search(r"\w\s*[-+\u2212*/]\s*\w", text)
            setattr(element, attribute, _remove_non_xml(f"{mark}({text})" if is_compound else mark + text))
        elif at_boundary and previous.isdigit() and _NUMBER_START.match(text):
            setattr(element, attribute, _remove_non_xml(f" {text}"))
        previous = text[-1]
        script_tag = None
        at_boundary = False


def _needs_script_mark(tag: str, previous: str, text: str) -> bool:
    """Return whether a superscript or subscript needs ^ or _. H2O, 1st and a bracketed footnote mark do not."""
    if tag == "sub":
        return previous.isdigit() and text[0].isalnum()
    return (
        not previous.isspace()
        and bool(re.match(r"[-+\u2212]?\w", text))
        and not (previous.isdigit() and _ORDINAL_SUFFIX.fullmatch(text))
    )


def _remove_non_xml(text: str) -> str:
    return _NON_XML_CHARACTERS.sub("", text)
