"""Stage 3, for whole chains: starts, gaps, forks, heads and checkpoints.

These rules see a chain as a few stretches, however long it is.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from receipt_audit.core.chains import Member, Placed, closes, family_of
from receipt_audit.core.chains_keys import is_sound
from receipt_audit.core.clock import Clock
from receipt_audit.core.instants import DAY
from receipt_audit.core.joins import RANK, Answer
from receipt_audit.schemas import codes
from receipt_audit.schemas.codes import Code
from receipt_audit.schemas.findings import SEVERITY, Finding, Result, roll_up
from receipt_audit.trust.keys import fingerprint
from receipt_audit.trust.policy import Policy

_EXPIRED, _OPEN, _CLOSED = Code.CHAIN_EXPIRED(), Code.CHAIN_OPEN(), Code.CHAIN_CLOSED()
_NOT_VALID = Code.INTEGRITY_NOT_VALID("The receipt is not valid.", check=codes.CHAIN)


@dataclass(eq=False)
class Stretch:
    """Members that follow one another, with no branch and nothing notable after the first."""

    first: Placed
    last: Placed
    length: int
    children: list["Stretch"] = field(default_factory=list)
    #: The best rank in it or after it. A signed member vouches for the unsigned ones before it.
    weight: int = 0
    #: The number of members up to its last, from the start of what is linked to it.
    depth: int = 0


class ChainRow(NamedTuple):
    """A row of the `chains` table."""

    profile: str
    issuer: str | None
    declared_issuer: str | None
    chain_id: str | None
    length: int
    first_sequence: int | None
    last_sequence: int | None
    started_at: int | None
    ended_at: int | None
    head: str | None
    head_receipt_id: str | None
    ending: str
    result: Result
    breaks: int
    code: str | None
    detail: str | None
    receipt_id: str | None


def families(placed: Iterable[Placed]) -> Iterable[list[Stretch]]:
    """Cut members into stretches, and group those that share an id or are linked.

    A checkpoint whose member is absent is a stretch of its own. This is plain geometry, which the
    pipeline does on arrays.
    """
    followers = defaultdict(list)
    for entry in placed:
        followers[entry.parent].append(entry)
    found = defaultdict(list)
    for root in followers[None]:
        link, firsts = root.member.link, [root]
        while firsts:
            last = first = firsts.pop()
            length = 1
            while len(after := followers[last.member.node]) == 1 and not after[0].notable:
                last, length = after[0], length + 1
            firsts += after
            name = root.member.node if link.chain is None else family_of(link.kind, link.chain)
            found[name].append(Stretch(first, last, length))
    return found.values()


def settle(family: list[Stretch], policy: Policy, clock: Clock) -> Iterator[Answer | ChainRow]:
    """Judge the chains of one family. An id belongs to its issuer, so there may be several."""
    stretches = sorted(family, key=lambda stretch: _position(stretch.first.member))
    checkpoints = [s.first for s in stretches if s.first.member.link.checkpoint]
    by_last = {stretch.last.member.node: stretch for stretch in stretches}
    for stretch in stretches:
        if stretch.first.parent is not None:
            by_last[stretch.first.parent].children.append(stretch)
    chains: dict[tuple[str | None, str | None], _Chain] = {}
    for root in stretches:
        if root.first.parent is None and not root.first.member.link.checkpoint:
            tree = _weighed(root)
            owner = max(tree, key=lambda s: s.first.member.footing.issuer is not None)
            name = owner.first.member.footing.issuer, owner.first.member.footing.declared_issuer
            chains.setdefault(name, _Chain(*name, policy, clock)).trees.append(tree)
    for checkpoint in checkpoints:
        footing = checkpoint.member.footing
        own = [chain for chain in chains.values() if footing.issuer in (chain.issuer, None)]
        if not own:
            own = [
                chains.setdefault(
                    (footing.issuer, None), _Chain(footing.issuer, None, policy, clock)
                )
            ]
        max(own, key=lambda chain: footing.signer in chain.signers).checkpoints.append(checkpoint)
    for chain in chains.values():
        yield from chain.settle()


def _position(member: Member) -> tuple[int, int, int]:
    return member.link.sequence or 0, member.signed_at or 0, member.node


def _weighed(root: Stretch) -> list[Stretch]:
    """List a root and all that descends from it, parents first, with their weights and depths."""
    tree, root.depth = [root], root.length
    for stretch in tree:
        for child in stretch.children:
            child.depth = stretch.depth + child.length
        tree += stretch.children
    for stretch in reversed(tree):
        stretch.weight = max([stretch.first.member.rank, *(c.weight for c in stretch.children)])
    return tree


def _forks(rivals: list[Stretch]) -> list[Stretch]:
    """Only a rival that is trusted as much counts, so a forgery cannot taint the genuine one."""
    weights = sorted(rival.weight for rival in rivals)
    return [rival for rival in rivals if len(rivals) > 1 and rival.weight <= weights[-2]]


class _Chain:
    def __init__(
        self, issuer: str | None, declared: str | None, policy: Policy, clock: Clock
    ) -> None:
        self.issuer, self.declared, self.kinds = issuer, declared, policy.formats.chains
        #: In the order of their sequences.
        self.trees: list[list[Stretch]] = []
        self.checkpoints: list[Placed] = []
        #: Older records may be deleted, and so may the predecessors of those that are nearly so old.
        days = policy.rules.retention_days
        self.nearly_expired = None if days is None else clock.settled - days * DAY * 9 // 10
        self.answers: list[Answer] = []
        #: What counts for the chain as a whole. A break that no trusted key signed does not.
        self.genuine: list[Stretch] = []
        self.faults: list[tuple[Member, Finding]] = []
        self.head: Stretch | None = None
        #: The key that the last handover named.
        self.incoming: str | None = None

    @cached_property
    def signers(self) -> set[str | None]:
        return {stretch.first.member.footing.signer for tree in self.trees for stretch in tree}

    def _has(self, sequence: int) -> bool:
        return bisect_right(self._bounds[0], sequence) > bisect_left(self._bounds[1], sequence)

    @cached_property
    def _bounds(self) -> tuple[list[int], list[int]]:
        """The first sequences of the genuine stretches, and their last ones, each in order."""
        firsts = sorted(stretch.first.member.link.sequence or 0 for stretch in self.genuine)
        return firsts, sorted(stretch.last.member.link.sequence or 0 for stretch in self.genuine)

    def settle(self) -> Iterator[Answer | ChainRow]:
        roots = [tree[0] for tree in self.trees]
        starts = [s for s in roots if s.first.member.link.previous is None and not s.first.adrift]
        forked = {*_forks(starts), *(f for t in self.trees for s in t for f in _forks(s.children))}
        signed = any(root.weight for root in roots)
        for tree in self.trees:
            strays: set[Stretch] = set()
            signers: dict[Stretch, str | None] = {}
            for stretch in tree:
                found = [*self._adrift(stretch.first), *self._superseded(stretch, signers)]
                found += [Code.CHAIN_FORK()] if stretch in forked else []
                self._answer(stretch.first, *found)
                found += stretch.first.faults
                planted = signed and not stretch.weight and roll_up(found) == "fail"
                if planted or stretch in strays:
                    strays.update(stretch.children)
                else:
                    self._count(stretch, found)
        ending = self._ending()
        yield from self.answers
        if (row := self._row(ending)) is not None:
            yield row

    def _answer(self, placed: Placed, *findings: Finding) -> None:
        self.answers += [Answer(ref, findings) for ref in placed.refs if findings]

    def _fault(self, placed: Placed, finding: Finding) -> None:
        self._answer(placed, finding)
        self.faults.append((placed.member, finding))

    def _count(self, stretch: Stretch, found: list[Finding]) -> None:
        first, last = stretch.first.member, stretch.last.member
        self.genuine.append(stretch)
        self.faults += [(first, finding) for finding in found]
        if first.rank < RANK["valid"] and not first.link.unsigned:
            self.faults.append((first, _NOT_VALID))
        if self.head is None or _reach(stretch) > _reach(self.head):
            self.head = stretch
        handover = last.link.handover
        if handover is not None and last.rank > 0 and is_sound(handover, last.footing.signer):
            self.incoming = fingerprint(handover.material)

    def _superseded(self, stretch: Stretch, signers: dict[Stretch, str | None]) -> list[Finding]:
        """Flag the first of the members that another key signs than the last handover named."""
        signer, last = stretch.first.member.footing.signer, stretch.last.member
        if last.link.handover is None:
            signers.update(dict.fromkeys(stretch.children, signer))
        changed = signer is not None and signers.get(stretch) != signer
        return (
            [Code.CHAIN_KEY_SUPERSEDED()] if changed and self.incoming not in (None, signer) else []
        )

    def _adrift(self, placed: Placed) -> list[Finding]:
        """Say why a member has no predecessor, given the head of all that comes before it."""
        if not placed.adrift:
            return []
        member, link = placed.member, placed.member.link
        before = None if self.head is None else self.head.last.member
        first = self.kinds[link.kind].first
        if link.previous is None:
            return [Code.CHAIN_LINK_BROKEN(f"It has sequence {link.sequence}, and no link.")]
        if link.chain is None or link.sequence is None or first is None:
            gap = Code.CHAIN_GAP(
                f"No genuine record has the hash {link.previous} that it links to."
            )
            return [_EXPIRED if self._may_have_expired(member, None) else gap]
        due = first if before is None else (before.link.sequence or 0) + 1
        if before is not None and closes(before) and due <= link.sequence and not link.reopens:
            return [Code.CHAIN_AFTER_END()]
        if due >= link.sequence:
            return [Code.CHAIN_LINK_BROKEN()]
        if self._may_have_expired(member, before):
            return [_EXPIRED]
        code = Code.CHAIN_START_MISSING if before is None else Code.CHAIN_GAP
        return [code(f"The chain {link.chain} lacks {_span(due, link.sequence - 1)}.")]

    def _is_old(self, member: Member) -> bool:
        limit, time = self.nearly_expired, member.signed_at
        return limit is not None and time is not None and time < limit

    def _may_have_expired(self, member: Member, before: Member | None) -> bool:
        """A predecessor that an earlier run saw is history's to miss, and history knows its age."""
        seen = member.held and self.nearly_expired is not None
        return self._is_old(member) or (seen and (before is None or self._is_old(before)))

    def _ending(self) -> str:
        """Hold the head against the checkpoints whose members are absent."""
        head = None if self.head is None else self.head.last
        last = None if head is None else head.member
        reached = None if last is None else last.link.sequence
        beyond, differs = [], False
        for checkpoint in self.checkpoints:
            sequence = checkpoint.member.link.sequence
            if reached is None or sequence is None or sequence > reached:
                beyond += [] if self._may_have_expired(checkpoint.member, last) else [checkpoint]
            elif not differs and self._has(sequence):
                self._fault(checkpoint, Code.CHAIN_CHECKPOINT_DIFFERS())
                differs = True
        if beyond:
            link = beyond[-1].member.link
            lost = f"the record with the hash {link.previous}"
            if link.chain is not None and link.sequence is not None:
                start = self.kinds[link.kind].first if reached is None else reached + 1
                lost = f"{_span(start, link.sequence)} of the chain {link.chain}"
            detail = f"The store lacks {lost}, which a checkpoint proves to have existed."
            blamed = beyond[-1] if head is None or not beyond[-1].member.rank else head
            self._fault(blamed, Code.CHAIN_TRUNCATED(detail))
            return "truncated"
        if head is not None and closes(head.member):
            self._answer(head, _CLOSED)
            return head.member.link.end or ""
        if head is not None:
            self._fault(head, _OPEN)
            # What anyone could have appended does not hide where the signed records stop.
            if not head.member.rank and (signed := [s for s in self.genuine if s.weight]):
                self._answer(max(signed, key=_reach).last, _OPEN)
        return "open"

    def _row(self, ending: str) -> ChainRow | None:
        if not self.genuine and not self.faults:
            return None
        where, worst = max(self.faults, key=lambda f: SEVERITY[f[1].result], default=(None, None))
        first = self.genuine[0].first.member if self.genuine else None
        head = None if self.head is None else self.head.last.member
        link = (first or self.faults[0][0]).link
        length = sum(stretch.length for stretch in self.genuine)
        if self.kinds[link.kind].optional and length == 1 and link.previous is None:
            return None
        at = (
            ""
            if where is None or where.link.sequence is None
            else f"At sequence {where.link.sequence}: "
        )
        return ChainRow(
            link.kind,
            self.issuer,
            self.declared,
            link.chain,
            length,
            first.link.sequence if first else None,
            head.link.sequence if head else None,
            first.signed_at if first else None,
            head.signed_at if head else None,
            next(iter(head.link.hashes.values()), None) if head else None,
            head.id if head else None,
            ending,
            "pass" if worst is None else worst.result,
            sum(finding.result == "fail" for _, finding in self.faults),
            None if worst is None else worst.code,
            None if worst is None else at + worst.detail,
            where.id if where else None,
        )


def _reach(stretch: Stretch) -> tuple[int, ...]:
    member = stretch.last.member
    numbered = member.link.chain is not None and member.link.sequence is not None
    return (member.link.sequence or 0) if numbered else stretch.depth, stretch.weight, member.node


def _span(start: int | None, end: int) -> str:
    return f"sequence {end}" if start in (end, None) else f"sequences {start} to {end}"
