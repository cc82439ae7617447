"""Compare one bucket of receipt ids with what earlier runs saw. `docs/nightly.md` has the rules.

A *version* is one id with one signed content and one claimed time. A version is *owed* once a
run has seen it: from then on its absence is a failure. What merely stands in for an owed
version is not owed, so restoring the original ends the matter.
"""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from receipt_audit.core import instants
from receipt_audit.core.judge import Judgement
from receipt_audit.core.match.parties import RANK
from receipt_audit.core.profiles import PROFILES, RECEIPT_PROFILES
from receipt_audit.engine import columns
from receipt_audit.engine.columns import NEVER, Ints, Mask, any_in, at, pick
from receipt_audit.engine.job import Job
from receipt_audit.schemas.tables import TEXT

STATES = ("present", "unread", "missing", "rewritten", "expired", "superseded")
PRESENT, UNREAD, MISSING, REWRITTEN, EXPIRED, SUPERSEDED = range(len(STATES))
ANCHORING = ("pending", "claimed", "witnessed")
INTEGRITIES = tuple(RANK)


class Verdicts(NamedTuple):
    """What was decided about tonight's rows."""

    judgements: list[Judgement]
    judgement_of: Ints
    forged: Mask
    #: An index into `ANCHORING`.
    anchoring: Ints


class Ledger:
    """The remembered versions (`old`) and tonight's rows (`new`), under one numbering."""

    def __init__(self, old: pa.Table, new: pa.Table, now: int) -> None:
        self.old, self.new, self.now = old, new, now
        split = old.num_rows

        def numbered(name: str, tonight: str | None = None) -> Ints:
            return columns.codes(columns.joined(old[name], new[tonight or name]))

        ids, content = numbered("receipt_id", "id"), numbered("signed_sha256")
        receipts = columns.combined(ids, numbered("profile"))
        versions = columns.combined(receipts, content, numbered("signed_at"))
        self.old_receipt = receipts[:split]
        self.new_receipt = receipts[split:]
        self.receipts = columns.count(receipts)
        self.old_version = versions[:split]
        self.new_version = versions[split:]
        self.versions = columns.count(versions)
        self.shared: Mask = np.bincount(ids[split:], minlength=1)[ids[split:]] > 1
        #: For each of tonight's rows, the remembered row of its version, or -1.
        self.known_as = columns.firsts(self.old_version, self.versions)[self.new_version]

        # Only a signature that verifies earns a date, and only for that content under that key.
        # A record that could not be verified when it appeared earns its date once the very same
        # bytes verify: the signature that was seen then is the one that verifies now.
        self.same_bytes = columns.flags(
            pc.equal(pick(old["unverified_record"], self.known_as), new["record_sha256"])
        )
        appeared = at(columns.ints(old["appeared_at"]), self.known_as, now)
        verified = columns.present(new["key_sha256"])
        sighted = np.where(verified, np.where(self.same_bytes, appeared, now), NEVER)
        signed = columns.combined(content, numbered("key_sha256"))
        earliest = columns.minimum(
            signed, np.append(columns.ints(old["first_seen_at"]), sighted), columns.count(signed)
        )
        self.first_seen: Ints = np.where(verified, earliest[signed[split:]], NEVER)


class Versions:
    """Every version, remembered or new: one entry for each in every array."""

    def __init__(self, job: Job, ledger: Ledger, verdicts: Verdicts) -> None:
        self.ledger, self.verdicts = ledger, verdicts
        old, new = ledger.old, ledger.new
        ranks = np.array([RANK[j.integrity] for j in verdicts.judgements], np.int64)
        rank = ranks[verdicts.judgement_of]
        tracked = columns.present(new["id"]) & columns.where(new["profile"], PROFILES.__contains__)
        # Of the copies of a version, the most trusted stands for it, and then one seen before.
        demerit = (2 - rank) * 8 + verdicts.forged * 4 + (ledger.first_seen == NEVER) * 2
        demerit += ledger.first_seen == ledger.now
        order = (demerit * 4 + 2 - verdicts.anchoring) << 32 | np.arange(new.num_rows)
        best = columns.minimum(ledger.new_version[tracked], order[tracked], ledger.versions)
        old_row = columns.firsts(ledger.old_version, ledger.versions)
        new_row = np.where(best == NEVER, -1, best & 0xFFFFFFFF)
        exists = (old_row >= 0) | (new_row >= 0)
        self.old_row, self.new_row = old_row[exists], new_row[exists]
        self._entry_of = np.cumsum(exists) - 1
        self._tracked = tracked

        self.receipt = np.maximum(
            self.before(ledger.old_receipt, -1), self.tonight(ledger.new_receipt, -1)
        )
        self.profile = self.either("profile")
        self.is_receipt = columns.where(self.profile, RECEIPT_PROFILES.__contains__)
        self.was = self.before(_indexes(old["state"], STATES), -1)
        self.was_owed = self.before(columns.flags(old["owed"]), False)
        self.rank_before = self.before(_indexes(old["integrity"], INTEGRITIES), -1)
        self.rank = self.tonight(rank, -1)
        self.seen_before = self.before(columns.ints(old["first_seen_at"]), NEVER)
        self.was_sound = self.before(columns.flags(old["sound"]), False)
        forged = self.tonight(verdicts.forged, False)
        # The same content under a broken signature is not the receipt that was there, unless it
        # is only the policy that changed: the key that verified it is gone, or has just come.
        keys = {key.fingerprint for key in job.policy.keys.values()}
        same_key = self.before(columns.where(old["key_sha256"], keys.__contains__), False)
        touched = np.where(
            self.seen_before != NEVER, same_key, ~self.tonight(ledger.same_bytes, False)
        )
        self.stripped = forged & self.was_sound & touched
        self.here = (self.new_row >= 0) & ~self.stripped
        self.sound = np.where(
            self.here,
            self.tonight(columns.present(new["signed_sha256"]), False) & ~forged,
            self.was_sound,
        )
        self.was_there = (self.was == PRESENT) | (self.was == UNREAD)
        self._unread_in, self._unread = self._unread_holders(job)
        self.state, self.owed = self._settle(job)

    def before(self, values: Any, default: Any) -> Any:
        return at(values, self.old_row, default)

    def tonight(self, values: Any, default: Any) -> Any:
        return at(values, self.new_row, default)

    def either(self, name: str, tonight: str | None = None) -> Any:
        """Take a column from tonight's row, or else from the remembered one."""
        old, new = self.ledger.old, self.ledger.new
        rows = np.where(self.new_row >= 0, self.new_row + old.num_rows, self.old_row)
        return columns.whole(columns.joined(old[name], new[tonight or name])).take(rows)

    def of_same_receipt(self, mask: Mask) -> Mask:
        found: Mask = any_in(self.receipt, mask, self.ledger.receipts)[self.receipt]
        return found

    def copies(self, archive: Any) -> Any:
        """List for each version the archives that hold it, as far as is known, besides `archive`."""
        ledger, forged = self.ledger, self.verdicts.forged
        rows = np.flatnonzero(self._tracked)
        entries = self._entry_of[ledger.new_version[rows]]
        # A copy under a broken signature must not vouch for the receipt when the real one goes.
        equals = (rows != self.new_row[entries]) & (forged[rows] == forged[self.new_row[entries]])
        unspoilt = (self.was_sound | ~self.sound)[self._unread_in]
        entries = np.append(entries[equals], self._unread_in[unspoilt])
        holders = pa.concat_arrays(
            [
                columns.whole(ledger.new["archive"]).take(rows[equals]).cast(TEXT),
                self._unread.filter(unspoilt),
            ]
        )
        keep = columns.firsts(columns.combined(entries, columns.codes(holders)))
        keep = keep[columns.flags(pc.not_equal(holders, archive.take(entries)))[keep]]
        keep = keep[np.argsort(entries[keep], kind="stable")]
        ends = np.cumsum(np.bincount(entries[keep], minlength=len(self.state)))
        return pa.ListArray.from_arrays(np.append(0, ends).astype(np.int32), holders.take(keep))

    def _unread_holders(self, job: Job) -> tuple[Ints, Any]:
        """Pair versions with the archives that held them, and that were not read tonight."""
        old, unread = self.ledger.old, pa.array(job.load("unread", list[str]), TEXT)
        copies = columns.whole(old["copies"])
        holders = pa.concat_arrays(
            [columns.whole(old["archive"]), copies.flatten().dictionary_encode()]
        )
        rows = np.append(np.arange(old.num_rows), pc.list_parent_indices(copies))
        entries = self._entry_of[self.ledger.old_version[rows]]
        wanted = columns.flags(pc.is_in(holders, unread)) & self.was_there[entries]
        return entries[wanted], holders.filter(wanted).cast(TEXT)

    def _settle(self, job: Job) -> tuple[Ints, Mask]:
        ledger, was_there = self.ledger, self.was_there
        in_unread_archive = np.bincount(self._unread_in, minlength=len(self.was)) > 0
        has_sound = self.of_same_receipt(self.here & self.sound)
        # Where one id is rightly issued again and again, a namesake does not stand in for it.
        repeats = columns.where(
            self.profile, lambda name: name in PROFILES and PROFILES[name].repeats
        )
        newcomer = self.of_same_receipt(self.here & ~self.was_owed) | self.stripped
        replaced = np.where(repeats, newcomer, self.of_same_receipt(self.new_row >= 0))
        past_retention = np.zeros(len(self.was), np.bool_)
        if job.policy.retention_days is not None:
            claimed = self.before(columns.ints(ledger.old["signed_at"]), NEVER)
            born = np.where(
                claimed == NEVER,
                self.before(columns.ints(ledger.old["appeared_at"]), NEVER),
                claimed,
            )
            past_retention = born <= ledger.now - job.policy.retention_days * instants.DAY
        state = np.select(
            [
                self.here,
                self.was == EXPIRED,
                ~self.was_owed | (~self.sound & has_sound),
                in_unread_archive & ~self.stripped,
                was_there & past_retention & (repeats | ~replaced),
                replaced,
            ],
            [PRESENT, EXPIRED, SUPERSEDED, UNREAD, EXPIRED, REWRITTEN],
            MISSING,
        )
        lost = (state == MISSING) | (state == REWRITTEN)
        acceptable = (
            self.is_receipt
            & (self.sound | ~has_sound)
            & (self.was_owed | ~self.of_same_receipt(lost))
        )
        return state, np.where(self.here, acceptable, lost | (state == UNREAD))


def _indexes(column: Any, names: tuple[str, ...]) -> Ints:
    numbers, values = columns.labels(column)
    return np.array([names.index(value) if value in names else -1 for value in values])[numbers]
