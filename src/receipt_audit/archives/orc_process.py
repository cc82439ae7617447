"""Read the stripes of ORC files in a process of their own.

Arrow's ORC reader can crash on a damaged file. In a worker, one such file would end every run.
The process runs this file as a script, so that it imports nothing but Arrow.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from typing import Any

_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)
_LOCK = threading.Lock()
#: By the id of the process that started it, as a forked worker must not share its parent's.
_READERS: dict[int, "subprocess.Popen[bytes]"] = {}


def stripe(path: str, number: int) -> Any:
    """Return a stripe, or None after the last.

    Raises ValueError on damage, and ChildProcessError where the file is not to blame.
    """
    with _LOCK:
        # It is put back only after a whole answer, so that none is left over for the next file.
        reader = _READERS.pop(os.getpid(), None) or _started()
        assert reader.stdin is not None and reader.stdout is not None
        try:
            pickle.dump((path, number), reader.stdin)
            reader.stdin.flush()
            answer = pickle.load(reader.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            with suppress(BrokenPipeError):
                reader.stdin.close()
            reader.stdout.close()
            reader.wait()
            if -reader.returncode in _CRASHES:
                raise ValueError("it crashes Arrow's ORC reader") from None
            raise ChildProcessError(f"the ORC reader ended with {reader.returncode}") from None
        _READERS[os.getpid()] = reader
    if isinstance(answer, str):
        raise ValueError(answer)
    return answer


def _started() -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
    except OSError as error:
        raise ChildProcessError(f"the ORC reader did not start: {error}") from None


def _serve() -> None:
    """Answer until the other end closes."""
    from pyarrow import orc

    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        path, number = pickle.load(sys.stdin.buffer)
        try:
            file, answer = orc.ORCFile(path), None
            if number < file.nstripes:
                (answer := file.read_stripe(number)).validate()
        except Exception as error:
            answer = str(error)
        pickle.dump(answer, sys.stdout.buffer, pickle.HIGHEST_PROTOCOL)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
