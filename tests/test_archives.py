"""Archives as people keep them."""

import json
import os
import subprocess

import pytest
from archive_forms import EXPECTED, EXPORTS, FORMS, parquet, read, table_text

import issuer as make
from issuer import line
from support import CLI, KEY


@pytest.mark.parametrize("name", [*FORMS, *EXPORTS])
def test_every_form_gives_the_same_verdicts(store, name):
    data, pointer = EXPORTS.get(name) or (FORMS[name], None)
    for at in {None, pointer}:
        found, reader = read(store, name, data, at)
        assert [report.integrity for report in found] == EXPECTED
        assert len({(report.member, report.position) for report in found}) == 4
        assert {problem.status for problem in reader.problems} <= {"skipped"}
        assert reader.sha256 == make.sha(data)
    assert sorted(path.name for path in store.folder.iterdir()) == ["archive", "trust"]


def test_a_run_lists_every_form_as_read(store):
    forms = FORMS | {name: data for name, (data, _) in EXPORTS.items()}
    for name, data in forms.items():
        (store.archive / name).write_bytes(data)
    assert store.run().valid == 3 * len(forms)
    assert len({row["record_id"] for row in store.table("receipts")}) == 4 * len(forms)
    assert {
        os.path.basename(row["archive"]): (row["records"], row["bytes"], row["sha256"])
        for row in store.table("archives")
        if row["status"] == "read"
    } == {name: (4, len(data), make.sha(data)) for name, data in forms.items()}


def test_verify_reads_any_form_from_standard_input(store):
    command = [CLI, "verify", "-", "--trust", store.policy, "--json"]
    done = subprocess.run(command, input=EXPORTS["text.parquet"][0], capture_output=True)
    printed = [json.loads(text) for text in done.stdout.splitlines()]
    assert [(r["archive"], r["integrity"]) for r in printed] == [("-", v) for v in EXPECTED]


def test_an_export_cannot_make_a_genuine_receipt_invalid(store):
    typed = parquet(doc=[KEY.gsr("a", extra=1), KEY.gsr("b")])
    found, _ = read(store, "a.parquet", typed)
    assert [report.reason for report in found] == ["SIGNATURE_VALID", "RECORD_REBUILT"]
    excel = table_text([line(KEY.gsr("a", note="Société")).decode()]).decode().encode("cp1252")
    assert read(store, "a.csv", excel)[0][0].reason == "RECORD_CHANGED_BY_EXPORT"
