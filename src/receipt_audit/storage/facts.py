"""Facts as Parquet parts, and the rows of a part as they lie in this run's store."""

from collections.abc import Container, Iterable, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from receipt_audit import columns
from receipt_audit.columns import LABEL
from receipt_audit.core.facts import Case, Fact
from receipt_audit.core.format import Formats
from receipt_audit.core.judge import stale
from receipt_audit.core.limits import MIB
from receipt_audit.schemas.manifest import FactsPart
from receipt_audit.schemas.tables import COUNT, TEXT, TEXTS, TIME, layout
from receipt_audit.storage import files, parts, runs
from receipt_audit.storage.catalogue import EVERY_FORMAT, NO_FORMAT

_BATCH_ROWS, _BATCH_BYTES = 1000, 8 * MIB
_PART_ROWS, _PART_BYTES = 100_000, 64 * MIB
_USUAL_ROW_BYTES = 1024
#: A text in a case is held this many times over by the later stages, as JSON and as objects.
_TEXT_COPIES = 6

#: Every part has these columns, `source` and `case`, and one for each name in its facts' values.
_ATTRIBUTES = layout(
    id=TEXT, signed_sha256=TEXT, signed_at=TIME, body=pa.large_binary(), links=pa.binary(), seals=pa.binary(),
    member=LABEL, position=COUNT, slot=COUNT, within=LABEL, record_sha256=TEXT,
)  # fmt: skip
_FIXED = {field.name: field.type for field in (*_ATTRIBUTES, *layout(source=LABEL, case=LABEL))}
#: The values of which a store has few different ones.
_LABELS = frozenset(("mandate_id", "anchor_root", "agent", "tool", "amount", "asset", "decision"))
_LABELS |= {"claimed_outcome", "validation_scope", "chain_id", "unsigned"}


class Stored(NamedTuple):
    receipts: int = 0
    evidence: int = 0
    formats: tuple[str, ...] = ()
    parts: tuple[str, ...] = ()


class Writer:
    """Gathers facts into parts. They become columns at once, while they are still in the cache."""

    def __init__(self, folder: str, formats: Formats) -> None:
        self._folder, self._formats = folder, formats
        self._facts: list[Fact] = []
        self._sources: list[str] = []
        self._batches: list[pa.Table] = []
        #: Rows that make a part, with their size in memory, until it is known what follows them.
        self._closed: list[tuple[pa.Table, int]] = []
        self._cases: dict[Case, int] = {}
        self._texts: list[str] = []
        self._rows = self._bytes = self._unconverted_bytes = 0
        self.written: dict[str, FactsPart] = {}
        self.stored: dict[str, Stored] = {}

    def add(self, facts: list[Fact], sources: list[str], record_bytes: int) -> None:
        self._facts += facts
        self._sources += sources
        self._unconverted_bytes += record_bytes
        if len(self._facts) >= _BATCH_ROWS or self._unconverted_bytes >= _BATCH_BYTES:
            self._convert()
            if self._rows >= _PART_ROWS or self._bytes >= _PART_BYTES:
                self._write()
                self._close()
            elif self._rows >= parts.SMALL_ROWS or self._bytes >= _PART_BYTES // 2:
                self._write()

    def flush(self) -> None:
        """A small rest joins the part before it. Alone, it would be rewritten by a later night."""
        self._convert()
        self._close()
        self._write()

    def _close(self) -> None:
        if self._batches:
            table = pa.concat_tables(self._batches, promote_options="default")
            case_of, kinds = columns.ints(table["case"]), [case.kind or "" for case in self._cases]
            table = table.drop_columns("case")
            for name, labels in (("case", self._texts), ("kind", kinds)):
                table = table.append_column(name, columns.spread(labels, case_of))
            self._closed.append((table, self._bytes))
        self._batches, self._cases, self._texts, self._rows, self._bytes = [], {}, [], 0, 0

    def _write(self) -> None:
        if not self._closed:
            return
        (tables, sizes), self._closed = zip(*self._closed, strict=True), []
        table = pa.concat_tables(tables, promote_options="default").unify_dictionaries()
        kind_of, kinds = columns.labels(table["kind"])
        digest, table = _store(self._folder, table.drop_columns("kind"))
        self.written[digest] = FactsPart(table.num_rows, sum(sizes), tuple(sorted({*kinds[:-1]})))
        source_of, sources = columns.labels(table["source"])
        pairs, counts = np.unique(source_of * len(kinds) + kind_of, return_counts=True)
        for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
            source, kind = sources[pair // len(kinds)], kinds[pair % len(kinds)]
            before, evidence = self.stored.get(source, Stored()), self._formats.is_evidence(kind)
            self.stored[source] = Stored(
                before.receipts + count * (not evidence),
                before.evidence + count * evidence,
                tuple(dict.fromkeys((*before.formats, format_of(kind, self._formats)))),
                tuple(dict.fromkeys((*before.parts, digest))),
            )

    def _convert(self) -> None:
        if not (facts := self._facts):
            return
        by_field = zip(*map(msgspec.structs.astuple, facts), strict=True)
        fields = dict(zip(Fact.__struct_fields__, by_field, strict=True))
        for name in ("links", "seals"):  # Few facts have either.
            packed = (msgspec.msgpack.encode(own) if own else None for own in fields[name])
            fields[name] = tuple(packed) if any(fields[name]) else (None,) * len(facts)
        numbers = [self._cases.setdefault(case, len(self._cases)) for case in fields["case"]]
        if len(self._cases) > len(self._texts):
            for case in list(self._cases)[len(self._texts) :]:
                self._texts.append(msgspec.json.encode(case).decode())
                self._bytes += _TEXT_COPIES * len(self._texts[-1])
        batch = {
            f.name: _column(fields[f.name], TEXT if f.type == LABEL else f.type)
            for f in _ATTRIBUTES
        }
        for name in sorted(set().union(*fields["values"])):
            values = [own.get(name) for own in fields["values"]]
            if (sample := next((value for value in values if value is not None), None)) is not None:
                batch[name] = pa.array(values, {str: TEXT, int: COUNT, list: TEXTS}[type(sample)])
        batch |= {"source": pa.array(self._sources, TEXT), "case": pa.array(numbers, COUNT)}
        self._batches.append(table := pa.table(batch))
        self._rows += table.num_rows
        self._bytes += table.nbytes
        self._facts, self._sources, self._unconverted_bytes = [], [], 0


def format_of(kind: str | None, formats: Formats) -> str:
    return formats.owner[kind].name if kind in formats.owner else NO_FORMAT


def _column(values: tuple[object, ...], kind: pa.DataType) -> pa.Array:
    empty = values[0] is None and values.count(None) == len(values)
    return pa.nulls(len(values), kind) if empty else pa.array(values, kind)


def _store(folder: str, table: pa.Table) -> tuple[str, pa.Table]:
    table = pa.table(
        {f.name: columns.whole(table[f.name]).cast(_type(f.name, f.type)) for f in table.schema}
    )
    data = parts.to_parquet(table, public=False)
    digest = sha256(memoryview(data)).hexdigest()
    files.write(runs.facts_address(folder, digest), data)
    return digest, table


def _type(name: str, stored: pa.DataType) -> pa.DataType:
    return _FIXED.get(name) or (LABEL if name in _LABELS else stored)


def weight(part: FactsPart) -> int:
    """Count a part in usual rows. A few that are very large do not make it small enough to merge."""
    return max(part.rows, part.memory // _USUAL_ROW_BYTES)


def merge(
    out: str, merging: dict[str, FactsPart], sources: Container[str]
) -> tuple[str, FactsPart]:
    """Make one part of several, with the rows of the sources that are still in use."""
    tables = [read(runs.facts_address(out, digest)) for digest in merging]
    table = pa.concat_tables(tables, promote_options="default")
    table = table.filter(columns.where(table["source"], sources.__contains__))
    digest, table = _store(out, columns.compacted(table.unify_dictionaries().combine_chunks(), 0))
    kinds = {kind for part in merging.values() for kind in part.kinds}
    memory = sum(part.memory for part in merging.values())
    return digest, FactsPart(table.num_rows, memory, tuple(sorted(kinds)))


def read(address: str, names: Iterable[str] | None = None) -> pa.Table:
    """Read some columns of a part, or all. A value that none of its facts has is null text."""
    with files.open_arrow(address) as file, files.translated("read", address):
        stored = {field.name: field.type for field in pq.read_schema(file)}
        wanted = {name: _type(name, stored.get(name, TEXT)) for name in names or stored}
        return parts.read_parquet(file, layout(**wanted))


class Placement(msgspec.Struct, array_like=True, gc=False):
    """Where in this run's store the rows of a segment lie."""

    source: str
    archive: str
    lines_before: int
    #: The formats whose facts could not be renewed.
    stale: tuple[str, ...]
    #: At most this many.
    rows: int


class Shard(msgspec.Struct):
    """The unit of work on facts: the rows of one part, as they lie in tonight's archives."""

    folder: str
    part: str
    kinds: tuple[str, ...]
    placements: list[Placement]

    def read(self, names: Sequence[str], formats: Formats) -> pa.Table:
        """Return the named columns with `archive`. The rows and their order are the same at each call.

        A segment that no archive has any more gives no rows, and one that two have gives its rows twice.
        """
        table = read(runs.facts_address(self.folder, self.part), ["source", *names])
        numbers, sources = columns.labels(table["source"])
        number_of = {source: number for number, source in enumerate(sources)}
        placed = np.array([number_of[placement.source] for placement in self.placements])
        sizes = np.bincount(numbers, minlength=len(sources))
        place, nth = columns.ragged((np.cumsum(sizes) - sizes)[placed], sizes[placed])
        rows = np.argsort(numbers, kind="stable")[nth]
        if not np.array_equal(rows, np.arange(table.num_rows)):
            table = table.take(rows)
        changed = {"archive": columns.spread([p.archive for p in self.placements], place)}
        if "position" in names:
            lines_before = np.array([placement.lines_before for placement in self.placements])
            changed["position"] = pa.array(columns.ints(table["position"]) + lines_before[place])
        if "case" in names and any(placement.stale for placement in self.placements):
            changed["case"] = self._withdrawn(table["case"], place, formats)
        return pa.table({name: table[name] for name in names} | changed)

    def _withdrawn(self, column: Any, place: columns.Ints, formats: Formats) -> Any:
        case_of, cases = columns.decoded(column, Case)
        states = {p.stale: None for p in self.placements}
        state_of = np.array([list(states).index(p.stale) for p in self.placements])[place]
        variants = [
            stale(case) if _is_among(case.kind, names, formats) else case
            for names in states
            for case in cases
        ]
        return columns.encoded(variants, state_of * len(cases) + case_of)


def _is_among(kind: str | None, names: tuple[str, ...], formats: Formats) -> bool:
    """A kind whose plug-in is gone has no format left to vouch for its facts."""
    orphaned = kind is not None and kind not in formats.owner and bool(names)
    return orphaned or EVERY_FORMAT in names or format_of(kind, formats) in names
