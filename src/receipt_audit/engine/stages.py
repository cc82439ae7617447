"""The stages of an audit, in order. Every task of a stage ends before any of the next begins."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from receipt_audit.engine import (
    alerting,
    gathering,
    judging,
    matching,
    queue,
    spreading,
    verifying,
    witnessing,
    writing,
)
from receipt_audit.engine.job import Job, Layout, Tally
from receipt_audit.errors import AuditError
from receipt_audit.schemas.manifest import Counts
from receipt_audit.storage import files


class Stage(NamedTuple):
    label: str
    run: Callable[[Job, Layout, Tally, int], None]
    tasks: Callable[[Job, Layout], int]


def _shards(_: Job, layout: Layout) -> int:
    return layout.shards


def _buckets(_: Job, layout: Layout) -> int:
    return layout.buckets


#: These follow the reading of the archives (`verify`) and the one task that sums it up (`gather`).
STAGES = (
    Stage("Spread into buckets", spreading.spread, spreading.task_count),
    Stage("Join anchor witnesses", witnessing.anchor, _buckets),
    Stage("Judge and compare with history", judging.judge_bucket, _buckets),
    Stage("Link by key", matching.link, _shards),
    Stage("Back ACR steps with GSRs", matching.back_steps, _buckets),
    Stage("Match evidence", partial(matching.match_round, 0), _buckets),
    Stage("Match mandates", partial(matching.match_round, 1), _buckets),
    Stage("Write tables", writing.write_shard, _shards),
    Stage("Raise exceptions", alerting.alert, _buckets),
)


def verify(job: Job, ticket: int, reading_tasks: int) -> None:
    queue.serve(job, "verify", ticket, reading_tasks, partial(verifying.verify_task, job))


def gather(job: Job) -> int:
    """Return the number of tickets for the first stage."""
    with _once(job, "gather") as tally:
        if tally is not None:
            job.save("layout", gathering.gather(job, tally))
    return queue.tickets(job, task_count(job, job.load("layout", Layout), 0))


def run_stage(job: Job, stage: int, ticket: int) -> int:
    """Run a ticket's tasks. Return the number of tickets for the next stage."""
    layout = job.load("layout", Layout)
    tasks = task_count(job, layout, stage)
    queue.serve(job, str(stage), ticket, tasks, partial(run_task, job, layout, stage))
    return queue.tickets(job, task_count(job, layout, stage + 1))


def run_task(job: Job, layout: Layout, stage: int, index: int) -> None:
    with _once(job, f"{stage}-{index}") as tally:
        if tally is not None and layout.shards:
            STAGES[stage].run(job, layout, tally, index)


def task_count(job: Job, layout: Layout, stage: int) -> int:
    """A stage has at least one task, or the chain of the graph would break."""
    return max(STAGES[stage].tasks(job, layout), 1) if stage < len(STAGES) else 0


def task_names(job: Job, layout: Layout) -> list[str]:
    tasks = (
        f"{stage}-{index}"
        for stage in range(len(STAGES))
        for index in range(task_count(job, layout, stage))
    )
    return ["gather", *tasks]


def finished_tasks(job: Job) -> list[str]:
    return files.names(files.join(job.work, "tallies"))


def collect(job: Job, tally: Tally) -> Layout:
    """Add up the tallies. A runner that passed over any task in silence is caught here."""
    done = set(finished_tasks(job))
    if "gather" not in done or not done.issuperset(
        task_names(job, layout := job.load("layout", Layout))
    ):
        raise AuditError("the runner did not run every task; nothing was published")
    for name in task_names(job, layout):
        tally.add(*job.load(f"tallies/{name}", tuple[Counts, dict[str, str]]))
    if tally.counts["rows"]["receipts"] != tally.counts["receipts"].pop("expected", 0):
        raise AuditError("the receipts table does not tie with the archives; nothing was published")
    return layout


@contextmanager
def _once(job: Job, name: str) -> Iterator[Tally | None]:
    """Yield None for a task that is done. A runner that loses a worker asks for such tasks again."""
    if files.exists(files.join(job.work, "tallies", name)):
        yield None
    else:
        yield (tally := Tally())
        job.save(f"tallies/{name}", (tally.totals(), tally.parts))
