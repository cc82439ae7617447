"""The costly stage: read pieces of archives, verify their records, and store the facts."""

import time
from collections.abc import Iterator

import msgspec

from receipt_audit.archives.reader import ArchiveReader, ChangedError
from receipt_audit.core.examine import batches, examine
from receipt_audit.core.facts import Record
from receipt_audit.core.limits import MIB
from receipt_audit.core.profiles import is_evidence
from receipt_audit.core.text import printable
from receipt_audit.engine.facts_table import Writer
from receipt_audit.engine.job import Assignment, Job, Mark, PieceResult
from receipt_audit.errors import StorageError
from receipt_audit.storage import files

_BATCH_BYTES, _BATCH_RECORDS = MIB, 1000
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
        self._results: list[PieceResult] = []
        self._bytes = 0

    def add(self, records: list[Record], result: PieceResult) -> None:
        result.records += len(records)
        self._records += records
        self._results += [result] * len(records)
        self._bytes += sum([len(record.data) for record in records])
        if self._bytes >= _BATCH_BYTES // 2 or len(self._records) >= _BATCH_RECORDS:
            self.flush()

    def flush(self) -> None:
        facts, sources, results = examine(self._records, self._policy), [], iter(self._results)
        for fact in facts:
            if not fact.slot:  # The first fact of the next record.
                result = next(results)
            if is_evidence(fact.case.kind):
                result.evidence += 1
            else:
                result.receipts += 1
            sources.append(result.source)
        self.writer.add(facts, sources, self._bytes)
        self._records, self._results, self._bytes = [], [], 0


def verify_task(job: Job, index: int) -> None:
    name, assignments = job.load(f"tasks/{index}", tuple[str, list[Assignment]])
    if files.exists(files.join(job.marks, name)):
        return
    examiner = _Examiner(job)
    results = [_read_with_retries(job, assignment, examiner) for assignment in assignments]
    examiner.flush()
    examiner.writer.flush()
    for result in results:
        result.parts = examiner.writer.parts_of.get(result.source, ())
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
                examiner.add(batch, result)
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
        yield from batches(reader, _BATCH_BYTES)
    except StorageError as error:
        raise _ReadFailedError(error) from None
