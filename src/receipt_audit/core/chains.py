"""Stage 3, for chains: hold each member against the one before it.

Members meet by hash, so no step needs a whole chain in memory. `chains_ends` then judges each chain
by the few members at which something happens.
"""

from collections.abc import Iterator
from functools import cache, lru_cache
from hashlib import blake2b
from typing import NamedTuple

import msgspec

from receipt_audit.core.chains_keys import is_sound
from receipt_audit.core.facts import Case, Link
from receipt_audit.core.format import ChainKind
from receipt_audit.core.joins import CONFIRMED, RANK, Answer
from receipt_audit.core.judge import Judgement, signature_state
from receipt_audit.core.memory import Standing
from receipt_audit.schemas import codes
from receipt_audit.schemas.codes import Code
from receipt_audit.schemas.findings import Finding, Findings
from receipt_audit.trust.policy import Policy

#: Ranks below those of `RANK`. An unverified record can be linked to, and is no member itself.
UNVERIFIED, FORGED = -1, -2

_NO_MEMBER = (
    Code.INTEGRITY_NOT_VALID(
        "No trusted key verifies the receipt, so it has no place in a chain.", check=codes.CHAIN
    ),
)
_AFTER_UNSIGNED = Code.CHAIN_FOLLOWS_UNSIGNED()
_UNMET = Code.CHAIN_CHECKPOINT_UNMET()
_FOREIGN = Code.CHAIN_LINK_UNVERIFIED("It links to a record of another issuer of the policy.")


class Footing(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What judgement made of a record, as far as chains care. Most records share one."""

    rank: int
    evidence: bool
    issuer: str | None
    declared_issuer: str | None
    #: The fingerprint of the key that verified it.
    signer: str | None
    #: The id by which it names its key, whether or not that verifies it.
    key_id: str | None
    #: It has a signature, whether or not that verifies.
    signed: bool
    #: Its id is that of a receipt, so it is one, or holds one or speaks of one.
    of_receipt: bool
    #: Its own checks pass, which is all that can be asked of an unsigned member.
    well_formed: bool


class Member(msgspec.Struct, array_like=True, gc=False):
    """A record with one of its links: a member of a chain, or a checkpoint."""

    ref: int
    #: The same number for copies, and for nothing else.
    node: int
    rank: int
    footing: Footing
    link: Link
    id: str | None
    signed_at: int | None
    #: It is owed, and an earlier run found it linked to a record that was owed too.
    held: bool


class Placed(msgspec.Struct, array_like=True, gc=False):
    """A member and its copies, once the search for its predecessor is over."""

    member: Member
    refs: tuple[int, ...]
    #: The node of its predecessor.
    parent: int | None = None
    #: The findings so far that are no pass. They have been answered already.
    faults: Findings = ()
    #: It is not simply one more like its predecessor, so the rules for whole chains must see it.
    notable: bool = True
    #: It names a predecessor that the store does not have.
    adrift: bool = False


class Meeting(NamedTuple):
    """The records that have one hash, each with its dialect, and those that name it."""

    named: list[tuple[Member, str]]
    naming: list[Member]

    def add(self, member: Member, dialect: str | None) -> None:
        if dialect is None:
            self.naming.append(member)
        else:
            self.named.append((member, dialect))


def kinds_of(policy: Policy) -> frozenset[str]:
    """Return the kinds of chain that can have a verified member: those of formats with a key."""
    formats = (policy.formats.by_name[name] for name in {k.format for k in policy.keys.values()})
    return frozenset(kind.name for entry in formats for kind in entry.chains)


def footing_of(case: Case, judgement: Judgement, policy: Policy) -> Footing:
    state = signature_state(case, policy)
    verified, integrity = state == "verified", judgement.integrity
    profile = policy.formats.profiles.get(case.kind)
    return Footing(
        RANK[integrity] if verified else FORGED if integrity == "invalid" else UNVERIFIED,
        policy.formats.is_evidence(case.kind),
        judgement.issuer if verified else None,
        case.declared_issuer,
        case.signatures[0].verified_by if verified else None,
        case.signatures[0].key_id if case.signatures else None,
        bool(case.signatures),
        profile is not None and not profile.own_id,
        integrity != "invalid",
    )


def was_held(standing: Standing | None) -> bool:
    """Tell `Member.held` from history."""
    return standing is not None and standing.owed and codes.CHAIN.name not in standing.lacks


def member_of(
    ref: int,
    footing: Footing,
    link: Link,
    identifier: str | None,
    digest: str | None,
    signed_at: int | None,
    *,
    held: bool,
) -> Member:
    takes_part = link.unsigned and footing.well_formed
    rank = max(footing.rank, RANK["invalid"]) if takes_part else footing.rank
    node = _number(
        f"{digest} {link.previous} {link.checkpoint} {link.kind} {link.chain} {footing.issuer}"
    )
    return Member(ref, node, rank, footing, link, identifier, signed_at, held)


def places(member: Member) -> Iterator[tuple[str, str | None]]:
    """Yield the key of each meeting that it goes to, with its dialect where it is the one named."""
    link = member.link
    yield f"{link.previous or member.node} {link.kind} {link.chain}", None
    if member.rank != FORGED:
        for dialect, name in link.hashes.items():
            yield f"{name} {link.kind} {link.chain}", dialect


@lru_cache(maxsize=4096)
def family_of(kind: str, chain: str) -> int:
    """Number the chains with one id. A chain with no id is known by the node of its first member."""
    return _number(f"{kind} {chain}")


def meet(meeting: Meeting, policy: Policy) -> Iterator[Answer | Placed]:
    """Answer what a member and its predecessor decide, and pass the member on."""
    copies: dict[int, list[Member]] = {}
    for member in meeting.naming:
        if member.rank >= 0:
            copies.setdefault(member.node, []).append(member)
        elif not member.footing.evidence:  # So a forgery can neither fork a chain nor extend it.
            yield Answer(member.ref, _NO_MEMBER)
    for same in copies.values():
        placed = Placed(member := same[0], (member.ref,))
        if len(same) > 1:
            member = max(same, key=_preference)
            member.held = any(copy.held for copy in same)
            placed = Placed(member, tuple(copy.ref for copy in same))
        findings = _place(placed, meeting.named, policy.formats.chains[member.link.kind])
        if faults := [finding for finding in findings if finding.result != "pass"]:
            placed.faults, placed.notable = tuple(faults), True
        for ref in placed.refs:
            yield Answer(ref, findings)
        if member.rank and placed.parent is not None:
            # A trusted key signed the hash of an unsigned line, which is thereby owed.
            lines = (m for m, _ in meeting.named if m.node == placed.parent and not m.rank)
            yield from (Answer(line.ref, CONFIRMED) for line in lines if line.link.unsigned)
        if placed.adrift or not member.link.checkpoint:
            yield placed


def _place(placed: Placed, named: list[tuple[Member, str]], kind: ChainKind) -> Findings:
    member, link = placed.member, placed.member.link
    if link.previous is None:
        placed.adrift = None not in (kind.first, link.sequence) and link.sequence != kind.first
        return (*(() if placed.adrift else (_linked(None),)), *_handover(member))
    if not (named := [entry for entry in named if not _spoilt(entry[0], member)]):
        placed.adrift = True
        return (*[_UNMET] * link.checkpoint, *_handover(member))
    before, dialect = named[0] if len(named) == 1 else max(named, key=lambda n: _fit(member, *n))
    if link.checkpoint:
        return (*[_UNMET] * (before.footing.signer is None), *_handover(member))
    if before.rank == UNVERIFIED:
        return (Code.CHAIN_LINK_UNVERIFIED(), *_handover(member))
    if not _same_issuer(member, before):
        return (_FOREIGN, *_handover(member))
    placed.parent = before.node
    placed.notable = (
        before.link.handover is not None
        or before.rank != member.rank
        or before.footing.signer != member.footing.signer
    )
    owed = before.footing.signed or member.rank or (before.id and before.footing.of_receipt)
    notes = (_linked(dialect),) if owed else (_linked(dialect), _AFTER_UNSIGNED)
    return (*notes, *_follows(before, member, dialect, kind), *_handover(member))


def _spoilt(before: Member, member: Member) -> bool:
    """It names the key that verifies its successor, so it is altered, and lacks no key."""
    if before.rank != UNVERIFIED or before.link.handover is not None:
        return False
    return before.footing.key_id is not None and before.footing.key_id == member.footing.key_id


def _follows(before: Member, member: Member, dialect: str, kind: ChainKind) -> Iterator[Finding]:
    earlier, link = before.link, member.link
    if closes(before) and not link.reopens:
        yield Code.CHAIN_AFTER_END()
    if kind.first is not None and earlier.sequence is not None and link.sequence is not None:
        due = kind.first if link.restarts else earlier.sequence + 1
        if link.sequence != due:
            yield Code.CHAIN_SEQUENCE_BROKEN(f"It has sequence {link.sequence} where {due} is due.")
    if kind.follows is not None:
        yield from kind.follows(earlier, link, dialect)


def closes(member: Member) -> bool:
    """Whoever holds no key, or a stolen one, must not be able to end a chain."""
    return member.link.end is not None and member.rank > RANK["invalid"]


def _handover(member: Member) -> Findings:
    if (handover := member.link.handover) is None or member.link.unsigned:
        return ()
    if not is_sound(handover, member.footing.signer):
        return (Code.CHAIN_HANDOVER_INVALID(),)
    key = f"the {handover.algorithm} key {handover.material.hex()}"
    return (Code.CHAIN_HANDED_OVER(f"Note: it hands the rest of its chain over to {key}."),)


@cache
def _linked(dialect: str | None) -> Finding:
    if dialect is None:
        return Code.CHAIN_LINKED("It starts its chain.")
    return Code.CHAIN_LINKED("It links to the record before it.", rule=dialect)


def _same_issuer(one: Member, other: Member) -> bool:
    issuers = one.footing.issuer, other.footing.issuer
    return issuers[0] == issuers[1] or None in issuers


def _fit(member: Member, before: Member, dialect: str) -> tuple[bool, int, int, int]:
    """Prefer the member's own issuer, then the most trusted, then the format's first dialect."""
    own = _same_issuer(member, before) and before.rank != UNVERIFIED
    return own, before.rank, before.node, -list(before.link.hashes).index(dialect)


def _preference(member: Member) -> tuple[int, str, list[str]]:
    return member.rank, member.footing.signer or "", list(member.link.hashes.values())


def _number(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest(), signed=True)
