"""Gather what the reading tasks found: write `archives`, and lay out the stages that follow."""

import math
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import msgspec
import pyarrow as pa

from receipt_audit.core import instants
from receipt_audit.core.judge import Clock
from receipt_audit.core.limits import MIB
from receipt_audit.engine import parts
from receipt_audit.engine.alerting import raise_exceptions
from receipt_audit.engine.job import (
    Archive,
    Job,
    Layout,
    PieceResult,
    Placement,
    Plan,
    Reading,
    Segment,
    Shard,
    Tally,
    archives_in,
)
from receipt_audit.engine.paging import batches
from receipt_audit.errors import LedgerError
from receipt_audit.schemas.codes import Code
from receipt_audit.schemas.manifest import FactsPart
from receipt_audit.schemas.tables import TEXT, layout
from receipt_audit.storage import runs
from receipt_audit.storage.runs import Run

_BUCKET_BYTES, _SHARD_BYTES = 96 * MIB, 24 * MIB
#: What a row of the last run's history or exceptions, or a witness, takes in a bucket.
_EARLIER_ROW_BYTES = 150


def earlier_archives(run: Run | None) -> Iterator[Archive]:
    decoder = msgspec.json.Decoder(Archive)
    for address, digest in (run.parts("archives") if run else {}).items():
        states = parts.read_earlier(address, digest, layout(state=TEXT))["state"].drop_null()
        yield from map(decoder.decode, states.to_pylist())


class _Gathered:
    """Takes in the archives one by one, and keeps little of each."""

    def __init__(self, job: Job, plan: Plan, tally: Tally) -> None:
        self._job, self._tally, self._marks = job, tally, map(job.mark, plan.tasks)
        self._results: dict[str, PieceResult] = {}
        self.facts = plan.facts
        self.fresh: set[str] = set()
        #: For each part of facts, its placements as JSON Lines.
        self.placements: defaultdict[str, bytearray] = defaultdict(bytearray)
        self.unread: list[str] = []
        self.damaged: list[Archive] = []

    def add(self, archive: Archive) -> Archive:
        pieces = [self._result(p) if isinstance(p, str) else p for p in archive.pieces]
        read_now = [
            result for result, p in zip(pieces, archive.pieces, strict=True) if result is not p
        ]
        archive.pieces = ()
        verified = pieces and _settle(self._job, archive, pieces)
        if (reading := archive.reading) is not None:
            again = sum(piece.receipts for piece in read_now) if verified else 0
            self._tally.counts["receipts"]["reused"] += reading.receipts - again
            self._tally.counts["receipts"]["expected"] += reading.receipts
            self._place(archive.path, reading)
            if verified and not read_now:
                archive.status = "reused"
            _note_problems(archive, reading)
            if archive.status == "damaged":
                self.damaged.append(archive)
        if archive.unread:
            self.unread.append(archive.path)
        return archive

    def _result(self, piece: str) -> PieceResult:
        while piece not in self._results:
            mark = next(self._marks)
            self._results |= {result.id: result for result in mark.pieces}
            self.facts |= mark.parts
            self.fresh.update(mark.parts)
        return self._results.pop(piece)

    def _place(self, path: str, reading: Reading) -> None:
        stale = reading.extraction != self._job.extraction
        for segment in reading.segments:
            rows = min(reading.receipts + reading.evidence, self.facts[segment.part].rows)
            placement = Placement(segment.source, path, segment.lines_before, stale, rows)
            self.placements[segment.part] += msgspec.json.encode(placement) + b"\n"


def gather(job: Job, tally: Tally) -> Layout:
    plan = job.load("plan", Plan)
    gathered = _Gathered(job, plan, tally)
    rows = (row for archive in archives_in(plan.archives) for row in _rows(gathered.add(archive)))
    parts.write_rows(job, tally, "archives", batches(rows), counted_by="status")
    facts, placements = gathered.facts, gathered.placements

    shards = memory = 0
    for digest in sorted(placements, key=lambda digest: (-facts[digest].rows, digest)):
        address = runs.facts_address(job.scratch if digest in gathered.fresh else job.out, digest)
        part = facts[digest]
        for share in _shares(
            msgspec.json.Decoder(Placement).decode_lines(placements[digest]), part
        ):
            job.save(f"shards/{shards}", Shard(address, share))
            shards += 1
            memory += min(
                sum(p.rows for p in share) * part.memory // part.rows,
                max(part.memory, _SHARD_BYTES),
            )
    used = {digest: facts[digest] for digest in sorted(placements)}
    kinds = frozenset(kind for part in used.values() for kind in part.kinds) | set(plan.witnesses)
    result = Layout(
        shards, _buckets(job, plan, memory), _clock(job), kinds, plan.witness_parts, used
    )
    job.save("unread", gathered.unread)
    _raise_damage(job, result, gathered.damaged)
    return result


def _settle(job: Job, archive: Archive, pieces: list[PieceResult]) -> bool:
    """Join an archive's pieces into a reading. Tell whether there is a new one.

    In a backfill the archive comes with its old reading, which stands if the content is not the same.
    """
    failure = next((piece.failure for piece in pieces if piece.failure), None)
    digest = next((piece.sha256 for piece in pieces if piece.sha256), None)
    if archive.reading is not None and digest != archive.reading.sha256:
        failure = (
            failure
            or "it has changed since the last run, so only `receipt-audit run` can take it in"
        )
    if failure is not None:
        if archive.reading is not None and archive.reading.records and not archive.reading.segments:
            raise LedgerError(
                f"the stored facts of {archive.path} are altered or gone, and {failure}"
            )
        archive.status = "unreadable"
        archive.detail = failure
        archive.unread = archive.reading is None
        return False
    if digest is None:
        problem = pieces[0].problems[0]
        archive.status = problem.status
        archive.detail = problem.detail
        archive.unread = problem.status == "unreadable"
        return False
    segments, lines = [], 0
    for piece in pieces:
        segments += [Segment(part, piece.source, lines) for part in piece.parts]
        lines += piece.lines
    archive.reading = Reading(
        digest,
        job.extraction,
        job.policy.keyring_digest,
        sum(piece.records for piece in pieces),
        sum(piece.receipts for piece in pieces),
        sum(piece.evidence for piece in pieces),
        tuple(segments),
        max((piece.problems for piece in pieces), key=len),
    )
    return True


def _note_problems(archive: Archive, reading: Reading) -> None:
    archive.unread = any(problem.status == "unreadable" for problem in reading.problems)
    damage = [
        p.detail if p.member is None else f"{p.member}: {p.detail}"
        for p in reading.problems
        if p.status == "damaged"
    ]
    if damage and archive.status != "unreadable":
        archive.status, archive.detail = "damaged", "; ".join(damage[:100])


def _shares(placements: list[Placement], part: FactsPart) -> list[list[Placement]]:
    """Make one shard of a part, or more where copies of its archives would make that too large."""
    if len({placement.source for placement in placements}) == len(placements):
        return [placements]
    most = max(part.rows, part.rows * _SHARD_BYTES // part.memory)
    shares: list[list[Placement]] = []
    rows = most
    for placement in placements:
        if rows + placement.rows > most:
            shares.append([])
            rows = 0
        shares[-1].append(placement)
        rows += placement.rows
    return shares


def _buckets(job: Job, plan: Plan, memory: int) -> int:
    rows = job.previous.manifest.counts.get("rows", {}) if job.previous else {}
    memory += _EARLIER_ROW_BYTES * (
        rows.get("history", 0) + rows.get("exceptions", 0) + sum(plan.witnesses.values())
    )
    return math.ceil(memory / _BUCKET_BYTES / job.workers) * job.workers or 1


def _clock(job: Job) -> Clock:
    """Read the clock after the archives, so that nothing is dated before it was seen."""
    now = instants.from_datetime(datetime.now(UTC))
    if job.previous is None:
        return Clock(now, now)
    last = job.previous.manifest
    # A clock that was set back must not earn a receipt an early date.
    return Clock(
        max(now, instants.from_datetime(last.time) + 1), instants.from_datetime(last.first_run_time)
    )


def _rows(archive: Archive) -> Iterator[tuple[Any, ...]]:
    reading, state = archive.reading, msgspec.json.encode(archive).decode()
    if reading is None:
        yield archive.path, None, archive.size, 0, archive.status, archive.detail, 0, 0, state
        return
    counts = (reading.receipts, reading.evidence)
    yield (
        archive.path,
        reading.sha256,
        archive.size,
        reading.records,
        archive.status,
        archive.detail,
        *counts,
        state,
    )
    for problem in reading.problems:
        if problem.status != "damaged":
            yield (
                f"{archive.path}!{problem.member}",
                None,
                None,
                0,
                problem.status,
                problem.detail,
                0,
                0,
                None,
            )


def _raise_damage(job: Job, shape: Layout, damaged: list[Archive]) -> None:
    known = {
        "archive": [archive.path for archive in damaged],
        "subject": [archive.reading.sha256 for archive in damaged if archive.reading],
        "detail": [archive.detail for archive in damaged],
    }
    raise_exceptions(job, shape, "archives", pa.table(known), Code.ARCHIVE_DAMAGED)
