"""Facts as Parquet parts, and the rows of a part as they lie in this run's store."""

from collections.abc import Sequence
from hashlib import sha256

import numpy as np
import pyarrow as pa
from msgspec.structs import astuple

from receipt_audit.core.facts import Case, Fact
from receipt_audit.core.judge import stale
from receipt_audit.core.limits import MIB
from receipt_audit.core.profiles import is_evidence
from receipt_audit.engine import columns, parts
from receipt_audit.engine.columns import LABEL
from receipt_audit.engine.job import Job, Shard
from receipt_audit.schemas.manifest import FactsPart
from receipt_audit.schemas.tables import COUNT, TEXT, TEXTS, TIME, layout
from receipt_audit.storage import files, runs

_BATCH_ROWS, _BATCH_BYTES = 1000, 8 * MIB
_PART_ROWS, _PART_BYTES = 60_000, 64 * MIB

_ATTRIBUTES = layout(
    id=TEXT, signed_sha256=TEXT, signed_at=TIME, event_id=TEXT, mandate_id=LABEL, single_use=TEXT,
    output_hash=TEXT, anchor_root=LABEL, anchor_tx=TEXT, steps=TEXTS, body=pa.large_binary(),
    agent=LABEL, tool=LABEL, amount=LABEL, asset=LABEL, validation_scope=LABEL,
    member=LABEL, position=COUNT, slot=COUNT, record_sha256=TEXT,
)  # fmt: skip
FACTS = pa.schema([*_ATTRIBUTES, *layout(source=LABEL, case=LABEL)])


class Writer:
    """Gathers facts into parts. They become columns at once, while they are still in the cache."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._facts: list[Fact] = []
        self._sources: list[str] = []
        self._batches: list[pa.RecordBatch] = []
        self._cases: dict[Case, int] = {}
        self._rows = self._bytes = self._unconverted_bytes = 0
        self.written: dict[str, FactsPart] = {}
        #: For each source: its receipts, its pieces of evidence, and the parts that hold them.
        self.stored: dict[str, tuple[int, int, tuple[str, ...]]] = {}

    def add(self, facts: list[Fact], sources: list[str], record_bytes: int) -> None:
        self._facts += facts
        self._sources += sources
        self._unconverted_bytes += record_bytes
        if len(self._facts) >= _BATCH_ROWS or self._unconverted_bytes >= _BATCH_BYTES:
            self._convert()
            if self._rows >= _PART_ROWS or self._bytes >= _PART_BYTES:
                self.flush()

    def flush(self) -> None:
        self._convert()
        if not self._batches:
            return
        table = pa.Table.from_batches(self._batches)
        case_of = columns.ints(table["case"])
        table = pa.table(
            {f.name: columns.whole(table[f.name]).cast(f.type) for f in FACTS if f.name != "case"}
            | {"case": columns.encoded(self._cases, case_of)}
        )
        data = parts.to_parquet(table, public=False)
        digest = sha256(memoryview(data)).hexdigest()
        files.write(
            runs.facts_address(self._job.scratch, digest),
            data,
        )
        kinds = tuple(sorted({case.kind or "" for case in self._cases}))
        self.written[digest] = FactsPart(table.num_rows, table.nbytes, kinds)
        source_of, sources = columns.labels(table["source"])
        evidence = np.array([is_evidence(case.kind) for case in self._cases])[case_of]
        counts = np.bincount(source_of * 2 + evidence, minlength=2 * len(sources)).reshape(-1, 2)
        for source, (receipts, others) in zip(sources[:-1], counts.tolist(), strict=False):
            before = self.stored.get(source, (0, 0, ()))
            self.stored[source] = before[0] + receipts, before[1] + others, (*before[2], digest)
        self._batches, self._cases, self._rows, self._bytes = [], {}, 0, 0

    def _convert(self) -> None:
        if not self._facts:
            return
        values = dict(
            zip(Fact.__struct_fields__, zip(*map(astuple, self._facts), strict=True), strict=True)
        )
        numbers = [self._cases.setdefault(case, len(self._cases)) for case in values["case"]]
        batch = pa.record_batch(
            {
                f.name: _column(values[f.name], TEXT if f.type == LABEL else f.type)
                for f in _ATTRIBUTES
            }
            | {"source": pa.array(self._sources, TEXT), "case": pa.array(numbers, COUNT)}
        )
        self._batches.append(batch)
        self._rows += batch.num_rows
        self._bytes += batch.nbytes
        self._facts, self._sources, self._unconverted_bytes = [], [], 0


def _column(values: tuple[object, ...], kind: pa.DataType) -> pa.Array:
    """Most formats leave most attributes empty."""
    empty = values[0] is None and values.count(None) == len(values)
    return pa.nulls(len(values), kind) if empty else pa.array(values, kind)


def read(address: str, names: Sequence[str]) -> pa.Table:
    with files.open_arrow(address) as file, files.translated("read", address):
        return parts.read_parquet(
            file, pa.schema([FACTS.field(name) for name in dict.fromkeys(names)])
        )


def read_shard(job: Job, index: int, names: Sequence[str]) -> pa.Table:
    """Return the named columns with `archive`. The rows and their order are the same at each call.

    A segment that no archive has any more gives no rows, and one that two have gives its rows twice.
    """
    shard = job.load(f"shards/{index}", Shard)
    table = read(shard.address, ["source", *names])
    numbers, sources = columns.labels(table["source"])
    number_of = {source: number for number, source in enumerate(sources)}
    placed = np.array([number_of[placement.source] for placement in shard.placements])
    sizes = np.bincount(numbers, minlength=len(sources))
    place, nth = columns.ragged((np.cumsum(sizes) - sizes)[placed], sizes[placed])
    rows = np.argsort(numbers, kind="stable")[nth]
    if not np.array_equal(rows, np.arange(table.num_rows)):
        table = table.take(rows)
    changed = {
        "archive": columns.spread([placement.archive for placement in shard.placements], place)
    }
    if "position" in names:
        lines_before = np.array([placement.lines_before for placement in shard.placements])
        changed["position"] = pa.array(columns.ints(table["position"]) + lines_before[place])
    if "case" in names and any(placement.stale for placement in shard.placements):
        numbers, cases = columns.decoded(table["case"], Case)
        is_stale = np.array([placement.stale for placement in shard.placements])[place]
        changed["case"] = columns.encoded(
            [*cases, *map(stale, cases)], numbers + is_stale * len(cases)
        )
    return pa.table({name: table[name] for name in names} | changed)
