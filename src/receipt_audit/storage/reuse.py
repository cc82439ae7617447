"""Decide which stored facts still hold, so that their archives need not be verified again."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import msgspec
from msgspec.structs import replace

from receipt_audit import columns
from receipt_audit.archives.reader import suffixes
from receipt_audit.archives.signs import is_bookkeeping
from receipt_audit.core.facts import Case
from receipt_audit.core.judge import wants_new_key
from receipt_audit.errors import LedgerError, StorageError
from receipt_audit.pipelines.job import Job
from receipt_audit.storage import facts, files, parts, runs
from receipt_audit.storage.catalogue import Archive, Reading, Stamps

Archives = Callable[[], Iterable[Archive]]


class Reusable:
    """The last run's readings, each checked against its manifest and against this run's keys."""

    def __init__(self, job: Job, earlier: Archives, spoiled: set[str]) -> None:
        self._job, self._earlier, self._spoiled = job, earlier, spoiled
        self._stamps = Stamps(job.policy, job.receipt_at)
        #: The parts of facts that readings may name.
        self.parts = dict(job.previous.manifest.facts) if job.previous else {}
        small = {name for name, part in self.parts.items() if facts.weight(part) < parts.SMALL_ROWS}
        to_scan, outdated, sources = set(), set(), defaultdict(set)
        for archive in earlier():
            if (reading := archive.reading) is None:
                continue
            own = [segment.part for segment in reading.segments]
            if self._stamps.stale(reading.extraction):
                outdated.update(own)
            elif reading.keyring != job.policy.keyring_digest:
                to_scan.update(own)
            for segment in (segment for segment in reading.segments if segment.part in small):
                sources[segment.part].add(segment.source)
        self._wanting = {
            source for part in to_scan - spoiled for source in self._wanting_keys(part)
        }
        self._merged: dict[str, str] = {}
        if job.is_published and not job.full:
            self._merge({name: sources[name] for name in sources.keys() - outdated - spoiled})

    def for_run(self, archives: Iterable[Archive]) -> Iterator[Archive]:
        """Give each archive whose content the last run read that reading, wherever it now lies.

        An unchanged archive whose facts must be renewed gets its old reading too, which stands
        if the archive turns out to be cold or unreadable.
        """
        by_content, by_version = {}, {}
        for earlier in self._earlier():
            if (reading := self._intact(earlier.reading)) is None:
                continue
            current = self._is_current(reading, earlier.path)
            packed = msgspec.msgpack.encode(msgspec.structs.astuple(reading))
            if current and not files.is_remote(earlier.path):
                by_content[_content_key(earlier.path, reading.blake3, reading.log)] = packed
            elif earlier.version:
                by_version[earlier.path, earlier.size, earlier.version] = packed, current
        decoder = msgspec.msgpack.Decoder(_PackedReading)
        for archive in archives:
            if archive.status == "read":
                log = self._job.selection.is_log(archive.path)
                data, current = by_version.get(
                    (archive.path, archive.size, archive.version), (None, False)
                )
                if archive.blake3 and (
                    same := by_content.get(_content_key(archive.path, archive.blake3, log))
                ):
                    data, current = same, True
                if data is not None:
                    archive.reading = Reading(*msgspec.structs.astuple(decoder.decode(data)))
                    archive.status = "reused" if current and not self._job.full else "read"
                archive.blake3 = None
            yield archive

    def for_backfill(self) -> Iterator[Archive]:
        """Keep the last run's store. Read an archive again only where its facts no longer suffice."""
        for archive in self._earlier():
            if archive.reading is not None:
                archive.status, archive.detail, archive.why_unread = "reused", None, None
                reading = self._intact(archive.reading)
                archive.reading = reading or replace(archive.reading, segments=())
                if reading is None or not self._is_current(reading, archive.path):
                    _read_again(archive, intact=reading is not None)
            yield archive

    def _intact(self, reading: Reading | None) -> Reading | None:
        if reading is None or any(segment.part in self._spoiled for segment in reading.segments):
            return None
        if self._merged:
            moved = (replace(s, part=self._merged.get(s.part, s.part)) for s in reading.segments)
            reading.segments = tuple(dict.fromkeys(moved))
        return reading

    def _is_current(self, reading: Reading, path: str) -> bool:
        """Tell whether a new reading would give the same facts."""
        if (
            self._stamps.stale(reading.extraction)
            or reading.log != self._job.selection.is_log(path)
            or any(segment.source in self._wanting for segment in reading.segments)
        ):
            return False
        reading.keyring = self._job.policy.keyring_digest
        return True

    def _wanting_keys(self, part: str) -> list[str]:
        """List the sources in a part that have a receipt which a newly supplied key could decide."""
        table = facts.read(runs.facts_address(self._job.out, part), ("source", "case"))
        case_of, cases = columns.decoded(table["case"], Case)
        known = self._job.policy.formats.owner
        wanting = columns.each(
            cases, lambda c: c.kind in known and wants_new_key(c, self._job.policy)
        )
        return list(set(table["source"].filter(wanting[case_of]).to_pylist()))

    def _merge(self, sources: dict[str, set[str]]) -> None:
        for group in parts.to_merge({name: facts.weight(self.parts[name]) for name in sources}):
            used = set().union(*(sources[name] for name in group))
            digest, part = facts.merge(self._job.out, {n: self.parts[n] for n in group}, used)
            self.parts[digest] = part
            self._merged |= dict.fromkeys(group, digest)


class _PackedReading(Reading, array_like=True):
    """A reading without its names, as a store may have a million."""


def _read_again(archive: Archive, *, intact: bool) -> None:
    archive.status = "read"
    try:
        archive.size, archive.version = files.version(archive.path)
    except StorageError as error:
        if not intact:
            raise LedgerError(
                f"the stored facts of {archive.path} are altered or gone, and it cannot be read again; "
                "bring it back, or use `receipt-audit run`"
            ) from None
        archive.fail(str(error))


def _content_key(path: str, digest: str, log: bool) -> bytes:
    """The same bytes are read alike only under a name of the same kind."""
    kind = ".".join(sorted(suffixes(path))).encode()
    return bytes.fromhex(digest) + kind + bytes((log, is_bookkeeping(path)))
