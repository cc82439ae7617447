"""Execute the graph: in this process, on worker processes, or on a runner that the user names."""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions
from apache_beam.runners.portability.fn_api_runner.fn_runner import FnApiRunner
from apache_beam.transforms.environments import EmbeddedPythonEnvironment

from receipt_audit import errors
from receipt_audit.pipelines.runners import patches
from receipt_audit.pipelines.runners.worker_pool import WorkerPool

#: Beam hands back a worker's exception as text.
_OUR_ERROR = re.compile(
    r"receipt_audit\.[\w.]*?(\w+Error): (.*?)(?: \[while running|$)", re.MULTILINE
)


def execute(
    build: Callable[[Any], object], pool: WorkerPool | None, beam_options: Sequence[str]
) -> None:
    options = PipelineOptions(list(beam_options))

    def run_embedded(environment: Any) -> None:
        # By name, since Beam's default runner would download a binary.
        pipeline = beam.Pipeline(FnApiRunner(default_environment=environment), options)
        build(pipeline)
        _run(pipeline)

    with patches.even_and_quick_stages():
        if options.view_as(StandardOptions).runner:
            from receipt_audit.pipelines.runners import cluster

            with (
                cluster.prepared(build, beam_options) as ready,
                cluster.one_line(),
                _plain_errors(),
            ):
                _run(ready)
        elif pool is None:
            with _plain_errors():
                run_embedded(EmbeddedPythonEnvironment())
        else:
            with _plain_errors(), patches.pool_environment(pool, options) as environment:
                _on_pool(pool, lambda: run_embedded(environment))


def _run(pipeline: beam.Pipeline) -> None:
    result = pipeline.run()
    try:
        if (state := result.wait_until_finish()) not in (None, "DONE"):
            raise errors.AuditError(f"the Beam job ended as {state}")
    finally:
        if hasattr(result, "client"):  # The DaskRunner leaves its client open.
            result.client.close()


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, errors.AuditError):
            raise type(error)(str(error).partition(" [while running")[0]) from None
        if found := _OUR_ERROR.search(str(error)):
            raise getattr(errors, found[1], errors.StorageError)(found[2]) from None
        raise


def _on_pool(pool: WorkerPool, run: Callable[[], None]) -> None:
    """Run in a thread while this one watches the workers, as Beam waits for a dead one for ever."""
    outcome: Future[None] = Future()

    def work() -> None:
        try:
            run()
        except BaseException as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    patches.quieten_lost_streams()
    with patches.private_servers(pool):
        threading.Thread(target=work, daemon=True).start()
        while not wait([outcome], timeout=0.1).done:
            pool.check()
        if outcome.exception() is not None:
            pool.check()
        outcome.result()
