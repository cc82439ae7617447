"""Keys that a chain adopts. It comes before judgement, since an adopted key decides signatures.

A handover counts if a trusted key signed it while in force. The incoming key then counts for the
rest of that chain alone: by id and sequence where the chain has them, and else by descent.

Runs remember the handovers that counted, since a key outlasts the record that named it. What they
keep is a fact, and is judged by each night's policy like the rest.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from hashlib import blake2b
from itertools import chain
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from receipt_audit.core.clock import Clock
from receipt_audit.core.facts import Adoption, Case, Fact, Handover, Link, Signature
from receipt_audit.core.judge import Times, judge, verifying_key
from receipt_audit.crypto.signatures import ED25519, is_weak_ed25519, verifier
from receipt_audit.schemas import codes
from receipt_audit.schemas.codes import Code
from receipt_audit.trust.keys import fingerprint
from receipt_audit.trust.policy import Policy

#: Any other finding on the outgoing key's status is inherited by the incoming key.
_OUT_OF_SERVICE = {
    code.name for code in (Code.KEY_NOT_YET_EFFECTIVE, Code.KEY_RETIRED, Code.KEY_TIME_MISSING)
}
_ANY = "any hash"


#: Given some keys, returns the digest and key of each record that an earlier run adopted one for.
Verified = Callable[[set[str]], set[tuple[str | None, str | None]]]


class Remembered(msgspec.Struct, frozen=True):
    """What the bytes of a handover proved, when a run had them."""

    case: Case
    signed_sha256: str | None
    signed_at: int | None
    link: Link
    #: Its signer was an adopted key in its turn, and no key of the policy.
    adopted: bool = False

    def __post_init__(self) -> None:
        if not self.case.signatures:  # A package may say anything.
            raise ValueError("a handover has no signature")

    @property
    def fact(self) -> Fact:
        return Fact(self.case, None, self.signed_sha256, self.signed_at, links=(self.link,))

    @property
    def name(self) -> tuple[str | None, str | None]:
        return self.signed_sha256, self.case.signatures[0].verified_by


class _Grant(NamedTuple):
    """A key for the members of one chain that come after a sequence number."""

    after: int
    declared_issuer: str | None
    handover: Handover
    adoption: Adoption


def is_sound(handover: Handover, signer: str | None) -> bool:
    """Tell whether the outgoing key signed it, and nobody but a key's holder can sign after it."""
    try:
        verifier(handover.algorithm, handover.material)
    except (KeyError, ValueError):
        return False
    weak = handover.algorithm == ED25519 and is_weak_ed25519(handover.material)
    return handover.outgoing == signer and not weak


def awaits_key(case: Case, policy: Policy) -> bool:
    """Tell whether an adopted key could decide a chained record of this case."""
    return bool(case.signatures) and verifying_key(case, policy) is None


def hands_over(links: Iterable[Link]) -> bool:
    return any(link.handover is not None and not link.unsigned for link in links)


class AdoptedKeys:
    """What the handovers of some whole chains come to.

    `waiting` has their records that await a key. It is read at most once, and only where a chain
    with no id is handed over. An `excerpt` lacks the records that show descent, so there an
    endorsed key counts for all that it signed.
    """

    def __init__(
        self,
        handovers: list[Fact],
        waiting: Iterable[Fact],
        policy: Policy,
        clock: Clock,
        *,
        excerpt: bool = False,
        remembered: Sequence[Remembered] = (),
        verified: Verified = lambda _: set(),
    ) -> None:
        self._policy, self._clock, self._excerpt = policy, clock, excerpt
        self._grants: dict[tuple[str, str], list[_Grant]] = defaultdict(list)
        #: By `_step`: whoever names that hash and signs with that key has adopted it.
        self._descent: dict[bytes, Adoption] = {}
        #: The fingerprints of the adopted keys.
        self.fingerprints: set[str] = set()
        #: One that does not count tonight stays, as the key that signed it may be trusted again.
        self.remembered = {entry.name: entry for entry in remembered}
        earlier = [entry.fact for entry in remembered if entry.case.kind in policy.formats.owner]
        pending = [(f, k) for f in (*handovers, *earlier) for k in f.links if hands_over([k])]
        pending.sort(key=_order)
        incoming = {
            fingerprint(link.handover.material)
            for _, link in pending
            if link.handover is not None and link.chain is None
        }
        #: Each step by which a member of an incoming key arrives, with those that lead on from it.
        self._onward: dict[bytes, tuple[bytes, ...]] = {}
        #: By kind and key, the steps whose descent an earlier run saw. Its start may have expired.
        self._shown: dict[tuple[str, str], list[bytes]] = defaultdict(list)
        if incoming:
            self._trace(chain(earlier, waiting), incoming, verified)
        # An adopted key may hand over in its turn.
        while len(left := [entry for entry in pending if not self._take(*entry)]) < len(pending):
            pending = left

    def case_of(self, fact: Fact) -> Case:
        """Return the fact's case, with its first signature verified if an adopted key does so."""
        case = fact.case
        if not (self._grants or self._descent) or not awaits_key(case, self._policy):
            return case
        for link in fact.links:
            by = self._by_descent if link.chain is None else self._by_sequence
            if (signature := by(fact, link)) is not None:
                return replace(case, signatures=(signature, *case.signatures[1:]))
        return case

    def _trace(self, waiting: Iterable[Fact], incoming: set[str], verified: Verified) -> None:
        known = None
        for fact in waiting:
            if (signer := fact.case.signatures[0].verified_by) is None or signer not in incoming:
                continue
            if known is None:
                known = verified(incoming) | {n for n, e in self.remembered.items() if e.adopted}
            for link in fact.links:
                step = _step(link.kind, link.previous, signer)
                after = (_step(link.kind, name, signer) for name in link.hashes.values())
                self._onward[step] = (*self._onward.get(step, ()), *after)
                if (fact.signed_sha256, signer) in known:
                    self._shown[link.kind, signer].append(step)

    def _by_descent(self, fact: Fact, link: Link) -> Signature | None:
        signature = fact.case.signatures[0]
        name = _ANY if self._excerpt else link.previous
        adoption = self._descent.get(_step(link.kind, name, signature.verified_by))
        return None if adoption is None else replace(signature, adoption=adoption)

    def _by_sequence(self, fact: Fact, link: Link) -> Signature | None:
        signature = fact.case.signatures[0]
        if link.chain is None or link.sequence is None:
            return None
        # The incoming key makes the checkpoint of the very member that named it.
        place = link.sequence + link.checkpoint
        for grant in reversed(self._grants.get((link.kind, link.chain), ())):
            if grant.after >= place or fact.case.declared_issuer not in (
                grant.declared_issuer,
                None,
            ):
                continue
            if _signed_by(fact, grant.handover):
                key = fingerprint(grant.handover.material)
                return replace(signature, tried=(key,), verified_by=key, adoption=grant.adoption)
        return None

    def _take(self, fact: Fact, link: Link) -> bool:
        """Adopt the key that a record hands over to. False if nothing trusted vouches for it."""
        case, handover = self.case_of(fact), link.handover
        signer = verifying_key(case, self._policy)
        if handover is None or signer is None or not is_sound(handover, signer):
            return False
        for finding in judge(case, (), Times(fact.signed_at), self._policy, self._clock).findings:
            inherited = (
                finding.check == codes.KEY_STATUS.name and finding.code not in _OUT_OF_SERVICE
            )
            if finding.claim == "integrity" and finding.result != "pass" and not inherited:
                return False
        signature = case.signatures[0]
        earlier = signature.adoption or Adoption(signature, (), None)
        since = max((t for t in (earlier.since, fact.signed_at) if t is not None), default=None)
        adoption = Adoption(earlier.root, (*earlier.vouchers, signer), since)
        self.fingerprints.add(key := fingerprint(handover.material))
        proved = replace(case, signatures=(replace(signature, adoption=None), *case.signatures[1:]))
        entry = Remembered(
            proved, fact.signed_sha256, fact.signed_at, link, signature.adoption is not None
        )
        if entry.adopted or entry.name not in self.remembered:
            self.remembered[entry.name] = entry
        if link.chain is not None and link.sequence is not None:
            grant = _Grant(link.sequence, case.declared_issuer, handover, adoption)
            self._grants[link.kind, link.chain].append(grant)
        elif link.chain is None:
            hashes = [link.previous] if link.checkpoint else link.hashes.values()
            steps = [_step(link.kind, name, key) for name in ([_ANY] if self._excerpt else hashes)]
            steps += self._shown.pop((link.kind, key), ())
            while steps:
                self._descent.setdefault(step := steps.pop(), adoption)
                steps += self._onward.pop(step, ())
        return True


def adopt(
    facts: list[Fact],
    policy: Policy,
    clock: Clock,
    remembered: Sequence[Remembered],
    *,
    excerpt: bool,
) -> list[Fact]:
    """Return the facts, with another case for those that an adopted key verifies."""
    if not (handovers := [fact for fact in facts if hands_over(fact.links)]) and not remembered:
        return facts
    waiting = (fact for fact in facts if fact.links and awaits_key(fact.case, policy))
    keys = AdoptedKeys(handovers, waiting, policy, clock, excerpt=excerpt, remembered=remembered)
    return [replace(fact, case=keys.case_of(fact)) if fact.links else fact for fact in facts]


def _order(entry: tuple[Fact, Link]) -> tuple[int, str]:
    fact, link = entry
    return (fact.signed_at if link.chain is None else link.sequence) or 0, fact.signed_sha256 or ""


def _signed_by(fact: Fact, handover: Handover) -> bool:
    signature = fact.case.signatures[0]
    if signature.verified_by is not None:
        return signature.verified_by == fingerprint(handover.material)
    if not signature.sealed or not fact.seals or signature.algorithm != handover.algorithm:
        return False
    value, message = fact.seals[0]
    verify = verifier(handover.algorithm, handover.material)
    return isinstance(message, bytes) and verify(value, message)


def _step(kind: str, name: str | None, signer: str | None) -> bytes:
    return blake2b(f"{kind} {name} {signer}".encode(), digest_size=15).digest()
