"""Read and verify single records inside any Beam pipeline."""

from collections.abc import Iterable, Iterator
from typing import Any

import apache_beam as beam

from receipt_audit.core.examine import BATCH_BYTES, BATCH_RECORDS
from receipt_audit.storage.trust_files import Trust
from receipt_audit.verification import as_record, pointer_path, read_records, verify_each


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
        return records | "Verify" >> beam.ParDo(_Verify(self._trust))


def _read(path: str, at: tuple[str, ...]) -> Iterator[Any]:
    return read_records([path], at)


class _Verify(beam.DoFn):  # type: ignore[misc]
    """Verifies in batches. Unlike `BatchElements`, it leaves each report its record's timestamp.

    Beam reads the hints of `process`, and would try to derive a row coder from more exact ones.
    """

    def __init__(self, trust: Trust) -> None:
        super().__init__()
        self._trust = trust

    def start_bundle(self) -> None:
        self._batch: list[Any] = []
        self._bytes = 0

    def process(
        self,
        record: Any,
        element: Any = beam.DoFn.WindowedValueParam,
        _: Any = beam.DoFn.WindowParam,
    ) -> Iterable[Any]:
        """Asking for the window makes Beam call once for each, or it would repeat a whole batch in all."""
        self._batch.append(element.with_value(record := as_record(record)))
        self._bytes += len(record.data)
        full = self._bytes >= BATCH_BYTES or len(self._batch) >= BATCH_RECORDS
        return self.finish_bundle() if full else ()

    def finish_bundle(self) -> list[Any]:
        batch, self._batch, self._bytes = self._batch, [], 0
        verified = zip(batch, verify_each([e.value for e in batch], self._trust), strict=True)
        return [element.with_value(report) for element, own in verified for report in own]
