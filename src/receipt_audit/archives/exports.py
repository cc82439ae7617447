"""Database exports in CSV and Parquet, where one column holds the receipt."""

import csv
from codecs import BOM_UTF8
from collections.abc import Iterator
from itertools import chain
from typing import Any

import orjson

from receipt_audit.archives import framing
from receipt_audit.archives.containers import decoding
from receipt_audit.archives.streams import Budget, DamageError, Source, Stream
from receipt_audit.core import limits

#: A row's number, the JSON text of its cell, and whether that was made from typed columns.
Cell = tuple[int, bytes, bool]

_DELIMITERS = ",;\t|"
_READ_WHOLE_BYTES = 256 * limits.MIB
_ROWS_AT_ONCE = 32  # Each may be 16 MiB.


class NoSuchColumnError(Exception):
    def __init__(self, column: str, present: list[str]) -> None:
        super().__init__(f"it has no single column {column!r}, only {present[:20]!r}")


def csv_cells(stream: Stream, column: str, budget: Budget, *, tabs: bool) -> Iterator[Cell]:
    csv.field_size_limit(2 * limits.RECORD_BYTES)
    rows = map(_text, chain.from_iterable(framing.lines(stream.take(), budget)))
    first = next((line for line in rows if line.strip()), "")
    headers = {
        d: decoding(next, csv.reader([first], delimiter=d), []) for d in "\t" * tabs + _DELIMITERS
    }
    delimiter = next((d for d, names in headers.items() if names.count(column) == 1), None)
    if delimiter is None:
        raise NoSuchColumnError(column, max(headers.values(), key=len))
    index, width = headers[delimiter].index(column), len(headers[delimiter])
    reader = csv.reader(rows, delimiter=delimiter, strict=True)
    position = 0
    while (row := decoding(next, reader, None)) is not None:
        if any(row):
            position += 1
            # A row of another width was split wrongly, so no one cell of it can be believed.
            cell = row[index] if len(row) == width else delimiter.join(row)
            yield position, cell.encode(errors="surrogateescape") or b"null", False


def _text(line: framing.Text) -> str:
    if isinstance(line, framing.Oversize):
        raise DamageError("a line is longer than 16 MiB, so the rows after it cannot be told apart")
    return line.removeprefix(BOM_UTF8).decode(errors="surrogateescape")


def parquet_cells(source: Source, column: str, budget: Budget) -> Iterator[Cell]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    # Buffered, Arrow allocates whatever a damaged page header asks for. Whole columns it only slices.
    buffer = source.chunk_bytes if source.size > _READ_WHOLE_BYTES else 0
    file = decoding(
        lambda: pq.ParquetFile(
            pa.PythonFile(source, "r"),
            buffer_size=buffer,
            pre_buffer=False,
            page_checksum_verification=True,
        )
    )
    names = file.schema_arrow.names
    if names.count(column) != 1:
        raise NoSuchColumnError(column, names)
    budget.spend(lines=file.metadata.num_rows)
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    Budget(source.size).spend(size=sum(group.total_byte_size for group in groups))
    batches = file.iter_batches(_ROWS_AT_ONCE, columns=[column], use_threads=False)
    cells = chain.from_iterable(iter(lambda: decoding(_next_cells, batches), None))
    position = 0
    for position, value in enumerate(cells, 1):
        text = (
            value
            if type(value) is bytes
            else decoding(orjson.dumps, value, str, orjson.OPT_NON_STR_KEYS)
        )
        budget.spend(size=len(text))
        yield position, text, type(value) in (dict, list)
    if position != file.metadata.num_rows:
        raise DamageError(f"it gave {position:,} of its {file.metadata.num_rows:,} rows")


def _next_cells(batches: Iterator[Any]) -> list[Any] | None:
    import pyarrow as pa

    if (batch := next(batches, None)) is None:
        return None
    cells = batch.column(0)
    if isinstance(cells, pa.ExtensionArray):
        cells = cells.storage
    kind = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        cells = cells.cast(pa.binary() if kind == pa.string() else pa.large_binary())
    return list(cells.to_pylist(maps_as_pydicts="strict"))
