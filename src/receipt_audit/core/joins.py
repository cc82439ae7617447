"""The records that meet under one key, and what a rule may say about them."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import msgspec

from receipt_audit.core import limits
from receipt_audit.schemas.codes import Check, Code
from receipt_audit.schemas.findings import Finding, Findings

if TYPE_CHECKING:
    from receipt_audit.trust.policy import Policy

#: The kind of a party whose `value` counts another's unbacked items. See `Backing`.
UNBACKED = "unbacked"
RANK = {"invalid": 0, "unknown": 1, "valid": 2}
NO_REF = -1
#: Starts the `rule` of a finding that passed under a construction that the policy does not pin.
CANDIDATE = "candidate: "


class Party(msgspec.Struct, gc=False):
    #: Where findings about it go.
    ref: int
    kind: str
    integrity: str = "valid"
    issuer: str | None = None
    digest: str | None = None
    signed_at: int | None = None
    #: The one of its `Fact.values` that the join names.
    value: str | None = None
    body: bytes | None = None


class Answer(NamedTuple):
    """Findings for one party. For evidence, even an empty answer says that it found its receipt."""

    ref: int
    findings: Findings
    #: For evidence, the time of the newest valid receipt that it met. No rule need set it.
    dated: int | None = None


class Forward(NamedTuple):
    """A party for a join of the next round."""

    join: str
    key: str
    party: Party


class Context(NamedTuple):
    policy: "Policy"
    #: Looks up standing evidence by a kind and an id that some `rests_on` names, wherever it lies.
    standing: Callable[[str, str], list[Party]]
    #: What such look-ups came to. It starts empty.
    resolved: dict[tuple[str | None, ...], Party | Finding]


Outcome = Answer | Forward
Rule = Callable[[list[Party], Context], Iterable[Outcome]]

CONFLICT = (Code.EVIDENCE_CONFLICT(),)
#: The answer for unsigned evidence that matches a valid receipt's commitment. It is then owed.
CONFIRMED = (Code.EVIDENCE_CONFIRMED(),)


class Backing(NamedTuple):
    """Each of a record's `items` should be the `value` of some valid record of the kind `by`.

    A record with items that are not is joined by parties of the kind `UNBACKED`, with its own ref.
    """

    items: str
    by: str
    value: str


@dataclass(frozen=True)
class Join:
    """Which records meet, under which key, and by which rules.

    A rule sees only the groups that hold a receipt and at least one more party.
    """

    name: str
    #: `id`, or the name of one of `Fact.values`. A list puts the record under each of its keys.
    key: str
    receipts: tuple[str, ...]
    #: What the receipts meet. With none given, they are held against each other.
    evidence: tuple[str, ...]
    rules: tuple[Rule, ...]
    #: The name of what `Party.value` holds, and the kinds whose `Party.body` a rule reads.
    value: str | None = None
    bodies: tuple[str, ...] = ()
    #: 0 or 1. The rules of round 0 may forward parties to round 1.
    round: int = 0
    #: The rules see all issuers' records together. Otherwise a key belongs to its issuer.
    across_issuers: bool = False
    #: The kinds that a rule of round 1 looks up with `Context.standing`.
    standing: tuple[str, ...] = ()
    backing: Backing | None = None
    #: A package holds the evidence that its receipts meet here, though that names none of them.
    #: Of standing evidence, one piece under each key must do.
    packed: bool = False

    @cached_property
    def kinds(self) -> frozenset[str]:
        return frozenset(self.receipts + self.evidence)

    def applies(self, kinds: Container[str | None]) -> bool:
        """Tell whether a store with these kinds of record has anything for it."""
        sides = (self.receipts, self.evidence or self.receipts)
        return all(any(kind in kinds for kind in side) for side in sides)


def distinct(parties: Iterable[Party]) -> list[Party]:
    """Keep one party for each content, the most trusted of its copies, in a fixed order."""
    best: dict[str, Party] = {}
    for party in parties:
        name = party.digest or ""
        if name not in best or RANK[party.integrity] > RANK[best[name].integrity]:
            best[name] = party
    return [best[name] for name in sorted(best)]


def unusable(check: Check, why: str) -> Finding:
    return Code.EVIDENCE_UNUSABLE(why, check=check)


def too_many(pieces: list[Party], check: Check) -> Finding | None:
    """Bound the comparisons, or a crowded key would cost receipts times evidence."""
    if len(pieces) <= limits.EVIDENCE_PER_KEY:
        return None
    return unusable(
        check,
        f"More than {limits.EVIDENCE_PER_KEY} different pieces of evidence claim this receipt.",
    )


def sole_source(copies: list[Party], check: Check, name: str) -> Party | Finding:
    """Return the one trusted source with an id, or the finding that says why there is none."""
    versions = distinct(copies)
    if not versions:
        return Code.EVIDENCE_MISSING(f"Not supplied: {name}.", check=check)
    if len(versions) > 1:
        return unusable(check, f"Different content stands under the id of the {name}.")
    if versions[0].integrity != "valid":
        return unusable(
            check, f"The {name} is {versions[0].integrity}: unsigned, malformed or not trusted."
        )
    return versions[0]


def acknowledge(copies: list[Party]) -> list[Answer]:
    """Mark the sources of one id as matched, and as in conflict where they differ."""
    findings = CONFLICT if len({party.digest for party in copies}) > 1 else ()
    return [Answer(party.ref, findings) for party in copies]
