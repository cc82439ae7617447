"""The Python processes that run the graph's steps, for the embedded runner and for Flink and Spark."""

import argparse
import gc
import logging
import os
import shutil
import signal
import sys
import threading
from contextlib import suppress

from receipt_audit.pipelines.runners.worker_pool import forgo_unused_imports


def for_pool(size: int, sockets: str) -> None:
    """Load Beam once, and fork each worker from this process.

    It leads a process group, and ends the whole group when its driver's pipe closes.
    """
    _load()
    for _ in range(size):
        # No thread and no gRPC channel exists yet, so forking is safe.
        if (orders := sys.stdin.readline().split()) and os.fork() == 0:
            _work(*orders)
    threading.Thread(target=_end_with_driver, args=[sockets]).start()
    with suppress(ChildProcessError):
        while (status := os.waitstatus_to_exitcode(os.wait()[1])) == 0:
            pass
        os._exit(status if status > 0 else 128 - status)


def for_cluster() -> None:
    """`receipt-audit-worker`. It stands in for the boot program of Beam's container image."""
    _load()  # First, so that starting it by hand shows what a worker lacks.
    parser = argparse.ArgumentParser(description="Flink and Spark start this on their workers.")
    parser.add_argument("--id", required=True)
    parser.add_argument("--provision_endpoint", required=True)
    orders, _ = parser.parse_known_args()
    import grpc
    from apache_beam.portability.api import beam_provision_api_pb2, beam_provision_api_pb2_grpc

    from receipt_audit.pipelines.runners import patches

    patches.connect_before_unpacking()
    with grpc.insecure_channel(orders.provision_endpoint) as channel:
        reply = beam_provision_api_pb2_grpc.ProvisionServiceStub(channel).GetProvisionInfo(
            beam_provision_api_pb2.GetProvisionInfoRequest(),
            metadata=[("worker_id", orders.id)],
            timeout=60,
        )
    _work(reply.info.control_endpoint.url, orders.id)


def _load() -> None:
    logging.disable()  # The driver reports a task's error; Beam would print its traceback too.
    forgo_unused_imports()
    gc.disable()
    import receipt_audit.pipelines.runners.patches
    import receipt_audit.transforms  # noqa: F401 - load it while the driver is planning.

    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    gc.enable()


def _work(control_address: str, worker_id: str) -> None:
    """Exit with the runner's connection, even in the middle of a task that nobody now waits for."""
    import pyarrow
    from apache_beam.runners.worker.sdk_worker import SdkHarness

    from receipt_audit.pipelines.runners import patches

    pyarrow.set_cpu_count(1)
    try:
        with patches.even_and_quick_stages():
            SdkHarness(control_address, worker_id=worker_id).run()
    except Exception as error:
        print(repr(error).replace("\n", " "), file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)


def _end_with_driver(sockets: str) -> None:
    sys.stdin.read()
    shutil.rmtree(sockets, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    for_pool(int(sys.argv[1]), sys.argv[2])
