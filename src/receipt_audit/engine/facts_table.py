"""Facts as Parquet parts, and the rows of a part as they lie in this run's store."""

from collections.abc import Sequence
from hashlib import sha256
from operator import attrgetter

import numpy as np
import pyarrow as pa

from receipt_audit.core.facts import Case, Fact
from receipt_audit.core.judge import stale
from receipt_audit.engine import columns, parts
from receipt_audit.engine.columns import LABEL
from receipt_audit.engine.job import Job, Shard
from receipt_audit.schemas.manifest import FactsPart
from receipt_audit.schemas.tables import COUNT, TEXT, TEXTS, TIME, layout
from receipt_audit.storage import files, runs

_ATTRIBUTES = layout(
    id=TEXT, signed_sha256=TEXT, signed_at=TIME, event_id=TEXT, mandate_id=LABEL, single_use=TEXT,
    output_hash=TEXT, anchor_root=LABEL, anchor_tx=TEXT, steps=TEXTS, body=pa.large_binary(),
    agent=LABEL, tool=LABEL, amount=LABEL, asset=LABEL, validation_scope=LABEL,
    member=LABEL, position=COUNT, slot=COUNT, record_sha256=TEXT,
)  # fmt: skip
FACTS = pa.schema([*_ATTRIBUTES, *layout(source=LABEL, case=LABEL)])


def write(job: Job, facts: list[Fact], sources: list[str]) -> tuple[str, FactsPart]:
    numbers: dict[Case, int] = {}
    cases = np.array([numbers.setdefault(fact.case, len(numbers)) for fact in facts])
    table = pa.table(
        {
            field.name: pa.array(list(map(attrgetter(field.name), facts)), field.type)
            for field in _ATTRIBUTES
        }
        | {"source": pa.array(sources, LABEL), "case": columns.encoded(numbers, cases)}
    )
    data = parts.to_parquet(table)
    digest = sha256(memoryview(data)).hexdigest()
    files.write(runs.facts_address(job.scratch, digest), data, durable=job.scratch == job.out)
    return digest, FactsPart(
        len(facts), table.nbytes, tuple(sorted({case.kind or "" for case in numbers}))
    )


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
