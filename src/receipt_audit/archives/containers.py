"""Compression, tar and zip, recognised by their first bytes. Members are streamed, never unpacked."""

import gzip
import io
import sys
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, cast

from receipt_audit.archives.streams import CHUNK, Budget, DamageError, Source, Stream
from receipt_audit.errors import AuditError

_MAGIC = {
    b"\x1f\x8b": "gzip",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"BZh": "bzip2",
    b"\xfd7zXZ\x00": "xz",
    b"PK\x03\x04": "zip",
    b"PK\x05\x06": "zip",
    b"PAR1": "parquet",
    b"\x04\x22\x4d\x18": "lz4",
    b"7z\xbc\xaf\x27\x1c": "7z",
    b"Rar!\x1a\x07": "rar",
}
_PREFIXES = tuple(_MAGIC)
UNSUPPORTED = ("lz4", "7z", "rar")
_ZIP_TAIL = 22 + 0xFFFF  # The end record, and its longest comment.
CODECS = ("gzip", "zstd", "bzip2", "xz")


class Member(NamedTuple):
    name: str
    #: Its content, or None with the reason why there is none to read.
    content: Stream | None
    reason: str = ""
    status: Literal["unreadable", "skipped"] = "skipped"


def form_of(head: bytes) -> str | None:
    """Name the binary format that starts with these bytes. Text gives None."""
    if head[257:262] == b"ustar" and head[262:263] in b"\x00 " and b"\x00" in head[:257]:
        return "tar"
    if head.startswith(_PREFIXES):
        return next(form for magic, form in _MAGIC.items() if head.startswith(magic))
    # pzstd starts its files with a skippable frame.
    return "zstd" if head[1:4] == b"\x2a\x4d\x18" and head[0] >> 4 == 5 else None


def decompressed(codec: str, stream: Stream, budget: Budget) -> Stream:
    if codec == "gzip":
        return Stream(_expanded(gzip.open(cast(Any, stream)), budget))
    return Stream(_frames(_decompressor(codec), stream, budget))


def _decompressor(codec: str) -> Any:
    if codec == "bzip2":
        import bz2

        return bz2.BZ2Decompressor
    if codec == "xz":
        import lzma

        return lzma.LZMADecompressor
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd.ZstdDecompressor


def _frames(new_decompressor: Any, stream: Stream, budget: Budget) -> Iterator[bytes]:
    """Join streams that follow each other. `bz2.open` would take a corrupt later one for the end."""
    decompressor = None
    for data in stream.take():
        while (data := data if decompressor else data.lstrip(b"\0")) or (
            decompressor and not decompressor.needs_input
        ):
            decompressor = decompressor or new_decompressor()
            chunk, data = decoding(decompressor.decompress, data, CHUNK), b""
            if decompressor.eof:
                data, decompressor = decompressor.unused_data, None
            if chunk:
                budget.spend(size=len(chunk))
                yield chunk
    if decompressor is not None:
        raise DamageError("it is cut off")


def _expanded(file: Any, budget: Budget) -> Iterator[bytes]:
    while chunk := decoding(file.read1, CHUNK):
        budget.spend(size=len(chunk))
        yield chunk


def decoding(call: Any, *arguments: Any) -> Any:
    """Call into a codec. Each has error types of its own, and all of them mean damage."""
    try:
        return call(*arguments)
    except (AuditError, DamageError, MemoryError):
        raise
    except EOFError:
        raise DamageError("it is cut off") from None
    except Exception as error:
        raise DamageError(f"it is corrupt ({error})") from None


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
            yield Member(header.name, None, "a link, device or sparse file")


def _exactly(stream: Stream, size: int) -> Iterator[bytes]:
    for chunk in stream.take(size):
        size -= len(chunk)
        yield chunk
    if size:
        raise DamageError("it is cut off")


def zip_members(source: Source, budget: Budget) -> Iterator[Member]:
    import zipfile

    buffered = io.BufferedReader(source, source.chunk_bytes)
    try:
        archive = decoding(zipfile.ZipFile, buffered)
        for entry in archive.infolist():
            if entry.flag_bits & 1:
                yield Member(entry.filename, None, "it is encrypted", "unreadable")
            elif entry.filename.endswith("/") and not entry.file_size:
                continue
            elif entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                # `zipfile` expands the other methods without any bound on memory.
                yield Member(
                    entry.filename, None, "only stored and deflated members are read", "unreadable"
                )
            else:
                yield Member(entry.filename, Stream(_zip_content(archive, entry, budget)))
        # One damaged length can make `zipfile` pass over entries without a word.
        buffered.seek(max(source.size - _ZIP_TAIL, 0))
        listed = int.from_bytes(buffered.read().rpartition(b"PK\x05\x06")[2][6:8], "little")
        if listed not in (len(archive.infolist()) & 0xFFFF, 0xFFFF):
            raise DamageError("its directory lists fewer members than it should")
    finally:
        if not buffered.closed:
            buffered.detach()


def _zip_content(archive: Any, entry: Any, budget: Budget) -> Iterator[bytes]:
    with decoding(archive.open, entry) as file:
        yield from _expanded(file, budget)
