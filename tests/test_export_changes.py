"""What a log or an export does to the bytes is no forgery, and never a pass."""

import json

import agent_issuer
import chained_issuers
import pytest
from archive_forms import docker, read
from fuzz_receipts import SIGNER, issuers_trust

import receipt_audit

from issuer import edited, line, output_evidence, sha
from support import KEY, cli, table

CHANGED = "RECORD_CHANGED_BY_EXPORT"
PREFIX = b"09:00 INFO "


def straddling(make, character, before):
    """Return a log's line in which `before` bytes of the character lie ahead of Docker's second cut."""
    offset = line(make(character)).index(character.encode())
    return PREFIX + line(make("x" * (32768 - len(PREFIX) - offset - before) + character)) + b"\n"


@pytest.mark.parametrize(("character", "before"), [("é", 1), ("€", 1), ("€", 2), ("😀", 3)])
def test_a_character_that_docker_cut_makes_a_receipt_unknown(store, character, before):
    log = list(docker(straddling(lambda note: KEY.gsr("a", note=note), character, before)))
    joined = "".join(json.loads(piece)["log"] for piece in log)
    for data in (b"".join(log), joined.encode(), json.dumps({"message": joined}).encode()):
        (report,), _ = read(store, "a.log", data)
        assert (report.integrity, report.reason) == ("unknown", CHANGED)
        assert "Docker" in report.findings[0].detail


def test_a_cut_excuses_nothing_else(store):
    def reasons(text):
        return [report.reason for report in read(store, "a.log", b"".join(docker(text)))[0]]

    whole = straddling(lambda note: KEY.gsr("a", note=note), "é", 0)
    assert reasons(whole) == ["SIGNATURE_VALID"]
    assert reasons(whole.replace("é".encode(), "\ufffd\ufffd".encode())) == ["SIGNATURE_INVALID"]
    forged = edited(KEY.gsr("b"), "/payment/asset", "DAI")
    both = straddling(lambda note: [forged, KEY.gsr("a", note=note)], "é", 1)
    assert reasons(both) == ["SIGNATURE_INVALID", CHANGED]


def bound(text):
    """A receipt of each format that commits to a text, and its evidence."""
    body, gateway = {"t": text}, chained_issuers.Gateway()
    action = agent_issuer.Agent().act({"parameters_hash": agent_issuer.digest(body)})
    root, (field,) = chained_issuers.committed(body)
    decision = gateway.decide(committed_fields_root=root)
    gsr = KEY.gsr("g", synthesis={"output_hash": sha(line(body))})
    record = SIGNER.peac("p", representation={"content_hash": f"sha256:{sha(text)}"})
    return [action, decision, gsr, record], [
        {"evidence": "parameters", "receipt_id": action["id"], "body": body},
        field | {"parent_receipt_hash": gateway.link()["previousReceiptHash"]},
        output_evidence("g") | {"body": body},
        {"evidence": "content", "receipt_id": "p", "text": text},
    ]


def copied(text):
    return text.replace(b"\\", b"\\\\")


@pytest.mark.parametrize(
    ("text", "export", "binding"),
    [
        ("two\nlines", copied, "unknown"),
        ("it's", lambda text: text.replace(b"'", b"''"), "unknown"),
        ("C:\\new ''", bytes, "pass"),
        ("two\nlines", lambda text: copied(text).replace(b"two", b"six"), "fail"),
    ],
    ids=["copy", "sql", "genuine", "altered"],
)
def test_unsigned_evidence_that_an_export_changed_decides_nothing(store, text, export, binding):
    receipts, evidence = bound(text)
    store.put("receipts.jsonl", *receipts)
    store.put("evidence.jsonl", *(export(line(piece)) for piece in evidence))
    store.trusting(output_hash="jcs")
    trust = receipt_audit.load_trust(store.policy, *issuers_trust(store.folder).digests)
    run = receipt_audit.run(store.archive, trust, store.out, workers=1)
    assert [row["binding"] for row in table(run.run_dir, "receipts")] == [binding] * 4
    codes = [row["code"] for row in table(run.run_dir, "exceptions")]
    assert codes.count(CHANGED) == 4 * (binding == "unknown")
    assert run.exit_code() == {"pass": 0, "fail": 3, "unknown": 4}[binding]
    if binding == "unknown":
        package = store.folder / "package.zip"
        cli("export", store.out, "--sample", 4, "--seed", 1, "--to", package, expect=0)
        cli("reperform", package, expect=0)


def test_evidence_that_docker_cut_fails_no_receipt(store):
    text = straddling(lambda note: output_evidence("g") | {"body": note}, "é", 1)
    output_hash = sha(line(json.loads(text.removeprefix(PREFIX))["body"]))
    store.trusting(output_hash="jcs").put(
        "a.jsonl", KEY.gsr("g", synthesis={"output_hash": output_hash})
    )
    (store.archive / "a.log").write_bytes(b"".join(docker(text)))
    assert (store.run().exit_code(), store.column("binding")) == (4, {"g": "unknown"})
    assert CHANGED in {code for _, code in store.exceptions()}
