"""Write and read the Parquet parts of a run's tables."""

from collections.abc import Iterable
from hashlib import sha256
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from receipt_audit.engine.job import Job, Tally
from receipt_audit.schemas.tables import TABLES, TEXT
from receipt_audit.storage import files, runs

_DICTIONARY_BYTES = 256 << 20


def to_parquet(table: pa.Table, *, public: bool = True) -> pa.Buffer:
    """Labels stay dictionary-encoded on their way out, and every reader sees plain text.

    What only we read has its texts apart from their lengths, which zstd packs twice as fast.
    """
    texts = [] if public else [field.name for field in table.schema if field.type == TEXT]
    paths = {
        field.name: f"{field.name}.list.element" if pa.types.is_list(field.type) else field.name
        for field in table.schema
        if pa.types.is_dictionary(
            getattr(field.type, "value_type", None) if pa.types.is_list(field.type) else field.type
        )
    }
    sink = pa.BufferOutputStream()
    pq.write_table(
        table,
        sink,
        row_group_size=1 << 22,
        use_dictionary=list(paths.values()),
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


def write_part(job: Job, tally: Tally, name: str, part: str, columns: Any) -> None:
    """Write one part of a table. Where the last run has the same bytes, share its storage."""
    table = pa.table({column: columns[column] for column in TABLES[name].names})
    if table.num_rows:
        tally.counts["rows"][name] += table.num_rows
        store(job, tally, f"{name}/{part}.parquet", to_parquet(table))


def write_rows(
    job: Job, tally: Tally, name: str, batches: Iterable[list[Any]], *, counted_by: str
) -> None:
    """Write a table, a part for each batch of rows, and count the values of one column."""
    for number, batch in enumerate(batches):
        table = pa.table([list(column) for column in zip(*batch, strict=True)], schema=TABLES[name])
        tally.counts[name].update(table[counted_by].to_pylist())
        write_part(job, tally, name, f"part-{number:05}", table)


def store(job: Job, tally: Tally, path: str, data: bytes | pa.Buffer) -> None:
    digest = tally.parts[path] = sha256(memoryview(data)).hexdigest()
    address = files.join(job.run_dir, path)
    if job.previous is not None and job.is_published and not files.is_remote(job.out):
        twin = job.previous.paths.get(digest)
        if (
            twin
            and files.link(files.join(job.previous.folder, twin), address)
            and files.sha256(address) == digest
        ):
            return
    files.write(address, data)


def read_parquet(source: Any, schema: pa.Schema) -> pa.Table:
    """Read the schema's columns, with those that it declares as labels left encoded."""
    labels = [field.name for field in schema if pa.types.is_dictionary(field.type)]
    table = pq.ParquetFile(source, read_dictionary=labels, pre_buffer=False).read(
        schema.names, use_threads=False
    )
    return table.select(schema.names).cast(schema)


def read_earlier(address: str, digest: str, schema: pa.Schema) -> pa.Table:
    return read_parquet(pa.BufferReader(runs.read_checked(address, digest)), schema)


def with_labels(schema: pa.Schema, *names: str) -> pa.Schema:
    return pa.schema(
        [f.with_type(pa.dictionary(pa.int32(), TEXT)) if f.name in names else f for f in schema]
    )
