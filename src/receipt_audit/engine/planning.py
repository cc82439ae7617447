"""Plan a run: which archives to read, in which pieces, and which task reads each piece."""

import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import msgspec

from receipt_audit.archives import listing
from receipt_audit.archives.reader import Piece, splits_by_bytes, suffixes
from receipt_audit.core.limits import MIB
from receipt_audit.core.text import printable
from receipt_audit.engine.job import Archive, Assignment, Job, Mark
from receipt_audit.engine.reuse import Reusable
from receipt_audit.errors import LedgerError, StorageError
from receipt_audit.storage import files, runs, upkeep

# Costs are in bytes of plain JSON Lines that take as long to verify.
_LEAST_COST, _MOST_COST = 2 * MIB, 512 * MIB
#: Of one worker's work, the last tasks are 1/128, and a compressed file over 1/4 is shared.
_FINEST_SHARE, _STRIPED_SHARE = 128, 4
_COST_TO_OPEN = 2048
_COST_TO_OPEN_REMOTE = 256 * 1024
_BYTES_HASHED_PER_COST = 30
#: Each reader of a compressed file decompresses all of it, so more than this gain little.
_MOST_STRIPES = 8
_PLAIN = frozenset(("json", "jsonl", "ndjson", "jsonlines", "tar"))
TRUST_FILE = "a file of the trust policy"
OUT_OF_SCOPE = "an earlier run read it, and it lies outside the paths of this one"


def survey(paths: Iterable[str], out: str, trust_files: Iterable[str]) -> list[Archive]:
    """List the archives, each with its size and version."""
    believed, archives = set(trust_files), []
    for path, problem in listing.find(paths, outside=out).items():
        if path in believed:
            archives.append(Archive(path, status="skipped", detail=TRUST_FILE))
        elif not path.isascii() and path != path.encode(errors="replace").decode():
            archives.append(
                _unreadable(Archive(printable(path)), "its name is not UTF-8; rename it")
            )
        else:
            archives.append(
                Archive(path) if problem is None else _unreadable(Archive(path), problem)
            )
    _each(_measure, [archive for archive in archives if archive.status == "read"])
    return archives


def for_nightly(
    archives: list[Archive], earlier: list[Archive], reusable: Reusable | None
) -> list[Archive]:
    """Reuse what is unchanged, and account for archives that lie outside this run's paths."""
    if reusable is not None:
        reusable.adopt([archive for archive in archives if archive.status == "read"])
    for archive in archives:
        if archive.reading is not None:
            archive.status = "reused"
    listed = {archive.path for archive in archives}
    left_out = [
        Archive(a.path) for a in earlier if a.path not in listed and (a.reading or a.unread)
    ]
    _each(_look_for, left_out)
    # A local file that was read under another name, through a link say, is not left out.
    read = (
        {a.version for a in archives if a.size is not None and not files.is_remote(a.path)}
        if left_out
        else ()
    )
    return archives + [
        archive for archive in left_out if archive.unread and archive.version not in read
    ]


def for_backfill(earlier: list[Archive], reusable: Reusable) -> list[Archive]:
    """Keep the last run's store. Read an archive again only where its facts no longer suffice."""
    for archive in earlier:
        if (reading := archive.reading) is None:
            continue
        archive.status, archive.detail = "reused", None
        if reusable.current(reading) is None:
            archive.status = "read"
            try:
                archive.size, archive.version = files.version(archive.path)
            except StorageError as error:
                archive.status, archive.detail = "unreadable", str(error)
            if not reusable.intact(reading):
                if archive.status == "unreadable":
                    raise LedgerError(
                        f"the stored facts of {archive.path} are altered or gone, and it cannot be read again"
                    )
                reading.segments = ()
    return earlier


def cost_of(archives: Iterable[Archive]) -> int:
    return sum(map(_cost, archives))


def assign(
    job: Job, archives: list[Archive], *, resume: bool
) -> tuple[list[list[Assignment]], Mark]:
    """Cut the archives to read into pieces, and pack those into tasks.

    Workers take the tasks in order. Each is a share of the work that is left, so the last are
    short and the workers end together. Returns the tasks, and what a killed run already finished.
    """
    pending = sorted((a for a in archives if a.status == "read"), key=_cost, reverse=True)
    total = left = cost_of(pending)
    least = min(max(total // (job.workers * _FINEST_SHARE), _LEAST_COST), _MOST_COST // 8)

    def share() -> int:
        return min(max(left // (2 * job.workers - 1), least), _MOST_COST)

    finished = _finished(job) if resume else Mark([], {})
    done = {result.id: result for result in finished.pieces}
    tasks: list[list[Assignment]] = []
    resumed, room = [], 0
    for archive in pending:
        pieces = _pieces(job, archive, least if _cost(archive) > share() else None, total)
        archive.pieces = tuple(piece.id for piece in pieces)
        for piece in pieces:
            if piece.id in done:
                resumed.append(done[piece.id])
            else:
                if piece.cost > room:
                    tasks.append([])
                    room = share()
                tasks[-1].append(piece)
                room -= piece.cost
            left -= piece.cost
    for pieces in tasks:
        pieces.sort(key=lambda piece: (piece.path, piece.piece))
    return tasks, Mark(resumed, finished.parts)


def _pieces(job: Job, archive: Archive, piece_cost: int | None, total: int) -> list[Assignment]:
    size, cost = archive.size or 0, _cost(archive)
    shares = [(Piece(), cost)]
    if piece_cost is not None:
        try:
            by_bytes = splits_by_bytes(archive.path)
        except StorageError:
            by_bytes = False
        if by_bytes:
            count = math.ceil(cost / piece_cost)
            shares = [(Piece(number, count, True), cost // count) for number in range(count)]
            shares.append((Piece(count, count, True), size // _BYTES_HASHED_PER_COST))
        elif cost * job.workers * _STRIPED_SHARE > total:
            count = min(job.workers, _MOST_STRIPES)
            shares = [(Piece(number, count), cost // count) for number in range(count)]
    identity = (
        f"{archive.path}\n{size}\n{archive.version}\n{job.extraction}\n{job.policy.keyring_digest}"
    )
    return [
        Assignment(
            sha256(f"{identity}\n{tuple(piece)}".encode()).hexdigest()[:24],
            archive.path,
            size,
            archive.version,
            piece,
            share,
        )
        for piece, share in shares
    ]


def _finished(job: Job) -> Mark:
    """Gather the marks of a killed run, less any whose facts are not intact."""
    marks = []
    for name in files.names(job.marks):
        try:
            marks.append(msgspec.msgpack.decode(files.read(files.join(job.marks, name)), type=Mark))
        except ValueError:
            continue  # Cut off by the kill. Its pieces are read again.
    parts = {digest: part for mark in marks for digest, part in mark.parts.items()}
    expected = {runs.facts_address(job.scratch, digest): digest for digest in parts}
    spoiled = {expected[address] for address in upkeep.altered(expected)}
    results = (result for mark in marks for result in mark.pieces)
    return Mark([r for r in results if r.failure is None and spoiled.isdisjoint(r.parts)], parts)


def _cost(archive: Archive) -> int:
    size = archive.size or 0
    packed = size > _COST_TO_OPEN * 8 and not suffixes(archive.path) <= _PLAIN
    return size * (2 if packed else 1) + (
        _COST_TO_OPEN_REMOTE if files.is_remote(archive.path) else _COST_TO_OPEN
    )


def _each(action: Callable[[Archive], None], archives: list[Archive]) -> None:
    """Object stores answer slowly, but many requests at once."""
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(action, (archive for archive in archives if files.is_remote(archive.path))))
    for archive in archives:
        if not files.is_remote(archive.path):
            action(archive)


def _unreadable(archive: Archive, detail: str) -> Archive:
    archive.status, archive.detail, archive.unread = "unreadable", printable(detail), True
    return archive


def _measure(archive: Archive) -> None:
    try:
        archive.size, archive.version = files.version(archive.path)
    except StorageError as error:
        _unreadable(archive, str(error))


def _look_for(archive: Archive) -> None:
    """Only an archive that is really gone can have taken receipts with it."""
    try:
        if not os.path.isdir(archive.path):
            archive.version, archive.unread = files.version(archive.path)[1], True
            archive.status, archive.detail = "skipped", OUT_OF_SCOPE
    except files.NotFoundError:
        return
    except StorageError as error:
        _unreadable(archive, str(error))
