"""How stages hand rows to each other: one Arrow file for each sender, one batch for each receiver.

Names are deterministic and writes are whole, so a task that runs twice does no harm.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from receipt_audit.engine.columns import LABEL, Ints, buckets_of
from receipt_audit.engine.job import Job, Layout
from receipt_audit.schemas.tables import TEXT
from receipt_audit.storage import files

_ROW_BITS = 32
_SHORT_DICTIONARY = 256


class Channel(NamedTuple):
    name: str
    schema: pa.Schema

    def table(self, columns: Any) -> pa.Table:
        """Take this channel's columns from a table or a mapping."""
        return pa.table({name: columns[name] for name in self.schema.names}).cast(self.schema)

    def send(self, job: Job, sender: str, columns: Any, receivers: Ints, count: int) -> None:
        """Send row i to the task `receivers[i]` of `count`."""
        if not len(receivers):
            return
        table = self.table(columns).unify_dictionaries().combine_chunks()
        if count > 1:
            table = _with_long_dictionaries_spelt_out(table, count).take(
                np.argsort(receivers.astype(np.min_scalar_type(count)), kind="stable")
            )
        (batch,) = table.to_batches()
        options = pa.ipc.IpcWriteOptions(compression="zstd" if files.is_remote(job.work) else None)
        with (
            files.writing(files.join(job.work, self.name, sender)) as sink,
            pa.ipc.new_file(sink, batch.schema, options=options) as writer,
        ):
            start = 0
            for rows in np.bincount(receivers, minlength=count).tolist():
                writer.write_batch(batch.slice(start, rows))
                start += rows

    def send_by_key(self, job: Job, layout: Layout, sender: str, columns: Any, key: str) -> None:
        self.send(job, sender, columns, buckets_of(columns[key], layout.buckets), layout.buckets)

    def send_back(self, job: Job, layout: Layout, sender: str, columns: Any, refs: Ints) -> None:
        """Send rows to the shards that hold the facts that they are about."""
        self.send(
            job,
            sender,
            {**columns, "row": refs & (1 << _ROW_BITS) - 1},
            refs >> _ROW_BITS,
            layout.shards,
        )

    def receive(self, job: Job, receiver: int) -> pa.Table:
        batches = []
        folder = files.join(job.work, self.name)
        for name in files.names(folder):
            address = files.join(folder, name)
            with files.open_arrow(address) as file, files.translated("read", address):
                batch = pa.ipc.open_file(file).get_batch(receiver)
            if batch.num_rows:
                batches.append(batch if batch.schema == self.schema else batch.cast(self.schema))
        return (
            pa.Table.from_batches(batches, self.schema).unify_dictionaries()
            if batches
            else self.schema.empty_table()
        )


def _with_long_dictionaries_spelt_out(table: pa.Table, receivers: int) -> pa.Table:
    """Each receiver loads each sender's whole dictionary, so it could come to hold the store's."""
    most = max(table.num_rows // receivers, _SHORT_DICTIONARY)
    for index, column in enumerate(table.columns):
        if column.type == LABEL and len(column.chunk(0).dictionary) > most:
            table = table.set_column(index, table.field(index).name, column.cast(TEXT))
    return table


def refs_of(shard: int, rows: int) -> Ints:
    """A ref names one fact of the store: its shard and its row there."""
    return np.arange(rows) + (shard << _ROW_BITS)
