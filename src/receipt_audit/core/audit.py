"""The four stages as one plain loop in memory: for `verify`, and as the pipeline's reference."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, cast

import msgspec

from receipt_audit.core import chains, chains_ends, match, store
from receipt_audit.core.anchors import Seen, anchor
from receipt_audit.core.chains import Meeting
from receipt_audit.core.chains_ends import ChainRow
from receipt_audit.core.chains_keys import Remembered, adopt
from receipt_audit.core.clock import Clock
from receipt_audit.core.conclude import Verdict, conclude
from receipt_audit.core.facts import Case, Fact
from receipt_audit.core.instants import Probe
from receipt_audit.core.joins import UNBACKED, Answer, Context, Join, Party
from receipt_audit.core.judge import Judgement, Times, judge, review
from receipt_audit.core.text import hash_hex, printable
from receipt_audit.schemas.codes import Code
from receipt_audit.schemas.findings import Findings
from receipt_audit.schemas.policy import OutcomeWitness, Witness
from receipt_audit.trust.policy import Policy

#: When a run first saw an object with a signature that verifies, and the run before that.
Sighted = Callable[[Fact], tuple[int | None, int | None]]

_NOT_SUPPLIED = (Code.CHAIN_NOT_SUPPLIED(),)
_REMEMBERED = 4096
_conclude = lru_cache(_REMEMBERED)(conclude)
_footing_of = lru_cache(_REMEMBERED)(chains.footing_of)


class Audited(NamedTuple):
    """The first three have an entry for each fact, in order."""

    #: As they were judged: where an adopted key verifies one, its case says so.
    facts: list[Fact]
    verdicts: list[Verdict]
    #: For evidence, the date of the newest valid receipt that it met.
    dates: list[int | None]
    chains: list[ChainRow]


class Witnesses:
    """The content of a policy's witness files, ready for look-up."""

    def __init__(self, witnesses: Iterable[Witness] = ()) -> None:
        self.anchors: dict[str | None, list[Seen]] = defaultdict(list)
        self.outcomes: dict[str | None, list[OutcomeWitness]] = defaultdict(list)
        for witness in witnesses:
            if isinstance(witness, OutcomeWitness):
                self.outcomes[printable(witness.receipt_id)].append(witness)
            else:
                self.anchors[hash_hex(witness.digest)].append(Seen.of(witness))


def audit(facts: list[Fact], policy: Policy, witnesses: Witnesses, clock: Clock) -> list[Verdict]:
    """Return one verdict for each fact, in order. Calls with one clock share their judgements.

    One receipt from the middle of a chain is taken as an excerpt, and not as a broken chain.
    """
    links = [link for f in facts if not policy.formats.is_evidence(f.case.kind) for link in f.links]
    alone = len(links) == 1 and links[0].previous is not None
    excerpt = alone and not any(link.checkpoint for fact in facts for link in fact.links)
    return whole_audit(
        facts, policy, witnesses, clock, excerpt=excerpt, judge=_judge_alike
    ).verdicts


def _judge_alike(
    case: Case, found: Findings, times: Times, policy: Policy, clock: Clock
) -> Judgement:
    """As `judge`, which is asked once for all the claimed times that it cannot tell apart."""
    claimed = times.claimed
    earlier = _judgements(case, found, times[1:], claimed is None, policy, clock)
    for start, end, judgement in earlier:
        if claimed is None or start <= claimed < end:
            return judgement
    probe = Probe(cast(int, claimed or 0))
    asked = times if claimed is None else times._replace(claimed=probe)
    judgement = judge(case, found, asked, policy, clock)
    earlier.append((probe.start, probe.end, judgement))
    return judgement


@lru_cache(maxsize=_REMEMBERED)
def _judgements(*_: Hashable) -> list[tuple[int, int, Judgement]]:
    return []


def whole_audit(
    facts: list[Fact],
    policy: Policy,
    witnesses: Witnesses,
    clock: Clock,
    sighted: Sighted = lambda _: (None, None),
    held: Callable[[Fact], bool] = lambda _: False,
    *,
    excerpt: bool = False,
    remembered: Sequence[Remembered] = (),
    judge: Callable[[Case, Findings, Times, Policy, Clock], Judgement] = judge,
) -> Audited:
    """`held` tells whether an earlier run found a record linked. See `Member.held`.

    An `excerpt` is known to be a few receipts out of a store, so its chains are not judged.
    """
    facts, judgements = adopt(facts, policy, clock, remembered, excerpt=excerpt), []
    for fact in facts:
        seen = witnesses.anchors.get(fact.text("anchor_root") or fact.signed_sha256, ())
        anchored_at, witnessed = anchor(fact.case.anchoring, fact.text("anchor_tx"), seen)
        found = review(fact.case, fact.id, fact.body, policy) + witnessed
        times = Times(fact.signed_at, *sighted(fact), anchored_at)
        judgements.append(judge(fact.case, found, times, policy, clock))
    judged = list(zip(facts, judgements, strict=True))
    answers = _match(judged, policy, witnesses)
    outcomes = list(_unjudged(facts) if excerpt else _chains(judged, policy, clock, held))
    rows = [outcome for outcome in outcomes if isinstance(outcome, ChainRow)]
    said = [outcome for outcome in outcomes if isinstance(outcome, Answer)]
    for answer in sorted(said, key=lambda answer: msgspec.json.encode(answer.findings)):
        answers[answer.ref].append(answer)
    verdicts, dates = [], []
    for ref, (fact, judgement) in enumerate(judged):
        own = answers.get(ref, ())
        verdicts.append(_conclude(policy, fact.case, judgement, tuple([a.findings for a in own])))
        dated = [answer.dated for answer in own if answer.dated is not None]
        dates.append(max(dated) if dated else None)
    return Audited(facts, verdicts, dates, rows)


def _unjudged(facts: list[Fact]) -> list[Answer]:
    return [Answer(ref, _NOT_SUPPLIED) for ref, fact in enumerate(facts) if fact.links]


def _chains(
    judged: list[tuple[Fact, Judgement]], policy: Policy, clock: Clock, held: Callable[[Fact], bool]
) -> Iterator[Answer | ChainRow]:
    if not any(fact.links for fact, _ in judged):
        return
    kinds = chains.kinds_of(policy)
    meetings: dict[str, Meeting] = defaultdict(lambda: Meeting([], []))
    for ref, (fact, judgement) in enumerate(judged):
        for link in (link for link in fact.links if link.kind in kinds):
            footing = _footing_of(fact.case, judgement, policy)
            identity = fact.id, fact.signed_sha256, fact.signed_at
            member = chains.member_of(ref, footing, link, *identity, held=held(fact))
            for key, dialect in chains.places(member):
                meetings[key].add(member, dialect)
    placed = []
    for meeting in meetings.values():
        for outcome in chains.meet(meeting, policy):
            if isinstance(outcome, Answer):
                yield outcome
            else:
                placed.append(outcome)
    for family in chains_ends.families(placed):
        yield from chains_ends.settle(family, policy, clock)


def _match(
    judged: list[tuple[Fact, Judgement]], policy: Policy, witnesses: Witnesses
) -> dict[int, list[Answer]]:
    kinds = frozenset([fact.case.kind for fact, _ in judged])
    # Under a list of keys, even a lone fact may meet itself.
    alone = len(judged) == 1 and list not in map(type, judged[0][0].values.values())
    joins = _joins(policy, kinds, alone=alone, witnessed=bool(witnesses.outcomes))
    answers = defaultdict[int, list[Answer]](list)
    if not joins:
        return answers
    groups = {join.name: _groups(join, judged) for join in joins}
    for key, parties in groups.get(store.OUTCOMES, {}).items():
        parties += map(store.outcome_party, witnesses.outcomes.get(key, ()))
    standing, looked_up = defaultdict(list), {kind for join in joins for kind in join.standing}
    for ref, (fact, judgement) in enumerate(judged):
        if fact.case.kind in looked_up:
            standing[fact.case.kind, fact.id].append(_party(ref, fact, judgement, None))

    context = Context(policy, lambda kind, identifier: standing[kind, identifier], {})
    for join in joins:
        for parties in groups[join.name].values():
            for outcome in match.apply(join, parties, context):
                if isinstance(outcome, Answer):
                    answers[outcome.ref].append(outcome)
                elif outcome.join in groups:
                    groups[outcome.join][outcome.key].append(outcome.party)
    return answers


@lru_cache(maxsize=_REMEMBERED)
def _joins(
    policy: Policy, kinds: frozenset[str | None], *, alone: bool, witnessed: bool
) -> list[Join]:
    """Return the joins that may find two parties, by round. A fact that is `alone` meets no other."""
    present = kinds | {store.OUTCOME_WITNESS} if witnessed else kinds
    joins = [
        join
        for join in policy.joins
        if join.applies(present) and (not alone or join.backing or join.name == store.OUTCOMES)
    ]
    return sorted(joins, key=lambda join: join.round)


def _groups(join: Join, judged: list[tuple[Fact, Judgement]]) -> dict[str, list[Party]]:
    groups = defaultdict(list)
    for ref, (fact, judgement) in enumerate(judged):
        if fact.case.kind in join.kinds:
            for key in fact.keys(join.key):
                groups[key].append(_party(ref, fact, judgement, join.value))
    if (backing := join.backing) is not None:
        carried = {
            value
            for fact, judgement in judged
            if fact.case.kind == backing.by and judgement.integrity == "valid"
            for value in fact.keys(backing.value)
        }
        for ref, (fact, _) in enumerate(judged):
            if count := sum(item not in carried for item in fact.keys(backing.items)):
                groups[fact.id or ""].append(Party(ref, UNBACKED, value=str(count)))
    return groups


def _party(ref: int, fact: Fact, judgement: Judgement, value: str | None) -> Party:
    return Party(
        ref,
        fact.case.kind or "",
        judgement.integrity,
        judgement.issuer,
        fact.signed_sha256,
        fact.signed_at,
        fact.text(value) if value else None,
        fact.body,
    )
