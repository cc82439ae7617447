"""Stage 3: hold the records that meet under one key against each other.

Who does the grouping is left open: `core.audit` uses a dictionary, and the pipeline a shuffle.
"""

from collections.abc import Iterator

from receipt_audit.core import export_changes, store
from receipt_audit.core.format import Formats
from receipt_audit.core.joins import CONFIRMED, Answer, Context, Forward, Join, Outcome, Party
from receipt_audit.schemas.findings import Finding, Findings

#: The rules of one round may forward parties to the joins of the next.
ROUNDS = (0, 1)


def joins_of(formats: Formats) -> list[Join]:
    return [*store.joins(formats), *(j for entry in formats.by_name.values() for j in entry.joins)]


def apply(join: Join, parties: list[Party], context: Context) -> Iterator[Outcome]:
    """Run a join's rules on one group. Evidence is dated by the newest valid receipt that it met."""
    receipts = [party for party in parties if party.kind in join.receipts]
    if not receipts or len(parties) < 2:
        return
    if join.bodies and any(map(export_changes.has_former, parties)):
        changed = _changed_by_export(join, parties, context)
        yield from (Answer(ref, (change,)) for ref, change in changed.items())
        if len(parties := [party for party in parties if party.ref not in changed]) < 2:
            return
    apart = not join.across_issuers and len({party.issuer for party in parties} - {None}) > 1
    answers: dict[int, Findings] = {}
    for group in _by_issuer(join, parties, context) if apart else [parties]:
        for outcome in _outcomes(join, group, context):
            if isinstance(outcome, Forward):
                yield outcome
            else:
                answers[outcome.ref] = answers.get(outcome.ref, ()) + outcome.findings
    own = {receipt.ref for receipt in receipts}
    dates = [r.signed_at for r in receipts if r.signed_at is not None and r.integrity == "valid"]
    newest = max(dates, default=None)
    for ref, findings in answers.items():
        yield Answer(ref, findings, None if ref in own else newest)


def _outcomes(join: Join, parties: list[Party], context: Context) -> list[Outcome]:
    return [outcome for rule in join.rules for outcome in rule(parties, context)]


def _confirmed(join: Join, parties: list[Party], context: Context) -> set[int]:
    return {
        outcome.ref
        for outcome in _outcomes(join, parties, context._replace(resolved={}))
        if isinstance(outcome, Answer) and CONFIRMED[0] in outcome.findings
    }


def _changed_by_export(join: Join, parties: list[Party], context: Context) -> dict[int, Finding]:
    """Find the evidence that matches only once an export's change is undone. It decides nothing."""
    doubted = filter(export_changes.has_former, parties)
    former = {party.ref: export_changes.former_of(party, join.value) for party in doubted}
    undone = [former[party.ref][0] if party.ref in former else party for party in parties]
    mended = _confirmed(join, undone, context) - _confirmed(join, parties, context)
    return {ref: change for ref, (_, change) in former.items() if ref in mended}


def _by_issuer(join: Join, parties: list[Party], context: Context) -> list[list[Party]]:
    """An id belongs to its issuer, so what is plainly one issuer's is not held against another's.

    A signed source goes with its own issuer's receipts. It serves other issuers only where they
    have none of that kind, as when an agent signs the envelope and a gateway the receipt.
    Unsigned evidence goes with the receipts that it matches, and with all where it matches none.
    """
    issuers = {party.issuer for party in parties if party.kind in join.receipts}
    groups = []
    for issuer in sorted(issuers, key=str):
        own = {party.kind for party in parties if party.issuer == issuer}
        groups.append(
            [
                party
                for party in parties
                if party.issuer == issuer
                or (party.kind not in join.receipts and (party.kind not in own or not party.issuer))
            ]
        )
    matched = [_confirmed(join, group, context) for group in groups]
    taken = set().union(*matched)
    return [
        [party for party in group if party.ref in own_refs or party.ref not in taken]
        for group, own_refs in zip(groups, matched, strict=True)
    ]
