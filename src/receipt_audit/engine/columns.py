"""Vectorised grouping and look-up, on Arrow's hash tables and numpy."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar
from zlib import crc32

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from receipt_audit.schemas.tables import TEXT, TIME

T = TypeVar("T")
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Column = Any

#: Text with few different values.
LABEL = pa.dictionary(pa.int32(), TEXT)
#: Stands for no time in an array of instants. It is later than all, so a minimum passes over it.
NEVER = np.iinfo(np.int64).max


def whole(column: Column) -> Any:
    return column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column


def _encoded(column: Column) -> Any:
    return whole(column if pa.types.is_dictionary(column.type) else pc.dictionary_encode(column))


def codes(column: Column) -> Ints:
    """Number the different values from 0. Null counts as one more value."""
    encoded = _encoded(column)
    return np.asarray(encoded.indices.fill_null(len(encoded.dictionary)), np.int64)


def labels(column: Column) -> tuple[Ints, list[Any]]:
    """Return `codes`, and the value of each code."""
    encoded = _encoded(column)
    return codes(encoded), [*encoded.dictionary.to_pylist(), None]


def decoded(column: Column, kind: type[T]) -> tuple[Ints, list[T]]:
    """Decode a column of JSON that has no nulls, each different text once."""
    numbers, texts = labels(column)
    decoder = msgspec.json.Decoder(kind)
    return numbers, [decoder.decode(text) for text in texts[:-1]]


def encoded(values: Iterable[Any], numbers: Ints) -> Any:
    """Make a column of JSON: row i has `values[numbers[i]]`."""
    return spread([msgspec.json.encode(value).decode() for value in values], numbers)


def spread(values: Sequence[str | None], numbers: NDArray[Any]) -> Any:
    """Make a column of labels: row i has `values[numbers[i]]`."""
    return pa.array(values, TEXT).dictionary_encode().take(pa.array(numbers))


def constant(value: str | None, rows: int) -> Any:
    return spread([value], np.zeros(rows, np.int64))


def where(column: Column, test: Callable[[Any], bool]) -> Mask:
    """Apply a test to a column of labels, once for each different value."""
    numbers, values = labels(column)
    return np.array([test(value) for value in values], np.bool_)[numbers]


def present(column: Column) -> Mask:
    return flags(pc.is_valid(column))


def flags(column: Column) -> Mask:
    return np.asarray(whole(column).fill_null(False).to_numpy(zero_copy_only=False), np.bool_)


def ints(column: Column) -> Ints:
    """Return integers or instants, with `NEVER` for null."""
    return np.asarray(whole(column).cast(pa.int64()).fill_null(NEVER), np.int64)


def times(instants: Ints) -> Any:
    return pa.array(instants, pa.int64(), mask=instants == NEVER).cast(TIME)


def combined(*numberings: NDArray[Any]) -> Ints:
    """Number the different combinations of several numberings, from 0 and with no gaps."""
    total, span = np.zeros(len(numberings[0]), np.int64), 1
    for numbers in numberings:
        size = int(numbers.max(initial=0)) + 1
        if span * size >= 2**62:
            total = codes(pa.array(total))
            span = int(total.max(initial=0)) + 1
        total, span = total * size + numbers, span * size
    return codes(pa.array(total))


def count(groups: Ints) -> int:
    return int(groups.max(initial=-1)) + 1


def firsts(groups: Ints, size: int | None = None) -> Ints:
    """Return the first row of each group, and -1 for a group with no rows."""
    rows = minimum(groups, np.arange(len(groups)), count(groups) if size is None else size)
    return np.where(rows == NEVER, -1, rows)


def minimum(groups: Ints, values: Ints, size: int) -> Ints:
    least = np.full(size, NEVER)
    np.minimum.at(least, groups, values)
    return least


def any_in(groups: Ints, mask: Mask, size: int) -> Mask:
    found = np.zeros(size, np.bool_)
    found[groups[mask]] = True
    return found


def at(values: NDArray[Any], rows: Ints, default: Any) -> NDArray[Any]:
    """Pick values by row, with a default where the row is -1."""
    return np.append(values, np.array([default], values.dtype))[rows]


def pick(column: Column, rows: Ints) -> Any:
    """Pick from a column or table by row, with null where the row is -1."""
    return column.take(pa.array(rows, mask=rows < 0))


def joined(*columns: Column) -> Any:
    """Chain columns of one type, without copying."""
    chunks = [
        chunk for c in columns for chunk in (c.chunks if isinstance(c, pa.ChunkedArray) else [c])
    ]
    return pa.chunked_array(chunks, columns[0].type)


def ragged(starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
    """Expand runs. Return each item's run, and its index: `starts[run]` onwards."""
    runs = np.repeat(np.arange(len(lengths)), lengths)
    return runs, np.arange(len(runs)) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)


def bucket_of(key: str, buckets: int) -> int:
    return crc32(key.encode()) % buckets


def buckets_of(keys: Column, buckets: int) -> Ints:
    """`bucket_of` for a column. Rows with no key meet no others, so they are dealt out evenly."""
    if buckets == 1:
        return np.zeros(len(keys), np.int64)
    texts = whole(keys).cast(pa.binary()).fill_null(b"").to_numpy(zero_copy_only=False)
    hashes = np.fromiter(map(crc32, texts), np.int64, len(texts))
    return np.where(present(keys), hashes, np.arange(len(keys))) % buckets


def values(column: Column) -> list[Any]:
    """Return Python values, several times faster than `to_pylist` does for labels."""
    if pa.types.is_dictionary(column.type):
        numbers, distinct = labels(column)
        return list(map(distinct.__getitem__, numbers.tolist()))
    return list(column.to_pylist())
