"""Conclude one shard, and write its parts of `receipts`, `evidence` and `findings`."""

from hashlib import sha256
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from receipt_audit.core.conclude import Verdict, conclude
from receipt_audit.core.match.stratalize import CANDIDATE
from receipt_audit.core.profiles import PROFILES, is_evidence
from receipt_audit.engine import columns, facts_table, parts
from receipt_audit.engine.alerting import raise_exceptions
from receipt_audit.engine.columns import LABEL, Ints, Mask
from receipt_audit.engine.job import Job, Layout, Tally
from receipt_audit.engine.judging import judgements_of
from receipt_audit.engine.matching import ANSWERS
from receipt_audit.schemas.codes import alerts
from receipt_audit.schemas.findings import CLAIMS, Finding, Findings
from receipt_audit.schemas.tables import EVIDENCE, RECEIPTS, TEXT

_FROM_FACTS = ["id", "steps", *(name for name in RECEIPTS.names if name in facts_table.FACTS.names)]
_LISTS = ("unresolved_evidence", "limits")


def write_shard(job: Job, layout: Layout, tally: Tally, shard: int) -> None:
    facts = facts_table.read_shard(job, shard, _FROM_FACTS)
    judged, verdict_of, verdicts = _verdicts(job, shard)
    rows: dict[str, Any] = {name: columns.whole(facts[name]) for name in facts.column_names}
    rows |= {name: judged[name] for name in ("first_seen_at", "anchored_at")}
    rows |= _verdict_columns(verdicts, verdict_of)

    def test(predicate: Any) -> Mask:
        return np.array(list(map(predicate, verdicts)), np.bool_)[verdict_of]

    evidence = test(lambda verdict: is_evidence(verdict.profile))
    is_source = evidence & test(lambda verdict: verdict.profile in PROFILES)
    rows |= {
        "record_id": _record_ids(facts),
        "kind": rows["profile"],
        "receipt_id": _only(rows["id"], ~is_source),
        "source_id": _only(rows["id"], is_source),
        "validation_scope": _only(
            rows["validation_scope"], test(lambda verdict: verdict.integrity == "valid")
        ),
    }
    table, part = pa.table(rows), f"part-{shard:05}"
    for name, schema, wanted in (
        ("receipts", RECEIPTS, ~evidence),
        ("evidence", EVIDENCE, evidence),
    ):
        if wanted.any():
            selected = table.select(schema.names)
            parts.write_part(
                job, tally, name, part, selected if wanted.all() else selected.filter(wanted)
            )

    row_of, findings = _explode([verdict.findings for verdict in verdicts], verdict_of)
    findings["record_id"] = pa.DictionaryArray.from_arrays(row_of, rows["record_id"], safe=False)
    findings["receipt_id"] = pc.dictionary_encode(rows["receipt_id"]).take(row_of)
    parts.write_part(job, tally, "findings", part, findings)

    row_of, findings = _explode(
        [tuple(filter(alerts, verdict.findings)) for verdict in verdicts], verdict_of
    )
    about = table.select(
        [
            "record_id",
            "receipt_id",
            "profile",
            "key_id",
            "archive",
            "signed_at",
            "signed_sha256",
            "record_sha256",
        ]
    ).take(row_of)
    raised = {name: about[name] for name in about.column_names} | findings
    raised["subject"] = pc.coalesce(about["signed_sha256"], about["record_sha256"])
    raise_exceptions(job, layout, f"shard-{shard}", pa.table(raised))
    _count(tally, verdicts, verdict_of)


def _verdicts(job: Job, shard: int) -> tuple[pa.Table, Ints, list[Verdict]]:
    """Conclude once for each combination of a judgement and the answers of the match."""
    judged, judgement_of, judgements = judgements_of(job, shard)
    topics: list[tuple[Ints, list[Findings]]] = []
    for channel in ANSWERS.values():
        if (answers := channel.receive(job, shard)).num_rows:
            numbers, distinct = columns.decoded(answers["findings"], Findings)
            # A parent mandate or a state claim may be answered from several buckets: the fullest counts.
            order = np.argsort(np.array(list(map(len, distinct)))[numbers], kind="stable")
            answer_of = np.zeros(judged.num_rows, np.int64)
            answer_of[columns.ints(answers["row"])[order]] = numbers[order] + 1
            topics.append((answer_of, distinct))
    verdict_of = columns.combined(judgement_of, *(answer_of for answer_of, _ in topics))
    verdicts = [
        conclude(
            judgements[judgement_of[row]],
            (distinct[answer_of[row] - 1] for answer_of, distinct in topics if answer_of[row]),
        )
        for row in columns.firsts(verdict_of).tolist()
    ]
    return judged, verdict_of, verdicts


def _verdict_columns(verdicts: list[Verdict], verdict_of: Ints) -> dict[str, Any]:
    result = {}
    for name in Verdict.__struct_fields__:
        values = [getattr(verdict, name) for verdict in verdicts]
        if name in _LISTS:
            result[name] = pa.array(values, pa.list_(LABEL)).take(verdict_of)
        elif name != "findings":
            result[name] = columns.spread(values, verdict_of)
    return result


def _explode(patterns: list[Findings], pattern_of: Ints) -> tuple[Any, dict[str, Any]]:
    """Make a row for each finding of each fact. Return each one's fact, and the finding's columns."""
    distinct: dict[Finding, int] = {}
    flat = np.array(
        [distinct.setdefault(f, len(distinct)) for pattern in patterns for f in pattern], np.int32
    )
    lengths = np.array(list(map(len, patterns)))
    row_of, index = columns.ragged((np.cumsum(lengths) - lengths)[pattern_of], lengths[pattern_of])
    finding_of = flat[index]
    names = Finding.__struct_fields__
    return pa.array(row_of), {
        n: columns.spread([getattr(f, n) for f in distinct], finding_of) for n in names
    }


def _record_ids(facts: pa.Table) -> Any:
    """An id is the place of its object: the archive and member, the position, and the slot."""
    (archive_of, archives) = columns.labels(facts["archive"])
    (member_of, members) = columns.labels(facts["member"])
    origin_of = columns.combined(archive_of, member_of)
    origins = [
        sha256(
            msgspec.json.encode((archives[archive_of[row]], members[member_of[row]]))
        ).hexdigest()[:20]
        for row in columns.firsts(origin_of).tolist()
    ]
    place = (facts[name].cast(TEXT) for name in ("position", "slot"))
    return columns.whole(
        pc.binary_join_element_wise(pa.array(origins).take(origin_of), *place, "-")
    )


def _only(column: Any, mask: Mask) -> Any:
    return column if mask.all() else columns.pick(column, np.where(mask, np.arange(len(mask)), -1))


def _count(tally: Tally, verdicts: list[Verdict], verdict_of: Ints) -> None:
    counts = tally.counts
    for verdict, rows in zip(verdicts, np.bincount(verdict_of).tolist(), strict=True):
        for code in {finding.code for finding in verdict.findings if finding.result != "pass"}:
            counts["codes"][code] += rows
        if verdict.status is not None:
            counts["evidence"][verdict.status] += rows
            continue
        counts["profiles"][verdict.profile or "unrecognised"] += rows
        if verdict.issuer is not None:
            counts["keys"][f"{verdict.issuer}/{verdict.key_id}"] += rows
        for claim in CLAIMS:
            if (result := getattr(verdict, claim)) is not None:
                counts[claim][result] += rows
        for rule in {
            finding.rule for finding in verdict.findings if finding.rule.startswith(CANDIDATE)
        }:
            counts["candidates"][rule.removeprefix(CANDIDATE)] += rows
