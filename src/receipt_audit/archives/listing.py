"""Turn the paths, folders and globs that a user gives into a list of files."""

import fnmatch
import glob
import os
import re
import sqlite3
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from typing import NamedTuple

from receipt_audit.errors import StorageError, UsageError
from receipt_audit.storage import files
from receipt_audit.storage.errors import DeniedError


class Entry(NamedTuple):
    """A file as its listing shows it, or a file or folder with the reason why it could not be listed."""

    address: str
    size: int = 0
    #: A token that any write to the file changes.
    version: str = ""
    #: When it was last written, in seconds since 1970.
    modified: float = 0
    problem: str | None = None


Excludes = Callable[[str], bool]


def find(
    paths: Iterable[str], outside: str | None = None, excludes: Excludes = lambda _: False
) -> Iterator[Entry]:
    """List each file once, in order, and nothing below the folder `outside`.

    What `excludes` names is listed too, but does not stand in for another way to the same folder.
    """
    return _in_order(
        entry
        for path in paths
        for entry in _named_by(path, outside, excludes)
        if outside is None or not entry.address.startswith(f"{outside}/")
    )


def _named_by(path: str, outside: str | None, excludes: Excludes) -> Iterator[Entry]:
    address, entry = files.absolute(path), None
    for entry in (
        _remote(address) if files.is_remote(address) else _local(address, outside, excludes)
    ):
        yield entry
    if entry is None and not os.path.isdir(address):
        raise UsageError(
            f"{path}: {'nothing matches' if glob.has_magic(path) else 'no such file or folder'}"
        )


def _in_order(entries: Iterable[Entry]) -> Iterator[Entry]:
    """Sort in a temporary database, which moves to the disk once it outgrows a few megabytes."""

    def stored(text: str | None) -> bytes | None:
        """A file's name need not be UTF-8."""
        return None if text is None else text.encode(errors="surrogatepass")

    def read_back() -> Iterator[Entry]:
        with closing(database):
            for name, size, version, modified, problem in rows:
                address = name.decode(errors="surrogatepass")
                problem = problem and problem.decode(errors="surrogatepass")
                yield Entry(address, size, version, modified, problem)

    database = sqlite3.connect("", check_same_thread=False)
    try:
        database.execute("CREATE TABLE entries (address, size, version, modified, problem)")
        database.executemany(
            "INSERT INTO entries VALUES (?, ?, ?, ?, ?)",
            (
                (stored(e.address), e.size, e.version, e.modified, stored(e.problem))
                for e in entries
            ),
        )
        rows = database.execute("SELECT * FROM entries GROUP BY address ORDER BY address")
    except sqlite3.OperationalError as error:
        raise StorageError(f"cannot keep the listing in the temporary folder: {error}") from None
    return read_back()


def _file(address: str) -> Entry:
    try:
        with files.translated("read", address):
            status = os.stat(address)
        return Entry(address, *files.local_version(address, status), status.st_mtime)
    except StorageError as error:
        return Entry(address, problem=str(error))


def _local(address: str, outside: str | None, excludes: Excludes) -> Iterator[Entry]:
    folders = []
    for match in [address] if os.path.exists(address) else glob.iglob(address, recursive=True):
        if os.path.isdir(match):
            folders.append(match.rstrip("/") or "/")
        else:
            yield _file(match)
    yield from _walk(
        deque(sorted(folders, key=lambda f: (os.path.islink(f), f))), outside, excludes
    )


def _walk(folders: deque[str], outside: str | None, excludes: Excludes) -> Iterator[Entry]:
    """Follow links to folders, since receipts may lie behind one, but audit no folder twice.

    Links come last, so that a file goes by its own name, and no link can get it excluded.
    """
    visited = set() if outside is None else {(os.path.realpath(outside), False)}
    while folders:
        folder = folders.popleft()
        real, excluded = os.path.realpath(folder), excludes(folder)
        if not visited.isdisjoint({(real, False), (real, excluded)}):
            continue
        visited.add((real, excluded))
        below, links = list[str](), list[str]()
        try:
            with files.translated("list", folder), os.scandir(folder) as children:
                for child in children:
                    if os.path.isdir(child) if child.is_symlink() else child.is_dir():
                        (links if child.is_symlink() else below).append(child.path)
                    else:
                        yield _file(child.path)
        except StorageError as error:
            yield Entry(folder, problem=str(error))
        folders.extendleft(sorted(below, reverse=True))
        folders.extend(sorted(links))


def _remote(address: str) -> Iterator[Entry]:
    """As on a disk, an address is a glob only if nothing has that very name."""
    from receipt_audit.storage.object_stores import locate, split

    scheme, name, key = split(address)
    if not name or glob.has_magic(name):
        raise UsageError(f"{address}: name the bucket in full")

    def below(prefix: str) -> Iterator[Entry]:
        with files.translated("list", address):
            for stored in locate(address)[0].listing(prefix):
                if stored.size or not stored.key.endswith("/"):  # Consoles mark folders so.
                    yield Entry(f"{scheme}://{name}/{stored.key}", *stored[1:])

    # One name can be an object and a folder at once, and a caller may have rights to only one.
    entry = None
    with suppress(files.NotFoundError, DeniedError), files.translated("list", address):
        entry = Entry(address, *locate(address)[0].stat(key)[1:])
        yield entry
    with suppress(*((DeniedError,) if entry and entry.size else ())):
        for entry in below(key and f"{key}/"):
            yield entry
    if entry is None and glob.has_magic(key):
        pattern = address.split("/")
        fixed = next(i for i, part in enumerate(pattern) if glob.has_magic(part))
        for entry in below(re.split(r"[*?[]", key)[0]):
            if _matches(entry.address.split("/")[fixed:], pattern[fixed:]):
                yield entry


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """Match as a local glob does. A match on a folder takes all below it."""
    if not pattern or not parts:
        return not pattern
    if pattern[0] == "**":
        return any(_matches(parts[skip:], pattern[1:]) for skip in range(len(parts)))
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
