"""Plan the reading: in which pieces the archives are read, and which task reads each piece."""

import math
from collections.abc import Iterator
from hashlib import sha256

import msgspec

from receipt_audit.archives.reader import Piece, splits_by_bytes, suffixes
from receipt_audit.core.limits import MIB
from receipt_audit.engine.job import Archive, Assignment, Job, PieceResult, archives_in
from receipt_audit.engine.paging import Pages
from receipt_audit.errors import StorageError
from receipt_audit.schemas.manifest import FactsPart
from receipt_audit.storage import files, upkeep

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


def cost_of(archives: Pages) -> int:
    return sum(map(_cost, _pending(archives)))


class Planner:
    """Cuts the archives to read into pieces, and packs those into tasks.

    Workers take the tasks in order. Each is a share of the work that is left, so the last are
    short and the workers end together.
    """

    def __init__(self, job: Job, cost: int, *, resume: bool) -> None:
        self._job, self._total, self._left = job, cost, cost
        self._least = min(max(cost // (job.workers * _FINEST_SHARE), _LEAST_COST), _MOST_COST // 8)
        self._finished = _Finished(job, files.names(job.marks) if resume else [])
        self._task: list[Assignment] = []
        self._room = 0
        #: The names of the tasks, which are those of the marks that they will leave.
        self.tasks: list[str] = []
        #: The facts that a killed run left.
        self.parts = self._finished.parts

    def assign(self, archives: Pages) -> Iterator[Archive]:
        """Save the tasks, and yield each archive with its pieces.

        Large archives are read first. The rest keep their order, so `gather` holds few results at once.
        """
        large = [archive for archive in _pending(archives) if _cost(archive) > self._least]
        placed = {a.path: self._place(a) for a in sorted(large, key=_cost, reverse=True)}
        for archive in archives_in(archives):
            if archive.status == "read":
                archive.pieces = placed.get(archive.path) or self._place(archive)
            yield archive
        self._close_task()

    def _share(self) -> int:
        return min(max(self._left // (2 * self._job.workers - 1), self._least), _MOST_COST)

    def _place(self, archive: Archive) -> tuple[str | PieceResult, ...]:
        cost, placed = _cost(archive), []
        piece_cost = self._least if cost > self._share() else None
        for piece in _pieces(self._job, archive, cost, piece_cost, self._total):
            result = self._finished.result(piece.id)
            placed.append(piece.id if result is None else result)
            if result is None:
                if piece.cost > self._room:
                    self._close_task()
                    self._room = self._share()
                self._task.append(piece)
                self._room -= piece.cost
            self._left -= piece.cost
        return tuple(placed)

    def _close_task(self) -> None:
        if self._task:
            index = len(self.tasks)
            self.tasks.append(sha256(f"{self._job.work} {index}".encode()).hexdigest()[:24])
            self._task.sort(key=lambda piece: (piece.path, piece.piece))
            self._job.save(f"tasks/{index}", (self.tasks[-1], self._task))
            self._task = []


def _pending(archives: Pages) -> Iterator[Archive]:
    return (archive for archive in archives_in(archives) if archive.status == "read")


def _pieces(
    job: Job, archive: Archive, cost: int, piece_cost: int | None, total: int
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


class _Finished:
    """The pieces that a killed run read, less any whose facts are not intact."""

    def __init__(self, job: Job, marks: list[str]) -> None:
        self.parts: dict[str, FactsPart] = {}
        self._results: dict[str, bytes] = {}
        for name in marks:
            try:
                mark = job.mark(name)
            except ValueError:
                continue  # Cut off by the kill. Its pieces are read again.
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
