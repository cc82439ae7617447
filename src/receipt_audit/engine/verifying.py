"""The costly stage: read pieces of archives, verify their records, and store the facts."""

import time
from collections import Counter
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

_BATCH_BYTES = MIB
_RETRY_AFTER_SECONDS = (0.2, 1.0)


class _ReadFailedError(Exception):
    """Keeps a failure to read an archive apart from a failure to write our own files."""

    def __init__(self, cause: StorageError) -> None:
        super().__init__(str(cause))
        self.may_pass = not isinstance(cause, ChangedError | files.NotFoundError)


def verify_task(job: Job, index: int) -> None:
    name, assignments = job.load(f"tasks/{index}", tuple[str, list[Assignment]])
    if files.exists(files.join(job.marks, name)):
        return
    parts = Writer(job)
    results = [_read_with_retries(job, assignment, parts) for assignment in assignments]
    parts.flush()
    for result in results:
        result.parts = parts.parts_of.get(result.source, ())
    files.write(files.join(job.marks, name), msgspec.msgpack.encode(Mark(results, parts.written)))


def _read_with_retries(job: Job, assignment: Assignment, parts: Writer) -> PieceResult:
    """Each attempt has a source of its own, so the rows of a failed one are never used."""
    attempt = 0
    while True:
        result = PieceResult(assignment.id, f"{assignment.id}.{attempt}")
        try:
            _read(job, assignment, parts, result)
        except _ReadFailedError as error:
            if not error.may_pass or attempt == len(_RETRY_AFTER_SECONDS):
                return PieceResult(assignment.id, "", failure=printable(str(error)))
            time.sleep(_RETRY_AFTER_SECONDS[attempt] if files.is_remote(assignment.path) else 0)
            attempt += 1
        else:
            return result


def _read(job: Job, assignment: Assignment, parts: Writer, result: PieceResult) -> None:
    reader = ArchiveReader(
        assignment.path, job.receipt_at, assignment.piece, (assignment.size, assignment.version)
    )
    for batch in _batches(reader):
        facts = examine(batch, job.policy)
        kinds = Counter([fact.case.kind for fact in facts])
        evidence = sum(count for kind, count in kinds.items() if is_evidence(kind))
        result.records += len(batch)
        result.receipts += len(facts) - evidence
        result.evidence += evidence
        parts.add(facts, result.source, sum([len(record.data) for record in batch]))
    result.sha256, result.lines = reader.sha256, reader.lines
    result.problems = tuple(reader.problems)


def _batches(reader: ArchiveReader) -> Iterator[list[Record]]:
    try:
        yield from batches(reader, _BATCH_BYTES)
    except StorageError as error:
        raise _ReadFailedError(error) from None
