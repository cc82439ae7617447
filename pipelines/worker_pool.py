"""The worker processes of the embedded runner. They start at once, and load while we plan."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from typing import IO, cast

from receipt_audit.errors import AuditError

LOOPBACK = "127.0.0.1"


class WorkerPool:
    """Beam's own launcher uses a shell, starts late, and hangs when a worker dies. This does not."""

    def __init__(self, size: int) -> None:
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "no_grpc_proxy": LOOPBACK,
            "GRPC_VERBOSITY": "NONE",
            "OPENBLAS_NUM_THREADS": "1",
        }
        command = [sys.executable, "-P", "-m", "receipt_audit.pipelines.worker"]
        # In sessions of their own, they leave Ctrl-C to the driver.
        self.processes = [
            subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                env=environment,
                text=True,
                start_new_session=True,
            )
            for _ in range(size)
        ]
        self._idle = list(self.processes)

    def enlist(self, address: str, worker_id: str) -> None:
        pipe = self._idle.pop().stdin
        with suppress(BrokenPipeError):  # `check` reports a worker that is dead.
            print(address, worker_id, file=pipe, flush=True)

    def check(self) -> None:
        for process in self.processes:
            if code := process.poll():
                how = (
                    f"was killed ({signal.strsignal(-code)})"
                    if code < 0
                    else f"ended with status {code}"
                )
                raise AuditError(
                    f"worker {process.pid} {how}; nothing was published, and the next run resumes"
                )

    def close(self) -> None:
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.wait()
            with suppress(BrokenPipeError):
                cast(IO[str], process.stdin).close()
