"""What each release wrote still opens, and the audit goes on from it.

Each one's last run is a backfill, with receipts missing and a budget exceeded. Its store has moved since.
"""

import json
import shutil
from functools import partial

import pytest
from make_release import write_key

import receipt_audit
from receipt_audit.schemas.manifest import VERSION

from support import ROOT, Store, cli, snapshot, table

RELEASED = ROOT / "fixtures" / "released"
#: How many receipts were missing in each.
MISSING = {"0.1.0": 3, "0.2.0": 2}


def test_this_release_is_frozen_too():
    assert VERSION in MISSING
    assert {folder.name for folder in RELEASED.iterdir()} == MISSING.keys()


@pytest.fixture(params=MISSING)
def old(tmp_path, request):
    store, release = Store(tmp_path), RELEASED / request.param
    for name, target in (("audit", store.out), ("store", store.archive), ("trust", tmp_path / "t")):
        shutil.copytree(release / name, target, dirs_exist_ok=True)
    store.policy, store.release = tmp_path / "t" / "policy.toml", release
    if any(store.out.glob("runs/*/*.sig")):
        key = write_key(tmp_path / "audit.key")
        store.run, store.backfill = (partial(f, sign_key=key) for f in (store.run, store.backfill))
    return store


def dates(store):
    return {(row["receipt_id"], row["first_seen_at"]) for row in store.table("receipts")}


def open_since(store):
    rows = (row for row in store.table("exceptions") if row["result"] == "fail")
    return {(r["receipt_id"], r["code"], r["first_reported_at"], r["waiver"]) for r in rows}


def owed(failures):
    """A verdict on a signature needs the record. These stay open without it."""
    return {f for f in failures if f[1] in ("RECEIPT_MISSING", "BUDGET_EXCEEDED", "ROOT_MISMATCH")}


def test_the_next_night_keeps_dates_losses_and_the_chain(old):
    before, seen, failures = snapshot(old.out / "runs"), dates(old), open_since(old)
    assert sum(code == "RECEIPT_MISSING" for _, code, *_ in failures) == MISSING[old.release.name]
    for reused in (old.release.name == VERSION, True):
        summary = old.run()
        assert (summary.exit_code(), bool(summary.reused)) == (3, reused)
        assert (dates(old), open_since(old)) == (seen, failures)
        assert summary.count("new_exceptions", "fail") == 0
    assert before.items() <= snapshot(old.out / "runs").items()
    assert summary.run_id.startswith(
        f"{len(list((old.release / 'audit' / 'runs').iterdir())) + 2:06}-"
    )
    cli("check", old.out, expect=0)


def test_what_it_had_seen_is_owed(old):
    ids = {row["receipt_id"] for row in old.table("receipts") if row["integrity"] == "valid"}
    shutil.rmtree(old.archive)
    old.put("new.jsonl", b"{}")
    old.run()
    assert ids <= {name for name, change in old.changes() if change == "missing"}
    assert "BUDGET_EXCEEDED" in {code for _, code in old.exceptions()}


def test_a_backfill_with_the_archives_gone_loses_nothing(old):
    seen, failures = dates(old), open_since(old)
    assert old.backfill().exit_code() == 3
    stale = "FACTS_STALE" in {row["reason"] for row in old.table("receipts")}
    assert stale == (old.release.name != VERSION)
    assert owed(failures) <= open_since(old)
    old.run()
    assert (dates(old), owed(open_since(old))) == (seen, owed(failures))


def test_its_folder_report_package_and_policy_open(old, tmp_path):
    cli("check", old.out, expect=0)
    cli("report", old.out, "--to", tmp_path / "report", expect=0)
    counted = cli("query", old.out, "SELECT count(*) FROM receipts", "--format", "csv").stdout
    latest = old.out / "runs" / (old.out / "latest").read_text().strip()
    assert counted.split()[-1] == str(len(table(latest, "receipts")))
    assert json.loads(cli("reperform", old.release / "package.zip", "--json", expect=0).stdout)
    assert receipt_audit.load_trust(old.policy).policy.keys
