"""Streams of bytes: the stored file, and the forward-only content that comes out of it."""

import hashlib
import io
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any, Literal, NamedTuple

from blake3 import blake3

from receipt_audit.core import limits
from receipt_audit.errors import AuditError
from receipt_audit.storage import files
from receipt_audit.storage.seekable import Seekable

CHUNK = 256 * 1024
_READ_AHEAD = 16 * limits.MIB


class DamageError(Exception):
    """The archive is cut off, corrupt or past a limit. What came before still counts."""


class NotReadError(Exception):
    """The content is passed over, as one that can hold no receipt or as one that may."""

    def __init__(self, status: Literal["unreadable", "skipped"], detail: str) -> None:
        self.status, self.detail = status, detail


def decoding(call: Any, *arguments: Any) -> Any:
    """Call into a codec. Each has error types of its own, and all of them mean damage."""
    try:
        return call(*arguments)
    except (AuditError, DamageError, NotReadError, MemoryError):
        raise
    except EOFError:
        raise DamageError("it is cut off") from None
    except Exception as error:
        raise DamageError(f"it is corrupt ({error})") from None


class Stretch(NamedTuple):
    """A run of a file's bytes, by its digest at the time that it was read."""

    start: int
    end: int
    blake3: str

    def holds(self, address: str) -> bool:
        with Source(address, self.end, self.start) as source:
            for _ in source.chunks():
                pass
            return source.stretch() == self


class Source(Seekable):
    """A stored file. Its errors are `StorageError`s, which no codec mistakes for damage."""

    def __init__(self, address: str, size: int, start: int = 0, *, whole: bool = False) -> None:
        """It hashes what is read in order from `start`. If `whole`, `digests` will be asked for."""
        self.address, self.size = address, size
        self.chunk_bytes = 8 * limits.MIB if files.is_remote(address) else CHUNK
        self._file = files.open_input(address)
        self._start = self._position = self._hashed_to = start
        self._digests: tuple[Any, ...] = (blake3(), hashlib.sha256()) if whole else (blake3(),)
        self._in_order = True
        if start:
            self.seek(start)

    def read(self, size: int | None = -1) -> bytes:
        left = self.size - self._position
        size = left if size is None or size < 0 else min(size, left)
        if size <= 0:
            return b""
        with files.translated("read", self.address):
            data = self._file.read(size)
        self._in_order &= self._position == self._hashed_to
        if self._position <= self._hashed_to < self._position + len(data):
            for digest in self._digests:
                digest.update(memoryview(data)[self._hashed_to - self._position :])
            self._hashed_to = self._position + len(data)
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self.size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        with files.translated("read", self.address):
            self._file.seek(min(position, self.size))
        self._position = position
        return position

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()

    def chunks(self) -> Iterator[bytes]:
        requested = self._position + self.chunk_bytes
        while chunk := self.read(self.chunk_bytes):
            if requested < min(self._position + _READ_AHEAD, self.size):
                files.prefetch(self._file, requested, CHUNK * 4)
                requested += CHUNK * 4
            yield chunk

    def digests(self) -> tuple[str, str]:
        """Hash what the parsers did not read in order, and return the whole file's SHA-256 and BLAKE3."""
        if self._hashed_to < self.size:
            self.seek(self._hashed_to)
            for _ in self.chunks():
                pass
        return self._digests[1].hexdigest(), self._digests[0].hexdigest()

    def stretch(self) -> Stretch | None:
        """Describe all that was read, if it was read once and in order."""
        if not self._in_order:
            return None
        return Stretch(self._start, self._hashed_to, self._digests[0].hexdigest())


@contextmanager
def on_disk(chunks: Iterable[bytes]) -> Iterator[str]:
    """Copy content to a temporary file, for a reader that must seek."""
    with files.translated("write", "a temporary file"):
        file = tempfile.NamedTemporaryFile(prefix="receipt-audit-", buffering=0)  # noqa: SIM115
    with file:
        for chunk in chunks:
            keep(file, chunk)
        yield file.name


def keep(file: IO[bytes], chunk: bytes) -> None:
    with files.translated("write", "a temporary file"):
        while chunk:
            chunk = chunk[file.write(chunk) :]


class Budget:
    """How far one archive may expand, in proportion to its stored size."""

    def __init__(self, stored_bytes: int) -> None:
        self._bytes = limits.EXPANSION_BYTES + limits.EXPANSION_RATIO * stored_bytes
        self._lines = limits.EXPANSION_LINES + stored_bytes

    def spend(self, *, size: int = 0, lines: int = 0) -> None:
        self._bytes -= size
        self._lines -= lines
        if self._bytes < 0:
            raise DamageError(
                f"it expands past the limit of 64 MiB plus {limits.EXPANSION_RATIO} times its size"
            )
        if self._lines < 0:
            raise DamageError(
                f"it has more lines than the limit of {limits.EXPANSION_LINES:,} plus one for each stored byte"
            )


class Stream:
    """Forward-only content, with as much of a file's interface as the codecs and tar use."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        self._buffer, self._offset, self._position = b"", 0, 0
        self._deferred: Exception | None = None

    def head(self) -> bytes:
        """Look at the next bytes. An error among them waits until they have been read."""
        parts, size = [self._buffer[self._offset :]], len(self._buffer) - self._offset
        try:
            while size < CHUNK and self._deferred is None and (chunk := self._next()):
                parts.append(chunk)
                size += len(chunk)
        except Exception as error:
            self._deferred = error
        self._buffer, self._offset = b"".join(filter(None, parts)), 0
        return self._buffer[:CHUNK]

    def raise_deferred(self) -> None:
        if self._deferred is not None:
            raise self._deferred

    def take(self, size: float = float("inf")) -> Iterator[bytes]:
        """Yield the next bytes in chunks, up to `size` or the end."""
        while size > 0:
            if self._offset == len(self._buffer):
                self._buffer, self._offset = self._next(), 0
                if not self._buffer:
                    return
            chunk = self._buffer[self._offset : self._offset + int(min(size, CHUNK))]
            self._offset += len(chunk)
            self._position += len(chunk)
            size -= len(chunk)
            yield chunk

    def read(self, size: int) -> bytes:
        if size > limits.RECORD_BYTES:  # Only a forged header asks for this much at once.
            raise DamageError("a header or block is larger than 16 MiB")
        return b"".join(self.take(size))

    def seek(self, position: int) -> None:
        if position < self._position:
            raise DamageError("a header points backwards")
        for _ in self.take(position - self._position):
            pass

    def tell(self) -> int:
        return self._position

    def _next(self) -> bytes:
        self.raise_deferred()
        return next(self._chunks, b"")
