"""Joins as shuffles over hash buckets. Arrow finds the groups; the formats' rules judge them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from receipt_audit import columns
from receipt_audit.columns import LABEL, Mask
from receipt_audit.core import match, store
from receipt_audit.core.facts import Case
from receipt_audit.core.joins import UNBACKED, Answer, Context, Join, Party
from receipt_audit.core.judge import Judgement, is_stale
from receipt_audit.pipelines.job import Job
from receipt_audit.schemas.tables import COUNT, TEXT, layout
from receipt_audit.transforms.channels import (
    ANSWERS,
    JUDGED_SHARDS,
    PARTY,
    parties_of,
    send_parties,
)
from receipt_audit.transforms.shuffle import Each, Rows, Shuffle, Stage, Task, refs_of

_PARTIES_AT_ONCE = 8192

#: Standing evidence by its own id, the ids that some of it rests on, and what is so named.
_STANDING, _NAMED = parties_of("standing"), Rows("named", layout(key=TEXT))
_LOOKED_UP = parties_of("looked up")


def _items(join: Join) -> Rows:
    return Rows(f"items: {join.name}", layout(item=TEXT, ref=COUNT, key=LABEL))


def _carried(join: Join) -> Rows:
    return Rows(f"carried: {join.name}", layout(item=TEXT))


class MatchEvidence(Stage):
    """Hold receipts against their evidence and each other, by every format's joins.

    A join whose items must first be backed has a stage of its own, `RebuildAcrRoots`.
    """

    def expand(self, batches: Any) -> Any:
        joins = [join for join in self.job.policy.joins if join.backing is None]
        return batches | RunJoins(self.job, joins, "evidence")


class RunJoins(Stage):
    def __init__(self, job: Job, joins: Sequence[Join], name: str) -> None:
        super().__init__(job)
        self._joins, self._name = joins, name

    def expand(self, batches: Any) -> Any:
        job, label, names = self.job, self._name, [join.name for join in self._joins]
        batches |= Each(job, partial(link, names), JUDGED_SHARDS, name=f"link {label}")
        if backed := [join for join in self._joins if join.backing]:
            channels = [channel(join) for join in backed for channel in (_items, _carried)]
            batches |= Shuffle(job, partial(back, names), *channels, name=f"back {label}")
        for number in match.ROUNDS:
            channels = [parties_of(join.name) for join in self._joins if join.round == number]
            if any(join.standing for join in self._joins):
                channels += [_LOOKED_UP] if number else [_STANDING, _NAMED]
            if channels:
                work = partial(run_round, names, number)
                batches |= Shuffle(job, work, *channels, name=f"match {label}, round {number}")
        return batches


def _active(task: Task, names: list[str]) -> list[Join]:
    return [j for j in task.job.policy.joins if j.name in names and j.applies(task.layout.kinds)]


class _Facts:
    """A judged shard. Its columns are read when first asked for, as most joins find nothing."""

    def __init__(self, task: Task) -> None:
        (rows,) = task.notes(JUDGED_SHARDS)
        self._task, self._rows, self.kinds = task, rows, set(rows.shard.kinds)
        self._read: dict[str, Any] = {}

    @cached_property
    def judged(self) -> pa.Table:
        return self._rows.table(self._task)

    def load(self, *names: str) -> None:
        if absent := [name for name in dict.fromkeys(names) if name not in self._read]:
            table = self._rows.shard.read(absent, self._task.job.policy.formats)
            self._read |= {name: columns.whole(table[name]) for name in absent}

    def __getitem__(self, name: str) -> Any:
        self.load(name)
        return self._read[name]

    @cached_property
    def _labels(self) -> dict[str, Any]:
        case_of, cases = columns.decoded(self["case"], Case)
        numbers, judgements = columns.decoded(self.judged["judgement"], Judgement)
        # Stale facts may be in a form that today's rules cannot read.
        kinds = [None if is_stale(case) else case.kind for case in cases]
        return {
            "ref": pa.array(refs_of(self._task.key, len(case_of))),
            "kind": columns.spread(kinds, case_of),
            "integrity": columns.spread([j.integrity for j in judgements], numbers),
            "issuer": columns.spread([j.issuer for j in judgements], numbers),
        }

    def having(self, label: str, values: Sequence[str] | frozenset[str]) -> Mask:
        return columns.where(self._labels[label], values.__contains__)

    def keyed(self, key: str, wanted: Mask) -> tuple[columns.Ints, Any]:
        """Return a row and a key for each key of the wanted facts. A list gives several."""
        rows = np.flatnonzero(wanted & columns.present(self[key]))
        keys = self[key] if len(rows) == len(wanted) else self[key].take(rows)
        if pa.types.is_list(keys.type):
            rows, keys = rows[columns.ints(pc.list_parent_indices(keys))], keys.flatten()
        return rows, keys.cast(TEXT)

    def parties(self, key: str, wanted: Mask, value: str | None, bodies: Sequence[str]) -> pa.Table:
        rows, keys = self.keyed(key, wanted) if wanted.any() else ((), None)
        if not len(rows):
            return parties_of("").schema.empty_table()
        with_bodies = not self.kinds.isdisjoint(bodies)
        self.load("signed_sha256", "signed_at", *filter(None, [value]), *["body"] * with_bodies)
        given = self._labels | {"digest": self["signed_sha256"], "signed_at": self["signed_at"]}
        table = pa.table(given | ({"value": self[value]} if value else {})).take(rows)
        if with_bodies:
            own = np.where(self.having("kind", bodies)[rows], rows, -1)
            table = table.append_column("body", columns.pick(self["body"], own))
        return table.append_column("key", keys)


def link(names: list[str], task: Task) -> None:
    """Send each fact of a shard to the bucket of every key under which it may meet another."""
    facts, joins = _Facts(task), _active(task, names)
    own = [join for join in joins if not facts.kinds.isdisjoint(join.kinds)]
    if own:
        facts.load("case", *(join.key for join in own if join.key != "id"))
    for join in own:
        wanted = facts.having("kind", join.kinds)
        if join.key == "id" and join.name != store.OUTCOMES:  # Most ids are one fact's alone.
            wanted &= columns.flags(
                facts.judged["twin" if join.name == store.SAME_ID else "shared"]
            )
        task.deal(
            parties_of(join.name), facts.parties(join.key, wanted, join.value, join.bodies), "key"
        )
    standing = [kind for join in joins for kind in join.standing]
    if not facts.kinds.isdisjoint(standing):
        wanted = facts.having("kind", standing)
        task.deal(_STANDING, facts.parties("id", wanted, None, standing), "key")
        task.deal(_NAMED, {"key": pc.unique(facts.keyed("rests_on", wanted)[1])}, "key")
    for join in joins:
        if (backing := join.backing) is None:
            continue
        if backing.by in facts.kinds:
            valid = facts.having("kind", [backing.by]) & facts.having("integrity", ["valid"])
            task.deal(_carried(join), {"item": facts.keyed(backing.value, valid)[1]}, "item")
        if not facts.kinds.isdisjoint(join.evidence):
            rows, items = facts.keyed(backing.items, facts.having("kind", join.evidence))
            keys = pc.dictionary_encode(facts["id"]).take(rows)
            asked = {"item": items, "ref": refs_of(task.key, len(facts["id"]))[rows], "key": keys}
            task.deal(_items(join), asked, "item")


def back(names: list[str], task: Task) -> None:
    """Count, for each record, its items in this bucket that no valid record carries."""
    for join in (join for join in _active(task, names) if task.has(_items(join))):
        asked, carried = task.rows(_items(join)), columns.whole(task.rows(_carried(join))["item"])
        lacking = asked.filter(pc.invert(pc.is_in(asked["item"], carried)))
        refs, first, counts = np.unique(columns.ints(lacking["ref"]), True, return_counts=True)
        counted = zip(refs.tolist(), counts.tolist(), strict=True)
        parties = [Party(ref, UNBACKED, value=str(count)) for ref, count in counted]
        send_parties(
            task, parties_of(join.name), columns.values(lacking["key"].take(first)), parties
        )


def run_round(names: list[str], number: int, task: Task) -> None:
    if task.has(_NAMED):  # Any bucket may need what is rested on, and little is.
        standing = task.rows(_STANDING)
        named = pc.is_in(standing["key"], columns.whole(task.rows(_NAMED)["key"]))
        task.send(_LOOKED_UP, standing.filter(named), *range(task.layout.buckets))
    joins, active = task.job.policy.joins, _active(task, names)
    context = Context(task.job.policy, _Standing(task).find, {})
    for join in (j for j in active if j.round == number and task.has(parties_of(j.name))):
        answers: list[Answer] = []
        forwards: defaultdict[str, tuple[list[str], list[Party]]] = defaultdict(lambda: ([], []))
        for parties in _groups(task.rows(parties_of(join.name)), join):
            for outcome in match.apply(join, parties, context):
                if isinstance(outcome, Answer):
                    answers.append(outcome)
                else:
                    forwards[outcome.join][0].append(outcome.key)
                    forwards[outcome.join][1].append(outcome.party)
        if answers:
            refs, findings, dates = zip(*answers, strict=True)
            given = {"findings": columns.encoded_rows(findings), "dated": pa.array(dates, COUNT)}
            place = np.full(len(refs), joins.index(join))
            task.answer(ANSWERS, given | {"join": place}, np.array(refs, np.int64))
        for later in (later for later in active if later.name in forwards):
            send_parties(task, parties_of(later.name), *forwards[later.name])


def _groups(table: pa.Table, join: Join) -> Iterator[list[Party]]:
    """Yield the groups that have a receipt and at least one more party. Most keys have neither."""
    groups = columns.codes(table["key"])
    has_receipt = columns.any_in(
        groups, columns.where(table["kind"], join.receipts.__contains__), columns.count(groups)
    )
    rows = np.flatnonzero((has_receipt & (np.bincount(groups) > 1))[groups])
    rows = rows[np.argsort(groups[rows], kind="stable")]
    if len(rows):
        parties = _as_parties(table.select(PARTY.names).combine_chunks(), rows)
        for _, members in groupby(zip(groups[rows].tolist(), parties, strict=True), itemgetter(0)):
            yield [party for _, party in members]


def _as_parties(table: pa.Table, rows: columns.Ints) -> Iterator[Party]:
    for start in range(0, len(rows), _PARTIES_AT_ONCE):
        batch = table.take(rows[start : start + _PARTIES_AT_ONCE])
        yield from map(Party, *(columns.values(batch[name]) for name in PARTY.names))


class _Standing:
    """Looks up the standing evidence that other standing evidence rests on."""

    def __init__(self, task: Task) -> None:
        self._task = task

    @cached_property
    def _indexed(self) -> tuple[pa.Table, dict[tuple[str, str], list[int]]]:
        table, rows = self._task.rows(_LOOKED_UP).combine_chunks(), defaultdict(list)
        names = zip(columns.values(table["kind"]), columns.values(table["key"]), strict=True)
        for row, name in enumerate(names):
            rows[name].append(row)
        return table, rows

    def find(self, kind: str, identifier: str) -> list[Party]:
        table, rows = self._indexed
        return list(_as_parties(table, np.array(rows.get((kind, identifier), []), np.int64)))
