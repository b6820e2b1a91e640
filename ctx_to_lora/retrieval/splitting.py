"""Splitting a document into passages along its own structure: sections, paragraphs, list items and table rows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import regex

from ctx_to_lora.data.tokenization.chunks import cut_text

MIN_PASSAGE_TOKENS = 64  # a shorter paragraph is joined with the next one in its section
MAX_HEADING_CHARACTERS = 80  # of a heading that has no Markdown markup
WRAP_WIDTHS = range(20, 200)  # the line lengths, in characters, of text that may be hard-wrapped
FULL_LINE_FRACTION = 0.8  # of the wrap width; proportional fonts make full lines differ in length
PLAIN_HEADING_LEVEL = 7  # below every Markdown level

UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_UNSPACED_CHARACTER = regex.compile(rf"[{UNSPACED_SCRIPTS}\u3000-\u303f\uff00-\uffef]")
_CODE_FENCE = regex.compile(r"\s*(?:```|~~~)[^`]*$")
_ATX_HEADING = regex.compile(r" {0,3}(#{1,6})\s+\S")
_SETEXT_UNDERLINE = regex.compile(r"={3,}|-{3,}")
_LIST_ITEM_OR_ROW = regex.compile(r"\s*(?:[-*+\u2022\u25aa\u25cf]\s|\(?(?:\d{1,3}|[a-z])[.)]\s)|.*[|\t]")
_TABLE_RULE = regex.compile(r"[\s|:]*-[-\s|:]*")
_UNINDENTED_LINE_BREAK = regex.compile(r"\n(?=\S)")

TokenCounter = Callable[[str], int]


@dataclass(frozen=True)
class Passage:
    """A part of a document that the hypernetwork encodes independently."""

    text: str  # it starts with the heading of its section
    token_count: int
    parent_headings: str = ""  # of the enclosing sections; retrieval matches them, but they are not encoded


@dataclass
class _Section:
    headings: list[str]  # its own, after those of any empty sections just before it
    parent_headings: str = ""
    blocks: list[str] = field(default_factory=list)


def split_passages(text: str, max_tokens: int, count_tokens: TokenCounter) -> list[Passage]:
    """Split `text` into passages, in order. Only whitespace is lost or changed.

    Args:
        text: The document.
        max_tokens: The limit on a passage's tokens, including its heading.
        count_tokens: Returns the number of tokens in a string.
    """
    passages = []
    for section in _parse_sections(text):
        heading = "\n".join(section.headings)
        blocks = section.blocks
        if not blocks or count_tokens(heading) > max_tokens // 2:
            blocks = [heading, *blocks]
            heading = ""
        prefix = heading and heading + "\n"
        for body in _group_blocks(blocks, max_tokens - count_tokens(prefix), count_tokens):
            # Token counts are not exactly additive, so `cut_text` enforces the limit on the joined text.
            for passage in cut_text(prefix + body, max_tokens, count_tokens):
                passages.append(Passage(passage, count_tokens(passage), section.parent_headings))
            prefix = heading and section.headings[-1] + "\n"
    return passages


def _parse_sections(text: str) -> list[_Section]:
    sections = [_Section([])]
    open_headings: dict[int, str] = {}  # by level
    for (block, level), (next_block, _) in pairwise([*_parse_blocks(text), ("", 0)]):
        if not level and next_block and _is_plain_heading(block) and not _is_plain_heading(next_block):
            level = PLAIN_HEADING_LEVEL
        if not level:
            sections[-1].blocks.append(block)
            continue
        open_headings = {other: heading for other, heading in open_headings.items() if other < level}
        if sections[-1].blocks:
            sections.append(_Section([]))
        sections[-1].headings.append(block)
        sections[-1].parent_headings = "\n".join(open_headings.values())
        open_headings[level] = block[: WRAP_WIDTHS.stop]
    return sections


def _parse_blocks(text: str) -> Iterator[tuple[str, int]]:
    """Yield each heading with its level, and each fenced code block or run of non-blank lines with level 0."""
    lines: list[str] = []
    in_code = False
    for line in map(str.rstrip, text.splitlines()):
        if _CODE_FENCE.match(line) or in_code:
            lines.append(line)
            in_code ^= bool(_CODE_FENCE.match(line))
        elif len(lines) == 1 and _SETEXT_UNDERLINE.fullmatch(line):
            yield f"{lines.pop()}\n{line}", 1 if line[0] == "=" else 2
        elif (heading := _ATX_HEADING.match(line)) or not line:
            if lines:
                yield _unwrap_lines(lines), 0
                lines = []
            if heading:
                yield line, len(heading[1])
        else:
            lines.append(line)
    if lines:
        yield _unwrap_lines(lines), 0


def _is_plain_heading(block: str) -> bool:
    is_short_line = len(block) <= MAX_HEADING_CHARACTERS and "\n" not in block
    return is_short_line and block[-1].isalnum() and ": " not in block and not _LIST_ITEM_OR_ROW.match(block)


def _unwrap_lines(lines: list[str]) -> str:
    """Join `lines`. In hard-wrapped prose, only the line breaks that end a paragraph or a list item are kept."""
    width = sorted(map(len, lines))[len(lines) * 9 // 10]
    if width not in WRAP_WIDTHS or any(map(_CODE_FENCE.match, lines)):
        return "\n".join(lines)
    separators = []
    mid_sentence_count = 0
    for line, next_line in pairwise(lines):
        next_word = next_line.split()[0]
        is_unspaced = _UNSPACED_CHARACTER.match(line[-1]) and _UNSPACED_CHARACTER.match(next_word)
        is_full = len(line) + (1 if is_unspaced else len(next_word)) >= FULL_LINE_FRACTION * width
        if not is_full or _LIST_ITEM_OR_ROW.match(next_line):
            separators.append("\n")
        else:
            separators.append("" if is_unspaced else " ")
            mid_sentence_count += (
                line[-1].isalpha() if is_unspaced else " " in line and next_word.isalpha() and next_word.islower()
            )
    if 4 * mid_sentence_count < len(separators):
        return "\n".join(lines)
    pairs = zip(separators, lines[1:], strict=True)
    return lines[0] + "".join(separator + (line if separator == "\n" else line.lstrip()) for separator, line in pairs)


def _group_blocks(blocks: list[str], max_tokens: int, count_tokens: TokenCounter) -> list[str]:
    """Split the blocks that exceed `max_tokens`, and join the short ones with their neighbors."""
    groups: list[str] = []
    group_tokens = 0
    for block_index, block in enumerate(blocks):
        for piece_index, piece in enumerate(_split_block(block, max_tokens, count_tokens)):
            token_count = count_tokens(piece) + 2  # for the separator
            is_short_ending = block_index == len(blocks) - 1 and token_count < MIN_PASSAGE_TOKENS // 2
            is_short = group_tokens < MIN_PASSAGE_TOKENS or is_short_ending
            if groups and is_short and group_tokens + token_count <= max_tokens:
                groups[-1] += ("\n" if piece_index else "\n\n") + piece
                group_tokens += token_count
            else:
                groups.append(piece)
                group_tokens = token_count
    return groups


def _split_block(block: str, max_tokens: int, count_tokens: TokenCounter) -> list[str]:
    """Split a block that exceeds `max_tokens` into table rows under their header, or into lines or sentences."""
    if count_tokens(block) <= max_tokens:
        return [block]
    lines = block.split("\n")
    if len(lines) > 2 and sum("|" in line or "\t" in line for line in lines) >= 0.9 * len(lines):
        header_line_count = 2 if _TABLE_RULE.fullmatch(lines[1]) else 1
        header = "\n".join(lines[:header_line_count]) + "\n"
        if (header_tokens := count_tokens(header)) <= max_tokens // 2:
            rows = "\n".join(lines[header_line_count:])
            return [header + part for part in cut_text(rows, max_tokens - header_tokens, count_tokens)]
    return [
        part for line in _UNINDENTED_LINE_BREAK.split(block) for part in _cut_evenly(line, max_tokens, count_tokens)
    ]


def _cut_evenly(text: str, max_tokens: int, count_tokens: TokenCounter) -> list[str]:
    """`cut_text` with parts of similar length, so that the last part is not a lone sentence."""
    token_count = count_tokens(text)
    if token_count <= max_tokens:
        return [text]
    mean_tokens = token_count / math.ceil(token_count / max_tokens)
    return cut_text(text, min(max_tokens, math.ceil(1.2 * mean_tokens)), count_tokens)
