"""The one way in which stages meet: tagged batches, grouped by key.

The graph is a single line of ParDo and GroupByKey, as the DaskRunner gets tagged outputs,
Partition and second leaves wrong without a word. So a stage takes the batches of its own channels,
and passes the others on unopened.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import apache_beam as beam
import msgspec
import numpy as np
import pyarrow as pa

from receipt_audit import columns
from receipt_audit.columns import Ints
from receipt_audit.pipelines.job import Job, Layout, PackedJob, Tally
from receipt_audit.pipelines.runners.patches import Step
from receipt_audit.pipelines.runners.spill import Handle

T = TypeVar("T")

#: A channel's name, a key, the sender, the run's layout, and the batch. As a plain tuple, which
#: Beam encodes without pickling.
Parcel = tuple[str, int, str, bytes, Handle]

_PASSING = 1 << 31
_ROW_BITS = 32


class Rows(NamedTuple):
    """A channel of Arrow batches."""

    name: str
    schema: pa.Schema

    def table(self, given: Any) -> pa.Table:
        """Take this channel's columns from a table or a mapping. Those that it lacks are null."""
        return columns.conformed(given, self.schema)


@dataclass(frozen=True)
class Notes(Generic[T]):
    """A channel of single values, such as the description of a task."""

    name: str
    kind: type[T]


TALLIES = Notes("tallies", Tally)


class Task:
    """One key of one stage: what came for it, and what it sends on.

    It sees its batches in the order of their senders, so a task that runs twice writes the same bytes.
    """

    def __init__(self, job: Job, stage: str, key: int, parcels: Iterable[Parcel] = ()) -> None:
        self.job, self.key, self.tally, self._name = job, key, Tally(), f"{stage}/{key:08}"
        self._inbox: defaultdict[str, list[Handle]] = defaultdict(list)
        self._layout = b""
        self.sent: list[Parcel] = []
        for channel, _, _, layout, handle in sorted(parcels, key=lambda parcel: parcel[2]):
            self._inbox[channel].append(handle)
            self._layout = layout or self._layout
        if self._layout:
            self.tally.layout = msgspec.msgpack.decode(self._layout, type=Layout)

    @property
    def layout(self) -> Layout:
        assert self.tally.layout is not None
        return self.tally.layout

    def lay_out(self, layout: Layout) -> None:
        self.tally.layout, self._layout = layout, msgspec.msgpack.encode(layout)

    def rows(self, channel: Rows) -> pa.Table:
        tables = [columns.from_ipc(self.job.spill.get(h)) for h in self._inbox[channel.name]]
        if not tables:
            return channel.schema.empty_table()
        return pa.concat_tables(tables).unify_dictionaries()

    def has(self, channel: Rows | Notes[Any]) -> bool:
        return bool(self._inbox[channel.name])

    def notes(self, channel: Notes[T]) -> Iterator[T]:
        decoder = msgspec.msgpack.Decoder(channel.kind)
        return (decoder.decode(self.job.spill.get(h)) for h in self._inbox[channel.name])

    def note(self, channel: Notes[T], value: T, *keys: int) -> None:
        self._post(channel.name, msgspec.msgpack.encode(value), keys)

    def send(self, channel: Rows, given: Any, *keys: int) -> None:
        if (table := channel.table(given)).num_rows:
            self._post(channel.name, self.packed(table), keys)

    def scatter(self, channel: Rows, given: Any, keys: Ints) -> None:
        """Send row i to the task `keys[i]`."""
        if not len(keys):
            return
        table = channel.table(given).unify_dictionaries().combine_chunks()
        if not (keys[:-1] <= keys[1:]).all():
            table = table.take(
                np.argsort(keys.astype(np.min_scalar_type(keys.max())), kind="stable")
            )
        sizes, start = np.bincount(keys), 0
        for key in np.flatnonzero(sizes).tolist():
            self._post(channel.name, self.packed(table.slice(start, sizes[key])), (key,))
            start += sizes[key]

    def deal(self, channel: Rows, given: Any, key: str) -> None:
        """Send each row to the hash bucket of its key."""
        self.scatter(channel, given, columns.buckets_of(given[key], self.layout.buckets))

    def answer(self, channel: Rows, given: Mapping[str, Any], refs: Ints) -> None:
        """Send rows to the shards that hold the facts that they are about, with their `row` there."""
        self.scatter(channel, {**given, "row": refs & (1 << _ROW_BITS) - 1}, refs >> _ROW_BITS)

    def packed(self, table: pa.Table) -> pa.Buffer:
        return columns.to_ipc(table, compressed=self.job.spill.descriptor is None)

    def finish(self, consumed: int) -> list[Parcel]:
        """Each batch is counted as it is sent and as it is taken, so that none is lost unnoticed."""
        self.tally.count("batches", "in flight", len(self.sent) - consumed)
        self.note(TALLIES, self.tally, 0)
        return self.sent

    def _post(self, channel: str, data: Any, keys: Iterable[int]) -> None:
        handle = self.job.spill.put(data)
        for key in keys:
            self.sent.append(
                (channel, key, f"{self._name}/{len(self.sent):08}", self._layout, handle)
            )


def refs_of(shard: int, rows: int) -> Ints:
    """A ref names one fact of the store: its shard and its row there."""
    return np.arange(rows) + (shard << _ROW_BITS)


class Stage(beam.PTransform):  # type: ignore[misc]
    """A stage of the audit. It takes the batches of the stage before, and gives its own."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job


class Shuffle(Stage):
    """Bring the batches of some channels together by key, and run a function on each key's."""

    def __init__(
        self, job: Job, work: Callable[[Task], None], *channels: Rows | Notes[Any], name: str = ""
    ) -> None:
        super().__init__(job)
        self._work, self._name = work, name or work.__name__
        self._channels = frozenset(channel.name for channel in channels)

    def default_label(self) -> str:
        return self._name

    def expand(self, parcels: Any) -> Any:
        return (
            parcels
            | "Key" >> beam.ParDo(Step(_keyed, self._channels))
            | "Group" >> beam.GroupByKey()
            | "Work" >> beam.ParDo(Step(_grouped, self.job.packed, self._name, self._work))
        )


def spread(_: Task) -> None:
    """A `Shuffle` of no channel only deals the batches out among the workers."""


class Each(Stage):
    """Run a function on each note of a channel where it is. Unless this is its `last` stage, it goes on."""

    def __init__(
        self,
        job: Job,
        work: Callable[[Task], None],
        channel: Notes[Any],
        name: str = "",
        *,
        last: bool = False,
    ) -> None:
        super().__init__(job)
        self._last = last
        self._work, self._name, self._channel = work, name or work.__name__, channel.name

    def default_label(self) -> str:
        return self._name

    def expand(self, parcels: Any) -> Any:
        arguments = (self.job.packed, self._name, self._work, self._channel, self._last)
        return parcels | "Work" >> beam.ParDo(Step(_each, *arguments))


def _keyed(parcel: Any, channels: frozenset[str]) -> Iterator[Any]:
    """Batches that only pass sort last, so that the embedded runner deals the real work evenly."""
    yield (parcel[1] | (0 if parcel[0] in channels else _PASSING)).to_bytes(4), parcel


def _grouped(group: Any, job: PackedJob, name: str, work: Callable[[Task], None]) -> Iterator[Any]:
    if (key := int.from_bytes(group[0])) & _PASSING:
        yield from group[1]
        return
    parcels = list(group[1])
    work(task := Task(job.load(), name, key, parcels))
    yield from task.finish(sum(parcel[0] != TALLIES.name for parcel in parcels))


def _each(
    parcel: Any, job: PackedJob, name: str, work: Callable[[Task], None], channel: str, last: bool
) -> Iterator[Any]:
    if parcel[0] != channel or not last:
        yield parcel
    if parcel[0] == channel:
        work(task := Task(job.load(), name, parcel[1], [parcel]))
        yield from task.finish(int(last))
