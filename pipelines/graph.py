"""The audit as a Beam graph. A backfill is the same graph with few archives, or none, to read."""

import apache_beam as beam

from receipt_audit.engine import queue
from receipt_audit.engine.job import Job, JobFile
from receipt_audit.engine.stages import STAGES
from receipt_audit.transforms.stages import RunStage, VerifyArchives


def build(pipeline: beam.Pipeline, job: Job, reading_tasks: int) -> None:
    job_file = JobFile.of(job)
    # Dask keeps the partitions that a graph starts with, so start with one for each worker.
    first = max(queue.tickets(job, reading_tasks), job.workers)
    tickets = (
        pipeline
        | "Verify archives" >> VerifyArchives(job_file, reading_tasks, first)
        | "Gather" >> RunStage(job_file)
    )
    for number, stage in enumerate(STAGES):
        tickets |= stage.label >> RunStage(job_file, number)
