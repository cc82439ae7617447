"""What a run knows of each archive: how it was read, and where its facts are kept."""

from collections.abc import Iterable, Iterator
from functools import lru_cache
from hashlib import sha256
from typing import Literal

import msgspec

from receipt_audit.archives.reader import Piece, Problem
from receipt_audit.archives.streams import Stretch
from receipt_audit.core.examine import FACTS_VERSION
from receipt_audit.core.history import Unread
from receipt_audit.core.text import Path
from receipt_audit.schemas.manifest import FactsPart
from receipt_audit.schemas.tables import TEXT, layout
from receipt_audit.storage import parts
from receipt_audit.storage.runs import Run
from receipt_audit.trust.policy import Policy

Status = Literal["read", "reused", "damaged", "unreadable", "skipped", "excluded"]

TRUST_FILE = "a file of the trust policy"
OUT_OF_SCOPE = "an earlier run read it, and it lies outside the paths of this one"
#: Beside the names of formats: all facts, and those of records that no format knew.
EVERY_FORMAT, NO_FORMAT = "*", "?"


class Segment(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """The rows of one facts part that came from one piece of an archive."""

    part: str
    source: str
    #: The lines of the archive before that piece.
    lines_before: int = 0


class Reading(msgspec.Struct, gc=False, omit_defaults=True):
    """What came of reading an archive's content once. Later runs reuse it."""

    sha256: str
    #: The `Stamps` of the formats that it holds.
    extraction: str
    keyring: str
    records: int
    receipts: int
    evidence: int
    segments: tuple[Segment, ...]
    problems: tuple[Problem, ...] = ()
    blake3: str = ""
    log: bool = False
    chatter: int = 0
    #: When the file had last been written, in seconds, as this content was first read.
    modified: int = 0


class PieceResult(msgspec.Struct, array_like=True, gc=False):
    id: str
    source: str
    sha256: str | None = None
    blake3: str | None = None
    records: int = 0
    receipts: int = 0
    evidence: int = 0
    chatter: int = 0
    lines: int = 0
    formats: tuple[str, ...] = ()
    parts: tuple[str, ...] = ()
    problems: tuple[Problem, ...] = ()
    #: Why the storage would not give it up.
    failure: str | None = None
    #: The bytes that it read, if it is one of several, and whether the file grew meanwhile.
    stretch: Stretch | None = None
    grew: bool = False
    #: The size up to which it was read, where that is not the size in the listing.
    size: int | None = None


class Archive(msgspec.Struct, gc=False, omit_defaults=True):
    path: str
    size: int | None = None
    version: str = ""
    status: Status = "read"
    detail: str | None = None
    reading: Reading | None = None
    #: It may hold records that this run did not see, so their absence is no deletion.
    unread: bool = False
    why_unread: Unread | None = None
    modified: int = 0
    #: Of a local file, as it is tonight.
    blake3: str | None = None
    #: The `files.tail` of a large one as it was listed.
    tail: bytes | None = None
    #: The id of each piece that is to be read, or its result where a killed run has read it.
    pieces: tuple[str | PieceResult, ...] = ()

    def fail(self, detail: str) -> "Archive":
        self.status, self.detail, self.why_unread = "unreadable", detail, "failed"
        self.unread = self.reading is None
        return self


class Assignment(msgspec.Struct, array_like=True, gc=False):
    """A piece of an archive, for one task to read."""

    id: str
    path: str
    size: int
    version: str
    piece: Piece
    cost: int
    tail: bytes | None = None


class Mark(msgspec.Struct):
    """What a finished reading task found. It is also stored, for a killed run to resume from."""

    pieces: list[PieceResult]
    parts: dict[str, FactsPart]


class Stamps:
    """For each format, a digest of its declared version and of the settings that its facts rest on."""

    def __init__(self, policy: Policy, receipt_at: Path) -> None:
        formats = policy.formats.by_name
        given: dict[str, object] = {
            name: (entry.facts_version, policy.extraction[name]) for name, entry in formats.items()
        }
        given[NO_FORMAT] = {name: entry.facts_version for name, entry in formats.items()}
        given[EVERY_FORMAT] = (FACTS_VERSION, receipt_at, policy.critical_paths)
        self._stamps = {
            name: f"{name}={sha256(msgspec.json.encode(value, order='sorted')).hexdigest()[:16]}"
            for name, value in given.items()
        }
        self.all = " ".join(self._stamps.values())
        self.stale = lru_cache(maxsize=256)(self._stale)

    def of(self, formats: Iterable[str]) -> str:
        return " ".join(self._stamps[name] for name in sorted({EVERY_FORMAT, *formats}))

    def _stale(self, extraction: str) -> tuple[str, ...]:
        """Name the formats of a reading whose facts might now come out otherwise."""
        stamps = set(extraction.split())
        if self._stamps[EVERY_FORMAT] not in stamps:
            return (EVERY_FORMAT,)
        return tuple(sorted(stamp.partition("=")[0] for stamp in stamps - {*self._stamps.values()}))


def earlier_archives(run: Run | None, damaged: Iterable[str] = ()) -> Iterator[Archive]:
    decoder = msgspec.json.Decoder(Archive)
    for address, digest in (run.parts("archives") if run else {}).items():
        if address not in damaged:
            states = parts.read_earlier(address, digest, layout(state=TEXT))["state"].drop_null()
            yield from map(decoder.decode, states.to_pylist())
