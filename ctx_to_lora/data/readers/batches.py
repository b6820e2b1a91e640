"""Batches of numbered rows, one per shard. Rows are parsed lazily, so skipping a batch is cheap."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ctx_to_lora.data.ragged import compute_offsets
from ctx_to_lora.data.readers.columns import TOKEN_COLUMNS
from ctx_to_lora.errors import CtxToLoraError

BATCH_ROWS = 4096
BATCH_BYTES = 2**22


@dataclass(frozen=True)
class RowBatch:
    file: str
    unit: str  # what `numbers` counts, such as "line" or "row"
    numbers: Sequence[int]
    raw: Any  # a list or an Arrow table, with an item for each number
    parse: Callable[["RowBatch"], Iterable[Any]] = lambda batch: batch.raw
    provenance: Mapping[str, Any] = field(default_factory=dict)  # the metadata of a shard written by `selfgen`

    def __len__(self) -> int:
        return len(self.numbers)

    def slice(self, start: int, stop: int | None) -> "RowBatch":
        return replace(self, numbers=self.numbers[start:stop], raw=self.raw[start:stop])

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        return zip(self.numbers, self.parse(self), strict=True)


def batch_rows(
    file: str, unit: str, numbered: Iterable[tuple[int, Any]], size: Callable[[Any], int]
) -> Iterator[RowBatch]:
    """Group `numbered` items into batches. `size` estimates an item's size in bytes."""
    numbers = []
    items = []
    total = 0
    for row_number, item in numbered:
        numbers.append(row_number)
        items.append(item)
        total += size(item)
        if len(items) == BATCH_ROWS or total >= BATCH_BYTES:
            yield RowBatch(file, unit, numbers, items)
            numbers = []
            items = []
            total = 0
    if items:
        yield RowBatch(file, unit, numbers, items)


def compute_batch_row_count(size_bytes: int, rows: int) -> int:
    """Return the number of rows per batch, for a table of `rows` rows and `size_bytes` bytes."""
    return min(BATCH_ROWS, max(1, BATCH_BYTES * rows // max(1, size_bytes)))


def iterate_arrow_batches(file: str, tables: Iterable[Any], provenance: Mapping[str, Any]) -> Iterator[RowBatch]:
    first = 1
    for table in tables:
        # A table of up to twice the batch size is not split.
        step = compute_batch_row_count(table.nbytes // 2, len(table))
        for start in range(0, len(table), step):
            part = table[start : start + step]
            yield RowBatch(file, "row", range(first, first + len(part)), part, _convert_arrow_rows, provenance)
            first += len(part)


def _convert_arrow_rows(batch: RowBatch) -> list[dict[str, Any]]:
    table = pa.table(batch.raw)
    try:
        columns = {
            name: _to_arrays(column.combine_chunks()) if name in TOKEN_COLUMNS else _convert_column(column)
            for name, column in zip(table.column_names, table.columns, strict=True)
        }
    except UnicodeError as error:
        raise CtxToLoraError(f"{batch.file} holds text that is not UTF-8. Write the file again.") from error
    return [{name: values[row] for name, values in columns.items()} for row in range(len(batch))]


def _convert_column(column: pa.ChunkedArray) -> list[Any]:
    if column.type == pa.float32():  # through its shortest decimal form, or 3.1 would become 3.0999999046325684
        column = column.cast(pa.string()).cast(pa.float64())
    return column.to_pylist()


def _to_arrays(column: pa.Array) -> Any:
    """Convert nested lists of numbers to views of one NumPy array, which is far faster than Python objects."""
    if not isinstance(column, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        return column.to_numpy(zero_copy_only=False)
    values = _to_arrays(column.flatten())
    lengths = np.asarray(pc.list_value_length(column).fill_null(0))
    if isinstance(values, np.ndarray) and len(values) and (lengths == lengths[0]).all():
        return values.reshape(len(lengths), -1, *values.shape[1:])
    return [values[start:stop] for start, stop in pairwise(compute_offsets(lengths).tolist())]
