"""One small interface to local files and to `s3://` and `gs://` objects.

Local paths use the operating system directly, so that `verify` starts without Arrow.
"""

import fcntl
import hashlib
import io
import os
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, BinaryIO, cast

from receipt_audit.errors import AuditError, StorageError, UsageError

if TYPE_CHECKING:
    import pyarrow as pa
    from pyarrow.fs import FileSystem


class NotFoundError(StorageError):
    """There is nothing at the address."""


def is_remote(address: str) -> bool:
    return address.startswith(("s3://", "gs://"))


def absolute(address: str | os.PathLike[str]) -> str:
    text = os.fspath(address)
    if is_remote(text):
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


def remote(address: str) -> tuple["FileSystem", str]:
    from receipt_audit.storage.object_stores import file_system

    scheme, _, path = address.partition("://")
    return file_system(scheme), path


@contextmanager
def translated(action: str, address: str) -> Iterator[None]:
    """Report an operating system's or object store's error in one line that names the address."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError):
        raise NotFoundError(f"cannot {action} {address}: no such file or folder") from None
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and not is_remote(address) else str(error)
        raise StorageError(f"cannot {action} {address}: {' '.join(reason.split())}") from None


def open_input(address: str) -> BinaryIO:
    with translated("read", address):
        if is_remote(address):
            system, path = remote(address)
            return cast(BinaryIO, system.open_input_file(path))
        return open(address, "rb", buffering=0)


def open_arrow(address: str) -> "pa.NativeFile":
    """Not by memory map: for a few rows, the kernel would map megabytes of each file."""
    import pyarrow as pa

    if is_remote(address):
        return cast("pa.NativeFile", open_input(address))
    with translated("read", address):
        return pa.OSFile(address)


def prefetch(file: BinaryIO, offset: int, size: int) -> None:
    """Have the disk fetch a range meanwhile, where the file is local and the system can."""
    if isinstance(file, io.FileIO) and hasattr(os, "posix_fadvise"):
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
    with translated("read", address):
        if is_remote(address):
            with cast("pa.NativeFile", open_input(address)) as file:
                metadata: dict[str, Any] = file.metadata()
                names = ("ETag", "VersionId", "Last-Modified", "etag", "generation")
                return file.size(), "/".join(metadata[n].decode() for n in names if n in metadata)
        status = os.stat(address)
    if not stat.S_ISREG(status.st_mode):
        raise StorageError(f"cannot read {address}: not a regular file")
    # Unlike the modification time, the change time cannot be set back.
    return status.st_size, f"{status.st_ino}/{status.st_mtime_ns}/{status.st_ctime_ns}"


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
            system, path = remote(address)
            with system.open_output_stream(path, compression=None) as stream:
                stream.write(data)
    else:
        with writing(address, durable=durable) as file:
            file.write(data)


@contextmanager
def writing(address: str, *, durable: bool = False) -> Iterator[BinaryIO]:
    """Yield a file that appears under its name only once it is complete."""
    if is_remote(address):
        # Arrow publishes what it has when an error closes its stream, so upload only at the end.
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
    """Share a local file's storage under a second name. Tell whether that was possible."""
    if is_remote(source) or is_remote(target):
        return False
    try:
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.link(source, target)
    except OSError:
        return False
    return True


def names(folder: str) -> list[str]:
    """List a folder in order, less unfinished writes. A folder that is not there is empty."""
    with suppress(NotFoundError), translated("list", folder):
        if is_remote(folder):
            from pyarrow.fs import FileSelector

            system, path = remote(folder)
            return sorted(
                info.base_name
                for info in system.get_file_info(FileSelector(path, allow_not_found=True))
            )
        return sorted(name for name in os.listdir(folder) if not name.startswith(".partial-"))
    return []


def remove(address: str) -> None:
    """Delete a file, or a folder with all in it. What is not there is no error."""
    with suppress(NotFoundError), translated("delete", address):
        if is_remote(address):
            system, path = remote(address)
            if system.get_file_info(path).is_file:
                system.delete_file(path)
            else:
                system.delete_dir(path)
        elif os.path.isdir(address):
            shutil.rmtree(address)
        else:
            os.remove(address)
