"""Cut one receipt or piece of evidence out of its record, so that a package holds nothing else."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from receipt_audit.core import export_changes
from receipt_audit.core.examine import examine
from receipt_audit.core.facts import Fact
from receipt_audit.core.found import Found
from receipt_audit.core.record import Record
from receipt_audit.core.search import search
from receipt_audit.crypto import canonical
from receipt_audit.errors import StorageError, UsageError
from receipt_audit.trust.policy import Policy


class Cutter:
    """A cut counts only if examining it alone gives the facts that it gave in its record."""

    def __init__(self, record: Record, policy: Policy) -> None:
        self._record, self._policy = record, policy
        self._facts = examine([record], policy)
        self._finds = search(record, policy.formats)

    def fact(self, slot: int, signed_sha256: str | None) -> Fact:
        if slot >= len(self._facts) or self._facts[slot].signed_sha256 != signed_sha256:
            raise StorageError(
                f"{self._record.archive} is now read otherwise than it was audited; run again first"
            )
        return self._facts[slot]

    def cut(self, fact: Fact) -> tuple[Record, dict[int, int]] | None:
        """Return the record to pack, and the slot in it of each old slot that it holds.

        A flaw of a line, such as a fragment, gives None where the line has others' receipts too.
        """
        is_evidence = self._policy.formats.is_evidence
        for text, slots in self._candidates(fact):
            for rebuilt in {False, self._record.rebuilt}:
                piece = Record(text, rebuilt=rebuilt)
                alone = examine([piece], self._policy)
                if is_evidence(fact.case.kind) and not all(is_evidence(f.case.kind) for f in alone):
                    continue
                if fact.case.kind is None and any(f.case.kind for f in alone):
                    continue
                places = {_identity(f): f.slot for f in alone}
                if (wanted := {s: _identity(self._facts[s]) for s in slots}) and all(
                    identity in places for identity in wanted.values()
                ):
                    return piece, {slot: places[identity] for slot, identity in wanted.items()}
        if fact.case.kind is not None and len(self._facts) > 1:
            raise UsageError(
                f"the {fact.case.kind} at position {fact.position} of {fact.archive} cannot be taken out of its record; store it on a line of its own"
            )
        if fact.case.kind is None and any(f.case.kind for f in self._facts):
            return None
        whole = self._record
        if len(whole.columns) == 1:
            whole = replace(whole, at=whole.at[1:] if whole.at[:1] == whole.columns else ())
        return whole, {f.slot: f.slot for f in self._facts}

    def encloses_its_receipt(self, evidence: Fact) -> bool:
        """Such evidence, like a log's line, speaks of that receipt and of no other with its id."""
        is_evidence = self._policy.formats.is_evidence
        same = (self._facts[slot] for slot in self._same_object(evidence.slot))
        return any(fact.id == evidence.id and not is_evidence(fact.case.kind) for fact in same)

    def _candidates(self, fact: Fact) -> Iterator[tuple[bytes, list[int]]]:
        slot = fact.slot
        if slot < len(self._finds) and (found := self._finds[slot]).profile is not None:
            if carried := self._carried.get(slot):
                yield _wrapped(found, [self._finds[s] for s in carried]), [slot, *carried]
            yield found.text(), self._same_object(slot)
            if found.profile.detach is not None:
                with suppress(canonical.NoCanonicalFormError):
                    yield canonical.jcs(found.profile.detach(found.value, fact)), [slot]
        elif slot < len(self._finds):
            yield found.text(), [slot]
        # Where added backslashes broke the JSON, only the text without them can be cut.
        if slot < len(self._unescaped):
            text = self._unescaped[slot].text().replace(b"\\", b"\\\\")
            yield text, [slot]
            yield text.replace(b"\n", b"\\n"), [slot]
            yield text.replace(b'"', b'\\"'), [slot]

    def _same_object(self, slot: int) -> list[int]:
        """One object may be a receipt and evidence at once."""
        near = range(max(slot - 2, 0), min(slot + 3, len(self._finds), len(self._facts)))
        own = self._finds[slot].value if slot < len(self._finds) else None
        return [s for s in near if s == slot or self._finds[s].value is own]

    @cached_property
    def _carried(self) -> dict[int, list[int]]:
        """The slots of the evidence that speaks of the receipt beside it, by that receipt's slot."""
        by_carrier: dict[int, list[int]] = {}
        for found, fact in zip(self._finds, self._facts, strict=False):
            if found.carrier is not None and found.profile and found.profile.examine_carried:
                names_none = fact.id is None and fact.text("event_id") is None
                if names_none or fact.id == self._facts[found.carrier].id:
                    by_carrier.setdefault(found.carrier, []).append(fact.slot)
        return by_carrier

    @cached_property
    def _unescaped(self) -> list[Found]:
        for text, change in export_changes.undone(self._record):
            if change is export_changes.BACKSLASHES:
                return search(replace(self._record, data=text), self._policy.formats)
        return []


def _wrapped(receipt: Found, evidence: list[Found]) -> bytes:
    """Keep evidence that names no receipt beside the one that it travelled with."""
    members, listed = [b'"receipt":' + receipt.text()], []
    for piece in evidence:
        if piece.profile is not None and piece.steps[-1] == piece.profile.member:
            members.append(b"%b:%b" % (canonical.jcs(piece.profile.member), piece.text()))
        else:
            listed.append(piece.text())
    return b'{%b,"evidence":[%b]}' % (b",".join(members), b",".join(listed))


def _identity(fact: Fact) -> tuple[Any, ...]:
    return fact.case, fact.id, fact.text("event_id"), fact.signed_sha256
