"""Witnesses in the engine: their table, and their join with the digests that they speak of."""

from collections.abc import Iterator

import numpy as np
import pyarrow.compute as pc

from receipt_audit.core import instants
from receipt_audit.core.text import hash_hex, printable
from receipt_audit.engine import columns, parts
from receipt_audit.engine.columns import NEVER
from receipt_audit.engine.exchange import Channel
from receipt_audit.engine.job import Job, Layout, Tally
from receipt_audit.engine.paging import batches
from receipt_audit.schemas.policy import AnchorWitness, OutcomeWitness
from receipt_audit.schemas.tables import COUNT, FLAG, TEXT, TIME, layout
from receipt_audit.storage import runs
from receipt_audit.storage.trust_files import Trust

ANCHOR, REFUTED, OUTCOME = "anchor", "anchor-refuted", "outcome"
_ROWS_PER_PART = 100_000

SEEN = Channel("anchors-seen", layout(subject=TEXT, time=TIME, tx_hash=TEXT))
ASKED = Channel("anchors-asked", layout(digest=TEXT, anchor_tx=TEXT, ref=COUNT, bucket=COUNT))
ANSWERED = Channel("anchors-answered", layout(ref=COUNT, anchored_at=TIME, refuted=FLAG))


def store_witnesses(job: Job, tally: Tally, trust: Trust) -> None:
    """Write the `witnesses` table, or take over the last run's where the files are the same."""
    last = job.previous
    if last is not None and last.manifest.witness_sha256 == [
        trust.digests[name] for name in trust.witness_files
    ]:
        if total := last.manifest.counts.get("rows", {}).get("witnesses"):
            for address, digest in last.parts("witnesses").items():
                parts.store(
                    job,
                    tally,
                    address.removeprefix(f"{last.folder}/"),
                    runs.read_checked(address, digest),
                )
            tally.add(
                {"witnesses": last.manifest.counts["witnesses"], "rows": {"witnesses": total}}, {}
            )
        return
    rows = batches(_rows(trust), _ROWS_PER_PART)
    parts.write_rows(job, tally, "witnesses", rows, counted_by="witness")


def _rows(trust: Trust) -> Iterator[tuple[str, str | None, int | None, str | None, str]]:
    for witness, data in trust.read_witnesses():
        text = data.decode(errors="replace")
        if isinstance(witness, OutcomeWitness):
            yield OUTCOME, printable(witness.receipt_id), None, None, text
        elif isinstance(witness, AnchorWitness):
            yield (
                ANCHOR,
                hash_hex(witness.digest),
                instants.from_datetime(witness.time),
                hash_hex(witness.tx_hash),
                text,
            )
        else:
            yield REFUTED, hash_hex(witness.digest), None, hash_hex(witness.tx_hash), text


def has_anchors(shape: Layout) -> bool:
    return not shape.kinds.isdisjoint((ANCHOR, REFUTED))


def anchor(job: Job, shape: Layout, _: Tally, bucket: int) -> None:
    """Find each digest's earliest anchor, and any refutation of the transaction that it names."""
    seen, asked = SEEN.receive(job, bucket), ASKED.receive(job, bucket)
    if not seen.num_rows or not asked.num_rows:
        return
    groups = columns.codes(columns.joined(seen["subject"], asked["digest"]))
    earliest = columns.minimum(
        groups[: seen.num_rows], columns.ints(seen["time"]), columns.count(groups)
    )
    anchored = earliest[groups[seen.num_rows :]]
    refutations = seen.filter(pc.is_null(seen["time"]))
    refuted = np.zeros(asked.num_rows, np.bool_)
    if refutations.num_rows:
        claims = pc.binary_join_element_wise(asked["digest"], asked["anchor_tx"], "")
        false_claims = pc.binary_join_element_wise(
            refutations["subject"], refutations["tx_hash"], ""
        )
        refuted = columns.flags(pc.is_in(claims, columns.whole(false_claims)))
    news = (anchored != NEVER) | refuted
    answers = {
        "ref": columns.ints(asked["ref"])[news],
        "anchored_at": columns.times(anchored[news]),
        "refuted": refuted[news],
    }
    ANSWERED.send(job, str(bucket), answers, columns.ints(asked["bucket"])[news], shape.buckets)
