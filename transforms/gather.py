"""Gather what the reading tasks found: write `archives`, and lay out the stages that follow."""

import math
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import msgspec
import pyarrow as pa

from receipt_audit.core import instants
from receipt_audit.core.clock import Clock, next_clock
from receipt_audit.core.history import Unread
from receipt_audit.core.limits import MIB
from receipt_audit.core.text import printable
from receipt_audit.errors import LedgerError, StorageError
from receipt_audit.pipelines.job import Job, Layout
from receipt_audit.schemas.codes import Code, Codes
from receipt_audit.schemas.manifest import FactsPart
from receipt_audit.storage import files, paging, parts, tables
from receipt_audit.storage.catalogue import Archive, Mark, PieceResult, Reading, Segment, Stamps
from receipt_audit.storage.facts import Placement, Shard
from receipt_audit.storage.runs import Run
from receipt_audit.transforms import exceptions, history, recall
from receipt_audit.transforms.channels import RAISED, SHARDS, UNREAD, WITNESS_PARTS
from receipt_audit.transforms.read import PLAN, Plan
from receipt_audit.transforms.shuffle import Notes, Task

MARKS = Notes("marks", Mark)

_BUCKET_BYTES, _SHARD_BYTES = 96 * MIB, 24 * MIB
#: What a row of the last run's history or exceptions, or a witness, takes in a bucket.
_EARLIER_ROW_BYTES = 200
#: A file that ends inside a record is taken to be still growing for this long after its last write.
_GROWING = instants.HOUR


class _Gathered:
    """Takes in the archives one by one, and keeps little of each."""

    def __init__(self, task: Task, plan: Plan) -> None:
        job, clock = task.job, task.layout.clock
        self._job, self._tally, self._marks = job, task.tally, task.notes(MARKS)
        self._stamps = Stamps(job.policy, job.receipt_at)
        self._looked = (clock.looked or clock.now) if job.backfill else clock.settled
        self._results: dict[str, PieceResult] = {}
        self.facts = plan.facts
        self.fresh: set[str] = set()
        #: For each part of facts, its placements as JSON Lines.
        self.placements: defaultdict[str, bytearray] = defaultdict(bytearray)
        self.unread: dict[str, Unread] = {}
        self.raised: list[dict[str, Any]] = []

    def add(self, archive: Archive) -> Archive:
        pieces = [self._result(p) if isinstance(p, str) else p for p in archive.pieces]
        read_now = [
            result for result, p in zip(pieces, archive.pieces, strict=True) if result is not p
        ]
        archive.pieces, archive.tail = (), None
        verified = pieces and _settle(self._job, self._stamps, archive, pieces)
        if (reading := archive.reading) is not None:
            again = sum(piece.receipts for piece in read_now) if verified else 0
            self._tally.count("receipts", "reused", reading.receipts - again)
            self._tally.count("expected", "receipts", reading.receipts)
            self._tally.count("expected", "evidence", reading.evidence)
            self._tally.count("records", "chatter", reading.chatter)
            self._place(archive.path, reading)
            if verified and not read_now:
                archive.status = "reused"
            _note_problems(archive, reading)
        if archive.unread:
            self.unread[archive.path] = archive.why_unread or "failed"
        for code, member, detail in self._exceptions(archive):
            self._raise(archive, code, member, detail)
        return archive

    def _exceptions(self, archive: Archive) -> Iterator[tuple[Codes, str | None, str | None]]:
        if archive.status == "unreadable":
            refused = archive.why_unread == "refused"
            yield (
                Code.ARCHIVE_NOT_AUDITED if refused else Code.ARCHIVE_UNREADABLE,
                None,
                archive.detail,
            )
        elif archive.status == "damaged":
            yield Code.ARCHIVE_DAMAGED, None, archive.detail
        if (reading := archive.reading) is None:
            return
        growing = abs(self._looked - reading.modified * instants.SECOND) < _GROWING
        for problem in reading.problems:
            if problem.status == "unreadable":
                yield Code.ARCHIVE_NOT_AUDITED, problem.member, problem.detail
            elif problem.status == "unfinished" and not growing:
                yield Code.ARCHIVE_UNFINISHED, problem.member, problem.detail

    def _raise(self, archive: Archive, code: Codes, member: str | None, detail: str | None) -> None:
        """It is known by its content where that is known, so a waiver covers no other."""
        subject = archive.reading.sha256 if archive.reading else f"{archive.path} {archive.version}"
        if member is not None:
            subject, detail = f"{subject}!{member}", f"{member}: {detail}"
        self.raised.append(_exception(code, archive.path, subject, detail))

    def _result(self, piece: str) -> PieceResult:
        while piece not in self._results:
            mark = next(self._marks)
            self._results |= {result.id: result for result in mark.pieces}
            self.facts |= mark.parts
            self.fresh.update(mark.parts)
        return self._results.pop(piece)

    def _place(self, path: str, reading: Reading) -> None:
        stale = self._stamps.stale(reading.extraction)
        for segment in reading.segments:
            rows = min(reading.receipts + reading.evidence, self.facts[segment.part].rows)
            placement = Placement(segment.source, path, segment.lines_before, stale, rows)
            self.placements[segment.part] += msgspec.json.encode(placement) + b"\n"


def gather(task: Task) -> None:
    (plan,), job = task.notes(PLAN), task.job
    task.lay_out(Layout(_clock(job), 0, 1, (), tuple(plan.damaged)))
    gathered = _Gathered(task, plan)
    rows = (row for a in paging.unpack(plan.archives, Archive) for row in _rows(gathered.add(a)))
    tables.write_rows(job, task.tally, "archives", paging.batches(rows), "status")
    facts, placements = gathered.facts, gathered.placements

    def shards() -> Iterator[Shard]:
        decoder = msgspec.json.Decoder(Placement)
        for digest in sorted(placements, key=lambda digest: (-facts[digest].rows, digest)):
            folder = job.scratch if digest in gathered.fresh else job.out
            for share in _shares(decoder.decode_lines(placements[digest]), facts[digest]):
                yield Shard(folder, digest, facts[digest].kinds, share)

    sizes = [_memory(shard, facts[shard.part]) for shard in shards()]
    task.tally.facts = {digest: facts[digest] for digest in sorted(placements)}
    kinds = {kind for part in task.tally.facts.values() for kind in part.kinds} | set(
        plan.witnesses
    )
    buckets = _buckets(job, plan, sum(sizes))
    task.lay_out(
        Layout(task.layout.clock, len(sizes), buckets, tuple(sorted(kinds)), task.layout.damaged)
    )
    if not sizes:
        return  # An unmounted volume looks like this, so nothing is taken to be lost.
    for number, shard in enumerate(shards()):
        task.note(SHARDS, shard, number)
    for number, path in enumerate(plan.witness_parts):
        task.note(WITNESS_PARTS, path, number)
    if job.previous is not None:
        _hand_out_earlier(task, job.previous)
        if gathered.unread:
            task.note(UNREAD, gathered.unread, *range(buckets))
    spoiled = (_exception(Code.RUN_DAMAGED, name, name, None) for name in plan.damaged)
    if raised := [*gathered.raised, *spoiled]:
        task.deal(RAISED, pa.Table.from_pylist(raised, RAISED.schema), "subject")


def _exception(code: Codes, archive: str, subject: str, detail: str | None) -> dict[str, Any]:
    finding = msgspec.structs.asdict(code(detail and printable(detail)))
    return finding | {
        "archive": archive,
        "subject": subject,
        "retry": code is Code.ARCHIVE_UNREADABLE,
    }


def _hand_out_earlier(task: Task, run: Run) -> None:
    """Tell the later stages which parts of the run before they are to take in."""

    def intact(table: str) -> list[str]:
        return [
            path for path in run.paths_of(table) if tables.is_intact(task.job, task.tally, path)
        ]

    sources = [files.join(run.folder, path) for path in intact("history")]
    if len(sources) < len(run.paths_of("history")):
        sources += [recall.FROM_ROWS, recall.FROM_EXCEPTIONS]
    elif run.manifest.format_version == 1:  # Its history did not keep open failures.
        sources.append(recall.FROM_EXCEPTIONS)
    for number, source in enumerate(sources):
        task.note(recall.PARTS, source, number)
    kept = defaultdict(list)
    for path, key in history.filing(task).items():
        kept[key].append(path)
    for key, paths in kept.items():
        task.note(history.KEPT, paths, key)
    for number, path in enumerate(intact("exceptions")):
        task.note(exceptions.EARLIER_PARTS, path, number)
    closed = {path: run.manifest.rows[path] for path in intact("closed") if run.manifest.rows[path]}
    merged = parts.to_merge(closed)
    singles = ([path] for path in closed if not any(path in group for group in merged))
    for number, paths in enumerate((*merged, *singles)):
        task.note(exceptions.CLOSED_PARTS, paths, number % task.layout.buckets)


def _memory(shard: Shard, part: FactsPart) -> int:
    rows = sum(placement.rows for placement in shard.placements)
    return min(rows * part.memory // part.rows, max(part.memory, _SHARD_BYTES))


def _settle(job: Job, stamps: Stamps, archive: Archive, pieces: list[PieceResult]) -> bool:
    """Join an archive's pieces into a reading. Tell whether there is a new one.

    It may come with its old reading, which stands if it cannot be read, or in a backfill if its
    content is no longer the same.
    """
    failure = next((piece.failure for piece in pieces if piece.failure), None)
    if failure is None and any(piece.grew for piece in pieces):
        failure = _rewritten_between(archive.path, pieces)
    digest = next((piece.sha256 for piece in pieces if piece.sha256), None)
    hashed = next((piece for piece in pieces if piece.sha256), None)
    if job.backfill and archive.reading is not None and digest != archive.reading.sha256:
        failure = (
            failure
            or "it has changed since the last run, so only `receipt-audit run` can take it in"
        )
    if failure is not None:
        if archive.reading is not None and archive.reading.records and not archive.reading.segments:
            raise LedgerError(
                f"the stored facts of {archive.path} are altered or gone, and {failure}"
            )
        archive.fail(failure)
        return False
    problems = tuple(
        {msgspec.msgpack.encode(p): p for piece in pieces for p in piece.problems}.values()
    )
    # A file that was refused or passed over as a whole is looked at again each night.
    whole = next(
        (p for p in problems if p.member is None and p.status in ("unreadable", "skipped")), None
    )
    if whole is not None and (hashed is None or not any(piece.records for piece in pieces)):
        archive.status, archive.detail, archive.reading = (
            "skipped" if whole.status == "skipped" else "unreadable",
            whole.detail,
            None,
        )
        archive.unread, archive.why_unread = whole.status == "unreadable", "refused"
        return False
    assert hashed is not None
    archive.size = hashed.size or archive.size
    segments, lines = [], 0
    # The piece that only hashes a file comes first, and has no lines.
    for piece in pieces:
        segments += [Segment(part, piece.source, lines) for part in piece.parts]
        lines += piece.lines
    archive.reading = Reading(
        hashed.sha256 or "",
        stamps.of(name for piece in pieces for name in piece.formats),
        job.policy.keyring_digest,
        sum(piece.records for piece in pieces),
        sum(piece.receipts for piece in pieces),
        sum(piece.evidence for piece in pieces),
        tuple(segments),
        problems,
        hashed.blake3 or "",
        job.selection.is_log(archive.path),
        sum(piece.chatter for piece in pieces),
        archive.modified,
    )
    return True


def _rewritten_between(path: str, pieces: list[PieceResult]) -> str | None:
    """Each piece has seen its own bytes stay, but those of an earlier piece may have changed since."""
    try:
        if all(piece.stretch and piece.stretch.holds(path) for piece in pieces):
            return None
    except StorageError as error:
        return printable(str(error))
    return printable(f"cannot read {path}: it changed while it was read")


def _note_problems(archive: Archive, reading: Reading) -> None:
    if archive.status != "unreadable":
        archive.unread = any(problem.status == "unreadable" for problem in reading.problems)
        archive.why_unread = "refused" if archive.unread else None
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
    if (clock := job.mark("clock", Clock)) is None:
        last, reading = job.previous, instants.from_datetime(datetime.now(UTC))
        clock = next_clock(
            reading,
            last.clock if last else None,
            last_looked=bool(last and last.manifest.command == "run"),
        )
        job.leave_mark("clock", msgspec.msgpack.encode(clock))
    return clock


def _rows(archive: Archive) -> Iterator[tuple[Any, ...]]:
    archive.modified = 0  # Or a touched file would change the table.
    reading, state = archive.reading, msgspec.json.encode(archive).decode()
    status, detail = archive.status, archive.detail
    if reading is None:
        yield archive.path, None, archive.size, 0, status, detail, 0, 0, 0, state
        return
    notes = [p for p in reading.problems if p.status != "damaged"]
    detail = detail or next((problem.detail for problem in notes if problem.member is None), None)
    counts = (reading.receipts, reading.evidence, reading.chatter)
    yield (
        archive.path,
        reading.sha256,
        archive.size,
        reading.records,
        status,
        detail,
        *counts,
        state,
    )
    for problem in (problem for problem in notes if problem.member is not None):
        yield (
            f"{archive.path}!{problem.member}",
            None,
            None,
            0,
            problem.status,
            problem.detail,
            0,
            0,
            0,
            None,
        )
