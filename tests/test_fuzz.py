"""The first cases of each target of `fuzz.py`, and the pipeline on what its issuers sign."""

import random
from collections import Counter

import fuzz
import fuzz_receipts
import pytest

import receipt_audit
from receipt_audit.verification import read_records

from support import cli, table


@pytest.mark.parametrize("name", fuzz.TARGETS)
def test_the_first_cases(name, tmp_path):
    for number in range(8 if name == "ledgers" else 40):
        fuzz.case(name, number, tmp_path)


def test_a_run_judges_what_odd_issuers_sign_as_the_plain_loop_and_an_auditor_do(store):
    chance, trust = random.Random(0), fuzz_receipts.issuers_trust(store.folder)
    for name in fuzz_receipts.ISSUERS:
        lines = (line for _ in range(40) for line in fuzz_receipts.signed_lines(name, chance))
        store.put(f"{name}.jsonl", *lines)
    run = receipt_audit.run(store.archive, trust, store.out, workers=1)
    _, reports = fuzz_receipts.judged(list(read_records([str(store.archive)])), trust)
    names = ("profile", "receipt_id", "integrity", "reason", "binding", "authority", "chain")
    plain = Counter(tuple(getattr(report, name) for name in names) for report in reports)
    assert Counter(tuple(map(row.get, names)) for row in table(run.run_dir, "receipts")) == plain
    assert {row[0] for row in plain if row[2] == "valid"} == set(fuzz_receipts.ISSUERS)
    for size in (150, 5000):
        package = store.folder / f"{size}.zip"
        cli("export", store.out, "--sample", size, "--seed", "x", "--to", package, expect=0)
        cli("reperform", package, expect=0)
