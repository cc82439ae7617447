"""Find the table in a CSV, XLSX or Parquet file, and give its rows."""

import csv
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa

from receipt_audit.core.text import shown
from receipt_audit.errors import UsageError
from receipt_audit.storage import files

#: A title and notes may take this many rows above the header.
_HEADER_WITHIN = 100
_SAMPLE_BYTES = 1 << 20
_DELIMITERS = ",;\t|"

#: Each row comes with the number by which its reader would look for it.
Rows = Iterator[tuple[int, Sequence[Any]]]


class Sheet(NamedTuple):
    #: Each as `column_name` gives it.
    header: list[str]
    rows: Rows


def column_name(cell: Any) -> str:
    return " ".join(str(cell).replace("_", " ").split()).casefold()


@contextmanager
def open_sheet(
    address: str, columns: Sequence[str], sheet: str | None, encoding: str | None
) -> Iterator[Sheet]:
    """Yield the table whose header has these columns. The file's content tells its kind."""
    with files.given(address), files.open_input(address) as file:
        start = file.read(_SAMPLE_BYTES)
        file.seek(0)
        if start.startswith(b"PAR1"):
            yield _parquet(file, columns)
        elif start.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
            yield _workbook(file, columns, sheet)
        else:
            yield _text(file, start, columns, encoding)


def _below_header(rows: Rows, columns: Sequence[str], passed: list[list[str]]) -> Sheet | None:
    """Look for the header. `passed` gathers the other rows, for the message if there is none."""
    for _, cells in islice(rows, _HEADER_WITHIN):
        header = list(map(column_name, cells))
        if all(column_name(column) in header for column in columns):
            return Sheet(header, rows)
        passed.append([str(cell).strip() for cell in cells if str(cell).strip()])
    return None


def _no_header(columns: Sequence[str], passed: list[list[str]]) -> ValueError:
    wanted = set(map(column_name, columns))
    if not any(passed):
        return ValueError("the file is empty")
    likeliest = max(passed, key=lambda row: (len(wanted & set(map(column_name, row))), len(row)))
    absent = [c for c in columns if column_name(c) not in map(column_name, likeliest)]
    return ValueError(
        f"no header has the column {' or '.join(absent)}; the likeliest header is {', '.join(map(shown, likeliest[:30]))}"
    )


def _text(file: BinaryIO, start: bytes, columns: Sequence[str], encoding: str | None) -> Sheet:
    from charset_normalizer import from_bytes

    if encoding is None:
        # The end of the sample may lie inside a character.
        whole = start if len(start) < _SAMPLE_BYTES else start.rstrip(bytes(range(128, 256)))
        found = from_bytes(whole, threshold=1, cp_isolation=["utf_8", "utf_16", "cp1252"]).best()
        encoding = "utf_8" if found is None else found.encoding
    try:
        # What cannot be decoded does harm only in the columns that are read, and is refused there.
        text = io.TextIOWrapper(file, encoding, "replace", newline="")
    except LookupError:
        raise UsageError(f"--encoding: there is no text encoding {encoding}") from None
    passed: list[list[str]] = []
    for delimiter in _DELIMITERS:
        text.seek(0)
        if text.read(1) != "\ufeff":
            text.seek(0)
        if table := _below_header(_lines(text, delimiter), columns, passed):
            return table
    raise _no_header(columns, passed)


def _lines(text: io.TextIOWrapper, delimiter: str) -> Rows:
    reader, ended = csv.reader(text, delimiter=delimiter, skipinitialspace=True), 0
    try:
        for cells in reader:
            # A quote that is not closed swallows rows. A remark of several lines has few delimiters.
            if (more := reader.line_num - ended - 1) and any(
                line.count(delimiter) >= max(len(cells) - 1, 1)
                for cell in cells
                for line in cell.splitlines()[1:]
            ):
                raise csv.Error(f"a quote is left open, and takes in {more:,} more lines")
            yield ended + 1, cells
            ended = reader.line_num
    except csv.Error as error:
        raise ValueError(f"row {ended + 1}: {error}") from None


def _workbook(file: BinaryIO, columns: Sequence[str], name: str | None) -> Sheet:
    from python_calamine import CalamineError, CalamineWorkbook

    def rows_of(sheet: Any) -> Rows:
        return enumerate(sheet.iter_rows(preserve_errors=True), 1)

    passed: list[list[str]] = []
    try:
        with CalamineWorkbook.from_filelike(file) as book:
            names = [n for n in book.sheet_names if not name or column_name(n) == column_name(name)]
            if not names:
                raise ValueError(f"it has no sheet {name}, only {', '.join(book.sheet_names)}")
            sheets = ((n, book.get_sheet_by_name(n, load_merged_cells=False)) for n in names)
            tables = {
                name: table
                for name, sheet in sheets
                if sheet.start is not None
                and (table := _below_header(rows_of(sheet), columns, passed))
            }
    except CalamineError as error:
        raise ValueError(f"it cannot be read as a workbook: {error}") from None
    if len(tables) > 1:
        raise ValueError(f"the sheets {', '.join(tables)} have these columns; give --sheet")
    if not tables:
        raise _no_header(columns, passed)
    return tables.popitem()[1]


def _parquet(file: BinaryIO, columns: Sequence[str]) -> Sheet:
    import pyarrow.parquet as pq

    def rows() -> Iterator[Sequence[Any]]:
        try:
            table = pq.ParquetFile(file)
            yield table.schema_arrow.names
            for batch in table.iter_batches(16_384):
                yield from zip(*map(_values, batch.columns), strict=True)
        except (pa.ArrowException, OSError) as error:
            raise ValueError(f"it cannot be read as Parquet: {error}") from None

    passed: list[list[str]] = []
    if (found := _below_header(enumerate(rows()), columns, passed)) is None:
        raise _no_header(columns, passed[:1])
    return found


def _values(column: pa.Array) -> list[Any]:
    """Arrow writes a time as ISO 8601, and a narrow float with no digits that it never had."""
    if pa.types.is_temporal(column.type):
        column = column.cast(pa.string())
    elif pa.types.is_float32(column.type):
        column = column.cast(pa.string()).cast(pa.float64())
    return list(column.to_pylist())
