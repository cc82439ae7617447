"""The worker processes of the embedded runner. They load while the driver plans."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from typing import IO, cast
from urllib.parse import quote

from receipt_audit.errors import AuditError
from receipt_audit.pipelines.runners.spill import Spill

LOOPBACK = "127.0.0.1"
#: The whole path of a Unix socket may have 103 bytes on macOS, and 107 on Linux.
_LONGEST_FOLDER = 75

#: Optional for Beam and Arrow, which load them wherever they are installed: a third of start-up.
_UNUSED = ("pandas", "pymongo", "bson")
ENVIRONMENT = {
    "no_grpc_proxy": LOOPBACK,
    "GRPC_VERBOSITY": "NONE",
    "OPENBLAS_NUM_THREADS": "1",
    # glibc and Arrow would hand each batch's memory back to the kernel, and fault it in again.
    "MIMALLOC_PURGE_DELAY": "-1",
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}


def search_path() -> dict[str, str]:
    """The setting under which a child process imports what this one does."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


def forgo_unused_imports() -> None:
    """Only for a process that is ours alone, as it makes those imports fail for good."""
    sys.meta_path.insert(0, _Refusal())


class _Refusal:
    def find_spec(self, name: str, *_: object) -> None:
        if name in _UNUSED:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


class WorkerPool:
    """Beam's own launcher uses a shell, starts late, and hangs when a worker dies. This does not."""

    def __init__(self, size: int, spill: Spill = Spill()) -> None:  # noqa: B008
        self.size = size
        # Beam prints each task's traceback there, though it also hands the error to the driver.
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        # Only our own user may enter it.
        roomy = len(os.fsencode(tempfile.gettempdir())) < _LONGEST_FOLDER
        self._sockets = tempfile.mkdtemp(prefix="receipt-audit-", dir=None if roomy else "/tmp")
        # In a session of their own, the workers leave Ctrl-C to the driver.
        self._leader = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "receipt_audit.pipelines.runners.worker",
                str(size),
                self._sockets,
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=self._errors,
            env=os.environ | ENVIRONMENT | search_path(),
            text=True,
            start_new_session=True,
            pass_fds=() if spill.descriptor is None else (spill.descriptor,),
        )
        self._orders = cast(IO[str], self._leader.stdin)

    def address(self, number: int) -> str:
        """Return the gRPC address of one of the driver's servers."""
        return f"unix:{quote(os.fsencode(self._sockets))}/{number}"

    def enlist(self, address: str, worker_id: str) -> None:
        with suppress(BrokenPipeError):  # `check` reports a worker that is dead.
            print(address, worker_id, file=self._orders, flush=True)

    def check(self) -> None:
        if status := self._leader.poll():
            number = -status if status < 0 else status - 128
            self._errors.seek(0)
            last_words = self._errors.read().decode(errors="replace").strip().rpartition("\n")[2]
            how = f"was killed (signal {number})" if number > 0 else f"failed ({last_words})"
            raise AuditError(f"a worker {how}; nothing was published, and the next run resumes")

    def close(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._leader.pid, signal.SIGKILL)
        self._leader.wait()
        self._errors.close()
        shutil.rmtree(self._sockets, ignore_errors=True)
        with suppress(BrokenPipeError):
            self._orders.close()
