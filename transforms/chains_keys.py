"""Bring each handover to the records that it may decide, before they are judged."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from receipt_audit import columns
from receipt_audit.columns import Ints
from receipt_audit.core import chains
from receipt_audit.core.chains_keys import AdoptedKeys, awaits_key, hands_over
from receipt_audit.core.facts import Case, Fact, Link, Seal
from receipt_audit.core.judge import is_stale
from receipt_audit.pipelines.job import Job
from receipt_audit.schemas.tables import COUNT
from receipt_audit.storage import handovers
from receipt_audit.storage.facts import Shard
from receipt_audit.transforms.channels import SHARDS
from receipt_audit.transforms.judge import ADOPTED
from receipt_audit.transforms.recall import ids_of
from receipt_audit.transforms.shuffle import Each, Notes, Shuffle, Stage, Task, refs_of

_AT_ONCE = 4096
_links = msgspec.msgpack.Decoder(tuple[Link, ...]).decode
_seals = msgspec.msgpack.Decoder(tuple[Seal, ...]).decode


class _Claims(msgspec.Struct, array_like=True):
    """Some chained facts of one shard."""

    cases: list[Case]
    #: Each has the number of its case, its digest, time, links and seals, its ref, and the bucket
    #: that will judge it.
    rows: list[tuple[int, str | None, int | None, bytes, bytes | None, int, int]]

    def facts(self) -> Iterator[Fact]:
        for case, digest, time, links, seals, *_ in self.rows:
            sealed = _seals(seals) if seals else ()
            yield Fact(self.cases[case], None, digest, time, sealed, links=_links(links))


_HANDOVERS, _WAITING = Notes("handovers", _Claims), Notes("awaiting a key", _Claims)


class AdoptKeys(Stage):
    """Verify the records that a chain's rotated or endorsed keys signed. `JudgeFacts` must follow."""

    def expand(self, batches: Any) -> Any:
        job = self.job
        if not (chains.kinds_of(job.policy) or _remembers(job)):
            return batches
        return batches | Each(job, offer, SHARDS) | Shuffle(job, adopt, _HANDOVERS, _WAITING)


def _remembers(job: Job) -> bool:
    return job.previous is not None and handovers.FILE in job.previous.manifest.parts


def is_chained(task: Task, shard: Shard) -> bool:
    owners = task.job.policy.formats.owner
    return any(kind in owners and owners[kind].chains for kind in shard.kinds)


def with_links(links: Any, case_of: Ints, cases: list[Case]) -> Ints:
    """Return the rows that have links. Those of stale facts may be in a form that is not today's."""
    return np.flatnonzero(columns.present(links) & ~columns.each(cases, is_stale)[case_of])


def offer(task: Task) -> None:
    """Send on the few handovers, and the records that no trusted key verifies.

    Every bucket hears of a handover by id and sequence, so its signatures are checked in parallel.
    One by descent needs all the waiting records in one place. That is the first bucket, which so
    comes to know every handover that counts.
    """
    (shard,), policy, buckets = task.notes(SHARDS), task.job.policy, task.layout.buckets
    if task.key == 0 and _remembers(task.job):  # They are kept even where the store has none.
        task.note(_HANDOVERS, _Claims([], []), 0)
    if not is_chained(task, shard):
        return
    names = ["case", "id", "event_id", "signed_sha256", "signed_at", "links", "seals"]
    facts = shard.read(names, policy.formats)
    case_of, cases = columns.decoded(facts["case"], Case)
    waiting = columns.each(cases, lambda case: awaits_key(case, policy))[case_of]
    routes: defaultdict[tuple[Notes[_Claims], range], list[int]] = defaultdict(list)
    linked = with_links(facts["links"], case_of, cases)
    # A packed link names only the members that it has, so most need no unpacking.
    linked = linked[
        (waiting | columns.flags(pc.match_substring(facts["links"], "handover")))[linked]
    ]
    for row, packed in zip(
        linked.tolist(), columns.values(facts["links"].take(linked)), strict=True
    ):
        links = _links(packed)
        if (handover := hands_over(links)) or waiting[row]:
            own = 0 if links[0].chain is None else task.key % buckets
            if handover:
                routes[_HANDOVERS, range(buckets)].append(row)
            if waiting[row]:
                routes[_WAITING, range(own, own + 1)].append(row)
    if not routes:
        return
    about = [case_of, *(facts[n] for n in ("signed_sha256", "signed_at", "links", "seals"))]
    judged_in = columns.buckets_of(ids_of(facts, policy.formats), buckets)
    table = pa.table([*about, refs_of(task.key, facts.num_rows), judged_in], list("abcdefg"))
    for (channel, keys), rows in routes.items():
        for start in range(0, len(rows), _AT_ONCE):
            batch = table.take(rows[start : start + _AT_ONCE])
            used, numbers = np.unique(columns.ints(batch[0]), return_inverse=True)
            values = zip(numbers.tolist(), *map(columns.values, batch.columns[1:]), strict=True)
            task.note(channel, _Claims([cases[n] for n in used], list(values)), *keys)


def adopt(task: Task) -> None:
    job, tally = task.job, task.tally
    if not (task.has(_HANDOVERS) or _remembers(job)) or (task.key and not task.has(_WAITING)):
        return
    keys = AdoptedKeys(
        [fact for claims in task.notes(_HANDOVERS) for fact in claims.facts()],
        (fact for claims in task.notes(_WAITING) for fact in claims.facts()),
        job.policy,
        task.layout.clock,
        remembered=handovers.earlier(job, tally),
        verified=partial(handovers.verified, job, tally),
    )
    if task.key == 0:
        handovers.store(job, tally, keys.remembered.values())
    for claims in task.notes(_WAITING):
        adopted = [
            (case, *row[-2:])
            for fact, row in zip(claims.facts(), claims.rows, strict=True)
            if (case := keys.case_of(fact)) is not fact.case
        ]
        if adopted:
            cases, refs, buckets = zip(*adopted, strict=True)
            given = {"ref": pa.array(refs, COUNT), "adopted": columns.encoded_rows(cases)}
            task.scatter(ADOPTED, given, np.array(buckets, np.int64))
