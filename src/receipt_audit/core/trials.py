"""Try the policy's keys on the signatures that the formats have sealed."""

from collections.abc import Iterable
from functools import lru_cache

from msgspec.structs import replace

from receipt_audit.core.facts import Case, Fact, Seal, Signature
from receipt_audit.crypto.signatures import verifier
from receipt_audit.trust.policy import Policy


class _Trial:
    """The keys that one signature may mean. Its outcome does not depend on their order.

    A signature that names no key may mean thousands. The next record is most likely under the key
    of the last, or after a rotation under a neighbour of that key, so those are tried first.
    """

    def __init__(self, policy: Policy, kind: str | None, signature: Signature) -> None:
        keys = policy.keys_to_try(kind, signature)
        self._attempts = [
            (
                verifier(key.algorithm, key.material),
                replace(signature, tried=(key.fingerprint,), verified_by=key.fingerprint),
            )
            for key in keys
        ]
        self._unverified = replace(signature, tried=tuple(key.fingerprint for key in keys))
        #: Replaced, and never changed in place, as several threads may be going through it.
        self._order = tuple(range(len(keys)))

    def outcome(self, seal: Seal) -> Signature:
        (value, message), order = seal, self._order
        for number in order:
            verify, verified = self._attempts[number]
            if isinstance(message, bytes):
                if not verify(value, message):
                    continue
            elif form := next((name for name, text in message.items() if verify(value, text)), ""):
                verified = replace(verified, form=form)
            else:
                continue
            if number != order[0]:
                near = (number, (number + 1) % len(order), (number - 1) % len(order))
                self._order = tuple(dict.fromkeys(near + order))
            return verified
        return self._unverified


_trial = lru_cache(maxsize=1024)(_Trial)


def check_signatures(facts: Iterable[Fact], policy: Policy) -> None:
    """Settle each fact that has seals."""
    known: dict[Case, tuple[list[_Trial], dict[tuple[Signature, ...], Case]]] = {}
    for fact in facts:
        if not fact.seals:
            continue
        case = fact.case
        if (own := known.get(case)) is None:
            sealed = (signature for signature in case.signatures if signature.sealed)
            own = known[case] = [_trial(policy, case.kind, signature) for signature in sealed], {}
        trials, outcomes = own
        checked = tuple(map(_Trial.outcome, trials, fact.seals))
        if (outcome := outcomes.get(checked)) is None:
            results = iter(checked)
            signatures = tuple(next(results) if s.sealed else s for s in case.signatures)
            outcome = outcomes[checked] = replace(case, signatures=signatures)
        fact.settle(outcome)
