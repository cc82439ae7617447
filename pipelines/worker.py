"""A Beam SDK worker of the embedded runner. It ends when its driver's pipe closes."""

import gc
import logging
import os
import sys
import threading


def _end_with_driver() -> None:
    sys.stdin.read()
    os._exit(0)


def main() -> None:
    logging.disable()  # The driver reports a task's error; Beam would print its traceback too.
    gc.disable()
    import pyarrow
    from apache_beam.runners.worker.sdk_worker import SdkHarness

    import receipt_audit.transforms.stages  # noqa: F401 - load it while the driver is planning.

    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    gc.enable()
    pyarrow.set_cpu_count(1)
    if orders := sys.stdin.readline().split():
        threading.Thread(target=_end_with_driver, daemon=True).start()
        SdkHarness(orders[0], worker_id=orders[1]).run()
    os._exit(0)


if __name__ == "__main__":
    main()
