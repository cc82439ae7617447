"""The members of tar and zip files. They are streamed, never unpacked."""

import io
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple, cast

from receipt_audit.archives import manifests
from receipt_audit.archives.codecs import chunks_of
from receipt_audit.archives.streams import (
    Budget,
    DamageError,
    NotReadError,
    Source,
    Stream,
    decoding,
)

_ZIP_END, _ZIP_END_BYTES = b"PK\x05\x06", 22
_ZIP_TAIL = _ZIP_END_BYTES + 0xFFFF  # The end record, and its longest comment.
_ZIP_HEADER_BYTES, _ZIP_DESCRIPTOR_BYTES = 30, 24


class Member(NamedTuple):
    name: str
    #: Its content, or None with the reason why it cannot be read.
    content: Stream | None
    reason: str = ""


def tar_members(stream: Stream, budget: Budget) -> Iterator[Member]:
    import tarfile

    class Header(tarfile.TarInfo):
        """`tarfile` takes a cut or corrupt header for the end of the archive. This does not."""

        after_end_block = False

        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> "Header":
            try:
                header = super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                at_end_block = type(error).__name__ == "EOFHeaderError"
                if not at_end_block and not (
                    cls.after_end_block and type(error).__name__ == "EmptyHeaderError"
                ):
                    raise DamageError("a tar header is cut off or corrupt") from None
                cls.after_end_block = True
                raise
            cls.after_end_block = False
            return header

    # With ignore_zeros, members that follow an end marker are read too, and so cannot hide.
    archive = decoding(
        lambda: tarfile.TarFile(fileobj=cast(Any, stream), tarinfo=Header, ignore_zeros=True)
    )
    while (header := decoding(archive.next)) is not None:
        archive.members.clear()
        budget.spend(lines=1)
        if header.isreg() and not header.issparse():
            yield Member(header.name, Stream(_exactly(stream, header.size)))
        elif not header.isdir():
            yield Member(header.name, None, "it is a link, device or sparse file")


def _exactly(stream: Stream, size: int) -> Iterator[bytes]:
    for chunk in stream.take(size):
        size -= len(chunk)
        yield chunk
    if size:
        raise DamageError("it is cut off")


def zip_members(source: Source, budget: Budget) -> Iterator[Member]:
    """Of zips that were joined, `zipfile` sees only the last. So cut that off, and look again."""
    size = source.size
    try:
        while source.size:
            source.seek(0)
            buffered = io.BufferedReader(source, source.chunk_bytes)
            try:
                source.size = yield from _last_zip(buffered, source.size, budget)
            finally:
                if not buffered.closed:
                    buffered.detach()
    finally:
        source.size = size


def _last_zip(file: Any, size: int, budget: Budget) -> Generator[Member, None, int]:
    """Yield its members, and return the offset at which it starts."""
    import zipfile

    archive = decoding(zipfile.ZipFile, file)
    entries = sorted(archive.infolist(), key=lambda entry: entry.header_offset)
    if any(entry.filename == "[Content_Types].xml" for entry in entries):
        raise NotReadError("unreadable", "it is an Office document; save it as CSV")
    starts = [*(entry.header_offset for entry in entries), archive.start_dir]
    if starts[0] < 0:
        raise DamageError("its directory points outside the file")
    unlisted, readable = False, []
    for entry, following in zip(entries, starts[1:], strict=True):
        unlisted |= following - _end_of(entry, file) > _ZIP_DESCRIPTOR_BYTES
        if entry.flag_bits & 1:
            yield Member(entry.filename, None, "it is encrypted")
        elif entry.filename.endswith("/") and not entry.file_size:
            continue
        elif entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            # `zipfile` expands the other methods without any bound on memory.
            yield Member(entry.filename, None, "only stored and deflated members are read")
        else:
            readable.append(entry)
            yield Member(entry.filename, Stream(_zip_content(archive, entry, budget)))
    file.seek(max(size - _ZIP_TAIL, 0))
    end = (tail := file.read()).rpartition(_ZIP_END)[2]
    budget.spend(size=len(tail))
    # One damaged length can make `zipfile` pass over entries without a word.
    if unlisted or int.from_bytes(end[6:8], "little") not in (len(entries) & 0xFFFF, 0xFFFF):
        raise DamageError("its directory lists fewer members than it should")
    if end[_ZIP_END_BYTES - len(_ZIP_END) + len(archive.comment) :].strip(b"\0\r\n"):
        raise DamageError("other content follows the end of the zip")
    manifests.check(readable, lambda entry: _zip_content(archive, entry, budget))
    return min(int(starts[0]), size - 1)


def _end_of(entry: Any, file: Any) -> int:
    decoding(file.seek, entry.header_offset)
    header = file.read(_ZIP_HEADER_BYTES)
    name, extra = (int.from_bytes(header[at : at + 2], "little") for at in (26, 28))
    return int(entry.header_offset + _ZIP_HEADER_BYTES + name + extra + entry.compress_size)


def _zip_content(archive: Any, entry: Any, budget: Budget) -> Iterator[bytes]:
    with decoding(archive.open, entry) as file:
        for chunk in chunks_of(file):
            budget.spend(size=len(chunk))
            yield chunk
