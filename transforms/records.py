"""Read and verify single records inside any Beam pipeline."""

from collections.abc import Iterator
from typing import Any

import apache_beam as beam

from receipt_audit.storage.trust_files import Trust
from receipt_audit.verification import pointer_path, read_records, verify


class ReadRecords(beam.PTransform):  # type: ignore[misc]
    """Paths, folders or globs in; `Record`s out, from every archive form that `run` reads.

    An archive that is damaged or unreadable fails the pipeline, so that no record is lost unseen.
    """

    def __init__(self, receipt_at: str | None = None) -> None:
        super().__init__()
        self._at = pointer_path(receipt_at)

    def expand(self, paths: Any) -> Any:
        return paths | "Read" >> beam.FlatMap(_read, self._at)


class VerifyRecords(beam.PTransform):  # type: ignore[misc]
    """`Record`s, JSON text or parsed JSON in; a `VerificationReport` out for each signed object.

    A record is judged with the policy's witnesses and the evidence that it carries. Checks
    across records are the work of `receipt_audit.run`.
    """

    def __init__(self, trust: Trust) -> None:
        super().__init__()
        trust.witnesses  # noqa: B018 - read them here, so that the workers need no file.
        self._trust = trust

    def expand(self, records: Any) -> Any:
        return records | "Verify" >> beam.FlatMap(_verify, self._trust)


def _read(path: str, at: tuple[str, ...]) -> Iterator[Any]:
    return read_records([path], at)


def _verify(record: Any, trust: Trust) -> list[Any]:
    """Beam reads these hints, and would try to derive a row coder from more exact ones."""
    return verify(record, trust)
