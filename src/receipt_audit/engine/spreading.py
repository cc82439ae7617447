"""Deal the facts, the witnesses and the last run's memory into hash buckets."""

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from receipt_audit.core import match
from receipt_audit.core.facts import Case
from receipt_audit.core.judge import review
from receipt_audit.core.profiles import PROFILES
from receipt_audit.engine import (
    alerting,
    columns,
    facts_table,
    judging,
    matching,
    parts,
    witnessing,
)
from receipt_audit.engine.exchange import refs_of
from receipt_audit.engine.job import Job, Layout, Tally
from receipt_audit.schemas.findings import Findings
from receipt_audit.schemas.policy import OutcomeWitness
from receipt_audit.schemas.tables import WITNESSES
from receipt_audit.storage import files

_EARLIER = (
    ("history", judging.REMEMBERED, "receipt_id"),
    ("exceptions", alerting.REPORTED, "subject"),
)


def task_count(job: Job, layout: Layout) -> int:
    return layout.shards + len(layout.witness_parts) + len(_earlier_parts(job))


def spread(job: Job, layout: Layout, _: Tally, index: int) -> None:
    if index < layout.shards:
        _spread_facts(job, layout, index)
    elif (number := index - layout.shards) < len(layout.witness_parts):
        _spread_witnesses(job, layout, number)
    else:
        address, digest, table = _earlier_parts(job)[number - len(layout.witness_parts)]
        channel, key = _EARLIER[table][1:]
        channel.send_by_key(
            job, layout, str(index), parts.read_earlier(address, digest, channel.schema), key
        )


def _earlier_parts(job: Job) -> list[tuple[str, str, int]]:
    if job.previous is None:
        return []
    return [
        (*part, n)
        for n, (table, *_) in enumerate(_EARLIER)
        for part in job.previous.parts(table).items()
    ]


def _spread_facts(job: Job, layout: Layout, shard: int) -> None:
    names = [
        "case",
        "id",
        "signed_sha256",
        "signed_at",
        "record_sha256",
        "anchor_root",
        "anchor_tx",
    ]
    to_review = any(
        name in layout.kinds and profile.review and profile.review.applies(job.policy)
        for name, profile in PROFILES.items()
    )
    facts = facts_table.read_shard(job, shard, [*names, "body"] if to_review else names)
    refs, buckets = refs_of(shard, facts.num_rows), columns.buckets_of(facts["id"], layout.buckets)
    sightings = {name: facts[name] for name in facts.column_names} | {
        "ref": refs,
        "review": _reviews(job, facts) if to_review else columns.constant("[]", facts.num_rows),
        "names_anchor": pc.is_valid(facts["anchor_tx"]),
    }
    judging.SIGHTED.send(job, str(shard), sightings, buckets, layout.buckets)
    if witnessing.has_anchors(layout):
        digests = pc.coalesce(facts["anchor_root"].cast(pa.string()), facts["signed_sha256"])
        asked = pa.table(
            {"digest": digests, "anchor_tx": facts["anchor_tx"], "ref": refs, "bucket": buckets}
        )
        witnessing.ASKED.send_by_key(
            job, layout, str(shard), asked.filter(pc.is_valid(digests)), "digest"
        )


def _reviews(job: Job, facts: pa.Table) -> pa.Array:
    numbers, cases = columns.decoded(facts["case"], Case)
    distinct: dict[Findings, int] = {}
    reviews = [
        distinct.setdefault(review(cases[number], identifier, body, job.policy), len(distinct))
        for number, identifier, body in zip(
            numbers.tolist(), facts["id"].to_pylist(), facts["body"].to_pylist(), strict=True
        )
    ]
    return columns.encoded(distinct, np.array(reviews))


def _spread_witnesses(job: Job, layout: Layout, number: int) -> None:
    address = files.join(job.run_dir, layout.witness_parts[number])
    table = parts.read_parquet(pa.BufferReader(files.read(address)), WITNESSES)
    is_outcome = columns.where(table["witness"], lambda kind: kind == witnessing.OUTCOME)
    sender = f"witnesses-{number}"
    witnessing.SEEN.send_by_key(
        job, layout, sender, table.drop_columns("text").filter(~is_outcome), "subject"
    )
    outcomes, decoder = table.filter(is_outcome), msgspec.json.Decoder(OutcomeWitness)
    parties = [match.outcome_party(decoder.decode(text)) for text in outcomes["text"].to_pylist()]
    matching.send_parties(
        job, layout, sender, match.RECEIPT.name, outcomes["subject"].to_pylist(), parties
    )
