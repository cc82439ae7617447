"""Was a key in force at a receipt's time? `docs/keys.md` has these rules as a table."""

from collections.abc import Iterator, Sequence

from receipt_audit.core.instants import Moment, show
from receipt_audit.schemas.codes import Code
from receipt_audit.schemas.findings import Finding, Findings
from receipt_audit.trust.keys import Key, Revocation, Window


def key_status(
    key: Key, rule: str, claimed: Moment | None, witnessed: Sequence[Moment], now: int
) -> Findings:
    """Judge the claimed time. `rule` is the issuer's `on_compromise`."""
    findings = [finding for window in key.windows for finding in outside(window, claimed)]
    for revocation in key.revocations:
        if revocation.at <= now or not revocation.scheduled:
            findings += _revoked(key, revocation, rule, claimed)
    if key.compromised_at is not None:
        findings.append(_compromised(key.compromised_at, rule, claimed, witnessed))
    elif (revoked := key.revoked_undated) is not None:
        rejected = revoked.result != "fail" and rule == "reject-all"
        findings.append(Code.COMPROMISED_KEY_REJECTED(rule=rule) if rejected else revoked)
    elif key.inactive and key.retired_at is None:
        findings.append(Code.KEY_INACTIVE_UNDATED())
    if findings:
        return tuple(dict.fromkeys(findings))
    rules = dict.fromkeys(window.rule for window in key.windows)
    return (Code.KEY_IN_FORCE(rule="; ".join(rules) or "no bounds declared"),)


def outside(window: Window, claimed: Moment | None) -> Iterator[Finding]:
    """Yield a finding unless the time is inside the window."""
    subject = window.issuer or "The key"
    if claimed is None:
        if window.start is not None or window.end is not None:
            yield Code.KEY_TIME_MISSING(rule=window.rule)
    elif window.start is not None and claimed < window.start - window.skew:
        code = Code.ISSUER_REVOKED if window.issuer else Code.KEY_NOT_YET_EFFECTIVE
        yield code(f"{subject} took effect only at {show(window.start)}.", rule=window.rule)
    elif window.end is not None and claimed >= window.end + window.skew:
        code = Code.ISSUER_REVOKED if window.issuer else Code.KEY_RETIRED
        yield code(f"{subject} went out of service at {show(window.end)}.", rule=window.rule)


def _revoked(
    key: Key, revocation: Revocation, rule: str, claimed: Moment | None
) -> Iterator[Finding]:
    detail = f"{revocation.target} is revoked or suspended since {show(revocation.at)}."
    if claimed is not None and claimed >= revocation.at:
        code = Code.ISSUER_REVOKED if revocation.of_issuer else Code.KEY_REVOKED
        yield code(detail, rule=revocation.rule)
    elif key.compromised_at is not None and key.compromised_at <= revocation.at:
        return  # The auditor has said since when the key is untrustworthy, and that rule decides.
    elif rule == "reject-all":
        yield Code.COMPROMISED_KEY_REJECTED(detail, rule=rule)
    elif rule == "trust-claimed-time" and claimed is not None:
        yield Code.CLAIMED_TIME_TRUSTED(detail, rule=rule)
    else:  # No witness helps: the theft may lie any time before the revocation.
        yield Code.REVOKED_LATER(detail, rule=rule)


def _compromised(
    at: int, rule: str, claimed: Moment | None, witnessed: Sequence[Moment]
) -> Finding:
    if claimed is not None and claimed >= at:
        code = Code.KEY_COMPROMISED
    elif rule == "reject-all":
        code = Code.COMPROMISED_KEY_REJECTED
    elif any(time < at for time in witnessed):
        code = Code.WITNESSED_BEFORE_COMPROMISE
    elif rule == "trust-claimed-time" and claimed is not None:
        code = Code.CLAIMED_TIME_TRUSTED
    else:
        code = Code.COMPROMISE_UNWITNESSED
    return code(f"{code.value.explanation} The compromise is dated {show(at)}.", rule=rule)
