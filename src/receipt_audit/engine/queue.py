"""Share out the tasks of a stage. A ticket is the Beam element that has a worker take part.

The embedded runner deals its elements round-robin and never rebalances. So there each worker gets
one ticket, and takes the next task whenever it is free. A cluster balances its own load, and may
lose a worker at any time, so there each ticket stands for one task.
"""

import os
from collections.abc import Callable

from receipt_audit.engine.job import Job
from receipt_audit.storage import files


def tickets(job: Job, tasks: int) -> int:
    return tasks if job.queue is None else min(tasks, job.workers)


def serve(job: Job, stage: str, ticket: int, tasks: int, run: Callable[[int], None]) -> None:
    """Run the tasks that fall to a ticket."""
    if job.queue is None:
        if ticket < tasks:
            run(ticket)
        return
    # Appending is atomic, so the place of the byte that a worker appends is that worker's alone.
    address = os.path.join(job.queue, stage)
    with open(address, "ab", buffering=0) as counter:
        while True:
            with files.translated("write", address):
                counter.write(b".")
            if (task := counter.tell() - 1) >= tasks:
                return
            try:
                run(task)
            except Exception:
                counter.truncate(tasks)  # The run has failed, so the others need take no more.
                raise
