"""Write what the comparison with earlier runs came to: `history`, `changes`, and the losses."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from receipt_audit.core.conclude import deciding
from receipt_audit.engine import columns, parts
from receipt_audit.engine.alerting import raise_exceptions
from receipt_audit.engine.columns import NEVER, Ints, Mask, at, pick
from receipt_audit.engine.history import (
    ANCHORING,
    INTEGRITIES,
    MISSING,
    PRESENT,
    REWRITTEN,
    STATES,
    SUPERSEDED,
    UNREAD,
    Ledger,
    Verdicts,
    Versions,
)
from receipt_audit.engine.job import Job, Layout, Tally
from receipt_audit.schemas.codes import KEY_STATUS, SIGNATURE, Code


def record(
    job: Job, layout: Layout, tally: Tally, bucket: int, ledger: Ledger, verdicts: Verdicts
) -> None:
    """Write this bucket's parts of `history` and `changes`, and raise what is lost."""
    versions = Versions(job, ledger, verdicts)
    table = _history(versions)
    # A version that is neither here nor owed is worth keeping only for its date.
    keep = versions.here | versions.owed | columns.present(table["first_seen_at"])
    parts.write_part(
        job, tally, "history", f"part-{bucket:05}", table if keep.all() else table.filter(keep)
    )

    counted_before = (versions.was == PRESENT) & versions.was_owed
    counted = versions.here & versions.owed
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


def _history(versions: Versions) -> pa.Table:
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
    archive = versions.either("archive")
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
                INTEGRITIES, np.where(versions.new_row >= 0, versions.rank, versions.rank_before)
            ),
            "anchoring": np.where(
                here, anchoring, versions.before(columns.ints(old["anchoring"]), 0)
            ).astype(np.int8),
            "archive": archive,
            "copies": versions.copies(archive),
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
    versions: Versions, table: pa.Table, rows: Ints, change: str, before: Any, after: Any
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
    job: Job, layout: Layout, bucket: int, versions: Versions, table: pa.Table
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


def _moves(versions: Versions, table: pa.Table) -> list[pa.Table]:
    """Verdicts and anchors that moved: of one version, or from a version to the one that replaced it."""
    ledger = versions.ledger
    was_there = versions.was_there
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
            *(columns.spread(INTEGRITIES, r[moved]) for r in (rank, versions.rank)),
        ),
        _change(
            versions,
            table,
            anchored,
            "anchored",
            *(columns.spread(ANCHORING, a[anchored]) for a in (anchoring, now)),
        ),
    ]
