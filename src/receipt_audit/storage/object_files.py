"""Read objects as files, in few requests, and ahead of the reader."""

import io
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from receipt_audit.core.limits import MIB
from receipt_audit.storage.bucket import Span
from receipt_audit.storage.errors import ChangedError, translated
from receipt_audit.storage.object_stores import locate
from receipt_audit.storage.seekable import Seekable
from receipt_audit.storage.transport import AT_ONCE

#: Fetching this much takes about as long as waiting for a reply, so no request asks for less.
_LEAST_BYTES = MIB
#: What a reader of archives asks for at once. An object up to this size is fetched whole.
_STEP_BYTES = 8 * MIB
_AHEAD_BYTES, _AHEAD_OBJECTS = 32 * MIB, 8 * AT_ONCE


def _get(address: str, start: int, length: int) -> Span:
    with translated("read", address):
        bucket, key = locate(address)
        return bucket.get(key, start, length)


class ObjectFile(Seekable):
    """One version of an object. It sends nothing before the first read."""

    def __init__(
        self, address: str, listed: tuple[int, str] | None = None, fetched: Span | None = None
    ) -> None:
        self._address, self._position = address, 0
        self._size = None if listed is None else listed[0]
        self._version = None if listed is None else listed[1]
        self._span = Span(0, b"", 0, None)
        self._pool: ThreadPoolExecutor | None = None
        self._next: tuple[int, Future[Span]] | None = None
        if fetched is not None:
            self._keep(fetched)

    def read(self, size: int | None = -1) -> bytes:
        """Return fewer bytes than `size` only at the end."""
        if size is None or size < 0:
            return b"".join(iter(lambda: self.read(_STEP_BYTES), b""))
        parts = []
        while size and (self._size is None or self._position < self._size):
            if self._span.start <= self._position < self._span.end:
                offset = self._position - self._span.start
                parts.append(self._span.data[offset : offset + size])
                self._position += len(parts[-1])
                size -= len(parts[-1])
            else:
                self._fetch(max(size, _LEAST_BYTES))
        return b"".join(parts)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END:
            offset += self.size()
        self._position = offset + (self._position if whence == io.SEEK_CUR else 0)
        return self._position

    def size(self) -> int:
        """Who asks for the size reads a footer next, so one request brings both."""
        if self._size is None:
            return self._keep(_get(self._address, -_LEAST_BYTES, _LEAST_BYTES)).size
        return self._size

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(wait=False, cancel_futures=True)
        super().close()

    def fetch_next(self) -> None:
        """Have the range after the last one fetched while the reader works."""
        if self._next is None and self._span.end < self._span.size:
            self._pool = self._pool or ThreadPoolExecutor(1)
            start = self._span.end
            self._next = start, self._pool.submit(_get, self._address, start, _STEP_BYTES)

    def _fetch(self, length: int) -> None:
        ahead, self._next = self._next, None
        if ahead is not None and ahead[0] == self._position:
            span = self._keep(ahead[1].result())
        else:
            span = self._keep(_get(self._address, self._position, length))
        if self._position < span.size and not span.start <= self._position < span.end:
            with translated("read", self._address):
                raise OSError("the server sent another range than it was asked for")

    def _keep(self, span: Span) -> Span:
        versions = {self._version, span.version} - {None}
        if self._size not in (None, span.size) or len(versions) > 1:
            raise ChangedError(f"cannot read {self._address}: it changed while it was read")
        self._span, self._size, self._version = span, span.size, self._version or span.version
        return span


class Fetcher:
    """Fetches the small objects of a list in threads, a bounded way ahead of their reader."""

    def __init__(self, entries: Iterable[tuple[str, int, str]]) -> None:
        self._listed = {address: (size, version) for address, size, version in entries}
        self._waiting = deque(a for a, (size, _) in self._listed.items() if size <= _STEP_BYTES)
        self._unread = set(self._waiting)
        self._started: deque[tuple[str, Future[Span]]] = deque()
        self._bytes = 0
        self._current: tuple[str, Future[Span]] | None = None
        self._pool = ThreadPoolExecutor(AT_ONCE)
        self._start_more()

    def open(self, address: str) -> ObjectFile:
        """A fetch that failed is told once. A reader that tries again asks the server again."""
        if (fetch := self._fetch_of(address)) is None:
            return ObjectFile(address, self._listed.get(address))
        if fetch.exception():
            self._current = None
        return ObjectFile(address, self._listed[address], fetch.result())

    def version(self, address: str) -> tuple[int, str] | None:
        """Return the size and version of what was fetched, if the server named them."""
        if (fetch := self._fetch_of(address)) is None or fetch.exception():
            return None
        span = fetch.result()
        return None if span.version is None else (span.size, span.version)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _fetch_of(self, address: str) -> Future[Span] | None:
        """Move on to an object, and let go of all before it."""
        while address in self._unread:
            self._current = passed, _ = self._started.popleft()
            self._unread.remove(passed)
            self._bytes -= self._listed[passed][0]
            self._start_more()
        return self._current[1] if self._current and self._current[0] == address else None

    def _start_more(self) -> None:
        while self._waiting and self._bytes < _AHEAD_BYTES and len(self._started) < _AHEAD_OBJECTS:
            address = self._waiting.popleft()
            size = self._listed[address][0]
            self._bytes += size
            self._started.append((address, self._pool.submit(_get, address, 0, max(size, 1))))
