"""Whether an exception is new, which waiver covers it, and how it ended."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from hashlib import sha256
from typing import NamedTuple

import msgspec

from receipt_audit.core import instants
from receipt_audit.schemas import codes
from receipt_audit.schemas.codes import Code, meaning
from receipt_audit.schemas.findings import Finding
from receipt_audit.schemas.policy import PolicyCode, Rules, Waiver

#: The exceptions that say only that a thief could have signed the receipt.
OF_A_STOLEN_KEY = tuple(
    code.name
    for code in (Code.KEY_COMPROMISED, Code.COMPROMISED_KEY_REJECTED, Code.COMPROMISE_UNWITNESSED)
)
OF_AN_ARCHIVE = tuple(code.name for code in Code if code.name.startswith("ARCHIVE_"))
_NEVER = datetime(9999, 1, 1, tzinfo=UTC)


class Confirmed(Waiver, frozen=True):
    """A confirmation waives those exceptions of one signed content, and does not expire."""

    subject: str = ""

    @property
    def selectors(self) -> dict[str, str]:
        return super().selectors | {"subject": self.subject}


def decisions(rules: Rules) -> list[Waiver]:
    confirmed = (
        Confirmed(
            f"Confirmed by {c.by}: {c.reason}",
            _NEVER,
            receipt_id=c.receipt_id,
            approver=c.by,
            ticket=c.ticket,
            subject=c.signed_sha256,
        )
        for c in rules.confirmations
    )
    return [*confirmed, *rules.waivers]


def expiry(waiver: Waiver) -> int | None:
    return None if isinstance(waiver, Confirmed) else instants.from_datetime(waiver.expires)


class InForce(NamedTuple):
    waiver: Waiver
    #: When a run first saw it.
    since: int


def waiver_id(waiver: Waiver) -> str:
    """A later expiry is the same decision. Another reason is a new one."""
    return sha256(msgspec.json.encode((waiver.selectors, waiver.reason))).hexdigest()[:32]


def is_in_force(waiver: Waiver, now: int) -> bool:
    return now < instants.from_datetime(waiver.expires)


class Waivers:
    """The waivers in force. `names` tells whether a pattern names an archive."""

    def __init__(
        self,
        waivers: Iterable[Waiver],
        first_seen: Mapping[str, int],
        now: int,
        names: Callable[[str, str], bool],
    ) -> None:
        self._names = names
        #: Under None are those that name no receipt.
        self.by_receipt: dict[str | None, list[InForce]] = defaultdict(list)
        for waiver in waivers:
            if is_in_force(waiver, now):
                since = min(first_seen.get(waiver_id(waiver), now), now)
                self.by_receipt[waiver.receipt_id].append(InForce(waiver, since))

    def covering(
        self,
        code: str,
        receipt_id: str | None,
        key_id: str | None,
        archive: str | None,
        raised: int,
        subject: str | None = None,
    ) -> list[InForce]:
        """One that does not name both a receipt and a code covers only what was open when a run
        first saw it. Otherwise it would hide the next deletion or forgery too.
        """
        return [
            InForce(waiver, since)
            for name in dict.fromkeys((receipt_id, None))
            for waiver, since in self.by_receipt.get(name, ())
            if waiver.code in (None, code)
            and waiver.key_id in (None, key_id)
            and (waiver.archive is None or self._names(waiver.archive, archive or ""))
            and (
                waiver.subject == subject and code in OF_A_STOLEN_KEY
                if isinstance(waiver, Confirmed)
                else raised <= since or None not in (waiver.code, waiver.receipt_id)
            )
        ]


def silence(issuer: str, hours: int | None, newest: int | None, looked: int) -> Finding | None:
    """Find a dead feed. `looked` is when the store was last read, which a backfill does not do."""
    if hours is None or (newest is not None and newest >= looked - hours * instants.HOUR):
        return None
    found = "There is none" if newest is None else f"The newest is of {instants.show(newest)}"
    detail = f"A valid receipt of {issuer} is expected every {hours:,} hours. {found}."
    return PolicyCode.FEED_SILENT(detail, rule="receipts_every_hours")


def is_told_by_id(code: str) -> bool:
    """Many receipts may have evidence of one content. The loss of each piece is news of its own."""
    return meaning(code).check in (codes.HISTORY, codes.SCOPE, codes.EVIDENCE)


def was_alerted(new: bool, waived: bool, delivered: bool) -> bool:
    """Take a row of the run before, and whether that run's alert was delivered.

    What a waiver silenced was never alerted on, so it is new on the night that the waiver ends.
    """
    return not waived and (delivered or not new)


def ended_as(
    code: str, profile: str | None, told: str | None, audited: bool, *, accepted: bool
) -> str:
    """Say how an exception ended.

    `told` is what the history says of its subject, and `audited` that its archive was read in full.
    """
    if told is not None:
        return told
    if code in OF_AN_ARCHIVE:
        return "restored" if audited else "removed"
    if meaning(code).check in (codes.HISTORY, codes.SCOPE):
        return "restored"
    return "removed" if profile is None else "accepted" if accepted else "repaired"
