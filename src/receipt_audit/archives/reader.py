"""Read one archive, or one piece of it, as records."""

import os
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import accumulate, chain
from typing import Literal, NamedTuple

import msgspec

from receipt_audit.archives import (
    codecs,
    containers,
    delimited,
    forms,
    framing,
    rejoining,
    rows,
    screening,
    signs,
    tables,
)
from receipt_audit.archives.forms import suffixes as suffixes
from receipt_audit.archives.streams import (
    CHUNK,
    Budget,
    DamageError,
    NotReadError,
    Source,
    Stream,
    Stretch,
    on_disk,
)
from receipt_audit.core.record import Record
from receipt_audit.core.text import Path, printable
from receipt_audit.storage import files

_LAYERS = 4
_STRIPE = 101

Batches = Iterator[list[Record]]


class Piece(NamedTuple):
    """One of `shares` shares of an archive: a range of its bytes, or every n-th run of its records."""

    number: int = 0
    shares: int = 1
    by_bytes: bool = False


class Problem(msgspec.Struct, array_like=True):
    """Why an archive, or a member of it, was not read in full."""

    #: `skipped`: it was read, and can hold no receipt. `unreadable`: it may hold some, in a form
    #: that is not read. `unfinished`: all is read but a last record that has no end yet.
    status: Literal["damaged", "unreadable", "skipped", "unfinished"]
    detail: str
    member: str | None = None


class _Place(NamedTuple):
    """What is known of some content from where it lies."""

    names: frozenset[str]
    bookkeeping: bool
    member: str | None = None
    #: How many layers of compression and containers were taken off.
    layer: int = 0


def splits_by_bytes(address: str) -> bool:
    """Tell whether the file is plain JSON Lines, which a reader can enter at any byte."""
    with files.open_input(address) as file, files.translated("read", address):
        head = file.read(CHUNK)
    names = suffixes(address)
    try:
        screening.require_text(head, names)
    except NotReadError:
        return False
    return (
        forms.form_of(head, names) is None
        and not (signs.is_bookkeeping(address) or head.startswith(screening.HOLE))
        and _is_json(head, names)
        and _is_line_framed(head, names)
        and not rejoining.is_needed(head)
    )


def _is_json(head: bytes, names: frozenset[str]) -> bool:
    return screening.is_json(head, names) and signs.metadata(head) is None


def _is_line_framed(head: bytes, names: frozenset[str]) -> bool:
    return framing.is_line_framed(head, named_lines=bool(names & forms.LINE_SUFFIXES))


class ArchiveReader:
    """Iterate for the records. Afterwards the attributes say how the reading went.

    A failure of the storage raises `StorageError`. Damage to the content does not.
    """

    def __init__(
        self,
        address: str,
        at: Path = (),
        piece: Piece = Piece(),  # noqa: B008
        listed: tuple[int, str] | None = None,
        *,
        expect_json: bool = False,
        log: bool = False,
    ) -> None:
        self.address, self.at, self.piece, self.log = address, at, piece, log
        self._listed = listed or files.version(address)
        self._names = suffixes(address) | ({"jsonl"} if expect_json else set())
        self._budget = Budget(self._listed[0])
        #: That of the whole archive, if it has one, and then those of its members.
        self.problems: list[Problem] = []
        #: The digest of the whole file. Of the pieces of a file, only one works it out.
        self.sha256: str | None = None
        #: Its BLAKE3, by which later runs tell three times as fast that it is unchanged.
        self.blake3: str | None = None
        #: The lines in a range of bytes. Positions count from the start of the range.
        self.lines = 0
        #: The file is longer than it was listed, and still has the bytes that this reader read.
        self.grew = False
        #: Those bytes. If one piece of a file `grew`, the stretches of the others must still hold.
        self.stretch: Stretch | None = None

    def __iter__(self) -> Iterator[Record]:
        return chain.from_iterable(self.batches())

    def batches(self) -> Batches:
        """Yield the records as they come: those of one chunk of JSON Lines together."""
        (number, count, by_bytes), size = self.piece, self._listed[0]
        # A file that is split by bytes has one more piece, which only hashes it.
        whole = number == (count if by_bytes else 0)
        start, end = (size * (number + i) // count for i in (0, 1))
        first = max(start - 1, 0) if by_bytes and not whole else 0
        place = _Place(self._names, signs.is_bookkeeping(self.address))
        with Source(self.address, size, first, whole=whole) as source:
            try:
                if not by_bytes:
                    batches = self._content(Stream(source.chunks()), place, source)
                    yield from batches if count == 1 else self._stripes(batches)
                elif not whole:
                    yield from self._byte_range(source, start, end, place)
            except DamageError as error:
                self.problems.insert(0, Problem("damaged", printable(str(error))))
            except NotReadError as error:
                self.problems.insert(0, Problem(error.status, printable(error.detail)))
                whole = whole and error.status == "skipped"
            if whole:
                self.sha256, self.blake3 = source.digests()
            self.stretch = source.stretch()
        if (now := files.version(self.address)) != self._listed:
            self.grew = self._only_grew(*now)
            if not self.grew:
                raise files.ChangedError(
                    f"cannot read {self.address}: it changed while it was read"
                )

    def _only_grew(self, size: int, version: str) -> bool:
        """An object cannot be appended to, and a local version starts with the file's inode."""
        return (
            not files.is_remote(self.address)
            and size > self._listed[0]
            and version.partition("/")[0] == self._listed[1].partition("/")[0]
            # The end of a compressed file or an array is not damage while it is being written.
            and all(problem.status in ("skipped", "unfinished") for problem in self.problems)
            and self.stretch is not None
            and self.stretch.holds(self.address)
        )

    def _stripes(self, batches: Batches) -> Batches:
        (number, count, _), seen = self.piece, 0
        for batch in batches:
            yield [r for i, r in enumerate(batch, seen) if i // _STRIPE % count == number]
            seen += len(batch)

    def _byte_range(self, source: Source, start: int, end: int, place: _Place) -> Batches:
        """Read the lines that start in this piece's bytes."""
        offset = source.tell()
        for lines in framing.lines(source.chunks(), self._budget):
            sizes = [len(line) if isinstance(line, bytes) else line.size for line in lines]
            *offsets, offset = accumulate(sizes, initial=offset)
            own = self._finished(lines[bisect_left(offsets, start) : bisect_left(offsets, end)])
            yield self._records(enumerate(own, self.lines + 1), place)
            self.lines += len(own)
            if offset >= end:
                return

    def _content(self, stream: Stream, place: _Place, source: Source | None = None) -> Batches:
        """`source` is given where the stream is the stored file itself, and so can be sought."""
        head = stream.head()
        form = forms.form_of(head, place.names)
        if form is None or signs.metadata(head):
            return self._text(stream, head, place)
        if place.layer == _LAYERS:
            raise NotReadError("unreadable", f"it is packed in more than {_LAYERS} layers")
        inner = place._replace(names=place.names - forms.BINARY_SUFFIXES, layer=place.layer + 1)
        if form in codecs.CODECS:
            return self._content(codecs.decoded(form, stream, self._budget), inner)
        if form == "tar":
            return self._members(containers.tar_members(stream, self._budget), inner)
        if form == "avro":
            return self._table(tables.avro_rows(stream, self._budget), place)
        return self._sought(form, stream, inner, source)

    def _sought(self, form: str, stream: Stream, place: _Place, source: Source | None) -> Batches:
        """Read a form that keeps its directory at the end."""
        with ExitStack() as stack:
            if source is None or form in ("sqlite", "orc"):
                path = stack.enter_context(on_disk(stream.take()))
                source = stack.enter_context(Source(path, os.path.getsize(path)))
            if form == "zip":
                yield from self._members(containers.zip_members(source, self._budget), place)
            elif form == "sqlite":
                for name, table in tables.sqlite_tables(source.address):
                    inside = place._replace(member=printable(_below(place, name)))
                    yield from self._noting(self._table(table, inside), inside)
            else:
                read = tables.parquet_rows if form == "parquet" else tables.orc_rows
                yield from self._table(read(source), place)

    def _text(self, stream: Stream, head: bytes, place: _Place) -> Batches:
        names = place.names
        if not head:
            stream.raise_deferred()
            if names & forms.BINARY_SUFFIXES:
                raise DamageError("it is empty, which no file of its kind is")
            if not names & forms.JSON_SUFFIXES:
                raise NotReadError("skipped", "it is empty")
            return
        if head.startswith(screening.HOLE):
            head = (stream := screening.past_hole(stream)).head()
        try:
            screening.require_text(head, names)
        except NotReadError:
            stream.raise_deferred()
            raise
        if _is_json(head, names) and not place.bookkeeping:
            yield from self._json(stream, head, place, loose=False)
            return
        with screening.screened(stream) as (stream, sample):
            if names & forms.CSV_SUFFIXES or delimited.looks_like_csv(sample):
                yield from self._table(delimited.csv_rows(stream, sample, self._budget), place)
            else:
                yield from self._json(stream, head, place, loose=True)

    def _json(self, stream: Stream, head: bytes, place: _Place, *, loose: bool) -> Batches:
        if framing.is_one_object(head):
            yield self._records([(1, head)], place)
            stream.raise_deferred()
        elif not _is_line_framed(head, place.names):
            values = framing.values(stream.take(), self._budget)
            texts = (
                text for text in values if not isinstance(text, bytes) or framing.trimmed(text)
            )
            yield from (self._records([value], place) for value in enumerate(texts, 1))
        else:
            groups = framing.lines(stream.take(), self._budget)
            if place.layer == 0:
                groups = map(self._finished, groups)
            if loose or rejoining.is_needed(head):
                lines = rejoining.rejoined(enumerate(chain.from_iterable(groups), 1), head)
                yield from (self._records([line], place) for line in lines)
                return
            position = 1
            for group in groups:
                yield self._records(enumerate(group, position), place)
                position += len(group)

    def _finished(self, lines: list[framing.Text]) -> list[framing.Text]:
        """Hold back the record that a writer may be in the middle of."""
        if lines and isinstance(last := lines[-1], bytes) and not last.endswith(b"\n"):
            tail = framing.trimmed(last)
            if (part := framing.finished_part(tail)) != tail:
                detail = f"its last {len(tail) - len(part):,} bytes are no whole record"
                self.problems.insert(0, Problem("unfinished", detail))
                return [*lines[:-1], part]
        return lines

    def _records(self, texts: Iterable[rejoining.Line], place: _Place) -> list[Record]:
        records, at, trimmed = [], self.at, framing.trimmed
        member, address, log = place.member, self.address, self.log or place.bookkeeping
        for position, text in texts:
            if not isinstance(text, bytes):
                records.append(Record(b"", position, member, (), text.sha256, archive=address))
            elif data := trimmed(text):
                records.append(Record(data, position, member, at, None, False, address, log))
        return records

    def _table(self, table: Iterable[tables.Row], place: _Place) -> Batches:
        (empty,) = self._records([(1, b"null")], place)
        return ([record] for record in rows.records(table, empty, self._budget))

    def _members(self, members: Iterator[containers.Member], outer: _Place) -> Batches:
        seen: Counter[str] = Counter()
        for member in members:
            name = base = printable(_below(outer, member.name))
            while name in seen:  # Two members may have one name, and each record needs its own id.
                seen[base] += 1
                name = f"{base}#{seen[base]}"
            seen[name] += 1
            place = _Place(suffixes(member.name), signs.is_bookkeeping(name), name, outer.layer)
            yield from self._noting(self._member(member, place), place)

    def _member(self, member: containers.Member, place: _Place) -> Batches:
        if member.content is None:
            raise NotReadError("unreadable", member.reason)
        yield from self._content(member.content, place)

    def _noting(self, batches: Batches, place: _Place) -> Batches:
        """What is wrong with one member does not keep the others from being read."""
        try:
            yield from batches
        except NotReadError as error:
            self.problems.append(Problem(error.status, printable(error.detail), place.member))
        except DamageError as error:
            self._budget.spend()  # Past a limit, the whole archive ends here.
            self.problems.append(Problem("damaged", printable(str(error)), place.member))


def _below(place: _Place, name: str) -> str:
    return name if place.member is None else f"{place.member}/{name}"
