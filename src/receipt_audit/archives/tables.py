"""The rows of Parquet, ORC, Avro and SQLite files."""

import io
import itertools
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import closing
from typing import Any
from urllib.parse import quote

import orjson

from receipt_audit.archives import codecs, orc_process
from receipt_audit.archives.streams import (
    Budget,
    DamageError,
    NotReadError,
    Source,
    Stream,
    decoding,
)
from receipt_audit.core import limits
from receipt_audit.errors import StorageError

Row = dict[str, Any]

_READ_WHOLE_BYTES = 256 * limits.MIB
_ROWS_AT_ONCE = 32  # Each may be 16 MiB.
_AVRO_CODECS = {"bzip2": "bzip2", "xz": "xz", "zstandard": "zstd"}


def _guarded(items: Iterator[Any]) -> Iterator[Any]:
    while (item := decoding(next, items, None)) is not None:
        yield item


def parquet_rows(source: Source) -> Iterator[Row]:
    return _guarded(_parquet_rows(source))


def _parquet_rows(source: Source) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    # Buffered, Arrow allocates whatever a damaged page header asks for. Whole columns it only slices.
    file = pq.ParquetFile(
        pa.PythonFile(source, "r"),
        buffer_size=source.chunk_bytes if source.size > _READ_WHOLE_BYTES else 0,
        pre_buffer=False,
        page_checksum_verification=True,
    )
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    Budget(source.size).spend(size=sum(group.total_byte_size for group in groups))
    count = 0
    for batch in file.iter_batches(_ROWS_AT_ONCE, use_threads=False):
        count += len(batch)
        yield from _arrow_rows(batch)
    if count != file.metadata.num_rows:
        raise DamageError(f"it gave {count:,} of its {file.metadata.num_rows:,} rows")


def orc_rows(source: Source) -> Iterator[Row]:
    return _guarded(_orc_rows(source))


def _orc_rows(source: Source) -> Iterator[Row]:
    """`source` is a file on the local disk."""
    for number in itertools.count():
        try:
            if (stripe := orc_process.stripe(source.address, number)) is None:
                return
        except ChildProcessError as error:
            raise StorageError(f"cannot read an ORC file: {error}") from None
        for start in range(0, len(stripe), _ROWS_AT_ONCE):
            yield from _arrow_rows(stripe.slice(start, _ROWS_AT_ONCE))


def _arrow_rows(batch: Any) -> Iterator[Row]:
    import pyarrow as pa

    columns = []
    for cells in batch.columns:
        if isinstance(cells, pa.ExtensionArray):
            cells = cells.storage
        kind = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
        if kind in (pa.string(), pa.large_string(), pa.string_view()):
            cells = cells.cast(pa.binary() if kind == pa.string() else pa.large_binary())
        elif pa.types.is_temporal(kind):
            cells = pa.nulls(len(cells))  # Python has no value for some, and JSON for any.
        columns.append(cells.to_pylist(maps_as_pydicts="strict"))
    names = distinct(batch.schema.names)
    return (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))


def distinct(names: list[str]) -> list[str]:
    """Number the columns that have no name, or the name of an earlier one."""
    taken: dict[str, None] = {}
    for number, name in enumerate(names, 1):
        while not name or name in taken:
            name = f"{name}#{number}"
        taken[name] = None
    return list(taken)


def avro_rows(stream: Stream, budget: Budget) -> Iterator[Row]:
    return _guarded(_avro_rows(stream, budget))


def _avro_rows(stream: Stream, budget: Budget) -> Iterator[Row]:
    """`fastavro.reader` would expand each block without any bound, so the blocks are opened here."""
    import fastavro

    read: Any = fastavro.schemaless_reader
    header = read(stream, fastavro.read.HEADER_SCHEMA)
    codec = header["meta"].get("avro.codec", b"null").decode()
    if codec not in ("null", "snappy", "deflate", *_AVRO_CODECS):
        raise NotReadError("unreadable", f"it is Avro with the codec {codec}")
    _takes_bytes(declared := orjson.loads(header["meta"]["avro.schema"]), {})
    schema = fastavro.parse_schema(declared)
    while stream.head():
        count, data = read(stream, "long"), read(stream, "bytes")
        if stream.read(len(header["sync"])) != header["sync"]:
            raise DamageError("a block is cut off or corrupt")
        if codec == "snappy":
            data = codecs.snappy_block(data[:-4])  # A checksum follows.
        elif codec == "deflate":  # Some writers leave part of zlib's checksum behind it.
            data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, limits.EXPANSION_BYTES)
        elif codec != "null":
            inner = codecs.decoded(_AVRO_CODECS[codec], Stream([data]), budget)
            data = b"".join(inner.take(limits.EXPANSION_BYTES))
        block = io.BytesIO(data)
        for _ in range(count):
            row = read(block, schema)
            yield row if type(row) is dict else {"value": row}
        if block.read(1):
            raise DamageError("a block holds more rows than it states")
    stream.raise_deferred()


def _takes_bytes(schema: Any, named: dict[str, bool | None]) -> bool:
    """Refuse a schema under which a few bytes could stand for endless items or endless depth."""
    if type(schema) is list:
        return bool([_takes_bytes(branch, named) for branch in schema])
    if type(schema) is str:
        if (known := named.get(schema.rpartition(".")[2], schema != "null")) is None:
            raise NotReadError("unreadable", "it is Avro with a recursive schema")
        return known
    kind, name = schema["type"], schema.get("name", "").rpartition(".")[2]
    if kind in ("record", "error"):
        named[name] = None
        named[name] = any([_takes_bytes(field["type"], named) for field in schema["fields"]])  # noqa: C419
    elif kind == "fixed":
        named[name] = schema["size"] > 0
    elif kind == "array" and not _takes_bytes(schema["items"], named):
        raise NotReadError("unreadable", "it is Avro with an array of empty items")
    elif kind == "map":
        _takes_bytes(schema["values"], named)
    elif kind not in ("array", "enum"):
        return _takes_bytes(kind, named)
    return named.get(name) is not False


def sqlite_tables(path: str) -> Iterator[tuple[str, Iterator[Row]]]:
    """Yield each stored table. Views and computed columns would run the file's own SQL."""
    with closing(
        decoding(lambda: sqlite3.connect(f"file:{quote(path)}?immutable=1", uri=True))
    ) as database:
        database.text_factory = bytes
        listed = "SELECT name FROM sqlite_schema WHERE type = 'table' AND rootpage ORDER BY name"
        decoding(database.execute, "PRAGMA trusted_schema = OFF")
        for (name,) in decoding(lambda: database.execute(listed).fetchall()):
            table = decoding(bytes.decode, name)
            yield table, _guarded(_sqlite_rows(database, table))


def _sqlite_rows(database: sqlite3.Connection, table: str) -> Iterator[Row]:
    def quoted(name: str) -> str:
        return '"' + name.replace('"', '""') + '"'

    names = [
        n.decode() for (n,) in database.execute("SELECT name FROM pragma_table_info(?)", [table])
    ]
    query = f"SELECT {', '.join(map(quoted, names))} FROM {quoted(table)} NOT INDEXED"
    for row in database.execute(query):
        yield dict(zip(names, row, strict=True))
