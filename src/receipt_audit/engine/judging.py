"""Judge one bucket of receipt ids. The core is asked once for each group of like facts."""

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from receipt_audit.core.facts import Case
from receipt_audit.core.judge import Judgement, Times, instants_that_matter, judge, signature_state
from receipt_audit.engine import changes, columns, history, parts, witnessing
from receipt_audit.engine.columns import LABEL, NEVER, Ints
from receipt_audit.engine.exchange import Channel
from receipt_audit.engine.job import Job, Layout, Tally
from receipt_audit.schemas.findings import Findings
from receipt_audit.schemas.tables import COUNT, FLAG, HISTORY, TEXT, TIME, layout

SIGHTED = Channel(
    "sighted",
    layout(
        ref=COUNT, case=LABEL, review=LABEL, id=TEXT, signed_sha256=TEXT, signed_at=TIME,
        record_sha256=TEXT, archive=LABEL, names_anchor=FLAG,
    ),
)  # fmt: skip
REMEMBERED = Channel(
    "remembered",
    parts.with_labels(HISTORY, "profile", "state", "integrity", "archive", "key_sha256"),
)
#: `shared` says that another fact has the same id.
JUDGED = Channel(
    "judged", layout(row=COUNT, judgement=LABEL, first_seen_at=TIME, anchored_at=TIME, shared=FLAG)
)


def judge_bucket(job: Job, shape: Layout, tally: Tally, bucket: int) -> None:
    sighted, remembered = SIGHTED.receive(job, bucket), REMEMBERED.receive(job, bucket)
    if not sighted.num_rows and not remembered.num_rows:
        return
    case_of, cases = columns.decoded(sighted["case"], Case)
    states = [signature_state(case, job.policy) for case in cases]
    verifying_keys = [
        case.verified_by if state == "verified" else None
        for case, state in zip(cases, states, strict=True)
    ]
    tonight = sighted.append_column(
        "profile", columns.spread([case.kind for case in cases], case_of)
    )
    tonight = tonight.append_column("key_sha256", columns.spread(verifying_keys, case_of))
    ledger = history.Ledger(remembered, tonight, shape.clock.now)

    refs = columns.ints(sighted["ref"])
    answers = witnessing.ANSWERED.receive(job, bucket)
    answer_of = np.asarray(
        columns.whole(pc.index_in(pa.array(refs), columns.whole(answers["ref"]))).fill_null(-1),
        np.int64,
    )
    anchored = columns.at(columns.ints(answers["anchored_at"]), answer_of, NEVER)
    refuted = columns.at(columns.flags(answers["refuted"]), answer_of, False)

    claimed = columns.ints(sighted["signed_at"])
    moments = (claimed, ledger.first_seen, anchored)
    boundaries = np.array([*instants_that_matter(job.policy, shape.clock), NEVER])
    review_of, reviews = columns.decoded(sighted["review"], Findings)
    eras = (np.searchsorted(boundaries, instants, side="right") for instants in moments)
    group_of = columns.combined(case_of, review_of, refuted, *eras)
    judgements = [
        judge(
            cases[case_of[row]],
            reviews[review_of[row]],
            Times(
                _time(claimed, row),
                _time(ledger.first_seen, row),
                _time(anchored, row),
                bool(refuted[row]),
            ),
            job.policy,
            shape.clock,
        )
        for row in columns.firsts(group_of).tolist()
    ]
    judged = {
        "judgement": columns.encoded(judgements, group_of),
        "first_seen_at": columns.times(ledger.first_seen),
        "anchored_at": columns.times(anchored),
        "shared": ledger.shared,
    }
    JUDGED.send_back(job, shape, str(bucket), judged, refs)
    forged = np.array([state == "forged" for state in states], np.bool_)[case_of]
    anchoring = np.where(anchored != NEVER, 2, columns.flags(sighted["names_anchor"]))
    changes.record(
        job, shape, tally, bucket, ledger, history.Verdicts(judgements, group_of, forged, anchoring)
    )


def judgements_of(job: Job, shard: int) -> tuple[pa.Table, Ints, list[Judgement]]:
    """Return what the buckets sent to a shard, in its row order, with each row's judgement."""
    judged = JUDGED.receive(job, shard)
    order = np.empty(judged.num_rows, np.int64)
    order[columns.ints(judged["row"])] = np.arange(judged.num_rows)
    judged = judged.take(order)
    # Number by first use, so that the same rows give the same bytes whatever the buckets were.
    numbers, texts = columns.labels(judged["judgement"])
    used = columns.combined(numbers)
    decoder = msgspec.json.Decoder(Judgement)
    return (
        judged,
        used,
        [decoder.decode(texts[number]) for number in numbers[columns.firsts(used)].tolist()],
    )


def _time(instants: Ints, row: int) -> int | None:
    return None if instants[row] == NEVER else int(instants[row])
