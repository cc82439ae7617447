"""Gather what the reading tasks found: write `archives`, and lay out the stages that follow."""

import math
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import islice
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
    Mark,
    PieceResult,
    Placement,
    Plan,
    Reading,
    Segment,
    Shard,
    Tally,
)
from receipt_audit.errors import LedgerError
from receipt_audit.schemas.codes import Code
from receipt_audit.schemas.manifest import FactsPart
from receipt_audit.schemas.tables import ARCHIVES, TEXT, layout
from receipt_audit.storage import files, runs
from receipt_audit.storage.runs import Run

_BUCKET_BYTES, _SHARD_BYTES = 96 * MIB, 24 * MIB
#: What a row of the last run's history or exceptions, or a witness, takes in a bucket.
_EARLIER_ROW_BYTES = 150
_ARCHIVES_PER_PART = 100_000


def earlier_archives(run: Run | None) -> list[Archive]:
    decoder, archives = msgspec.json.Decoder(Archive), []
    for address, digest in (run.parts("archives") if run else {}).items():
        states = parts.read_earlier(address, digest, layout(state=TEXT))["state"].drop_null()
        archives += [decoder.decode(state) for state in states.to_pylist()]
    return archives


def gather(job: Job, tally: Tally) -> Layout:
    plan = job.load("plan", Plan)
    facts, fresh = dict(plan.resumed.parts), set()
    results = {result.id: result for result in plan.resumed.pieces}
    resumed = set(results)
    for name in plan.tasks:
        mark = msgspec.msgpack.decode(files.read(files.join(job.marks, name)), type=Mark)
        results |= {result.id: result for result in mark.pieces}
        facts |= mark.parts
        fresh |= set(mark.parts)

    placements = defaultdict(list)
    for archive in plan.archives:
        pieces = [results.pop(piece) for piece in archive.pieces]
        verified = pieces and _settle(job, archive, pieces)
        if (reading := archive.reading) is not None:
            again = (
                sum(piece.receipts for piece in pieces if piece.id not in resumed)
                if verified
                else 0
            )
            tally.counts["receipts"].update(
                reused=reading.receipts - again, expected=reading.receipts
            )
            for segment in reading.segments:
                stale = reading.extraction != job.extraction
                placements[segment.part].append(
                    Placement(
                        segment.source,
                        archive.path,
                        segment.lines_before,
                        stale,
                        min(reading.receipts + reading.evidence, facts[segment.part].rows),
                    )
                )
            if verified and resumed.issuperset(archive.pieces):
                archive.status = "reused"
            _note_problems(archive, reading)
        archive.pieces = ()

    shards = memory = 0
    for digest in sorted(placements, key=lambda digest: (-facts[digest].rows, digest)):
        address = runs.facts_address(job.scratch if digest in fresh else job.out, digest)
        part = facts[digest]
        for share in _shares(placements[digest], part):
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
    job.save("unread", [archive.path for archive in plan.archives if archive.unread])
    _write_archives(job, result, tally, plan.archives)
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


def _write_archives(job: Job, shape: Layout, tally: Tally, archives: list[Archive]) -> None:
    rows = (row for archive in archives for row in _rows(archive))
    number = 0
    while batch := list(islice(rows, _ARCHIVES_PER_PART)):
        table = pa.table([list(column) for column in zip(*batch, strict=True)], schema=ARCHIVES)
        tally.counts["archives"].update(table["status"].to_pylist())
        parts.write_part(job, tally, "archives", f"part-{number:05}", table)
        number += 1
    damaged = [archive for archive in archives if archive.status == "damaged" and archive.reading]
    known = {
        "archive": [archive.path for archive in damaged],
        "subject": [archive.reading.sha256 for archive in damaged if archive.reading],
        "detail": [archive.detail for archive in damaged],
    }
    raise_exceptions(job, shape, "archives", pa.table(known), Code.ARCHIVE_DAMAGED)
