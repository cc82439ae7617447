"""Stage 2: apply the trust policy to facts. It reads no archive, so a new policy is cheap."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import msgspec
import orjson

from receipt_audit.core import instants
from receipt_audit.core.clock import Clock
from receipt_audit.core.facts import Adoption, Case, Signature
from receipt_audit.core.instants import Moment
from receipt_audit.schemas import codes
from receipt_audit.schemas.codes import Code
from receipt_audit.schemas.findings import INTEGRITY_OF, Finding, Findings, Integrity, roll_up
from receipt_audit.trust.key_status import key_status
from receipt_audit.trust.keys import Key
from receipt_audit.trust.policy import Policy

SignatureState = Literal["verified", "forged", "undecided"]

#: Starts the `rule` of a signature that verified over one of several candidate messages.
FORM = "candidate form: "

#: The fixed order of the verifier contract.
_ORDER = (
    "parse",
    "schema",
    "key",
    "key_status",
    "canonical",
    "signature",
    "digest",
    "merkle_path",
    "proof",
)
_USUAL_ANCHOR_HOURS = 24


class Times(NamedTuple):
    """When a receipt says that it was signed, and when others saw it."""

    claimed: Moment | None
    #: The first of our runs that saw it with a signature that verifies, and the run before that.
    first_seen: Moment | None = None
    absent: Moment | None = None
    anchored: Moment | None = None


class Judgement(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    findings: Findings
    integrity: Integrity
    issuer: str | None = None
    key_id: str | None = None
    time_source: str | None = None
    native_verdict: str | None = None


def review(case: Case, identifier: str | None, body: bytes | None, policy: Policy) -> Findings:
    """Run the profile's checks that depend on values of the single receipt."""
    check = policy.reviews.get(case.kind)
    if body is None or check is None or is_stale(case):
        return ()
    return check.run(case, identifier, orjson.loads(body), policy)


def judge(case: Case, found: Findings, times: Times, policy: Policy, clock: Clock) -> Judgement:
    """Decide integrity. `found` has the findings of the review and of the anchor's witnesses."""
    findings = [*case.findings, *found]
    profile = policy.formats.profiles.get(case.kind)
    if profile is None:
        return Judgement(tuple(findings), _integrity(findings))
    keys = [signing_key(case.kind, signature, policy) for signature in case.signatures]
    for signature, signer in zip(case.signatures, keys, strict=True):
        findings += _signature(case.kind, signature, signer, policy)
        if signer is not None:
            findings += _trust(case, signature, signer, times, policy, clock)
    key = keys[0] if keys else None
    if profile.prove is not None:
        findings += profile.prove(tuple(findings), times.anchored is not None)
    if times.claimed is not None and times.claimed > clock.now + profile.future[0]:
        findings.append(profile.future[1])
    findings += _pending(case, key, found, times, policy, clock)
    findings.sort(key=lambda f: _ORDER.index(f.check) if f.check in _ORDER else len(_ORDER))
    seen = {finding.code for finding in findings}
    integrity = _integrity(findings)
    if profile.evidence and not profile.signed and not case.signatures:
        integrity = "valid" if all(f.result == "pass" for f in findings) else integrity
    elif integrity == "valid" and not _proved(case, findings):
        raise AssertionError(f"{case.kind} would be valid with nothing proved: {findings}")
    time_source = None if times.claimed is None else profile.time_source
    native = None if is_stale(case) else profile.native_verdict
    return Judgement(
        tuple(findings),
        integrity,
        key.issuer if key else None,
        key.id if key else case.signatures[0].key_id if keys else None,
        "witnessed" if Code.WITNESSED_BEFORE_COMPROMISE.name in seen else time_source,
        native(tuple(findings), key, times.claimed) if native else None,
    )


def signing_key(kind: str | None, signature: Signature, policy: Policy) -> Key | None:
    """Return the key that verified or else, where the signature names just one, that key."""
    keys = _keys_for(kind, signature, policy)
    if (key := next((k for k in keys if k.fingerprint == signature.verified_by), None)) is not None:
        return key
    named = [key for key in keys if key.is_named_by(signature)]
    return named[0] if len(named) == 1 else None


def verifying_key(case: Case, policy: Policy) -> str | None:
    """Return the fingerprint of the issuer's key, if every signature verifies under a trusted key."""
    verified = signature_state(case, policy) == "verified"
    return case.signatures[0].verified_by if verified else None


def signature_state(case: Case, policy: Policy) -> SignatureState:
    """Say what the facts show under this policy's keys, whatever the keys' history."""
    checked = [s for s in case.signatures if s.sealed or s.fingerprint]
    if (not checked or checked != list(case.signatures)) and _integrity(
        list(case.findings)
    ) == "invalid":
        return "forged"
    states = {_state(case.kind, signature, policy) for signature in case.signatures}
    return "forged" if "forged" in states else "verified" if states == {"verified"} else "undecided"


def wants_new_key(case: Case, policy: Policy) -> bool:
    """Tell whether the policy has a key that could decide the case and was never tried."""
    return any(_untried(case.kind, signature, policy) for signature in case.signatures)


def stale(case: Case) -> Case:
    """Withdraw facts that this verifier, with these settings, did not establish."""
    return Case(case.kind, (Code.FACTS_STALE(),), limits=case.limits)


def is_stale(case: Case) -> bool:
    return bool(case.findings) and case.findings[0].code == Code.FACTS_STALE.name


def _keys_for(kind: str | None, signature: Signature, policy: Policy) -> list[Key]:
    if (adoption := signature.adoption) is None:
        return policy.keys_for(kind, signature)
    root = signing_key(kind, adoption.root, policy)
    return [] if root is None else [_adopted(root, signature, adoption, policy)]


def _keys_to_try(kind: str | None, signature: Signature, policy: Policy) -> list[Key]:
    if signature.adoption is None:
        return policy.keys_to_try(kind, signature)
    return _keys_for(kind, signature, policy)


def adopted_id(algorithm: str, fingerprint: str) -> str:
    return f"{algorithm.lower()}-{fingerprint[:16]}"


def _adopted(root: Key, signature: Signature, adoption: Adoption, policy: Policy) -> Key:
    """An adopted key outlives the retirement of those that vouched for it, and not their theft."""
    own, algorithm = signature.verified_by or "", signature.algorithm or ""
    line = [key for key in policy.keys.values() if key.fingerprint in (*adoption.vouchers, own)]
    stolen = min((k.compromised_at for k in line if k.compromised_at is not None), default=None)
    by_thief = stolen is not None and adoption.since is not None and adoption.since >= stolen
    detail = (
        "The chain was handed over to the key after the compromise of a key that vouches for it."
    )
    return msgspec.structs.replace(
        root,
        id=adopted_id(algorithm, own),
        algorithm=algorithm,
        material=b"",
        fingerprint=own,
        objections=(Code.KEY_COMPROMISED(detail),) if by_thief else (),
        windows=tuple(w for key in line if key.fingerprint == own for w in key.windows),
        revocations=tuple(dict.fromkeys(r for key in line for r in key.revocations)),
        inactive=False,
        compromised_at=stolen,
    )


def _state(kind: str | None, signature: Signature, policy: Policy) -> SignatureState:
    keys = _keys_to_try(kind, signature, policy)
    if any(key.fingerprint == signature.verified_by for key in keys):
        return "verified"
    named = any(key.is_named_by(signature) for key in keys) and not signature.guessed
    return "forged" if named and not _untried(kind, signature, policy) else "undecided"


def _untried(kind: str | None, signature: Signature, policy: Policy) -> bool:
    keys = _keys_to_try(kind, signature, policy)
    if signature.verified_by is not None and (
        any(key.fingerprint == signature.verified_by for key in keys)
        or not any(key.is_named_by(signature) for key in keys)
    ):
        return False
    return any(key.fingerprint not in signature.tried for key in keys)


def _integrity(findings: list[Finding]) -> Integrity:
    return INTEGRITY_OF[roll_up(finding for finding in findings if finding.claim == "integrity")]


def _proved(case: Case, findings: list[Finding]) -> bool:
    if case.signatures:
        return sum(f.code == Code.SIGNATURE_VALID.name for f in findings) >= len(case.signatures)
    return any(finding.check == codes.PROOF.name for finding in findings)


def _signature(
    kind: str | None, signature: Signature, key: Key | None, policy: Policy
) -> Iterator[Finding]:
    family, state = policy.formats.owner[kind].name, _state(kind, signature, policy)
    known = _keys_for(kind, signature, policy)
    if signature.fingerprint in signature.tried and signature.verified_by is None:
        yield Code.SIGNATURE_INVALID("The key that it carries does not verify it.")
    elif not known and (name := signature.key_id or signature.fingerprint) is not None:
        yield Code.KEY_UNKNOWN(f"No {family} key file has the key {name}.")
    elif not signature.sealed and signature.fingerprint is None:
        return
    elif _untried(kind, signature, policy):
        yield Code.SIGNATURE_NOT_CHECKED()
    elif state != "undecided":
        code = Code.SIGNATURE_VALID if state == "verified" else Code.SIGNATURE_INVALID
        form = signature.form and f"{FORM}{signature.form}"
        yield code(rule=form or f"{signature.algorithm} over the canonical form")
    elif key is not None:
        return  # The key is unusable or of another algorithm, which `_trust` reports.
    elif not known:
        yield Code.KEY_UNKNOWN(f"The policy has no {family} key file.")
    elif signature.guessed:
        yield Code.SIGNATURE_UNMATCHED(
            "No candidate form of it verifies under a key of the issuer."
        )
    elif all(policy.issuers[k.issuer].keys_complete for k in known):
        yield Code.SIGNATURE_INVALID("No key of the issuer verifies it.", rule="keys_complete")
    else:
        yield Code.SIGNATURE_UNMATCHED()


def _trust(
    case: Case, signature: Signature, key: Key, times: Times, policy: Policy, clock: Clock
) -> Iterator[Finding]:
    issuer, profile = policy.issuers[key.issuer], policy.formats.profiles[case.kind]
    problems = list(key.objections)
    if signature.algorithm != key.algorithm and not key.unusable:
        problems.append(
            Code.KEY_ALGORITHM_MISMATCH(f"The key is {key.algorithm}, not {signature.algorithm}.")
        )
    if issuer.algorithms is not None and key.algorithm not in issuer.algorithms:
        problems.append(
            Code.ALGORITHM_NOT_ALLOWED(f"{key.algorithm} is not allowed.", rule="algorithms")
        )
    if problems:
        yield from problems
    elif signature.adoption is not None:
        yield Code.KEY_ADOPTED(
            f"A key of the issuer {key.issuer} handed this chain over to the key."
        )
    else:
        yield Code.KEY_TRUSTED(f"The key belongs to the issuer {key.issuer}.")
    for pointer in case.critical:
        if pointer in issuer.critical_fields:
            yield Code.CRITICAL_FIELD_UNSUPPORTED(field=pointer, rule="critical_fields")
    if profile.authorises is not None:
        yield from profile.authorises(case, key, policy)
    if times.claimed is None and not profile.signed:  # Its kind has no time to hold against them.
        key = msgspec.structs.replace(key, windows=())
    witnessed = [time for time in (times.first_seen, times.anchored) if time is not None]
    yield from key_status(key, issuer.on_compromise, times.claimed, witnessed, clock.now)
    if key.retired_at is not None and _arrived_late(key.retired_at, times):
        yield Code.LATE_ARRIVAL()


def _arrived_late(retired_at: int, times: Times) -> bool:
    """Late means that a run after the retirement did not have it yet."""
    if times.absent is None or times.claimed is None:
        return False
    dated = times.anchored is not None and times.anchored < retired_at
    return times.claimed < retired_at and times.absent >= retired_at and not dated


def _pending(
    case: Case, key: Key | None, found: Findings, times: Times, policy: Policy, clock: Clock
) -> Iterator[Finding]:
    decided = any(f.check == codes.ANCHOR.name and f.result != "unknown" for f in found)
    if decided or case.anchoring is None or not case.anchoring.pending or times.claimed is None:
        return
    hours = policy.settings(key).anchor_deadline() if key else None
    if times.claimed < clock.settled - (hours or _USUAL_ANCHOR_HOURS) * instants.HOUR:
        overdue = Code.ANCHOR_OVERDUE(rule="anchor_within_hours")
        yield overdue if hours else Code.ANCHOR_LONG_PENDING()
