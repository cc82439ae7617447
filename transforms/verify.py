"""The costly stage: read pieces of archives, verify their records, and store the facts."""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import msgspec

from receipt_audit.archives.reader import ArchiveReader, Piece
from receipt_audit.core.examine import BATCH_BYTES, BATCH_RECORDS, examine_batch
from receipt_audit.core.record import CHATTER, Record
from receipt_audit.core.text import printable
from receipt_audit.errors import StorageError
from receipt_audit.pipelines.job import Job
from receipt_audit.storage import files
from receipt_audit.storage.catalogue import NO_FORMAT, Assignment, Mark, PieceResult
from receipt_audit.storage.facts import Writer
from receipt_audit.transforms.gather import MARKS, gather
from receipt_audit.transforms.read import PLAN, TASKS
from receipt_audit.transforms.shuffle import Shuffle, Stage, Task, spread

_ATTEMPTS = 2


class VerifyArchives(Stage):
    """Check every signature and digest, store the facts, and give them on in shards.

    Reading and verifying are one step, since records are twenty times the size of their facts.
    """

    def expand(self, batches: Any) -> Any:
        job = self.job
        return (
            batches
            | Shuffle(job, verify, TASKS)
            | Shuffle(job, gather, PLAN, MARKS)
            | Shuffle(job, spread)
        )


class _ReadFailedError(Exception):
    """Keeps a failure to read an archive apart from a failure to write our own files."""

    def __init__(self, cause: StorageError) -> None:
        super().__init__(str(cause))
        self.may_pass = not isinstance(
            cause, files.ChangedError | files.ColdStorageError | files.NotFoundError
        )


class _Examiner:
    """Examines records in batches, across files, since a file may hold only one."""

    def __init__(self, job: Job) -> None:
        self._policy = job.policy
        self.writer = Writer(job.scratch, job.policy.formats)
        self.chatter: Counter[str] = Counter()
        self._records: list[Record] = []
        self._sources: list[str] = []
        self._bytes = 0

    def add(self, records: list[Record], source: str) -> None:
        self._records += records
        self._sources += [source] * len(records)
        self._bytes += sum([len(record.data) for record in records])
        if self._bytes >= BATCH_BYTES or len(self._records) >= BATCH_RECORDS:
            self.flush()

    def flush(self) -> None:
        facts, sources = examine_batch(self._records, self._policy), self._sources
        if len(facts) > len(sources):  # Each record's first fact has slot 0.
            sources = [sources[n - 1] for n in accumulate(not fact.slot for fact in facts)]
        if any(fact.case.kind == CHATTER for fact in facts):
            pairs = list(zip(facts, sources, strict=True))
            self.chatter.update(source for fact, source in pairs if fact.case.kind == CHATTER)
            sources = [source for fact, source in pairs if fact.case.kind != CHATTER]
            facts = [fact for fact in facts if fact.case.kind != CHATTER]
        self.writer.add(facts, sources, self._bytes)
        self._records, self._sources, self._bytes = [], [], 0


def verify(task: Task) -> None:
    (assignments,), job = task.notes(TASKS), task.job
    name = f"read.{task.key}.{sum(assignment.cost for assignment in assignments)}"
    if assignments:
        if (mark := job.mark(name, Mark)) is None:
            mark = _verify(job, assignments)
            job.leave_mark(name, msgspec.msgpack.encode(mark))
        task.note(MARKS, mark, 0)


def _verify(job: Job, assignments: list[Assignment]) -> Mark:
    examiner = _Examiner(job)
    with files.fetching((a.path, a.size, a.version) for a in assignments):
        results = [_read_with_retries(job, assignment, examiner) for assignment in assignments]
    examiner.flush()
    examiner.writer.flush()
    for result in results:
        if (stored := examiner.writer.stored.get(result.source)) is not None:
            result.receipts, result.evidence, result.formats, result.parts = stored
        if chatter := examiner.chatter[result.source]:
            result.chatter, result.formats = chatter, (*result.formats, NO_FORMAT)
    return Mark(results, examiner.writer.written)


def _read_with_retries(job: Job, assignment: Assignment, examiner: _Examiner) -> PieceResult:
    """Each attempt has a source of its own, so the rows of a failed one are never used."""
    listed, attempt = (assignment.size, assignment.version), 0
    while True:
        result = PieceResult(assignment.id, f"{assignment.id}.{attempt}")
        reader = ArchiveReader(
            assignment.path,
            job.receipt_at,
            assignment.piece,
            listed,
            log=job.selection.is_log(assignment.path),
        )
        try:
            for batch in _batches(reader):
                result.records += len(batch)
                examiner.add(batch, result.source)
            # Listed bytes may lie further on in a longer file, which was rewritten and did not grow.
            if reader.grew and (now := _listed_again(assignment)) and not attempt:
                listed, attempt = now, 1
                continue
        except _ReadFailedError as error:
            if not error.may_pass or attempt + 1 == _ATTEMPTS:
                return PieceResult(assignment.id, "", failure=printable(str(error)))
            attempt += 1
        else:
            result.sha256, result.blake3 = reader.sha256, reader.blake3
            result.size = None if listed[0] == assignment.size else listed[0]
            result.lines, result.problems = reader.lines, tuple(reader.problems)
            if assignment.piece != Piece():
                result.stretch, result.grew = reader.stretch, reader.grew
            return result


def _listed_again(assignment: Assignment) -> tuple[int, str] | None:
    """Return None for a longer file that was only appended to, or else how it is to be read again."""
    path = assignment.path
    try:
        if assignment.tail is None and assignment.piece == Piece():
            return files.version(path)
        if assignment.tail not in (None, files.tail(path, assignment.size)):
            raise files.ChangedError(f"cannot read {path}: it changed after it was listed")
    except StorageError as error:
        raise _ReadFailedError(error) from None
    return None


def _batches(reader: ArchiveReader) -> Iterator[list[Record]]:
    try:
        yield from reader.batches()
    except StorageError as error:
        raise _ReadFailedError(error) from None
