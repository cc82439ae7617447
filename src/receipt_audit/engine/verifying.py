"""The costly stage: read pieces of archives, verify their records, and store the facts."""

import time
from collections.abc import Iterator
from itertools import accumulate

import msgspec

from receipt_audit.archives.reader import ArchiveReader, ChangedError
from receipt_audit.core.examine import BATCH_BYTES, BATCH_RECORDS, examine_batch
from receipt_audit.core.facts import Record
from receipt_audit.core.text import printable
from receipt_audit.engine.facts_table import Writer
from receipt_audit.engine.job import Assignment, Job, Mark, PieceResult
from receipt_audit.errors import StorageError
from receipt_audit.storage import files

_RETRY_AFTER_SECONDS = (0.2, 1.0)


class _ReadFailedError(Exception):
    """Keeps a failure to read an archive apart from a failure to write our own files."""

    def __init__(self, cause: StorageError) -> None:
        super().__init__(str(cause))
        self.may_pass = not isinstance(cause, ChangedError | files.NotFoundError)


class _Examiner:
    """Examines records in batches, across files, since a file may hold only one."""

    def __init__(self, job: Job) -> None:
        self._policy = job.policy
        self.writer = Writer(job)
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
        self.writer.add(facts, sources, self._bytes)
        self._records, self._sources, self._bytes = [], [], 0


def verify_task(job: Job, index: int) -> None:
    name, assignments = job.load(f"tasks/{index}", tuple[str, list[Assignment]])
    if files.exists(files.join(job.marks, name)):
        return
    examiner = _Examiner(job)
    results = [_read_with_retries(job, assignment, examiner) for assignment in assignments]
    examiner.flush()
    examiner.writer.flush()
    for result in results:
        if (stored := examiner.writer.stored.get(result.source)) is not None:
            result.receipts, result.evidence, result.parts = stored
    mark = Mark(results, examiner.writer.written)
    files.write(files.join(job.marks, name), msgspec.msgpack.encode(mark))


def _read_with_retries(job: Job, assignment: Assignment, examiner: _Examiner) -> PieceResult:
    """Each attempt has a source of its own, so the rows of a failed one are never used."""
    listed, attempt = (assignment.size, assignment.version), 0
    while True:
        result = PieceResult(assignment.id, f"{assignment.id}.{attempt}")
        reader = ArchiveReader(assignment.path, job.receipt_at, assignment.piece, listed)
        try:
            for batch in _batches(reader):
                result.records += len(batch)
                examiner.add(batch, result.source)
        except _ReadFailedError as error:
            if not error.may_pass or attempt == len(_RETRY_AFTER_SECONDS):
                return PieceResult(assignment.id, "", failure=printable(str(error)))
            time.sleep(_RETRY_AFTER_SECONDS[attempt] if files.is_remote(assignment.path) else 0)
            attempt += 1
        else:
            result.sha256, result.lines, result.problems = (
                reader.sha256,
                reader.lines,
                tuple(reader.problems),
            )
            return result


def _batches(reader: ArchiveReader) -> Iterator[list[Record]]:
    try:
        yield from reader.batches()
    except StorageError as error:
        raise _ReadFailedError(error) from None
