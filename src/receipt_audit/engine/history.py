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
from receipt_audit.core.conclude import deciding
from receipt_audit.core.judge import Judgement
from receipt_audit.core.match.parties import RANK
from receipt_audit.core.profiles import PROFILES, RECEIPT_PROFILES
from receipt_audit.engine import columns, parts
from receipt_audit.engine.alerting import raise_exceptions
from receipt_audit.engine.columns import NEVER, Ints, Mask, any_in, at, pick
from receipt_audit.engine.job import Job, Layout, Tally
from receipt_audit.schemas.codes import KEY_STATUS, SIGNATURE, Code

STATES = ("present", "unread", "missing", "rewritten", "expired", "superseded")
PRESENT, UNREAD, MISSING, REWRITTEN, EXPIRED, SUPERSEDED = range(len(STATES))
ANCHORING = ("pending", "claimed", "witnessed")
_INTEGRITIES = tuple(RANK)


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
        self.old_receipt, self.new_receipt, self.receipts = (
            receipts[:split],
            receipts[split:],
            columns.count(receipts),
        )
        self.old_version, self.new_version, self.versions = (
            versions[:split],
            versions[split:],
            columns.count(versions),
        )
        self.shared: Mask = np.bincount(ids[split:], minlength=1)[ids[split:]] > 1
        #: For each of tonight's rows, the remembered row of its version, or -1.
        self.known_as = columns.firsts(self.old_version, self.versions)[self.new_version]

        # Only a signature that verifies earns a date, and only for that content under that key.
        # A record that could not be verified when it appeared earns its date once the very same
        # bytes verify: the signature that was seen then is the one that verifies now.
        same_bytes = columns.flags(
            pc.equal(pick(old["unverified_record"], self.known_as), new["record_sha256"])
        )
        self.same_bytes = same_bytes
        appeared = at(columns.ints(old["appeared_at"]), self.known_as, now)
        verified = columns.present(new["key_sha256"])
        sighted = np.where(verified, np.where(same_bytes, appeared, now), NEVER)
        signed = columns.combined(content, numbered("key_sha256"))
        earliest = columns.minimum(
            signed, np.append(columns.ints(old["first_seen_at"]), sighted), columns.count(signed)
        )
        self.first_seen: Ints = np.where(verified, earliest[signed[split:]], NEVER)


class _Versions:
    """Every version, remembered or new: one entry for each in every array."""

    def __init__(self, job: Job, ledger: Ledger, verdicts: Verdicts) -> None:
        self.ledger, self.verdicts = ledger, verdicts
        old, new = ledger.old, ledger.new
        rank = np.array([RANK[j.integrity] for j in verdicts.judgements], np.int64)[
            verdicts.judgement_of
        ]
        tracked = columns.present(new["id"]) & columns.where(new["profile"], PROFILES.__contains__)
        # Of the copies of a version, the most trusted stands for it.
        demerit = (2 - rank) * 8 + verdicts.forged * 4 + (ledger.first_seen == NEVER) * 2
        order = (demerit * 4 + 2 - verdicts.anchoring) << 32 | np.arange(new.num_rows)
        best = columns.minimum(ledger.new_version[tracked], order[tracked], ledger.versions)
        old_row, new_row = (
            columns.firsts(ledger.old_version, ledger.versions),
            np.where(best == NEVER, -1, best & 0xFFFFFFFF),
        )
        exists = (old_row >= 0) | (new_row >= 0)
        self.old_row, self.new_row = old_row[exists], new_row[exists]

        self.receipt = np.maximum(
            self.before(ledger.old_receipt, -1), self.tonight(ledger.new_receipt, -1)
        )
        self.profile = self.either("profile")
        self.is_receipt = columns.where(self.profile, RECEIPT_PROFILES.__contains__)
        self.was, self.was_owed = (
            self.before(_indexes(old["state"], STATES), -1),
            self.before(columns.flags(old["owed"]), False),
        )
        self.rank_before, self.rank = (
            self.before(_indexes(old["integrity"], _INTEGRITIES), -1),
            self.tonight(rank, -1),
        )
        self.seen_before = self.before(columns.ints(old["first_seen_at"]), NEVER)
        was_sound = self.before(columns.flags(old["sound"]), False)
        forged = self.tonight(verdicts.forged, False)
        # The same content under a broken signature is not the receipt that was there, unless it
        # is only the policy that changed: the key that verified it is gone, or has just come.
        keys = {key.fingerprint for key in job.policy.keys.values()}
        same_key = self.before(columns.where(old["key_sha256"], keys.__contains__), False)
        touched = np.where(
            self.seen_before != NEVER, same_key, ~self.tonight(ledger.same_bytes, False)
        )
        self.stripped = forged & was_sound & touched
        self.here = (self.new_row >= 0) & ~self.stripped
        self.sound = np.where(
            self.here,
            self.tonight(columns.present(new["signed_sha256"]), False) & ~forged,
            was_sound,
        )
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

    def _settle(self, job: Job) -> tuple[Ints, Mask]:
        ledger = self.ledger
        unread = job.load("unread", frozenset[str])
        in_unread_archive = self.before(
            columns.where(ledger.old["archive"], unread.__contains__), False
        )
        was_there = (self.was == PRESENT) | (self.was == UNREAD)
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
                was_there & in_unread_archive & ~self.stripped,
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


def record(
    job: Job, layout: Layout, tally: Tally, bucket: int, ledger: Ledger, verdicts: Verdicts
) -> None:
    """Write this bucket's parts of `history` and `changes`, and raise what is lost."""
    versions = _Versions(job, ledger, verdicts)
    table = _history(versions)
    # A version that is neither here nor owed is worth keeping only for its date.
    keep = versions.here | versions.owed | columns.present(table["first_seen_at"])
    parts.write_part(
        job, tally, "history", f"part-{bucket:05}", table if keep.all() else table.filter(keep)
    )

    counted_before, counted = (
        (versions.was == PRESENT) & versions.was_owed,
        versions.here & versions.owed,
    )
    left = np.where(versions.here, SUPERSEDED, versions.state)[counted_before & ~counted]
    tally.counts["completeness"].update(
        {STATES[state]: int(n) for state, n in enumerate(np.bincount(left))},
        opening=int(counted_before.sum()),
        added=int((counted & ~counted_before).sum()),
        closing=int(counted.sum()),
    )
    tally.counts["receipts"]["unread"] += int((versions.state == UNREAD).sum())
    if ledger.old.num_rows:
        changes = [*_losses(job, layout, bucket, versions, table), *_moves(versions, table)]
        for change in changes:
            tally.counts["changes"].update(
                dict.fromkeys(change["change"][:1].to_pylist(), change.num_rows)
            )
        parts.write_part(
            job,
            tally,
            "changes",
            f"part-{bucket:05}",
            pa.concat_tables(changes).unify_dictionaries(),
        )


def _history(versions: _Versions) -> pa.Table:
    ledger, here = versions.ledger, versions.here
    old, new = ledger.old, ledger.new
    seen_tonight = versions.tonight(ledger.first_seen, NEVER)
    first_seen = np.where(seen_tonight != NEVER, seen_tonight, versions.seen_before)
    is_new = versions.old_row < 0

    def from_tonight(mask: Mask, name: str, tonight: str, *, keep: Mask | bool = True) -> Any:
        rows = np.where(mask, versions.new_row + old.num_rows, versions.old_row)
        return pick(
            columns.whole(columns.joined(old[name], new[tonight])), np.where(keep, rows, -1)
        )

    anchoring = versions.tonight(versions.verdicts.anchoring, 0)
    return pa.table(
        {
            "profile": versions.profile,
            "receipt_id": versions.either("receipt_id", "id"),
            "signed_sha256": versions.either("signed_sha256"),
            "signed_at": versions.either("signed_at"),
            "state": columns.spread(STATES, versions.state),
            "since": columns.times(
                np.where(
                    versions.state == versions.was,
                    versions.before(columns.ints(old["since"]), NEVER),
                    ledger.now,
                )
            ),
            "owed": versions.owed,
            "sound": versions.sound,
            "integrity": columns.spread(
                _INTEGRITIES, np.where(versions.new_row >= 0, versions.rank, versions.rank_before)
            ),
            "anchoring": np.where(
                here, anchoring, versions.before(columns.ints(old["anchoring"]), 0)
            ).astype(np.int8),
            "archive": versions.either("archive"),
            "first_seen_at": columns.times(first_seen),
            "key_sha256": from_tonight(seen_tonight != NEVER, "key_sha256", "key_sha256"),
            "appeared_at": columns.times(
                versions.before(columns.ints(old["appeared_at"]), ledger.now)
            ),
            "unverified_record": from_tonight(
                is_new, "unverified_record", "record_sha256", keep=first_seen == NEVER
            ),
        }
    )


def _change(
    versions: _Versions, table: pa.Table, rows: Ints, change: str, before: Any, after: Any
) -> pa.Table:
    judgements = versions.verdicts.judgements
    judged = at(versions.verdicts.judgement_of, versions.new_row[rows], len(judgements))
    # Where a receipt became valid, the news is its key's status, not its signature.
    causes = [
        *(
            deciding(j.findings, KEY_STATUS if j.integrity == "valid" else SIGNATURE)
            for j in judgements
        ),
        None,
    ]
    lost = change in ("missing", "rewritten")
    return pa.table(
        {
            "receipt_id": table["receipt_id"].take(rows),
            "change": columns.constant(change, len(rows)),
            "before": before.cast(columns.LABEL),
            "after": after.cast(columns.LABEL),
            "profile": table["profile"].take(rows),
            "archive": table["archive"].take(rows),
            "key_id": columns.spread([*(j.key_id for j in judgements), None], judged),
            "reason": columns.spread([None if f is None else f.code for f in causes], judged),
            "rule": columns.spread([None if f is None else f.rule for f in causes], judged),
            "since": table["since"].take(rows)
            if lost
            else columns.times(np.full(len(rows), versions.ledger.now)),
        }
    )


def _losses(
    job: Job, layout: Layout, bucket: int, versions: _Versions, table: pa.Table
) -> list[pa.Table]:
    # What stands in for a version: preferably what is not itself owed.
    order = np.arange(len(versions.state)) + (versions.owed.astype(np.int64) << 32)
    found = versions.new_row >= 0
    stand_in = (
        columns.minimum(versions.receipt[found], order[found], versions.ledger.receipts)[
            versions.receipt
        ]
        & 0xFFFFFFFF
    )
    changes = []
    for state, code in ((MISSING, Code.RECEIPT_MISSING), (REWRITTEN, Code.RECEIPT_REWRITTEN)):
        rows = np.flatnonzero(versions.state == state)
        lost = table.take(rows)
        after = pa.nulls(len(rows), pa.string())
        if state == REWRITTEN:
            broken = pa.array([None, "with a broken signature"]).take(
                versions.stripped[rows].astype(int)
            )
            after = _described(
                table.take(np.where(versions.stripped[rows], rows, stand_in[rows])), broken
            )
        changes.append(_change(versions, table, rows, STATES[state], _described(lost), after))
        known = lost.select(["receipt_id", "profile", "archive", "signed_at"])
        # With what stands in its place, so that a second rewrite is news again.
        subject = pc.binary_join_element_wise(
            pc.coalesce(lost["signed_sha256"], lost["receipt_id"]),
            after,
            " now ",
            null_handling="skip",
        )
        raise_exceptions(
            job, layout, f"{STATES[state]}-{bucket}", known.append_column("subject", subject), code
        )
    return changes


def _described(versions: pa.Table, *more: Any) -> Any:
    time = pc.strftime(versions["signed_at"].cast(pa.timestamp("us")), "at %Y-%m-%dT%H:%M:%SZ")
    content = versions["signed_sha256"].fill_null("content with no digest")
    return pc.binary_join_element_wise(content, time, *more, " ", null_handling="skip")


def _moves(versions: _Versions, table: pa.Table) -> list[pa.Table]:
    """Verdicts and anchors that moved: of one version, or from a version to the one that replaced it."""
    ledger = versions.ledger
    was_there = (versions.was == PRESENT) | (versions.was == UNREAD)
    found = (versions.new_row >= 0) & versions.is_receipt
    stayed = found & (was_there | (versions.was == REWRITTEN) & versions.stripped)
    came = found & ~versions.of_same_receipt(stayed)

    def earlier(values: Ints) -> Ints:
        best = -columns.minimum(versions.receipt[was_there], -values[was_there], ledger.receipts)
        return np.where(stayed, values, np.where(came, best[versions.receipt], -1))

    rank = earlier(versions.rank_before)
    moved = np.flatnonzero((rank >= 0) & (rank != versions.rank))
    anchoring = earlier(versions.before(columns.ints(ledger.old["anchoring"]), 0))
    now = columns.ints(table["anchoring"])
    anchored = np.flatnonzero((anchoring >= 0) & (anchoring < now))
    return [
        _change(
            versions,
            table,
            moved,
            "verdict",
            *(columns.spread(_INTEGRITIES, r[moved]) for r in (rank, versions.rank)),
        ),
        _change(
            versions,
            table,
            anchored,
            "anchored",
            *(columns.spread(ANCHORING, a[anchored]) for a in (anchoring, now)),
        ),
    ]


def _indexes(column: Any, names: tuple[str, ...]) -> Ints:
    numbers, values = columns.labels(column)
    return np.array([names.index(value) if value in names else -1 for value in values])[numbers]
