"""One small interface to local files and to `s3://` and `gs://` objects.

Local paths use the operating system directly, so that `verify` starts without Arrow or an SDK.
"""

import fcntl
import hashlib
import io
import os
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, BinaryIO, cast

from receipt_audit.errors import AuditError, StorageError, UsageError
from receipt_audit.storage.errors import ChangedError as ChangedError
from receipt_audit.storage.errors import ColdStorageError as ColdStorageError
from receipt_audit.storage.errors import NotFoundError as NotFoundError
from receipt_audit.storage.errors import translated as translated

if TYPE_CHECKING:
    import pyarrow as pa

    from receipt_audit.storage.bucket import Bucket
    from receipt_audit.storage.object_files import Fetcher, ObjectFile

_TAIL_BYTES = 1 << 16
_fetcher: ContextVar["Fetcher | None"] = ContextVar("fetcher", default=None)


def is_remote(address: str) -> bool:
    return address.startswith(("s3://", "gs://"))


def absolute(address: str | os.PathLike[str]) -> str:
    text = os.fspath(address)
    if is_remote(text):
        if text != text.encode(errors="replace").decode():
            raise UsageError(f"{text}: an object's address must be UTF-8")
        return text.rstrip("/")
    if "://" in text and not os.path.exists(text):
        raise UsageError(f"{text}: only local paths, s3:// and gs:// are supported")
    return os.path.abspath(text)


def join(base: str, *names: str) -> str:
    return "/".join((base.rstrip("/"), *names))


def beside(address: str, name: str) -> str:
    """Resolve a name that a file gives, relative to that file."""
    if is_remote(name):
        return absolute(name)
    if is_remote(address) and not os.path.isabs(name):
        scheme, _, path = address.partition("://")
        return f"{scheme}://{os.path.normpath(join(os.path.dirname(path), name))}"
    return absolute(os.path.join(os.path.dirname(address), name))


def _located(address: str) -> tuple["Bucket", str]:
    from receipt_audit.storage.object_stores import locate

    return locate(address)


@contextmanager
def fetching(entries: Iterable[tuple[str, int, str]]) -> Iterator[None]:
    """Fetch small objects ahead, given each address, size and version in the order of reading.

    Within the block, this thread's `open_input` and `version` are served from what was fetched,
    and an object that is not as listed raises `ChangedError`. Local files are left alone.
    """
    if not (objects := [entry for entry in entries if is_remote(entry[0])]):
        yield
        return
    from receipt_audit.storage.object_files import Fetcher

    outer, fetcher = _fetcher.get(), Fetcher(objects)
    _fetcher.set(fetcher)
    try:
        yield
    finally:
        _fetcher.set(outer)
        fetcher.close()


def open_input(address: str) -> BinaryIO:
    """An object's faults, such as that it is not there, may show only at the first read."""
    if is_remote(address):
        from receipt_audit.storage.object_files import ObjectFile

        fetcher = _fetcher.get()
        return cast(BinaryIO, ObjectFile(address) if fetcher is None else fetcher.open(address))
    with translated("read", address):
        return open(address, "rb", buffering=0)


def open_arrow(address: str) -> "pa.NativeFile":
    """Not by memory map: for a few rows, the kernel would map megabytes of each file."""
    import pyarrow as pa

    if is_remote(address):
        file = open_input(address)
        cast("ObjectFile", file).size()
        return pa.PythonFile(file, "r")
    with translated("read", address):
        return pa.OSFile(address)


def prefetch(file: BinaryIO, offset: int, size: int) -> None:
    """Have a range fetched meanwhile, where the system can. For an object, it is the next range."""
    if not isinstance(file, io.FileIO):
        cast("ObjectFile", file).fetch_next()
    elif hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(file.fileno(), offset, size, os.POSIX_FADV_WILLNEED)


def sync(address: str) -> None:
    """Wait until a local file or folder is on the disk."""
    if not is_remote(address):
        with translated("write", address):
            descriptor = os.open(address, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


def read(address: str) -> bytes:
    with open_input(address) as file, translated("read", address):
        return file.read()


def sha256(address: str) -> str:
    digest = hashlib.sha256()
    size = 1 << (23 if is_remote(address) else 18)
    with open_input(address) as file, translated("read", address):
        while chunk := file.read(size):
            digest.update(chunk)
    return digest.hexdigest()


def version(address: str) -> tuple[int, str]:
    """Return the size, and a token that any write to the file changes."""
    if (fetcher := _fetcher.get()) is not None and (fetched := fetcher.version(address)):
        return fetched
    with translated("read", address):
        if not is_remote(address):
            return local_version(address, os.stat(address))
        bucket, key = _located(address)
        stored = bucket.stat(key)
        return stored.size, stored.version


def local_version(address: str, status: os.stat_result) -> tuple[int, str]:
    if not stat.S_ISREG(status.st_mode):
        raise StorageError(f"cannot read {address}: not a regular file")
    # Unlike the modification time, the change time cannot be set back.
    return status.st_size, f"{status.st_ino}/{status.st_mtime_ns}/{status.st_ctime_ns}"


def tail(address: str, size: int) -> bytes | None:
    """Hash the last of a local file's first `size` bytes. Appending keeps that, and shifting does not."""
    with suppress(OSError), open(address, "rb", buffering=0) as file:
        start = max(size - _TAIL_BYTES, 0)
        return hashlib.sha256(os.pread(file.fileno(), size - start, start)).digest()
    return None


def exists(address: str) -> bool:
    """Tell whether a file is there. Raises where that cannot be known."""
    try:
        version(address)
    except NotFoundError:
        return False
    return True


def write(address: str, data: "bytes | pa.Buffer", *, durable: bool = False) -> None:
    """Write all or nothing."""
    if is_remote(address):
        with translated("write", address):
            bucket, key = _located(address)
            try:
                bucket.put(key, bytes(data))
            except FileNotFoundError:
                raise OSError("no such bucket") from None
    else:
        with writing(address, durable=durable) as file:
            file.write(data)


@contextmanager
def writing(address: str, *, durable: bool = False) -> Iterator[BinaryIO]:
    """Yield a file that appears under its name only once it is complete."""
    if is_remote(address):
        yield (buffer := io.BytesIO())
        write(address, buffer.getvalue())
        return
    partial = join(os.path.dirname(address), f".partial-{uuid.uuid4().hex}")
    try:
        with translated("write", address):
            os.makedirs(os.path.dirname(address), exist_ok=True)
            with open(partial, "wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            os.replace(partial, address)
    except BaseException:
        with suppress(OSError):
            os.remove(partial)
        raise


def lock(descriptor: int, address: str) -> None:
    """Hold a local lock until the descriptor closes. Some network file systems have none."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise AuditError(
            f"another receipt-audit is writing to {address}; run again when it is done"
        ) from None
    except OSError:
        return


@contextmanager
def given(address: str) -> Iterator[None]:
    """A file that the user names and that cannot be read is theirs to mend. An outage is not."""
    try:
        yield
    except StorageError as error:
        if is_remote(address) and not isinstance(error, NotFoundError):
            raise
        raise UsageError(str(error)) from None


def link(source: str, target: str) -> bool:
    """Give a file a second name without reading it. Tell whether that was possible.

    Local files share their storage. An object is copied by its server.
    """
    try:
        if not (is_remote(source) or is_remote(target)):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.link(source, target)
            return True
        from receipt_audit.storage.object_stores import split

        scheme, name, key = split(source)
        if scheme != split(target)[0]:
            return False
        bucket, to = _located(target)
        bucket.copy(name, key, to)
    except (OSError, StorageError):
        return False
    return True


def names(folder: str) -> list[str]:
    """List a folder in order, less unfinished writes. A folder that is not there is empty."""
    with suppress(NotFoundError), translated("list", folder):
        if is_remote(folder):
            bucket, prefix = _located(join(folder, ""))
            below = bucket.listing(prefix, one_level=True)
            return sorted({stored.key[len(prefix) :].rstrip("/") for stored in below} - {""})
        return sorted(name for name in os.listdir(folder) if not name.startswith(".partial-"))
    return []


def remove(address: str) -> None:
    """Delete a file, or a folder with all in it. What is not there is no error."""
    with suppress(NotFoundError), translated("delete", address):
        if is_remote(address):
            bucket, key = _located(address.rstrip("/"))
            bucket.remove(key)
        elif os.path.isdir(address):
            shutil.rmtree(address)
        else:
            os.remove(address)
