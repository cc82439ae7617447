"""The engine's stages as PTransforms. Elements are numbered tickets; rows travel through files.

Only Create, FlatMap and GroupByKey are used, in one line with one leaf: the DaskRunner gets
tagged outputs, Partition, Reshuffle and further leaves wrong without a word.
"""

from collections.abc import Iterator
from typing import Any

import apache_beam as beam

from receipt_audit.engine import stages
from receipt_audit.engine.job import JobFile

Ticket = tuple[int, int]


class VerifyArchives(beam.PTransform):  # type: ignore[misc]
    """Read and verify each task's pieces of the archives."""

    def __init__(self, job: JobFile, reading_tasks: int, tickets: int) -> None:
        super().__init__()
        self._job, self._reading_tasks, self._tickets = job, reading_tasks, tickets

    def expand(self, pipeline: Any) -> Any:
        numbers = pipeline | "Tickets" >> beam.Create(range(self._tickets))
        return numbers | "Run" >> beam.FlatMap(_verify, self._job, self._reading_tasks)


class RunStage(beam.PTransform):  # type: ignore[misc]
    """Wait for the stage before, then run each task of this one. With no stage, gather.

    Each ticket of one stage hands on every ticket of the next, so grouping them is the barrier.
    """

    def __init__(self, job: JobFile, stage: int | None = None) -> None:
        super().__init__()
        self._job, self._stage = job, stage

    def expand(self, tickets: Any) -> Any:
        return (
            tickets
            | "Wait" >> beam.GroupByKey()
            | "Run" >> beam.FlatMap(_run, self._job, self._stage)
        )


def _verify(index: int, job: JobFile, reading_tasks: int) -> Iterator[Ticket]:
    stages.verify(job.load(), index, reading_tasks)
    yield 0, index


def _run(task: Any, job: JobFile, stage: int | None) -> Iterator[Ticket]:
    following = (
        stages.gather(job.load()) if stage is None else stages.run_stage(job.load(), stage, task[0])
    )
    for index in range(following):
        yield index, task[0]
