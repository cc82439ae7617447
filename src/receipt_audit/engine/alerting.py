"""The `exceptions` table: what is wrong, whether it is new, and whether a waiver covers it."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from receipt_audit.core import instants
from receipt_audit.engine import columns, parts
from receipt_audit.engine.columns import NEVER, Ints
from receipt_audit.engine.exchange import Channel
from receipt_audit.engine.job import Job, Layout, Tally
from receipt_audit.schemas.codes import Code
from receipt_audit.schemas.policy import Waiver
from receipt_audit.schemas.tables import EXCEPTIONS

_LABELLED = parts.with_labels(
    EXCEPTIONS, "profile", "key_id", "archive", "claim", "result", "code", "detail", "waiver"
)
_DECIDED_HERE = ("new", "first_reported_at", "waiver", "waived_until")

RAISED = Channel(
    "raised", pa.schema([field for field in _LABELLED if field.name not in _DECIDED_HERE])
)
REPORTED = Channel(
    "reported",
    pa.schema(
        [_LABELLED.field(n) for n in ("subject", "code", "first_reported_at", "waiver", "new")]
    ),
)


def raise_exceptions(
    job: Job, layout: Layout, sender: str, known: pa.Table, code: Code | None = None
) -> None:
    """Send exceptions on. `code` fills in what the table has no columns for."""
    given: dict[str, Any] = {
        field.name: pa.nulls(known.num_rows, field.type) for field in RAISED.schema
    }
    if code is not None:
        finding = code()
        given |= {
            n: columns.constant(getattr(finding, n), known.num_rows)
            for n in ("claim", "result", "code", "detail")
        }
    RAISED.send_by_key(
        job, layout, sender, given | {name: known[name] for name in known.column_names}, "subject"
    )


def alert(job: Job, layout: Layout, tally: Tally, bucket: int) -> None:
    """An exception is known by its code and its content, so moving a file does not make it new."""
    raised, reported = RAISED.receive(job, bucket), REPORTED.receive(job, bucket)
    if not (rows := raised.num_rows):
        return
    groups = columns.combined(
        *(columns.codes(columns.joined(raised[n], reported[n])) for n in ("subject", "code"))
    )
    now, before, size = groups[:rows], groups[rows:], columns.count(groups)
    first = columns.minimum(before, columns.ints(reported["first_reported_at"]), size)[now]
    # What a waiver silenced was never alerted on, so it is new on the night that the waiver ends.
    silent = columns.present(reported["waiver"])
    if job.previous is not None and job.previous.manifest.counts["archives"].get("unreadable"):
        silent = silent | columns.flags(reported["new"])  # That run's exit code said only "retry".
    alerted = columns.any_in(before, ~silent, size)[now]
    waivers = [
        w for w in job.policy.waivers if layout.clock.now < instants.from_datetime(w.expires)
    ]
    covering = _covering(raised, waivers)
    waived, new = covering < len(waivers), ~alerted & (covering == len(waivers))
    until = np.array([*(instants.from_datetime(waiver.expires) for waiver in waivers), NEVER])
    decided = {
        "new": new,
        "first_reported_at": columns.times(np.minimum(first, layout.clock.now)),
        "waiver": columns.spread([*(waiver.reason for waiver in waivers), None], covering),
        "waived_until": columns.times(until[covering]),
    }
    parts.write_part(
        job,
        tally,
        "exceptions",
        f"part-{bucket:05}",
        {n: raised[n] for n in raised.column_names} | decided,
    )
    failed = columns.where(raised["result"], lambda result: result == "fail")
    for subject, mask in (
        ("exceptions", ~waived),
        ("new_exceptions", new),
        ("waived_exceptions", waived),
    ):
        tally.counts[subject].update(
            fail=int((mask & failed).sum()), unknown=int((mask & ~failed).sum())
        )


def _covering(raised: pa.Table, waivers: list[Waiver]) -> Ints:
    """Return for each row the first waiver that covers it, or the number of waivers for none."""
    covering = np.full(raised.num_rows, len(waivers))
    by_shape: dict[tuple[str, ...], list[int]] = {}
    for number, waiver in enumerate(waivers):
        by_shape.setdefault(tuple(waiver.selectors), []).append(number)
    for names, numbers in by_shape.items():
        numberings = []
        for name in names:
            wanted = pa.array([waivers[number].selectors[name] for number in numbers])
            numberings.append(
                columns.codes(columns.joined(wanted, pc.cast(raised[name], pa.string())))
            )
        groups = columns.combined(*numberings)
        first = columns.minimum(groups[: len(numbers)], np.array(numbers), columns.count(groups))
        covering = np.minimum(covering, first[groups[len(numbers) :]])
    return covering
