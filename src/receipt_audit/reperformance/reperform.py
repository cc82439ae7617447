"""Verify a package again, offline, and compare the results with the exporter's."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Any

import msgspec

from receipt_audit.core import instants
from receipt_audit.core.audit import Witnesses, whole_audit
from receipt_audit.core.chains_keys import hands_over
from receipt_audit.core.clock import Clock
from receipt_audit.core.conclude import Verdict
from receipt_audit.core.examine import examine
from receipt_audit.core.facts import Fact
from receipt_audit.core.judge import verifying_key
from receipt_audit.core.record import Record
from receipt_audit.errors import UsageError
from receipt_audit.reperformance import package
from receipt_audit.reperformance.package import Index, PackedReceipt
from receipt_audit.schemas.codes import MEANINGS, Code, meaning
from receipt_audit.schemas.findings import CLAIMS, INTEGRITY_OF, Finding, roll_up
from receipt_audit.schemas.manifest import KeyEntry
from receipt_audit.schemas.policy import Rules, Witness
from receipt_audit.storage.trust_files import Trust
from receipt_audit.storage.trust_snapshot import key_entries
from receipt_audit.trust.policy import IssuerSource, Policy, build_policy


@dataclass
class Reperformed:
    receipt_id: str | None
    file: str
    integrity: str | None
    differences: list[str] = field(default_factory=list)
    #: What rests on other receipts or on the exporter's own records, and so was taken on their word.
    not_reperformed: list[str] = field(default_factory=list)


@dataclass
class Reperformance:
    index: Index | None = None
    #: Ways in which the package is not as it was exported.
    problems: list[str] = field(default_factory=list)
    keys: list[KeyEntry] = field(default_factory=list)
    #: What a valid result does not establish, for each format in the package.
    caveats: list[str] = field(default_factory=list)
    receipts: list[Reperformed] = field(default_factory=list)

    @property
    def agrees(self) -> bool:
        return not self.problems and not any(receipt.differences for receipt in self.receipts)


def reperform(data: bytes, trust: Trust | None = None) -> Reperformance:
    """With `trust`, the package's own keys, policy and witnesses are not used at all."""
    try:
        index, content, problems = package.unpack(data)
    except package.AlteredError as error:
        return Reperformance(problems=[str(error)])
    result = Reperformance(index, problems)
    own = None if trust is None else (trust.policy, trust.witnesses)
    try:
        policy, witnesses = own or _packed_trust(index, content)
        stated = [
            [
                msgspec.convert(list(map(f.get, Finding.__struct_fields__)), Finding)
                for f in r.findings
            ]
            for r in index.receipts
        ]
    except (UsageError, KeyError, ValueError) as error:
        result.problems.append(f"its trust material or findings are unusable: {error}")
        return result
    if not index.receipts or len(index.receipts) != index.selection.get("size"):
        result.problems.append("it does not list as many receipts as were chosen")
    facts = {
        (packed.file, fact.slot): fact
        for packed in index.records
        if packed.file in content
        for fact in examine(
            [Record(content[packed.file], at=packed.at, rebuilt=packed.rebuilt)], policy
        )
    }
    unlisted = {
        file
        for (file, _), fact in facts.items()
        if not policy.formats.is_evidence(fact.case.kind) and not hands_over(fact.links)
    }
    unlisted -= {receipt.file for receipt in index.receipts}
    result.problems += [f"{file} holds a receipt that is not listed" for file in sorted(unlisted)]
    for receipt, findings in zip(index.receipts, stated, strict=True):
        # An excerpt takes an endorsed key on trust. The store may have shown no descent, as after a gap.
        stranded = any(finding.code == Code.KEY_UNKNOWN.name for finding in findings)
        if stranded and (fact := facts.get((receipt.file, receipt.slot))):
            fact.links = tuple(link for link in fact.links if link.chain is not None)
    now = datetime.now(UTC)
    clock = Clock.at(instants.from_datetime(now))

    def first_seen(fact: Fact) -> tuple[int | None, None]:
        verified = verifying_key(fact.case, policy) is not None
        time = index.first_seen.get(fact.signed_sha256 or "") if verified else None
        return None if time is None else instants.from_datetime(time), None

    audit = partial(whole_audit, list(facts.values()), policy, witnesses, clock, excerpt=True)
    # The package's word on a handover amounts to a key, so it goes with the packed keys.
    bygone = index.handovers if trust is None else []
    verdicts = dict(zip(facts, audit(first_seen, remembered=bygone).verdicts, strict=True))
    unaided = dict(zip(facts, audit(remembered=bygone).verdicts, strict=True))
    provable = dict(zip(facts, audit(first_seen).verdicts, strict=True)) if bygone else verdicts
    for receipt, findings in zip(index.receipts, stated, strict=True):
        place = (receipt.file, receipt.slot)
        if _is_withheld(receipt):
            why = "it holds other receipts too, so it is not packed"
            result.receipts.append(
                Reperformed(None, receipt.file, receipt.verdicts["integrity"], [], [why])
            )
        elif place not in facts or facts[place].id != receipt.receipt_id:
            result.receipts.append(
                Reperformed(
                    receipt.receipt_id, receipt.file, None, ["the package does not hold it"]
                )
            )
        else:
            result.receipts.append(_compare(receipt, findings, verdicts[place], unaided[place]))
            if provable[place] != verdicts[place]:
                result.receipts[-1].not_reperformed.append(
                    "its key was handed over by a record that has left the store"
                )
            adopted = any(finding.code == Code.KEY_ADOPTED.name for finding in findings)
            if adopted and any(link.chain is None for link in facts[place].links):
                result.receipts[-1].not_reperformed.append(
                    "its key is endorsed for one chain, and that it lies in that chain rests on other receipts"
                )
    result.caveats = policy.formats.caveats(verdict.profile for verdict in verdicts.values())
    used = {(verdict.issuer, verdict.key_id) for verdict in verdicts.values()}
    result.keys = [e for e in key_entries(policy, now) if (e.issuer, e.key_id) in used]
    return result


def _is_withheld(receipt: PackedReceipt) -> bool:
    """Only a row that claims to be no receipt, and no valid one, may go without its bytes."""
    flawed = receipt.verdicts.get("integrity") in ("unknown", "invalid")
    return receipt.file == package.WITHHELD and receipt.receipt_id is None and flawed


def _packed_trust(index: Index, content: dict[str, bytes]) -> tuple[Policy, Witnesses]:
    sources = [
        IssuerSource(i.settings, content[i.settings["key_file"]].decode(), i.bare)
        for i in index.issuers
    ]
    witnesses: list[Any] = msgspec.json.Decoder(Witness).decode_lines(content[package.WITNESSES])
    return build_policy(sources, Rules(plugins=index.plugins)), Witnesses(witnesses)


def _compare(
    receipt: PackedReceipt, stated: list[Finding], verdict: Verdict, unaided: Verdict
) -> Reperformed:
    result = Reperformed(receipt.receipt_id, receipt.file, verdict.integrity)
    on_the_store = {
        f.claim
        for f in (*stated, *verdict.findings)
        if _across_store(f) or meaning(f.code).instead_of
    }
    for claim in CLAIMS:
        was, now = receipt.verdicts.get(claim), getattr(verdict, claim)
        if was != now and (claim not in on_the_store or now == "fail"):
            result.differences.append(f"{claim} was {was}, and is {now} here")
    for claim in CLAIMS:
        own = [finding for finding in stated if finding.claim == claim]
        follows = (
            INTEGRITY_OF[roll_up(own)] if claim == "integrity" else roll_up(own) if own else None
        )
        if receipt.verdicts.get(claim) != follows:
            result.differences.append(
                f"the stated {claim} does not follow from the stated findings"
            )
    theirs, ours = (
        {_essence(f) for f in findings} - {None} for findings in (stated, verdict.findings)
    )
    result.differences += [
        f"stated, and not found here: {text}" for text in sorted(filter(None, theirs - ours))
    ]
    result.differences += [
        f"found here, and not stated: {text}" for text in sorted(filter(None, ours - theirs))
    ]

    # A failure among the package's own receipts is one in the whole store too. Only time adds one.
    told = {finding.code for finding in stated} | {Code.ANCHOR_OVERDUE.name}
    untold = (
        f
        for f in verdict.findings
        if f.result == "fail" and _essence(f) is None and f.code not in told
    )
    result.differences += [f"found here, and not stated: {finding.code}" for finding in untold]
    if Code.RECORD_REBUILT.name in told:
        result.not_reperformed.append(
            "it does not verify, and is unknown only because the exporter rebuilt it from typed columns"
        )

    found = {(f.check, f.code) for f in verdict.findings}
    for finding in stated:
        if (finding.check, finding.code) not in found and _essence(finding) in (None, *ours):
            result.not_reperformed.append(
                f"{finding.code} rests on other receipts or on earlier runs"
            )
    lacks_store = any(meaning(finding.code).instead_of for finding in verdict.findings)
    if receipt.verdicts.get("native_verdict") != verdict.native_verdict and not lacks_store:
        result.differences.append(
            f"the native verdict was {receipt.verdicts.get('native_verdict')}, and is {verdict.native_verdict} here"
        )
    for claim in CLAIMS:
        if getattr(unaided, claim) != getattr(verdict, claim):
            result.not_reperformed.append(
                f"{claim} rests on the exporter's first-seen time, and is {getattr(unaided, claim)} without it"
            )
    return result


def _essence(finding: Finding) -> str | None:
    """Say what of a finding a package can show. None where it depends on the rest of the store."""
    if _across_store(finding):
        return None
    if finding.result == "pass" or meaning(finding.code).instead_of:
        return f"{finding.claim} ({finding.check}): pass"
    return f"{finding.claim} ({finding.check}): {finding.result} {finding.code}"


def _across_store(finding: Finding) -> bool:
    """It goes by the finding's own check, since one code may serve several."""
    checks = (meant.check for meant in MEANINGS.values())
    return finding.claim == "store" or any(
        check.across_store and check.name == finding.check for check in checks
    )
