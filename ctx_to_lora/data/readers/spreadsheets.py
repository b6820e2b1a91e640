"""Reading CSV, TSV and Excel files as rows. Each cell is read as its displayed text, preserving 007 and 1.50."""

import ast
import csv
import logging
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from decimal import ROUND_HALF_UP, Decimal, localcontext
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ctx_to_lora.data.readers.columns import normalize_name, resolve_column_names, to_text
from ctx_to_lora.data.readers.json_records import parse_json
from ctx_to_lora.data.readers.splits import SPLIT_NAMES
from ctx_to_lora.errors import CtxToLoraError, require

log = logging.getLogger(__name__)

MAX_WORKBOOK_BYTES = 2**28  # uncompressed: a workbook is loaded whole
MAX_SHEET_CELLS = 5_000_000

NumberedRows = Iterator[tuple[int, dict[str, Any]]]

_MAX_TITLE_LINES = 50
_LIST_COLUMNS = ("prompts", "questions", "responses", "answers", "answers_spans", "history")
_CONTAINER = re.compile(r"""[\[{]\s*(["'{].*)?[\]}]""", re.DOTALL)
_STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
_STRING_LIST = re.compile(rf"\[\s*(?:{_STRING}(?:\s*,\s*{_STRING})*+)?\s*\]")
_NUMBER_LIST = re.compile(r"\[\s*-?[\d.]+(?:\s*,\s*-?[\d.]+)*+\s*\]")
_MESSAGE_LIST_START = re.compile(r"""\[\s*\{\s*["'](role|from|content)["']""")
_SQUAD_ANSWER_START = re.compile(r"""\{\s*["'](text|answer_start)["']\s*:\s*(\[|array\()""")
_QUOTED_CELL = re.compile(r'"(?:[^"]|"")*+"')
_NUMBER_FORMAT = re.compile(r"(?P<prefix>[^#0?]*)(?P<integer>[#,]*0+)(?:\.(?P<decimals>0+))?(?P<suffix>[^#0?]*)")


def read_delimited_rows(
    path: Path, read_lines: Callable[[], Iterator[str]], columns: Mapping[str, str]
) -> NumberedRows:
    """The rows of a CSV or TSV file with their line numbers. Each call of `read_lines` starts from the first line."""
    csv.field_size_limit(2**31 - 1)
    head = list(islice(read_lines(), _MAX_TITLE_LINES))
    if not head:
        return
    header_index, delimiter = max(
        ((index, delimiter) for index in range(len(head)) for delimiter in ",;\t|"),
        key=lambda choice: _score_header(_split_line(head[choice[0]], choice[1]), choice[0], columns),
    )
    is_unquoted = delimiter == "\t" and _has_literal_quotes(islice(read_lines(), header_index, None))
    reader = csv.reader(
        islice(read_lines(), header_index, None),
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if is_unquoted else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=True,
    )

    def read_records() -> Iterator[tuple[int, list[str]]]:
        line_number = header_index + 1
        try:
            for cells in reader:
                yield line_number, cells
                line_number = header_index + reader.line_num + 1
        except csv.Error as error:
            raise CtxToLoraError(
                f"{path}, line {line_number} is not valid CSV: {error}. "
                'Close each quote, and write one inside a cell as "".'
            ) from error

    remedy = f"Put quotes around any cell that holds {delimiter!r} or a line break, and remove any notes."
    yield from _build_rows(read_records(), columns, f"{path}, line", remedy)


def read_workbook_rows(path: Path, columns: Mapping[str, str]) -> Iterator[tuple[str, NumberedRows]]:
    """The location and the rows of each visible sheet that has a known column. The other sheets are logged."""
    tables = {}
    for sheet in _load_sheets(path):
        records = list(enumerate(_read_cells(sheet, path), 1))
        scores = [_score_header(cells, index, columns) for index, (_, cells) in enumerate(records[:_MAX_TITLE_LINES])]
        if any(any(cells) for _, cells in records):
            known_count = max(scores)[0] if sheet.sheet_state == "visible" else 0
            tables[sheet.title] = known_count, records[scores.index(max(scores)) :]
    titles = [title for title, (known_count, _) in tables.items() if known_count] or list(tables)[:1]
    require(
        len(titles) < 2 or not any(normalize_name(title) in SPLIT_NAMES for title in titles),
        f"{path} has the sheets {', '.join(titles)}, which name splits. Save each sheet as a file of its own.",
    )
    if omitted := [title for title in tables if title not in titles]:
        log.warning("%s: left out sheets that are hidden or have no known column: %s", path, ", ".join(omitted))
    for title in titles:
        location = f"{path}, sheet {title}"
        yield location, _build_rows(iter(tables[title][1]), columns, f"{location}, row", "Name every column.")


def _build_rows(
    records: Iterator[tuple[int, list[str]]], columns: Mapping[str, str], location_prefix: str, remedy: str
) -> NumberedRows:
    """The first record is the header. Blank records and repeats of the header are not rows."""
    row_number, header_cells = next(records)
    header = [normalize_name(cell) for cell in header_cells]
    header_text = [cell.strip().lower() for cell in header_cells]
    names = resolve_column_names(columns)
    for name in _list_known_columns(columns):
        require(
            header.count(name) < 2,
            f"{location_prefix} {row_number} has more than one {name} column. Rename the others.",
        )
    width = max((index + 1 for index, name in enumerate(header) if name), default=0)
    for row_number, record in records:
        cells = [cell.strip() for cell in record]
        if not any(cells) or [cell.lower().lstrip("\ufeff") for cell in cells] == header_text:
            continue
        location = f"{location_prefix} {row_number}"
        require(
            len(cells) >= width and not any(cells[width:]),
            f"{location} has {len(cells)} cells, and the header has {width}. {remedy}",
        )
        named_cells = ((name, cell) for name, cell in zip(header, cells, strict=False) if name)
        yield row_number, {name: _parse_cell(cell, name, names, location) for name, cell in named_cells}


def _parse_cell(cell: str, column: str, names: Mapping[str, Sequence[str]], location: str) -> Any:
    """The list or object in a cell, if its column can hold one. Otherwise the cell's text."""
    if not cell.startswith(("[", "{")) or not _holds_container(cell, column, names):
        return cell
    try:
        return parse_json(cell, f"{location}: the list under {column}", "Write lists as JSON, or use parquet.")
    except CtxToLoraError:
        # pandas writes a `repr`. That of a NumPy array, ['a' 'b'], would evaluate to one string.
        if _STRING_LIST.fullmatch(cell) or cell.startswith(("[{", "{")):
            with suppress(ValueError, TypeError, SyntaxError, MemoryError):
                return ast.literal_eval(cell)
        raise


def _holds_container(cell: str, column: str, names: Mapping[str, Sequence[str]]) -> bool:
    if column in (*_LIST_COLUMNS, *names["qas"], *names["messages"]):
        return bool(_CONTAINER.fullmatch(cell) or _NUMBER_LIST.fullmatch(cell))
    if column in (*names["question"], *names["answer"]) and _MESSAGE_LIST_START.match(cell):
        return True
    # In a `response` or `completion` column, text that looks like a list is the literal training target.
    is_answer_column = column in names["answer"] and column not in ("response", "completion")
    return is_answer_column and bool(_STRING_LIST.fullmatch(cell) or _SQUAD_ANSWER_START.match(cell))


def _list_known_columns(columns: Mapping[str, str]) -> set[str]:
    return {*chain.from_iterable(resolve_column_names(columns).values()), "instruction", "input", "output"}


def _split_line(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])


def _score_header(cells: list[str], line_index: int, columns: Mapping[str, str]) -> tuple[int, bool, int, int]:
    """Return a sort key that is highest for the first line with the most known column names."""
    names = {normalize_name(cell) for cell in cells} - {""}
    return len(names & _list_known_columns(columns)), len(names) > 1, -line_index, len(cells)


def _has_literal_quotes(lines: Iterable[str]) -> bool:
    """Whether a TSV file has one record a line, and a cell that starts with a quote but is not a quoted cell."""
    widths = set()
    has_literal_quote = False
    for line in lines:
        if line.strip():
            cells = [cell.strip() for cell in line.split("\t")]
            widths.add(len(cells))
            has_literal_quote |= any(cell.startswith('"') and not _QUOTED_CELL.fullmatch(cell) for cell in cells)
    return has_literal_quote and len(widths) == 1 and widths != {1}


def _load_sheets(path: Path) -> list[Any]:
    from openpyxl import load_workbook

    try:
        with zipfile.ZipFile(path) as archive:
            size = sum(member.file_size for member in archive.infolist() if member.filename.endswith(".xml"))
        if size <= MAX_WORKBOOK_BYTES:
            return load_workbook(path, data_only=True, keep_links=False).worksheets
    except Exception as error:  # a damaged file can raise nearly anything
        raise CtxToLoraError(f"Cannot read {path} as xlsx ({error}). Save it again, with no password.") from error
    raise CtxToLoraError(f"{path} is over {MAX_WORKBOOK_BYTES:,} bytes uncompressed. Save it as CSV.")


def _read_cells(sheet: Any, path: Path) -> list[list[str]]:
    """Return the text of each cell. A cell merged over several rows, such as a shared context, is repeated in each."""
    require(
        sheet.max_row * sheet.max_column <= MAX_SHEET_CELLS,
        f"{path}, sheet {sheet.title} has over {MAX_SHEET_CELLS:,} cells. Save it as CSV.",
    )
    rows = [[_format_cell(cell) for cell in row] for row in sheet.iter_rows()]
    for merged in sheet.merged_cells.ranges:
        for row in rows[merged.min_row : merged.max_row]:
            row[merged.min_col - 1] = rows[merged.min_row - 1][merged.min_col - 1]
    return rows


def _format_cell(cell: Any) -> str:
    """Numbers keep their percent sign, currency, decimals and leading zeros. An error such as #N/A is blank."""
    if cell.data_type == "e":
        return ""
    if type(cell.value) in (int, float):
        pattern = re.sub(r"\[\$([^\]-]*)[^\]]*\]", r"\1", cell.number_format.split(";")[0])  # [$€-407] is €
        if match := _NUMBER_FORMAT.fullmatch(re.sub(r'[_*].|\[[^\]]*\]|["\\]', "", pattern)):
            value = Decimal(f"{abs(cell.value):.15g}") * (100 if "%" in match["suffix"] else 1)
            grouping = "," if "," in match["integer"] else ""
            with localcontext(rounding=ROUND_HALF_UP):  # as Excel rounds
                integer, point, decimals = f"{value:{grouping}.{len(match['decimals'] or '')}f}".partition(".")
            digits = integer.zfill(match["integer"].count("0")) + point + decimals
            return f"{'-' * (cell.value < 0)}{match['prefix']}{digits}{match['suffix']}"
    return to_text(float(f"{cell.value:.15g}") if type(cell.value) is float else cell.value, "cell")
