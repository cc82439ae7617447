"""Closing a quarter: spend, the reconciliation, the register, and figures that tie."""

import csv
import json
import shlex
import zipfile
from collections import Counter
from datetime import UTC, datetime
from fractions import Fraction

import pytest

from receipt_audit.analysis.period import Period
from receipt_audit.report.completeness import statements

from issuer import edited, outcome_witness, purchase, sha
from support import GATEWAY, KEY, ROOT, Store, cli, refused

QUARTER = ("--from", "2026-07-01", "--until", "2026-10-01")
FIELDS = {
    "payment_reference": "/payment/tx_hash",
    "amount": "/payment/amount_atomic",
    "asset": "/payment/asset",
    "agent": "/payment/payer",
    "tool": "/synthesis/tool",
    "decision": "/payment/decision",
}
FINANCE = {
    "assets": [
        {"name": "USDC", "decimals": 6, "aliases": ["USD Coin"]},
        {"name": "EUR", "decimals": 2},
        {"name": "WEI", "decimals": 18},
    ],
    "units": [{"name": "Sales", "agents": ["sales_*"]}, {"name": "Ops", "agents": ["oati:*"]}],
}
WAIVER = {"reason": "Known", "expires": "2999-01-01", "receipt_id": "waived"}
WAIVER |= {"owner": "Payables", "approver": "Controller", "ticket": "FIN-7"}


def tx(name):
    return f"0x{sha(name)}"


def paid(name, dollars=1, at="2026-08-03T09:00:00Z", **more):
    payment = {"asset": "USDC", "amount_atomic": str(dollars * 10**6), "tx_hash": tx(name)}
    return KEY.gsr(name, at, payment=payment | {"payer": "sales_1"} | more)


def broken(receipt):
    return edited(receipt, "/synthesis/tool", "other")


def bought(name, **members):
    return GATEWAY.receipt(name, **purchase("2.50", billing_reference=name) | members)


@pytest.fixture(scope="module")
def closed(tmp_path_factory):
    """Three nights, pruned to one, then reconciled and reported on."""
    store = Store(tmp_path_factory.mktemp("quarter"))
    trust = {"fields": FIELDS, "witnesses": [outcome_witness("bounced", "failed")]}
    kept = [
        *[paid("copied", 2)] * 2,
        paid("unbooked", 3, payer="salesX"),
        paid("short", 4),
        paid("other-asset", 5),
        paid("booked-twice", 6),
        paid("first", 7),
        paid("second", 8, tx_hash=tx("first")),
        paid("denied", 9, decision="DENY"),
        paid("bounced", 10),
        paid("june", 11, "2026-06-30T23:59:59Z"),
        paid("september", 12, "2026-09-30T23:59:59Z"),
        paid("wei", asset="WEI", amount_atomic="12345678901234567890123456789"),
        broken(paid("waived", 13)),
        *(broken(paid(f"huge-{n}", asset="X", amount_atomic="9" * 20)) for n in range(2)),
        bought("INV-1"),
        bought("INV-1", id="oati:receipt:early", outcome="pending"),
        bought("INV-2", outcome="pending"),
        bought("INV-3", outcome="failed"),
        bought("INV-4", decision="deny", outcome="denied"),
    ]
    deploy = [paid(f"deploy-{n}", at="2026-05-01T00:00:00Z") for n in range(30)]
    mended = [paid(f"mended-{n}", decision="deny") for n in range(30)]
    away, lost = paid("away", decision="deny"), paid("lost", 14)
    store.put("a.jsonl", *kept, *deploy, *map(broken, mended), away, lost)
    store.trusting(top=FINANCE, **trust).run()
    store.put("a.jsonl", *kept, *deploy, *mended)
    store.trusting(top=FINANCE | {"waivers": [WAIVER]}, anchor_within_hours=10**6, **trust).run()
    store.put("a.jsonl", *kept, *deploy, *mended, away)
    store.put("b.jsonl.xz.7z", b"7z\xbc\xaf\x27\x1c")
    store.trusting(top=FINANCE | {"waivers": [WAIVER]}, **trust).run(accept_policy="Issuer is slow")
    cli("prune", store.out, "--keep", 1, expect=0)

    rows = [(tx(name).upper(), amount, "usd coin", "2026-08-04") for name, amount in (
        ("copied", 2), ("short", 40), ("booked-twice", 60), ("booked-twice", 6), ("first", 8),
        ("denied", 9), ("waived", 13), ("nothing", 15), ("june", 11),
    )]  # fmt: skip
    rows += [
        (tx("other-asset"), 5, "EUR", "2026-08-04"),
        (tx("september"), 12, "USDC", "2026-10-01"),
    ]
    rows += [(tx("wei"), "12345678901.234567890123456789", "WEI", "2026-08-04")]
    rows += [(name, "2.50", "EUR", "2026-08-04") for name in ("INV-1", "INV-2", "=1+1")]
    with (store.folder / "ledger.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("Ref", "Amount", "Currency", "Date"), *rows])
    store.report = store.folder / "report"
    store.reconcile = ("reconcile", store.out, store.folder / "ledger.csv", "--reference", "ref", "--amount", "amount")  # fmt: skip
    done = cli(*store.reconcile, "--to", store.report, *QUARTER, "--json", expect=3)
    store.reconciled = json.loads(done.stdout)
    cli("report", store.out, "--to", store.report, *QUARTER, expect=0)
    store.summary = json.loads((store.report / "summary.json").read_text())
    return store


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def added(amounts):
    total = Counter()
    for by_asset in amounts:
        total.update({asset: Fraction(amount) for asset, amount in by_asset.items()})
    return total


def test_spend_counts_each_payment_once_and_exactly(closed):
    spend = closed.summary["spend"]
    assert spend["amounts"] == {"EUR": "5", "USDC": "47", "WEI": "12345678901.234567890123456789"}
    assert {name: row["receipts"] for name, row in spend["not_counted"].items()} == {
        "copy": 1, "denied": 33, "failed": 2, "not valid": 3, "superseded": 1,
    }  # fmt: skip
    assert spend["not_counted"]["not valid"]["amounts"]["X"] == str(2 * (10**20 - 1))
    usdc = spend["by_asset"][0]
    assert (usdc["payments_before"], usdc["amount_before"]) == (31, "41")
    assert [(row["name"], row["amount"]) for row in usdc["unit"]] == [("Sales", "44"), (None, "3")]
    sql = (
        "SELECT sum(amount) AS total FROM spend WHERE asset = 'USDC' AND signed_at >= '2026-07-01'"
    )
    assert json.loads(cli("query", closed.out, sql, "--json").stdout) == {"total": "47"}


def test_each_kind_of_difference(closed):
    rows = rows_of(closed.report / "differences.csv")
    assert sorted((r["result"], r["receipt_id"], r["ledger_amount"]) for r in rows) == [
        ("amount_differs", "other-asset", "5"),
        ("amount_differs", "short", "40"),
        ("duplicate_payment", "", "60"),
        ("duplicate_receipt", "first", ""),
        ("no_payment", "unbooked", ""),
        ("no_receipt", "", "15"),
        ("no_receipt", "", "2.5"),
        ("no_receipt", "denied", "9"),
        ("other_period", "june", "11"),
        ("other_period", "september", "12"),
        ("receipt_not_valid", "waived", "13"),
    ]
    counts = Counter(row["result"] for row in rows) + Counter(matched=6, differences=9)
    assert {name: closed.reconciled[name] for name in counts} == counts
    assert "'=1+1" in {row["reference"] for row in rows}


def test_instalments_dollars_and_an_old_receipt_paid_again(closed, tmp_path):
    rows = [
        *((tx("short"), amount, "2026-08-04") for amount in ("$1.50", "$2.50")),
        *((tx("copied"), amount, "2026-08-04") for amount in ("20", "-20", "2")),
        *((tx("unbooked"), amount, "2026-08-04") for amount in ("3", "-3")),
        ("INV-1", "$2.50", "2026-08-04"),
        (tx("deploy-0"), "1", "2026-08-04"),
        (tx("deploy-1"), "1", "2026-06-30"),
    ]
    (tmp_path / "l.csv").write_text("\n".join(map(",".join, [("ref", "amount", "date"), *rows])))
    command = (*closed.reconcile[:2], tmp_path / "l.csv", *closed.reconcile[3:], *QUARTER)
    summary = json.loads(cli(*command, "--to", tmp_path, "--json", expect=3).stdout)
    assert [
        (row["result"], row["ledger_row"])
        for row in rows_of(tmp_path / "differences.csv")
        if row["ledger_row"]
    ] == [("amount_differs", "9"), ("booked_late", "10"), ("duplicate_payment", "8")]
    matched = summary["totals"]["matched"]
    assert (matched["ledger_rows"], matched["receipts"]) == (6, {"USDC": "9"})


def test_a_late_row_is_no_instalment(closed, tmp_path):
    rows = [(tx("short"), "1.50", "2026-08-04"), (tx("short"), "2.50", "2026-12-20")]
    (tmp_path / "l.csv").write_text("\n".join(map(",".join, [("ref", "amount", "date"), *rows])))
    cli(
        *closed.reconcile[:2],
        tmp_path / "l.csv",
        *closed.reconcile[3:],
        "--from",
        "2026-07-01",
        "--to",
        tmp_path,
        expect=3,
    )
    booked = (row for row in rows_of(tmp_path / "differences.csv") if row["ledger_row"])
    assert sorted(row["result"] for row in booked) == ["amount_differs", "duplicate_payment"]


def test_the_register_keeps_what_ended_and_groups_by_cause(closed):
    causes = closed.summary["register"]["by_cause"]
    told = {
        (c["status"], *c["codes"]): (c["receipts"], c["exceptions"], c["amounts"]) for c in causes
    }
    (mended,) = (key for key in told if key[0] == "repaired")
    assert mended[1:] == ("DIGEST_MISMATCH", "SIGNATURE_INVALID")
    assert told[mended] == (30, 60, {"USDC": "30"})
    assert told["restored", "RECEIPT_MISSING"] == (1, 1, {"USDC": "1"})
    assert told["open", "RECEIPT_MISSING"] == (1, 1, {"USDC": "14"})
    (waived,) = (cause for cause in causes if cause["status"] == "waived")
    assert [waived[n] for n in ("owner", "approver", "ticket")] == [
        "Payables",
        "Controller",
        "FIN-7",
    ]
    assert waived["first_raised"] < waived["first_closed"]
    assert [entry["reason"] for entry in closed.summary["policy_changes"]] == [
        None,
        "Issuer is slow",
    ]
    page = (closed.report / "index.html").read_text()
    assert all(text in page for text in ("FIN-7", "Issuer is slow", "Files not audited: 1;"))


def test_every_figure_ties_with_the_others(closed):
    summary, ledger = closed.summary, closed.reconciled
    whole, register, spend = summary["completeness"], summary["register"], summary["spend"]
    for lines in statements(whole).values():
        *terms, result = lines.values()
        assert sum(terms) == result
    history = closed.table("history")
    assert whole["closing"] == sum(row["state"] == "present" and row["owed"] for row in history)
    assert (whole["missing"], whole["still_missing"], whole["stored"]["copies"]) == (2, 1, 1)
    assert "now missing: 1;" in summary["headline"][0]["lines"][0]["text"]
    assert whole["stored"]["rows"] == sum(row["receipts"] for row in summary["scope"].values())
    in_period = summary["scope"]["in_period"]["receipts"]
    assert sum(summary["assurance"]["claims"]["integrity"].values()) == in_period
    bars = summary["timeline"]["bars"]
    assert sum(bar["valid"] + bar["invalid"] + bar["unknown"] for bar in bars) == in_period
    assert (
        spend["payments"] + sum(r["receipts"] for r in spend["not_counted"].values()) == in_period
    )

    listed = Counter(row["status"] for row in rows_of(closed.report / "register.csv"))
    assert listed == {name: fate["exceptions"] for name, fate in register["by_status"].items()}
    assert listed.total() == register["total"] == sum(c["exceptions"] for c in register["by_cause"])
    standing = listed["open"] + listed["waived"]
    assert (
        standing == summary["exceptions"]["total"] == len(rows_of(closed.report / "exceptions.csv"))
    )
    assert standing + summary["exceptions"]["outside_period"] == len(closed.table("exceptions"))
    for status, fate in register["by_status"].items():
        own = (cause["amounts"] for cause in register["by_cause"] if cause["status"] == status)
        assert added(own) == added([fate["amounts"]])

    for asset in spend["by_asset"]:
        for dimension in ("unit", "agent", "tool"):
            total = sum(Fraction(row["amount"]) for row in asset[dimension])
            assert total == Fraction(spend["amounts"][asset["asset"]])
    for side, count in (("ledger", "ledger_rows"), ("receipts", "receipt_rows")):
        assert added(t[side] for t in ledger["totals"].values()) == added([ledger["whole"][side]])
        assert sum(total[count] for total in ledger["totals"].values()) == ledger["whole"][count]
    assert (ledger["whole"]["ledger"]["USDC"], ledger["whole"]["receipts"]) == (
        "164",
        spend["amounts"],
    )


def test_one_unit_and_its_printed_sample(closed, tmp_path):
    cli("report", closed.out, "--to", tmp_path, *QUARTER, "--unit", "Ops", expect=0)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["spend"]["amounts"], summary["scope"]["in_period"]["receipts"]) == (
        {"EUR": "5"},
        5,
    )
    assert (
        "sales_1"
        not in (tmp_path / "index.html").read_text() + (tmp_path / "register.csv").read_text()
    )
    for command, size in ((summary["sample_command"], 5), (closed.summary["sample_command"], 25)):
        cli(*shlex.split(command.replace("DIR", str(closed.out)))[1:], cwd=tmp_path, expect=0)
        index = json.loads(zipfile.ZipFile(tmp_path / "sample.zip").read("package.json"))
        ids = [receipt["receipt_id"] for receipt in index["receipts"]]
        assert (len(ids), [name for name in ids if name.startswith(("deploy", "june"))]) == (
            size,
            [],
        )
    refused("report", closed.out, "--to", tmp_path, "--unit", "ops", saying="it has Sales, Ops")


def test_a_reconciliation_must_be_of_the_same_period_and_unedited(closed, tmp_path):
    cli(*closed.reconcile, "--to", tmp_path, expect=3)
    refused("report", closed.out, "--to", tmp_path, *QUARTER, saying="another period")
    (tmp_path / "differences.csv").write_text("")
    refused("report", closed.out, "--to", tmp_path, saying="was edited")


def test_a_run_of_the_first_release(tmp_path):
    released = ROOT / "fixtures" / "released" / "0.1.0"
    cli("report", released / "audit", "--to", tmp_path, expect=0)
    old, new = (
        json.loads((f / "summary.json").read_text()) for f in (released / "report", tmp_path)
    )
    for name, part in old.items():
        assert not isinstance(part, dict) or part.keys() <= new[name].keys()
    assert (new["completeness"]["closing"], new["completeness"]["still_missing"]) == (45, 3)
    cli("reperform", released / "package.zip", expect=0)


@pytest.mark.parametrize(
    ("start", "until", "earlier"),
    [((2026, 1, 1), (2026, 4, 1), (2025, 10, 1)), ((2026, 3, 2), (2026, 3, 9), (2026, 2, 23))],
)
def test_the_period_before(start, until, earlier):
    start, until, earlier = (datetime(*day, tzinfo=UTC) for day in (start, until, earlier))
    assert Period(start, until).before == (earlier, start)


def test_a_broken_chain_is_on_the_first_page(tmp_path):
    chained = ROOT / "fixtures" / "formats" / "agent-receipt"
    lines = (chained / "receipts.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "a.jsonl").write_bytes(b"".join(lines[:1] + lines[2:]))
    cli(
        "run",
        tmp_path / "a.jsonl",
        "--trust",
        chained / "signing.key.pub",
        "--out",
        tmp_path / "o",
        expect=3,
    )
    assert "Is it complete? No." in cli("report", tmp_path / "o", "--to", tmp_path, expect=0).stdout
    page = (tmp_path / "index.html").read_text()
    assert ("Chains of receipts broken: 1;" in page, "<th>Broken chain</th>" in page) == (
        True,
        True,
    )
