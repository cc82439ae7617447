"""The frozen case sets, through the command line."""

import json
import subprocess
import sys

import pytest

from support import ROOT, cli

CONFORMANCE, CONTRACT = ROOT / "fixtures" / "conformance", ROOT / "fixtures" / "contract"
SETS = sorted((CONFORMANCE / "sets").iterdir())


def lines(path):
    return [json.loads(text) for text in path.read_bytes().splitlines()]


@pytest.mark.parametrize("folder", SETS, ids=lambda folder: folder.name)
def test_run_passes_the_set(folder):
    done = subprocess.run(
        [sys.executable, CONFORMANCE / "check.py", folder], capture_output=True, text=True
    )
    assert done.stdout.strip() == f"{len(lines(folder / 'expected.jsonl'))} passed, 0 failed"


@pytest.mark.parametrize("folder", SETS, ids=lambda folder: folder.name)
def test_verify_passes_the_set(folder):
    printed = cli(
        "verify", folder / "archive.jsonl", "--trust", folder / "policy.toml", "--json"
    ).stdout
    reports = [json.loads(text) for text in printed.splitlines()]
    names = {"receipt_id": "receiptId", "key_id": "keyId", "native_verdict": "nativeVerdict"}
    for case in lines(folder / "expected.jsonl"):
        got = [report for report in reports if report["position"] == case["position"]]
        assert len(got) == len(case["rows"]), case["name"]
        for report, row in zip(got, case["rows"], strict=True):
            for name, wanted in row.items():
                assert report[names.get(name, name)] in (
                    wanted if type(wanted) is list else [wanted]
                ), case["name"]


@pytest.mark.parametrize("case", lines(CONTRACT / "expected.jsonl"), ids=lambda case: case["name"])
def test_the_contracts_tamper_fixtures(case):
    status = {"valid": 0, "invalid": 3, "unknown": 4}[case["integrity"]]
    done = cli(
        "verify",
        CONTRACT / f"{case['name']}.json",
        "--trust",
        CONTRACT / "policy.toml",
        "--json",
        expect=status,
    )
    report = json.loads(done.stdout)
    assert (report["integrity"], report["outcome"]) == (case["integrity"], case["outcome"])
    assert case["code"] in {finding["code"] for finding in report["findings"]}
    assert all(
        finding["rule"] and finding["detail"] and finding["check"] for finding in report["findings"]
    )
    assert "outcome witness" in report["unresolvedEvidence"]
    assert (report["reportVersion"], report["networkMode"], report["verifier"]["name"]) == (
        1,
        "offline",
        "receipt-audit",
    )
    assert len(report["policySha256"]) == 64
