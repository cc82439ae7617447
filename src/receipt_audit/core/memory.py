"""What one run remembers for the next: the rows of `history`, and tonight's sightings beside them."""

from typing import Literal, NamedTuple

import msgspec
from msgspec.structs import replace

from receipt_audit.core.clock import Clock
from receipt_audit.core.conclude import Verdict, deciding
from receipt_audit.core.facts import Case
from receipt_audit.core.judge import is_stale, verifying_key
from receipt_audit.schemas import codes
from receipt_audit.schemas.codes import Code, meaning
from receipt_audit.schemas.findings import CLAIMS, SEVERITY, Finding, Findings
from receipt_audit.trust.policy import Policy

State = Literal["present", "unread", "missing", "rewritten", "expired", "superseded"]

#: Stands for the unsigned members of a version that was migrated or rebuilt without them.
NOT_KNOWN = "not known"


class Content(msgspec.Struct, frozen=True, gc=False):
    """What is particular to one version."""

    profile: str
    #: For evidence that has no id, that of its event.
    receipt_id: str
    signed_sha256: str | None
    signed_at: int | None
    unsigned: str | None
    anchor_tx: str | None
    #: The digest of the record's bytes, while its signature has not verified.
    unverified_record: str | None
    archive: str
    agent: str | None = None
    amount: str | None = None
    asset: str | None = None
    #: For evidence, the time of the newest valid receipt that rested on it.
    rests_at: int | None = None
    #: For evidence that says so, the time after which no receipt can rest on it.
    valid_until: int | None = None

    def may_be(self, other: "Content") -> bool:
        """Tell whether the signed content and the time agree. Rebuilt evidence has no time."""
        any_time = self.unsigned == NOT_KNOWN and self.signed_at is None
        return self.signed_sha256 == other.signed_sha256 and (
            any_time or self.signed_at == other.signed_at
        )


class Standing(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """How a version stands. A million versions share a few of these."""

    state: State
    since: int
    appeared_at: int
    #: The last run that did not have it yet.
    absent_at: int | None
    first_seen_at: int | None = None
    owed: bool = False
    issuer: str | None = None
    key_id: str | None = None
    key_sha256: str | None = None
    #: 1 once the record itself no longer calls its anchor pending.
    anchoring: int = 0
    #: One for each of `CLAIMS`.
    results: tuple[str | None, ...] = (None,) * len(CLAIMS)
    #: The other archives that hold it.
    copies: tuple[str, ...] = ()
    #: The failures that the run found, and earlier ones that have been neither repeated nor mended.
    failures: Findings = ()
    carried: Findings = ()
    #: The checks that have lacked another record on every night since it came to be owed.
    lacks: tuple[str, ...] = ()
    #: `key_sha256` counted for it by a handover, and not as a key of the policy.
    adopted: bool = False

    @property
    def integrity(self) -> str | None:
        return self.results[0]

    def as_of(self, clock: Clock) -> "Standing":
        """Undo what a run with a fast clock did. What it dated later than now had happened by now."""
        if max(self.since, self.appeared_at, self.first_seen_at or 0) < clock.now:
            return self
        early = self.state == "expired" and self.since >= clock.now
        return replace(
            self,
            state="missing" if early else self.state,
            owed=self.owed or early,
            since=min(self.since, clock.now),
            appeared_at=min(self.appeared_at, clock.now),
            absent_at=self.absent_at and min(self.absent_at, clock.now),
            first_seen_at=self.first_seen_at and min(self.first_seen_at, clock.now),
        )


class Seen(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What the history reads of a verdict."""

    issuer: str | None
    key_id: str | None
    key_sha256: str | None
    adopted: bool
    verified: bool
    stale: bool
    anchoring: int
    #: For each of `CLAIMS`, its result, and the code and rule that decided it.
    results: tuple[str | None, ...]
    causes: tuple[tuple[str | None, str | None], ...]
    #: The failures that must not end by themselves.
    failures: Findings
    #: The code, check and field of each finding that is no failure, and the claims that lack evidence.
    passes: tuple[tuple[str, str, str | None], ...]
    lacking: tuple[str, ...]
    #: The code and check of each finding that tells of an absent record.
    absences: tuple[tuple[str, str], ...]

    @property
    def integrity(self) -> str:
        return self.results[0] or ""

    @classmethod
    def of(cls, case: Case, verdict: Verdict, policy: Policy) -> "Seen":
        findings = verdict.findings
        # Where a receipt became valid, the news is its key's status, not its signature.
        foremost = codes.KEY_STATUS if verdict.integrity == "valid" else codes.SIGNATURE
        causes = [deciding(findings, foremost), *(_worst(findings, claim) for claim in CLAIMS[1:])]
        return cls(
            verdict.issuer,
            verdict.key_id,
            verifying_key(case, policy),
            bool(case.signatures) and case.signatures[0].adoption is not None,
            verdict.verified,
            is_stale(case),
            int(case.anchoring is not None and not case.anchoring.pending),
            tuple(getattr(verdict, claim) for claim in CLAIMS),
            tuple((None, None) if f is None else (f.code, f.rule) for f in causes),
            tuple(filter(stays_open, findings)),
            tuple(
                (f.code, f.check, f.field)
                for f in findings
                if f.result != "fail" and f.claim != "integrity"
            ),
            tuple(f.claim for f in findings if f.code == Code.EVIDENCE_MISSING.name),
            tuple((f.code, f.check) for f in findings if meaning(f.code).absence),
        )


class Version(NamedTuple):
    content: Content
    standing: Standing


class Sighting(NamedTuple):
    content: Content
    seen: Seen
    #: What `history.first_seen` gave.
    first_seen_at: int | None
    absent_at: int | None


def stays_open(finding: Finding) -> bool:
    """Integrity follows the bytes and the policy, and a change to either is noticed by itself."""
    failed = finding.result == "fail" and finding.claim != "integrity"
    return failed and not meaning(finding.code).lapses


def completed(kept: list[Version], rebuilt: list[Version]) -> list[Version]:
    """Add to the remembered versions of one id what other tables tell of it."""
    versions = list(kept)
    # A row that only tells of a failure comes last, and adds it to the version that it belongs to.
    for version in sorted(rebuilt, key=lambda v: (v.standing.state == "superseded", str(v))):
        content, standing = version
        same = (number for number, (other, _) in enumerate(versions) if content.may_be(other))
        if (number := next(same, None)) is None:
            versions.append(version)
            continue
        known = versions[number].standing
        open_now = {(f.code, f.check) for f in (*known.failures, *known.carried)}
        more = tuple(f for f in standing.carried if (f.code, f.check) not in open_now)
        if number >= len(kept) and standing.owed and standing.state != "present":
            # A loss, though something stands in.
            known = replace(standing, carried=known.carried, lacks=known.lacks)
        if known.owed:
            lacks = tuple(sorted({*known.lacks, *standing.lacks}))
            known = replace(known, carried=known.carried + more, lacks=lacks)
        versions[number] = versions[number]._replace(standing=known)
    return versions


def _worst(findings: Findings, claim: str) -> Finding | None:
    own = (finding for finding in findings if finding.claim == claim)
    return max(own, key=lambda finding: SEVERITY[finding.result], default=None)
