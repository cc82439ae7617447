"""Stage 4: roll a judgement and the findings of the match up into one verdict per claim."""

from collections.abc import Iterable

import msgspec

from receipt_audit.core.facts import Case
from receipt_audit.core.format import Profile
from receipt_audit.core.joins import CONFIRMED
from receipt_audit.core.judge import FORM, Judgement, verifying_key
from receipt_audit.schemas import codes
from receipt_audit.schemas.codes import Check, Code, check_of
from receipt_audit.schemas.findings import (
    EVIDENCE_CLAIMS,
    SEVERITY,
    Finding,
    Findings,
    Integrity,
    Result,
    roll_up,
)
from receipt_audit.trust.policy import Policy


class Verdict(msgspec.Struct, frozen=True):
    """All that is concluded about one object, less the values that are particular to it."""

    profile: str | None
    integrity: Integrity
    #: The code that decided the integrity.
    reason: str | None
    findings: Findings
    issuer: str | None = None
    declared_issuer: str | None = None
    key_id: str | None = None
    algorithm: str | None = None
    time_source: str | None = None
    native_verdict: str | None = None
    binding: Result | None = None
    authority: Result | None = None
    anchor: Result | None = None
    outcome: Result | None = None
    chain: Result | None = None
    unresolved_evidence: tuple[str, ...] = ()
    limits: tuple[str, ...] = ()
    verdict: str | None = None
    #: Evidence only: `matched`, `unmatched` or `unusable`.
    status: str | None = None
    #: A trusted key or a valid receipt vouches for it, so it is no forgery and its loss matters.
    verified: bool = False


def conclude(
    policy: Policy, case: Case, judgement: Judgement, answers: Iterable[Findings]
) -> Verdict:
    """`answers` has an entry for each join that had something to say."""
    answers, integrity = list(answers), judgement.integrity
    findings = list(
        dict.fromkeys((*judgement.findings, *(f for answer in answers for f in answer)))
    )
    profile = policy.formats.profiles.get(case.kind)
    if profile is None:
        return Verdict(None, integrity, _reason(findings), tuple(findings))
    if profile.amend is not None:
        findings = profile.amend(findings)
    verified = _verified(profile, case, findings, policy)
    if profile.evidence:
        return _conclude_evidence(profile, judgement, findings, bool(answers), verified)
    native = judgement.native_verdict
    if profile.native_with_evidence is not None:
        native = profile.native_with_evidence(native, findings)
    checked = {*(finding.check for finding in findings), *case.uncommitted}
    findings += [
        _missing(c, need, integrity) for c, need in profile.awaits.items() if c.name not in checked
    ]
    if integrity == "invalid" or (integrity == "unknown" and profile.signed):
        findings = list(dict.fromkeys(map(_withheld, findings)))
    results = (
        roll_up(own) if (own := [f for f in findings if f.claim == claim]) else None
        for claim in EVIDENCE_CLAIMS
    )
    binding, authority, anchor, outcome, chain = results
    return Verdict(
        case.kind,
        integrity,
        _reason(findings),
        tuple(findings),
        judgement.issuer,
        case.declared_issuer,
        judgement.key_id,
        case.signatures[0].algorithm if case.signatures else None,
        judgement.time_source,
        native,
        binding,
        authority,
        anchor,
        outcome,
        chain,
        _unresolved(profile, findings),
        case.limits,
        case.verdict if integrity == "valid" else None,
        verified=verified,
    )


def _verified(profile: Profile, case: Case, findings: list[Finding], policy: Policy) -> bool:
    if verifying_key(case, policy) is not None or CONFIRMED[0] in findings:
        return True
    if profile.signed or profile.evidence:
        return False
    # A receipt with no signature: its own checks pass, and nothing but a witness speaks against it.
    results = {finding.result for finding in findings if finding.claim != codes.ANCHOR.claim}
    return "pass" in results and "fail" not in results


def _conclude_evidence(
    profile: Profile, judgement: Judgement, findings: list[Finding], matched: bool, verified: bool
) -> Verdict:
    usable = judgement.integrity == "valid"
    if usable and not matched and not profile.standing:
        findings.append(Code.EVIDENCE_ORPHANED())
    problems = [finding for finding in findings if finding.result != "pass"]
    notes = [
        f
        for f in findings
        if f.rule.startswith(FORM)
        or f.code == Code.CHAIN_HANDED_OVER.name
        or (f.result == "pass" and codes.is_remembered(f))
    ]
    worst = max(problems, key=lambda finding: SEVERITY[finding.result], default=None)
    return Verdict(
        profile.name,
        judgement.integrity,
        None if worst is None else worst.code,
        (*notes, *problems),
        judgement.issuer,
        key_id=judgement.key_id,
        status="unusable" if not usable else "matched" if matched else "unmatched",
        verified=verified,
    )


def deciding(findings: Iterable[Finding], foremost: Check = codes.SIGNATURE) -> Finding | None:
    """Return the first of the worst integrity findings. A signature leads: it names tampering."""
    leading = (foremost.name, codes.PROOF.name)
    own = (finding for finding in findings if finding.claim == "integrity")
    return max(own, key=lambda f: (SEVERITY[f.result], f.check in leading), default=None)


def _reason(findings: list[Finding]) -> str | None:
    return None if (finding := deciding(findings)) is None else finding.code


def _missing(check: Check, need: str, integrity: Integrity) -> Finding:
    if integrity == "invalid":
        return Code.INTEGRITY_NOT_VALID(
            "The receipt is invalid, so no evidence can support it.", check=check
        )
    return Code.EVIDENCE_MISSING(f"Not supplied: {need}.", check=check)


def _withheld(finding: Finding) -> Finding:
    if finding.result != "pass" or finding.claim not in EVIDENCE_CLAIMS:
        return finding
    return Code.INTEGRITY_NOT_VALID(check=check_of(finding))


def _unresolved(profile: Profile, findings: list[Finding]) -> tuple[str, ...]:
    open_checks = {finding.check for finding in findings if finding.result == "unknown"}
    needs = (need for check, need in profile.awaits.items() if check.name in open_checks)
    return (*needs, *profile.unresolvable)
