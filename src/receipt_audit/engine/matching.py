"""The match as a keyed join over hash buckets. Arrow finds the groups; the core's rules judge them."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from itertools import groupby
from operator import attrgetter, itemgetter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from receipt_audit.core import match
from receipt_audit.core.evidence import LEAVES
from receipt_audit.core.match import Topic
from receipt_audit.core.match.parties import UNBACKED_STEPS, Answer, Context, Party
from receipt_audit.engine import columns, facts_table, witnessing
from receipt_audit.engine.columns import LABEL
from receipt_audit.engine.exchange import Channel, refs_of
from receipt_audit.engine.job import Job, Layout, Tally
from receipt_audit.engine.judging import judgements_of
from receipt_audit.schemas.findings import Findings
from receipt_audit.schemas.tables import COUNT, TEXT, layout

_PARTY = layout(
    ref=COUNT, kind=LABEL, integrity=LABEL, issuer=LABEL, digest=TEXT, signed_at=COUNT, output_hash=TEXT,
    body=pa.large_binary(),
)  # fmt: skip
_KEYED = _PARTY.append(pa.field("key", TEXT))
_PARTIES_AT_ONCE = 8192

_VALID_OUTPUTS = Channel("valid-outputs", layout(output_hash=TEXT))
_STEPS = Channel("steps", layout(output_hash=TEXT, ref=COUNT, key=LABEL))
ANSWERS = {
    topic.name: Channel(f"answers-{topic.name}", layout(row=COUNT, findings=LABEL))
    for topic in match.TOPICS
}


def _parties(name: str) -> Channel:
    return Channel(f"parties-{name}", _KEYED)


def send_parties(
    job: Job, shape: Layout, sender: str, topic: str, keys: list[str], parties: list[Party]
) -> None:
    table = {f.name: pa.array(list(map(attrgetter(f.name), parties)), f.type) for f in _PARTY}
    _parties(topic).send_by_key(job, shape, sender, table | {"key": pa.array(keys, TEXT)}, "key")


def _topics(shape: Layout) -> list[Topic]:
    return [
        topic
        for topic in match.TOPICS
        if shape.kinds.intersection(topic.receipts)
        and (topic.among_receipts or shape.kinds.intersection(topic.evidence))
    ]


def link(job: Job, shape: Layout, _: Tally, shard: int) -> None:
    """Send each fact of a shard to the bucket of every key under which it may meet another."""
    judged, numbers, judgements = judgements_of(job, shard)
    kind = columns.spread([judgement.case.kind for judgement in judgements], numbers)
    integrity = columns.spread([judgement.integrity for judgement in judgements], numbers)
    topics = _topics(shape)
    keys = facts_table.read_shard(job, shard, [topic.key for topic in topics])
    selections = {}
    for topic in topics:
        wanted = columns.where(
            kind, (topic.receipts + topic.evidence).__contains__
        ) & columns.present(keys[topic.key])
        if topic is match.RECEIPT and witnessing.OUTCOME not in shape.kinds:
            wanted &= columns.flags(judged["shared"])
        selections[topic.name] = (topic.key, wanted, topic.reads_bodies)
    for name in match.STANDING_KINDS if "mandate" in selections else ():
        selections[f"standing-{name}"] = ("id", columns.where(kind, {name}.__contains__), True)
    selections = {name: chosen for name, chosen in selections.items() if chosen[1].any()}
    if not selections and LEAVES not in shape.kinds:
        return

    names = ["signed_sha256", "signed_at", "output_hash", "steps", "id"]
    any_bodies = any(with_bodies for *_, with_bodies in selections.values())
    facts = facts_table.read_shard(job, shard, [*names, "body"] if any_bodies else names)
    no_bodies = pa.nulls(facts.num_rows, pa.large_binary())
    parties = pa.table(
        {
            "ref": refs_of(shard, facts.num_rows),
            "kind": kind,
            "integrity": integrity,
            "issuer": columns.spread([judgement.issuer for judgement in judgements], numbers),
            "digest": facts["signed_sha256"],
            **{name: facts[name] for name in ("signed_at", "output_hash")},
        }
    )
    for name, (key, wanted, with_bodies) in selections.items():
        keyed = parties.append_column("key", (facts if key == "id" else keys)[key].cast(TEXT))
        keyed = keyed.append_column("body", facts["body"] if with_bodies else no_bodies)
        _parties(name).send_by_key(job, shape, str(shard), keyed.filter(wanted), "key")
    if LEAVES in shape.kinds:
        valid_gsr = columns.where(kind, {"gsr"}.__contains__) & columns.where(
            integrity, {"valid"}.__contains__
        )
        outputs = facts.select(["output_hash"]).filter(valid_gsr).drop_null()
        _VALID_OUTPUTS.send_by_key(job, shape, str(shard), outputs, "output_hash")
        steps = columns.whole(facts["steps"])
        rows = pc.list_parent_indices(steps)
        asked = {
            "output_hash": steps.flatten(),
            "ref": parties["ref"].take(rows),
            "key": pc.dictionary_encode(facts["id"]).take(rows),
        }
        _STEPS.send_by_key(job, shape, str(shard), asked, "output_hash")


def back_steps(job: Job, shape: Layout, _: Tally, bucket: int) -> None:
    """Count, for each set of ACR leaves, the steps in this bucket that no valid GSR carries."""
    steps = _STEPS.receive(job, bucket)
    if not steps.num_rows:
        return
    outputs = columns.whole(_VALID_OUTPUTS.receive(job, bucket)["output_hash"])
    unbacked = steps.drop_columns("output_hash").filter(
        pc.invert(pc.is_in(steps["output_hash"], outputs))
    )
    groups = columns.codes(unbacked["ref"])
    leaves = unbacked.take(columns.firsts(groups))
    known = {field.name: pa.nulls(leaves.num_rows, field.type) for field in _PARTY} | {
        "ref": leaves["ref"],
        "key": leaves["key"].cast(TEXT),
        "kind": columns.constant(UNBACKED_STEPS, leaves.num_rows),
        "body": pa.array(np.bincount(groups)).cast(TEXT),
    }
    _parties(match.RECEIPT.name).send_by_key(job, shape, f"steps-{bucket}", known, "key")


def match_round(number: int, job: Job, shape: Layout, _: Tally, bucket: int) -> None:
    context, active = Context(job.policy, _Standing(job, shape).find, {}), _topics(shape)
    for topic in (topic for topic in match.ROUNDS[number] if topic in active):
        distinct: dict[Findings, int] = {}
        refs, answers = [], []
        forwards: defaultdict[str, tuple[list[str], list[Party]]] = defaultdict(lambda: ([], []))
        for parties in _groups(_parties(topic.name).receive(job, bucket), topic):
            for outcome in match.apply(topic, parties, context):
                if isinstance(outcome, Answer):
                    refs.append(outcome.ref)
                    answers.append(distinct.setdefault(outcome.findings, len(distinct)))
                else:
                    forwards[outcome.topic][0].append(outcome.key)
                    forwards[outcome.topic][1].append(outcome.party)
        findings = columns.encoded(distinct, np.array(answers, np.int64))
        ANSWERS[topic.name].send_back(
            job, shape, str(bucket), {"findings": findings}, np.array(refs, np.int64)
        )
        for name, (keys, forwarded) in forwards.items():
            send_parties(job, shape, f"{topic.name}-{bucket}", name, keys, forwarded)


def _groups(table: pa.Table, topic: Topic) -> Iterator[list[Party]]:
    """Yield the groups that have a receipt and at least one more party. Most keys have neither."""
    groups = columns.codes(table["key"])
    has_receipt = columns.any_in(
        groups, columns.where(table["kind"], topic.receipts.__contains__), columns.count(groups)
    )
    rows = np.flatnonzero((has_receipt & (np.bincount(groups) > 1))[groups])
    rows = rows[np.argsort(groups[rows], kind="stable")]
    if len(rows):
        keyed = zip(
            groups[rows].tolist(),
            _as_parties(table.select(_PARTY.names).combine_chunks(), rows),
            strict=True,
        )
        for _, members in groupby(keyed, itemgetter(0)):
            yield [party for _, party in members]


def _as_parties(table: pa.Table, rows: columns.Ints) -> Iterator[Party]:
    for start in range(0, len(rows), _PARTIES_AT_ONCE):
        batch = table.take(rows[start : start + _PARTIES_AT_ONCE])
        yield from map(Party, *(columns.values(batch[name]) for name in _PARTY.names))


class _Standing:
    """Looks up parent mandates and state claims, loading the bucket of each when first asked."""

    def __init__(self, job: Job, shape: Layout) -> None:
        self._job, self._buckets = job, shape.buckets
        self._load = cache(self._indexed)

    def find(self, kind: str, identifier: str) -> list[Party]:
        table, rows = self._load(kind, columns.bucket_of(identifier, self._buckets))
        return list(_as_parties(table, np.array(rows.get(identifier, []), np.int64)))

    def _indexed(self, kind: str, bucket: int) -> tuple[pa.Table, dict[str, list[int]]]:
        table = _parties(f"standing-{kind}").receive(self._job, bucket).combine_chunks()
        rows = defaultdict(list)
        for row, key in enumerate(table["key"].to_pylist()):
            rows[key].append(row)
        return table, rows
