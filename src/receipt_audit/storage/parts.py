"""Parquet parts of a run's tables, as bytes and back."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from receipt_audit import columns
from receipt_audit.schemas.tables import TEXT
from receipt_audit.storage import runs

_DICTIONARY_BYTES = 256 << 20
#: Each night adds parts, and each part costs every later night some time. So those with fewer
#: rows than this are merged, once there are a few.
SMALL_ROWS = 16_384
_FEW = 4


def to_parquet(table: pa.Table, *, public: bool = True) -> pa.Buffer:
    """Labels stay dictionary-encoded on their way out, and every reader sees plain text.

    What only we read has its texts apart from their lengths, which zstd packs twice as fast.
    """
    leaves = dict(map(_leaf, table.schema))
    texts = [] if public else [path for path, kind in leaves.items() if kind == TEXT]
    sink = pa.BufferOutputStream()
    pq.write_table(
        table,
        sink,
        row_group_size=1 << 22,
        use_dictionary=[path for path, kind in leaves.items() if pa.types.is_dictionary(kind)],
        dictionary_pagesize_limit=_DICTIONARY_BYTES,
        compression="zstd",
        column_encoding=dict.fromkeys(texts, "DELTA_LENGTH_BYTE_ARRAY"),
        write_statistics=[
            field.name for field in table.schema if pa.types.is_timestamp(field.type)
        ],
        write_batch_size=1 << 14,
        store_schema=False,
    )
    return sink.getvalue()


def _leaf(field: pa.Field) -> tuple[str, pa.DataType]:
    """Return the path and type of the Parquet column that holds a field's values."""
    if pa.types.is_list(field.type):
        return f"{field.name}.list.element", field.type.value_type
    return field.name, field.type


def read_parquet(source: Any, schema: pa.Schema) -> pa.Table:
    """Read the schema's columns, with its labels left encoded. One that the file lacks is null."""
    metadata = pq.read_metadata(source)
    stored = {path.partition(".")[0] for path in map(_path, metadata.schema)}
    fields = [field for field in schema if field.name in stored]
    labels = [field.name for field in fields if pa.types.is_dictionary(field.type)]
    file = pq.ParquetFile(source, metadata=metadata, read_dictionary=labels, pre_buffer=False)
    table = file.read([field.name for field in fields], use_threads=False)
    return columns.conformed(table, schema, metadata.num_rows)


def _path(column: Any) -> str:
    return str(column.path)


def read_earlier(address: str, digest: str, schema: pa.Schema) -> pa.Table:
    return read_parquet(pa.BufferReader(runs.read_checked(address, digest)), schema)


def with_labels(schema: pa.Schema, *names: str) -> pa.Schema:
    return pa.schema([f.with_type(columns.LABEL) if f.name in names else f for f in schema])


def to_merge(rows: Mapping[str, int]) -> list[list[str]]:
    """Given the rows of each part, return the groups of parts that should become one."""
    small = sorted((count, name) for name, count in rows.items() if count < SMALL_ROWS)
    groups: list[list[str]] = []
    total = SMALL_ROWS
    for count, name in small if len(small) >= _FEW else ():
        if total >= SMALL_ROWS:
            groups.append([])
            total = 0
        groups[-1].append(name)
        total += count
    return [group for group in groups if len(group) > 1]
