"""Stage 4: roll a judgement and the findings of the match up into one verdict per claim."""

from collections.abc import Iterable

import msgspec

from receipt_audit.core.judge import Judgement
from receipt_audit.core.match import STANDING_KINDS
from receipt_audit.core.profiles import PROFILES, is_evidence
from receipt_audit.core.profiles.profile import Profile
from receipt_audit.schemas import codes
from receipt_audit.schemas.codes import Check, Code
from receipt_audit.schemas.findings import (
    EVIDENCE_CLAIMS,
    SEVERITY,
    Finding,
    Findings,
    Integrity,
    Result,
    roll_up,
)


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
    unresolved_evidence: tuple[str, ...] = ()
    limits: tuple[str, ...] = ()
    verdict: str | None = None
    #: Evidence only: `matched`, `unmatched` or `unusable`.
    status: str | None = None


def conclude(judgement: Judgement, answers: Iterable[Findings]) -> Verdict:
    """`answers` has an entry for each topic of the match that had something to say."""
    answers = list(answers)
    findings = list(
        dict.fromkeys((*judgement.findings, *(f for answer in answers for f in answer)))
    )
    case, integrity = judgement.case, judgement.integrity
    if is_evidence(case.kind):
        return _conclude_evidence(judgement, findings, matched=bool(answers))
    profile = PROFILES.get(case.kind)
    if profile is None:
        return Verdict(None, integrity, _reason(findings), tuple(findings))
    native = _with_leaves(judgement.native_verdict, findings)
    checked = {finding.check for finding in findings}
    findings += [
        _missing(c, need, integrity) for c, need in profile.awaits.items() if c.name not in checked
    ]
    if integrity == "invalid" or (integrity == "unknown" and profile.family is not None):
        findings = list(dict.fromkeys(map(_withheld, findings)))
    claims = {check.claim for check in profile.awaits}
    binding, authority, anchor, outcome = (
        roll_up(f for f in findings if f.claim == claim) if claim in claims else None
        for claim in EVIDENCE_CLAIMS
    )
    return Verdict(
        case.kind,
        integrity,
        _reason(findings),
        tuple(findings),
        judgement.issuer,
        case.signer,
        judgement.key_id,
        case.algorithm,
        judgement.time_source,
        native,
        binding,
        authority,
        anchor,
        outcome,
        _unresolved(profile, findings),
        case.limits,
        case.verdict if integrity == "valid" else None,
    )


def _conclude_evidence(judgement: Judgement, findings: list[Finding], *, matched: bool) -> Verdict:
    usable = judgement.integrity == "valid"
    # A mandate or a state claim stands before any action, so having no receipt is normal for it.
    if usable and not matched and judgement.case.kind not in STANDING_KINDS:
        findings.append(Code.EVIDENCE_ORPHANED())
    problems = tuple(finding for finding in findings if finding.result != "pass")
    worst = max(problems, key=lambda finding: SEVERITY[finding.result], default=None)
    return Verdict(
        judgement.case.kind,
        judgement.integrity,
        None if worst is None else worst.code,
        problems,
        judgement.issuer,
        key_id=judgement.key_id,
        status="unusable" if not usable else "matched" if matched else "unmatched",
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
    if check is codes.GOVERNANCE:
        return Code.NOTHING_TO_COMPARE(
            "Stratalize publishes no way to check a GSR's governance.", check=check
        )
    return Code.EVIDENCE_MISSING(f"Not supplied: {need}.", check=check)


def _withheld(finding: Finding) -> Finding:
    if finding.result != "pass" or finding.claim not in EVIDENCE_CLAIMS:
        return finding
    return Code.INTEGRITY_NOT_VALID(check=Check(finding.claim, finding.check, finding.rule))


def _unresolved(profile: Profile, findings: list[Finding]) -> tuple[str, ...]:
    open_checks = {finding.check for finding in findings if finding.result == "unknown"}
    needs = (need for check, need in profile.awaits.items() if check.name in open_checks)
    return (*needs, *profile.unresolvable)


def _with_leaves(native: str | None, findings: list[Finding]) -> str | None:
    """Stratalize's last word on an ACR depends on the leaves, where any were supplied."""
    roots = [f for f in findings if f.check in (codes.STEP_ROOT.name, codes.SCOPE_ROOT.name)]
    if native != "verified" or not roots:
        return native
    return {"pass": native, "fail": "merkle_invalid", "unknown": None}[roll_up(roots)]
