"""Verify single records or files in memory, with no Beam and no Arrow."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from itertools import islice, pairwise
from typing import Any, NamedTuple

from receipt_audit.archives import framing, listing
from receipt_audit.archives.reader import ArchiveReader, Problem
from receipt_audit.core import instants
from receipt_audit.core.audit import audit
from receipt_audit.core.clock import Clock
from receipt_audit.core.conclude import Verdict
from receipt_audit.core.examine import examine
from receipt_audit.core.facts import Fact
from receipt_audit.core.record import CHATTER, Record
from receipt_audit.core.text import Path, split_pointer
from receipt_audit.errors import StorageError, UsageError
from receipt_audit.schemas.report import VerificationReport
from receipt_audit.storage import files
from receipt_audit.storage.trust_files import Trust

#: JSON text, a parsed JSON object, or a record from an archive.
RecordLike = bytes | str | dict[str, Any] | Record
_Judged = list[tuple[Fact, Verdict]]

_FETCHED_TOGETHER = 1000
_POINTER = re.compile(r"(/([^~/]|~[01])*)+")


def verify(
    record: RecordLike, trust: Trust, evidence: Iterable[RecordLike] = ()
) -> list[VerificationReport]:
    """Return a report for each signed object in a record. A bad receipt raises nothing.

    Pass the text where you have it: a parsed object can no longer show a duplicate member.
    """
    supporting = examine(map(as_record, evidence), trust.policy) if evidence else []
    return _reports(examine([as_record(record)], trust.policy), supporting, _Setting.of(trust))[0]


def verify_each(records: Iterable[RecordLike], trust: Trust) -> list[list[VerificationReport]]:
    """Return what `verify` gives for each record alone. A batch of them is quicker."""
    facts, setting = examine(map(as_record, records), trust.policy), _Setting.of(trust)
    edges = [number for number, fact in enumerate(facts) if fact.slot == 0] + [len(facts)]
    return [_reports(facts[start:end], [], setting)[0] for start, end in pairwise(edges)]


def reports(
    facts: list[Fact], supporting: list[Fact], trust: Trust
) -> tuple[list[VerificationReport], list[tuple[Fact, Verdict]]]:
    """Judge facts together. Return the reports of the receipts in `facts`, and the other records that concern them.

    Those are the evidence in `facts`, and of `supporting` what names one of those receipts or names nothing.
    """
    receipts, judged, supporting_judged = _reports(facts, supporting, _Setting.of(trust))
    is_evidence = trust.policy.formats.is_evidence
    names = {
        name
        for fact, _ in judged
        for name in (fact.id, fact.text("event_id"), fact.text("mandate_id"), None)
    }
    others = [(fact, verdict) for fact, verdict in judged if is_evidence(fact.case.kind)] + [
        (fact, verdict)
        for fact, verdict in supporting_judged
        if (fact.case.kind is None or is_evidence(fact.case.kind))
        and (fact.text("event_id") or fact.id) in names
    ]
    return receipts, others


class _Setting(NamedTuple):
    """What the reports of one call share."""

    trust: Trust
    clock: Clock
    verified_at: datetime
    policy_sha256: str
    network_mode: str

    @classmethod
    def of(cls, trust: Trust) -> "_Setting":
        """The clock is rounded to the second, each way as `Clock` allows, so that calls share it."""
        now = datetime.now(UTC)
        second = instants.from_datetime(now.replace(microsecond=0))
        mode = "given-addresses" if any(map(files.is_remote, trust.digests)) else "offline"
        return cls(trust, Clock(second + instants.SECOND, second), now, trust.sha256, mode)


def _reports(
    facts: list[Fact], supporting: list[Fact], setting: _Setting
) -> tuple[list[VerificationReport], _Judged, _Judged]:
    """Return the reports, then `facts` and `supporting` with their verdicts."""
    trust, own = setting.trust, [fact for fact in facts if fact.case.kind != CHATTER]
    every = own + [fact for fact in supporting if fact.case.kind != CHATTER]
    verdicts = audit(every, trust.policy, trust.witnesses, setting.clock)
    judged, is_evidence = list(zip(every, verdicts, strict=True)), trust.policy.formats.is_evidence
    receipts = [
        _report(fact, verdict, setting)
        for fact, verdict in judged[: len(own)]
        if not is_evidence(fact.case.kind)
    ]
    return receipts, judged[: len(own)], judged[len(own) :]


def read_records(
    paths: Iterable[str],
    at: Path = (),
    problems: list[tuple[str, Problem | StorageError]] | None = None,
    passes_over: Callable[[str], bool] = lambda _: False,
    is_log: Callable[[str], bool] = lambda _: False,
    excludes: listing.Excludes = lambda _: False,
) -> Iterator[Record]:
    """Read archives in turn. What is not read in full goes to `problems`, or else raises."""
    found = listing.find(paths, excludes=excludes)
    entries = (entry for entry in found if not passes_over(entry.address))
    while group := list(islice(entries, _FETCHED_TOGETHER)):
        with files.fetching(entry[:3] for entry in group if entry.problem is None):
            for entry in group:
                try:
                    yield from _read(entry, at, problems, log=is_log(entry.address))
                except StorageError as error:
                    if problems is None:
                        raise
                    problems.append((entry.address, error))


def _read(
    entry: listing.Entry,
    at: Path,
    problems: list[tuple[str, Problem | StorageError]] | None,
    *,
    log: bool,
) -> Iterator[Record]:
    if entry.problem is not None:
        raise StorageError(entry.problem)
    reader = ArchiveReader(entry.address, at, listed=(entry.size, entry.version), log=log)
    yield from reader
    for problem in reader.problems:
        name = entry.address if problem.member is None else f"{entry.address}!{problem.member}"
        if problems is not None:
            problems.append((name, problem))
        elif problem.status != "skipped":
            raise StorageError(f"{name} is {problem.status}: {problem.detail}")


def pointer_path(pointer: str | None) -> Path:
    if pointer and not _POINTER.fullmatch(pointer):
        raise UsageError(
            f"--receipt-at takes a JSON pointer, such as /{pointer.lstrip('/') or 'receipt'}"
        )
    return split_pointer(pointer or "")


def as_record(value: RecordLike) -> Record:
    if isinstance(value, Record):
        return value
    text = value if isinstance(value, bytes | str) else json.dumps(value)
    return Record(
        framing.trimmed(text if isinstance(text, bytes) else text.encode(errors="surrogatepass"))
    )


def _report(fact: Fact, verdict: Verdict, setting: _Setting) -> VerificationReport:
    profile = setting.trust.policy.formats.profiles.get(verdict.profile)
    return VerificationReport(
        receipt_id=fact.id,
        integrity=verdict.integrity,
        findings=verdict.findings,
        unresolved_evidence=verdict.unresolved_evidence,
        profile=verdict.profile,
        reason=verdict.reason,
        issuer=verdict.issuer,
        key_id=verdict.key_id,
        native_verdict=verdict.native_verdict,
        binding=verdict.binding,
        authority=verdict.authority,
        anchor=verdict.anchor,
        outcome=verdict.outcome,
        chain=verdict.chain,
        verdict=verdict.verdict,
        validation_scope=fact.text("validation_scope") if verdict.integrity == "valid" else None,
        limits=verdict.limits,
        caveat=profile.caveat if profile else None,
        archive=fact.archive,
        member=fact.member,
        within=fact.within,
        position=fact.position,
        signed_sha256=fact.signed_sha256,
        policy_sha256=setting.policy_sha256,
        verified_at=setting.verified_at,
        network_mode=setting.network_mode,
    )
