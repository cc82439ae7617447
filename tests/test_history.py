"""What has been seen is owed: evidence, policies, waivers, clocks and damage, over several nights."""

import os
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

import receipt_audit
from receipt_audit.transforms import gather

import issuer as make
from issuer import edited
from support import CALCULATOR, KEY, cli

A, B, C = (KEY.gsr(name) for name in "abc")
OUTPUT = make.output_evidence("a")
TX = f"0x{'1' * 64}"
STOLEN = {"key_history": [{"key_id": KEY.id, "compromised_at": "2026-07-01T00:00:00Z"}]}


def closed(store):
    return sorted((row["code"], row["closed_as"]) for row in store.table("closed"))


def test_evidence_is_owed_for_a_retention_of_its_own(store):
    store.trusting(output_hash="jcs").put("r.jsonl", A)
    path = store.put("e.jsonl", OUTPUT)
    store.run()
    path.unlink()
    assert (store.run().exit_code(), store.exceptions()) == (3, [("a", "EVIDENCE_GONE")])
    assert store.changes() == [("a", "binding"), ("a", "missing")]
    store.put("e.jsonl", edited(OUTPUT, "/body/source", "elsewhere"))
    store.run()
    assert store.exceptions() == [("a", "EVIDENCE_REPLACED"), ("a", "OUTPUT_MISMATCH")]
    store.put("e.jsonl", OUTPUT)
    assert store.run().exit_code() == 0
    path.unlink()
    store.trusting(output_hash="jcs", top={"evidence_retention_days": 30})
    assert store.run(accept_policy="Outputs are kept for a month.").exit_code() == 0
    store.put("r.jsonl", B)
    store.run()
    assert store.exceptions() == [("a", "RECEIPT_MISSING")]


@pytest.mark.parametrize(
    ("strict", "loose"),
    [
        (STOLEN, {}),
        ({"key_history": [{"key_id": KEY.id, "retired_at": "2026-07-01T00:00:00Z"}]}, {}),
        ({"output_hash": "jcs"}, {}),
        ({"top": {"retention_days": 3650}}, {"top": {"retention_days": 30}}),
        (STOLEN, STOLEN | {"on_compromise": "trust-claimed-time"}),
        ({"witnesses": [make.outcome_witness("a", "failed")]}, {}),
    ],
)
def test_a_looser_policy_needs_a_recorded_decision(store, strict, loose):
    store.trusting(**strict).put("r.jsonl", A)
    first = store.run()
    with pytest.raises(receipt_audit.UsageError, match="--accept-policy"):
        store.trusting(**loose).run()
    assert (store.out / "latest").read_text().strip() == first.run_id
    accepted = store.backfill(accept_policy="It was a mistake.")
    assert "It was a mistake." in Path(accepted.run_dir, "manifest.json").read_text()
    assert store.trusting(**strict).run().counts["integrity"] == first.counts["integrity"]


def test_an_accepted_policy_ends_the_failure_of_a_dropped_witness(store):
    store.trusting(witnesses=[make.outcome_witness("a", "failed")]).put("r.jsonl", A)
    assert store.run().exit_code() == 3
    assert store.trusting().run(accept_policy="Wrong account.").exit_code() == 0
    assert closed(store) == [("OUTCOME_FAILED", "accepted")]


def test_an_unaudited_file_that_is_deleted_was_not_restored(store):
    store.put("r.jsonl", A)
    paths = [store.archive / name for name in ("deleted", "mended")]
    for path in paths:
        path.write_bytes(bytes(range(128, 256)) * 40)
    store.run()
    paths[0].unlink()
    store.put("mended", B)
    store.run()
    ended = {Path(row["archive"]).name: row["closed_as"] for row in store.table("closed")}
    assert ended == {"deleted": "removed", "mended": "restored"}


def test_waivers_name_archives_by_glob_and_one_that_matches_nothing_is_reported(store):
    waivers = [
        {"reason": reason, "expires": "2999-01-01", "archive": archive}
        for reason, archive in (("a test feed", "tests/*.jsonl"), ("a typo", "tets/*"))
    ]
    forged = [edited(receipt, "/payment/asset", "DAI") for receipt in (B, C)]
    store.trusting(top={"waivers": waivers}).put("r.jsonl", A)
    store.put("tests/1.jsonl", forged[0])
    summary = store.cli_run(expect=0)
    assert (summary["open"], summary["unused_waivers"]) == (0, ["a typo"])
    store.put("tests/2.jsonl", forged[1])
    store.run()
    assert {name for name, _ in store.exceptions()} == {"c"}


@pytest.mark.parametrize(
    ("before", "after", "exit_code"),
    [
        (A, KEY.gsr("a", tx=TX), 0),
        (KEY.gsr("a", tx=TX), A, 3),
        (KEY.gsr("a", tx=TX), KEY.gsr("a", tx=TX.replace("1", "2")), 3),
    ],
)
def test_only_pending_to_anchored_is_a_normal_change(store, before, after, exit_code):
    for record in (before, after):
        store.put("r.jsonl", edited(record, "/signature", A["signature"]))
        store.run()
    assert store.last.exit_code() == exit_code


def test_one_run_with_a_clock_ten_years_fast(store, monkeypatch):
    class Fast(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + timedelta(days=3652)

    young = CALCULATOR.receipt("young", at=f"{datetime.now(UTC):%Y-%m-%d}T00:00:00.000Z")
    store.trusting(top={"retention_days": 365}).put("r.jsonl", A, young)
    store.run()
    store.put("r.jsonl", A, B)
    with monkeypatch.context() as patch:
        patch.setattr(gather, "datetime", Fast)
        store.run()
    assert [change for _, change in store.changes()] == ["missing"]
    store.put("r.jsonl", A, B, C)
    store.run()
    assert [change for _, change in store.changes()] == ["missing"]
    assert max(store.column("first_seen_at").values()) < datetime.now(UTC)


def flip(folder):
    for part in Path(folder).iterdir():
        data = bytearray(part.read_bytes())
        data[len(data) // 2] ^= 1
        part.unlink()  # Earlier runs may share it.
        part.write_bytes(data)


@pytest.mark.parametrize("name", ["history", "archives", "receipts", "exceptions", "findings"])
def test_a_flipped_bit_is_reported_and_nothing_is_forgotten(store, name):
    store.trusting(output_hash="jcs").put("r.jsonl", A, B, C)
    wrong = store.put("e.jsonl", edited(OUTPUT, "/body/source", "elsewhere"))
    store.run()
    wrong.unlink()
    store.put("r.jsonl", A, B)
    store.run()
    seen, known = store.column("first_seen_at"), store.exceptions()
    flip(f"{store.last.run_dir}/{name}")
    assert known == [("a", "OUTPUT_MISMATCH"), ("c", "RECEIPT_MISSING")]
    store.put("r.jsonl", A)
    assert store.run().exit_code() == 3
    assert set(store.exceptions()) == {*known, ("b", "RECEIPT_MISSING"), ("", "RUN_DAMAGED")}
    store.put("r.jsonl", A, B, C, OUTPUT)
    assert store.run().exit_code() == 0
    assert store.column("first_seen_at").items() >= seen.items()


def test_damage_that_cannot_be_rebuilt_gives_the_way_on(store):
    store.put("r.jsonl", A)
    first = store.run()
    store.put("s.jsonl", B)
    second = store.run()
    for name in ("history", "receipts"):
        flip(f"{second.run_dir}/{name}")
    with pytest.raises(receipt_audit.LedgerError, match=f"write {first.run_id} into `latest`"):
        store.run()
    shutil.move(second.run_dir, store.folder)
    (store.out / "latest").write_text(first.run_id)
    assert (store.run().exit_code(), store.last.valid) == (0, 2)


def test_prune_deletes_only_what_a_manifest_names(store):
    store.put("r.jsonl", A)
    notes = [Path(store.run().run_dir, "notes.txt"), store.out / "facts" / "notes.txt"]
    for note in notes:
        note.write_text("ours")
    store.put("r.jsonl", A, B)
    store.run()
    cli("prune", store.out, "--keep", 1, expect=0)
    assert [note.read_text() for note in notes] == ["ours", "ours"]
    assert not list(notes[0].parent.rglob("*.parquet"))


def test_an_output_folder_whose_name_is_not_utf_8(store):
    store.put("r.jsonl", A)
    store.out = store.folder / os.fsdecode(b"caf\xe9")
    done = cli(*store.command(), errors="replace")
    assert (done.returncode, "UTF-8" in done.stderr, store.out.exists()) == (2, True, False)
