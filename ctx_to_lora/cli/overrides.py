"""Quoting the values that Hydra's override grammar would reject or misread, such as most file names."""

import os
import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

# An element of a list, a dictionary or a sweep, after its key if it has one.
_ELEMENT = re.compile(r"""(?P<key>\s*(?:\w+:\s*)?)(?P<value>'[^']*'|"[^"]*"|[^\[\]{},]+)""")


def quote_override(argument: str, is_sweep: bool) -> str:
    """Quote the value of `key=value` where Hydra needs it. Other arguments are returned unchanged.

    Args:
        argument: One command-line argument.
        is_sweep: Whether the command has `-m`, so that commas separate values.
    """
    key, separator, value = argument.partition("=")
    if not separator or key.startswith("-"):
        return argument
    if value != "null" and os.path.exists(value):  # noqa: PTH110 (`Path.exists` raises on a long value)
        return f"{key}={_quote_text(value)}"
    if _is_parsable(value):
        return argument
    if value.startswith(("[", "{")) or (is_sweep and "," in value):
        elements = _ELEMENT.sub(lambda match: match["key"] + _quote_element(match["value"]), value)
        return f"{key}={elements}" if _is_parsable(elements) else argument
    return f"{key}={_quote_text(value)}"


def _quote_element(value: str) -> str:
    return value if _is_parsable(value) else _quote_text(value.strip())


def _quote_text(text: str) -> str:
    literal = re.sub(r"(\\*)\$\{", r"\1\1\\${", text) if os.path.exists(text) else text  # noqa: PTH110
    return QuotedString(literal, Quote.single).with_quotes()


def _is_parsable(value: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([f"key={value}"])
    except HydraException:
        return False
    return True
