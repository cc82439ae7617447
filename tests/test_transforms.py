"""The transforms, in a user's own pipeline."""

import apache_beam as beam
import pytest
from apache_beam.testing.util import assert_that, equal_to

import receipt_audit
from receipt_audit import transforms as stages
from receipt_audit.transforms import ReadRecords, VerifyRecords

from issuer import edited, line
from support import DEMO, KEY, comparable, table

TRUST = receipt_audit.load_trust(DEMO / "policy.toml")


def test_single_records_and_where_they_came_from(store):
    path = store.put("a.jsonl", KEY.gsr("a"), edited(KEY.gsr("b"), "/payment/asset", "DAI"))
    with beam.Pipeline("FnApiRunner") as pipeline:
        read = pipeline | "Paths" >> beam.Create([str(store.archive)]) | ReadRecords()
        given = pipeline | "Values" >> beam.Create([line(KEY.gsr("c")), KEY.gsr("d"), "{"])
        reports = (read, given) | beam.Flatten() | VerifyRecords(store.trust) | beam.Reshuffle()
        expected = [
            ("a", "valid", str(path)),
            ("b", "invalid", str(path)),
            ("c", "valid", None),
            ("d", "valid", None),
            (None, "invalid", None),
        ]
        rows = reports | beam.Map(lambda r: (r.receipt_id, r.integrity, r.archive))
        assert_that(rows, equal_to(expected))


def test_a_record_in_a_batch_is_judged_alone_and_keeps_its_time():
    lines = [
        text
        for path in sorted((DEMO / "archive").rglob("*.jsonl"))
        for text in path.read_bytes().splitlines()
    ] * 2

    def shown(report, time):
        return time, report.receipt_id, report.integrity, report.findings

    expected = [shown(r, n) for n, x in enumerate(lines) for r in receipt_audit.verify(x, TRUST)]
    assert {row[2] for row in expected} == {"valid", "invalid", "unknown"}
    with beam.Pipeline("FnApiRunner") as pipeline:
        rows = (
            pipeline
            | beam.Create(list(enumerate(lines)))
            | beam.MapTuple(lambda time, text: beam.window.TimestampedValue(text, time))
            | VerifyRecords(TRUST)
            | beam.Map(lambda report, time=beam.DoFn.TimestampParam: shown(report, int(time)))
        )
        assert_that(rows, equal_to(expected))


def test_a_record_in_several_windows_has_one_report_in_each():
    with beam.Pipeline("FnApiRunner") as pipeline:
        counts = (
            pipeline
            | beam.Create(["{}"] * 1500, reshuffle=False)
            | beam.Map(beam.window.TimestampedValue, 100)
            | beam.WindowInto(beam.window.SlidingWindows(30, 10))
            | VerifyRecords(TRUST)
            | beam.CombineGlobally(beam.combiners.CountCombineFn()).without_defaults()
        )
        assert_that(counts, equal_to([1500] * 3))


def audited(folder, *names):
    job = stages.Job.of([DEMO / "archive"], TRUST, folder, workers=3)
    with beam.Pipeline("FnApiRunner") as flow:
        for name in ("ReadArchives", "VerifyArchives", *names, "Conclude", "WriteTables"):
            flow |= getattr(stages, name)(job)
    return folder


def test_all_the_stages_give_the_rows_of_run(demo, tmp_path):
    every = ("CheckSynthesisProofs", "JudgeFacts", "RebuildAcrRoots", "MatchEvidence")
    run_dir = demo / "runs" / (demo / "latest").read_text().strip()
    assert comparable(audited(tmp_path, *every)) == comparable(run_dir)
    with pytest.raises(receipt_audit.UsageError, match="not empty"):
        audited(tmp_path)


def test_a_stage_that_is_left_out_passes_nothing(tmp_path):
    def results(folder, profile, claim):
        return {row[claim] for row in table(folder, "receipts") if row["profile"] == profile}

    bare = audited(tmp_path / "bare", "JudgeFacts")
    roots = audited(tmp_path / "roots", "JudgeFacts", "RebuildAcrRoots")
    assert results(bare, "acr", "binding") == results(roots, "gsr", "binding") == {"unknown"}
    assert results(roots, "acr", "binding") >= {"pass", "fail"}
    assert "valid" not in results(bare, "synthesis-proof", "integrity")
