"""Stage 1: establish the facts of each signed object and piece of evidence in a record."""

from collections.abc import Iterable
from hashlib import sha256
from itertools import chain

from msgspec.structs import replace

from receipt_audit.core import export_changes, limits, strict_json
from receipt_audit.core.facts import Case, Fact
from receipt_audit.core.found import Found
from receipt_audit.core.record import CHATTER, Record
from receipt_audit.core.record_codes import RecordCode
from receipt_audit.core.search import search
from receipt_audit.core.trials import check_signatures
from receipt_audit.schemas.codes import Code
from receipt_audit.schemas.findings import Finding
from receipt_audit.trust.policy import Policy

#: Raise it when reading or examining would give other facts, whatever the format.
FACTS_VERSION = 4

_CHATTER = Case(CHATTER, ())
_ROUNDED = Code.DIGITS_UNSIGNED()
#: A batch ends once it has this much. Its parsed records should still fit the processor's cache.
BATCH_BYTES, BATCH_RECORDS = limits.MIB, 1000


def examine(records: Iterable[Record], policy: Policy) -> list[Fact]:
    """Return at least one fact for each record, whatever its bytes, so that none disappears."""
    facts, batch, size = [], [], 0
    for record in records:
        batch.append(record)
        size += len(record.data)
        if size >= BATCH_BYTES or len(batch) >= BATCH_RECORDS:
            facts += examine_batch(batch, policy)
            batch, size = [], 0
    return facts + examine_batch(batch, policy)


def examine_batch(records: list[Record], policy: Policy) -> list[Fact]:
    """Take each step for the whole batch. Alternating them costs a sixth more, in cache misses."""
    digests = [record.oversize_sha256 or sha256(record.data).hexdigest() for record in records]
    formats = policy.formats
    finds = [search(record, formats) for record in records]
    groups = [_facts(found, policy) for found in finds]
    check_signatures(chain.from_iterable(groups), policy)
    cases = {fact.case for group in groups for fact in group}
    unsound = set(filter(_is_unsound, cases))
    unsigned = {c for c in cases - unsound if formats.is_evidence(c.kind) and not c.signatures}
    facts: list[Fact] = []
    for record, digest, found, group in zip(records, digests, finds, groups, strict=True):
        if unsound and any(fact.case in unsound for fact in group):
            group = _second_look(record, found, group, policy)
        if unsigned and any(fact.case in unsigned for fact in group):
            _doubt_evidence(record, found, group, unsigned, policy)
        for slot, fact in enumerate(group):
            fact.archive, fact.member = record.archive, record.member
            fact.position, fact.slot, fact.record_sha256 = record.position, slot, digest
        facts += group
    return facts


def _facts(finds: list[Found], policy: Policy) -> list[Fact]:
    facts: list[Fact] = []
    for found in finds:
        profile, document = found.profile, found.value
        if profile is None:
            fact = Fact(Case(None, (document,)))
        elif found.carrier is not None and profile.examine_carried is not None:
            fact = profile.examine_carried(document, policy, facts[found.carrier])
        else:
            if profile.examine_written is None:
                fact = profile.examine(document, policy)
            else:
                fact = profile.examine_written(document, policy, found.text())
            if policy.critical_paths and fact.case.signatures:
                critical = fact.case.critical + policy.critical_in(document)
                fact.case = replace(fact.case, critical=critical)
        if found.source.rounded and fact.signed_sha256 and strict_json.lost_digits(document):
            fact.case = _with(fact.case, _ROUNDED)
        if found.steps:
            fact.within = found.within()
        facts.append(fact)
    return facts


def _with(case: Case, finding: Finding) -> Case:
    return replace(case, findings=(*case.findings, finding))


def _is_unsound(case: Case) -> bool:
    return (
        case.kind is None
        or any(finding.result == "fail" for finding in case.findings)
        or any(s.tried and s.verified_by is None for s in case.signatures)
    )


def _second_look(
    record: Record, finds: list[Found], facts: list[Fact], policy: Policy
) -> list[Fact]:
    """A failure that is the export's doing must not count against the receipt."""
    if all(found.harmless for found in finds):
        return [Fact(_CHATTER)] if record.log else facts
    if record.rebuilt:
        for found, fact in zip(finds, facts, strict=True):
            if found.profile and found.source.depth == 0 and _is_unsound(fact.case):
                _withdraw(fact, Code.RECORD_REBUILT())
        return facts
    if export_changes.is_cut(record):
        for found, fact in zip(finds, facts, strict=True):
            if _lost_character(found) and _is_unsound(fact.case):
                _withdraw(fact, export_changes.CUT)
        return facts
    for text, change in export_changes.undone(record):
        former = _facts(search(replace(record, data=text), policy.formats), policy)
        check_signatures(former, policy)
        facts = _excused(facts, former, change)
    return facts


def _withdraw(fact: Fact, why: Finding) -> None:
    fact.case = Case(fact.case.kind, (why,), limits=fact.case.limits)
    fact.seals, fact.links = (), ()


def _lost_character(found: Found) -> bool:
    return found.profile is not None and export_changes.lost_character(found.text())


def _doubt_evidence(
    record: Record, finds: list[Found], facts: list[Fact], unsigned: set[Case], policy: Policy
) -> None:
    """An export can change unsigned evidence and leave it sound. It would then fail its receipt."""
    if export_changes.is_cut(record):
        for found, fact in zip(finds, facts, strict=False):
            if fact.case in unsigned and _lost_character(found):
                _withdraw(fact, export_changes.CUT)
                fact.values, fact.body = {"event_id": fact.text("event_id")}, b"{}"
    elif export_changes.may_be_undone(record):
        left = {slot for slot, fact in enumerate(facts) if fact.case in unsigned}
        for text, change in export_changes.undone(record):
            former = _facts(search(replace(record, data=text), policy.formats), policy)
            for slot in left.copy() if len(former) == len(facts) else ():
                fact, was = facts[slot], former[slot]
                if was.case == fact.case and was.signed_sha256 != fact.signed_sha256:
                    export_changes.keep_former(fact, was, change)
                    left.remove(slot)


def _excused(stored: list[Fact], former: list[Fact], change: Finding) -> list[Fact]:
    """What verifies only without the export's change is unknown: signed content is never repaired."""

    def blamed_on_export(fact: Fact) -> Fact:
        return fact if _is_unsound(fact.case) else replace(fact, case=_with(fact.case, change))

    if [(f.case.kind, f.id is None) for f in stored] == [
        (f.case.kind, f.id is None) for f in former
    ]:
        return [
            blamed_on_export(was) if _is_unsound(fact.case) and not _is_unsound(was.case) else fact
            for fact, was in zip(stored, former, strict=True)
        ]
    # The change broke the JSON itself. What was whole in spite of it must still be there.
    whole = {(f.case, f.signed_sha256) for f in stored if f.case.kind is not None}
    mended = {(f.case.kind, f.id) for f in former if f.case.kind is not None}
    kept = all((f.case.kind, f.id) in mended for f in stored if f.case.kind is not None)
    if not kept or not mended or _damage(former) >= _damage(stored):
        return stored
    return [f if (f.case, f.signed_sha256) in whole else blamed_on_export(f) for f in former]


def _damage(facts: list[Fact]) -> int:
    hole = RecordCode.RECORD_HOLE.name
    return sum(f.case.kind is None and f.case.findings[0].code != hole for f in facts)
