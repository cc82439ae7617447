"""Plan the reading: in which pieces the archives are read, and which task reads each piece."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from hashlib import sha256

import msgspec

from receipt_audit.archives.reader import Piece, splits_by_bytes, suffixes
from receipt_audit.core.limits import MIB
from receipt_audit.errors import StorageError
from receipt_audit.pipelines.job import Job
from receipt_audit.schemas.manifest import FactsPart
from receipt_audit.storage import files, upkeep
from receipt_audit.storage.catalogue import Archive, Assignment, Mark, PieceResult, Stamps
from receipt_audit.storage.paging import Pages, unpack

# Costs are in bytes of plain JSON Lines that take as long to verify.
_LEAST_COST, _MOST_COST = 2 * MIB, 512 * MIB
#: Of one worker's work, the last pieces are 1/128, and a compressed file over 1/4 is shared.
_FINEST_SHARE, _STRIPED_SHARE = 128, 4
_COST_TO_OPEN = 2048
_COST_TO_OPEN_REMOTE = 256 * 1024
#: Of the time that verifying a file takes, hashing it takes one part in this many.
_HASHING_SHARE = 12
#: Each reader of a compressed file decompresses all of it, so more than this gain little.
_MOST_STRIPES = 8
_PLAIN = frozenset(("json", "jsonl", "ndjson", "jsonlines", "tar"))


def cost_of(archives: Pages) -> int:
    return sum(map(_cost, _pending(archives)))


class Planner:
    """Cuts the archives to read into pieces, and packs those into tasks.

    The embedded runner deals the tasks to its workers in turn and never rebalances. So each piece
    goes to the worker that has least so far, and the last pieces are small.
    """

    def __init__(self, job: Job, cost: int, send: Callable[[int, list[Assignment]], None]) -> None:
        self._job, self._total, self._left, self._send = job, cost, cost, send
        self._least = min(max(cost // (job.workers * _FINEST_SHARE), _LEAST_COST), _MOST_COST // 8)
        self._finished = _Finished(job)
        self._stamps = Stamps(job.policy, job.receipt_at).all
        # A few tasks for each worker, so that a killed run has something to resume from.
        own = cost // job.workers + 1
        rounds = max(math.ceil(own / _MOST_COST), min(3, own // (8 * _LEAST_COST)))
        self._task_cost = own // rounds
        self._open: list[list[Assignment]] = [[] for _ in range(job.workers)]
        self._loads, self._rounds, self._worker = [0] * job.workers, [0] * job.workers, 0
        #: The facts that a killed run left.
        self.parts = self._finished.parts

    @property
    def cost(self) -> int:
        return sum(self._loads)

    def assign(self, archives: Pages) -> Iterator[Archive]:
        """Send the tasks, and yield each archive with its pieces.

        Large archives are read first. The rest keep their order, so `gather` holds few results at once.
        """
        large = [archive for archive in _pending(archives) if _cost(archive) > self._least]
        placed = {a.path: self._place(a) for a in sorted(large, key=_cost, reverse=True)}
        for archive in unpack(archives, Archive):
            if archive.status == "read":
                archive.pieces = placed.get(archive.path) or self._place(archive)
            yield archive
        last = max(n + bool(task) for n, task in zip(self._rounds, self._open, strict=True))
        for worker in range(len(self._open)):
            while self._rounds[worker] < last:  # An empty task keeps the turns in step.
                self._close_task(worker)

    def _place(self, archive: Archive) -> tuple[str | PieceResult, ...]:
        cost, placed = _cost(archive), []
        workers = self._job.workers
        # Whole, it must leave the other workers enough to catch up with.
        room = (self._left + self.cost) // workers - min(self._loads) + self._least
        piece_cost = self._least if cost > min(room, _MOST_COST) else None
        for piece in _pieces(self._job, self._stamps, archive, cost, piece_cost, self._total):
            result = self._finished.result(piece.id)
            placed.append(piece.id if result is None else result)
            self._left -= piece.cost
            if result is None:
                self._give(piece)
        return tuple(placed)

    def _give(self, piece: Assignment) -> None:
        """Small files stay together for a while, in the order of their names."""
        least = min(self._loads)
        if self._loads[self._worker] + piece.cost > least + self._least:
            self._worker = self._loads.index(least)
        worker = self._worker
        if (
            self._open[worker]
            and self._loads[worker] + piece.cost // 2
            > (self._rounds[worker] + 1) * self._task_cost + self._least
        ):
            self._close_task(worker)
        self._open[worker].append(piece)
        self._loads[worker] += piece.cost

    def _close_task(self, worker: int) -> None:
        pieces = sorted(self._open[worker], key=lambda piece: (piece.path, piece.piece))
        self._send(self._rounds[worker] * len(self._open) + worker, pieces)
        self._open[worker] = []
        self._rounds[worker] += 1


def _pending(archives: Pages) -> Iterator[Archive]:
    return (archive for archive in unpack(archives, Archive) if archive.status == "read")


def _pieces(
    job: Job, stamps: str, archive: Archive, cost: int, piece_cost: int | None, total: int
) -> list[Assignment]:
    size = archive.size or 0
    shares = [(Piece(), cost)]
    if piece_cost is not None:
        try:
            by_bytes = splits_by_bytes(archive.path)
        except StorageError:
            by_bytes = False
        if by_bytes:
            count = math.ceil(cost / piece_cost)
            hashing = cost // _HASHING_SHARE
            shares = [(Piece(count, count, True), hashing)]
            shares += [(Piece(n, count, True), (cost - hashing) // count) for n in range(count)]
        elif cost * job.workers * _STRIPED_SHARE > total:
            count = min(job.workers, _MOST_STRIPES)
            shares = [(Piece(number, count), cost // count) for number in range(count)]
    identity = f"{archive.path}\n{size}\n{archive.version}\n{stamps}\n{job.policy.keyring_digest}\n{job.selection.is_log(archive.path)}"
    return [
        Assignment(
            sha256(f"{identity}\n{tuple(piece)}".encode()).hexdigest()[:24],
            archive.path,
            size,
            archive.version,
            piece,
            share,
            archive.tail,
        )
        for piece, share in shares
    ]


def left_marks(job: Job) -> Iterator[Mark]:
    """Yield what the reading tasks of other runs left. Another release's may not decode."""
    for name in files.names(job.marks):
        if ".read." in name and not name.startswith(job.token):
            with suppress(ValueError):
                if (mark := job.any_mark(name, Mark)) is not None:
                    yield mark


class _Finished:
    """The pieces that a killed run read, less any whose facts are not intact."""

    def __init__(self, job: Job) -> None:
        self.parts: dict[str, FactsPart] = {}
        self._results: dict[str, bytes] = {}
        for mark in () if job.full else left_marks(job):
            spoiled = upkeep.spoiled_facts(job.scratch, mark.parts)
            self.parts |= mark.parts
            self._results |= {
                result.id: msgspec.msgpack.encode(result)
                for result in mark.pieces
                if result.failure is None and spoiled.isdisjoint(result.parts)
            }

    def result(self, piece: str) -> PieceResult | None:
        data = self._results.pop(piece, None)
        return None if data is None else msgspec.msgpack.decode(data, type=PieceResult)


def _cost(archive: Archive) -> int:
    size = archive.size or 0
    packed = size > _COST_TO_OPEN * 8 and not suffixes(archive.path) <= _PLAIN
    return size * (2 if packed else 1) + (
        _COST_TO_OPEN_REMOTE if files.is_remote(archive.path) else _COST_TO_OPEN
    )
