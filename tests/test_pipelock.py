"""Pipelock: both kinds of receipt, runs, rotation, and the recorder's own chain."""

import base64
import json
import random
import zipfile

import pytest
from chained_issuers import Proxy, Signer, go, rehash, whole_log
from chained_support import FROZEN, VECTORS, Audit, edits, needs_vectors, records, spelt, trusting

from receipt_audit import UsageError, load_trust

from support import cli

PUBLISHED = VECTORS / "pipelock" / "tests"


def directory(*names):
    listed = ({"keyid": n, "alg": "ed25519", "public_key": Signer(n).public} for n in names)
    return {"keys": [entry | {"use": "pipelock-mediation"} for entry in listed]}


@pytest.fixture
def trust(tmp_path):
    return trusting(tmp_path, directory("proxy", "other"))


def rehashed(lines):
    for before, line in zip([{"hash": "genesis"}, *lines], lines, strict=False):
        line["prev_hash"] = before["hash"]
        rehash(line)
    return lines


def test_the_frozen_chains_verify_in_any_order_and_no_change_to_them_does():
    trust = load_trust(FROZEN / "pipelock" / "key.pub")
    found = records(*sorted((FROZEN / "pipelock").glob("*.jsonl")))
    whole = Audit(trust, random.Random(1).sample(found, len(found)))
    assert (whole.alarms, whole.integrity) == (set(), ["valid"] * 12)
    assert whole.chain.count("pass") == 11  # The chain with no session has an open end.
    changed = [spelt(edit) for text in found[::5] for edit in edits(json.loads(text))]
    assert len(changed) > 1000
    assert "valid" not in Audit(trust, changed).integrity


def test_no_change_to_an_evidence_receipt_stays_valid(trust):
    receipt = Proxy().decide()
    (report,) = Audit(trust, [receipt]).receipts
    assert report.integrity == "valid"
    assert "valid" not in Audit(trust, map(spelt, edits(receipt))).integrity
    decomposed = spelt(receipt).replace(rb"\u00e9", rb"e\u0301")
    assert Audit(trust, [decomposed]).integrity == ["valid"]


@pytest.mark.parametrize(
    "stored",
    [
        go,
        spelt,
        lambda line: json.dumps(line, sort_keys=True).encode(),
        lambda line: (
            line | {"detail": go(line["detail"]).decode()} if "receipt" in line["type"] else line
        ),
        lambda line: line | {"@timestamp": "added by a log shipper"},
    ],
)
def test_a_whole_log_raises_no_alarm_however_it_is_stored(trust, stored):
    whole = Audit(trust, map(stored, whole_log().lines))
    assert (whole.alarms, whole.integrity) == (set(), ["valid"] * 6)


def test_no_change_to_a_recorder_line_goes_unseen(trust):
    lines = whole_log().lines
    for index in (3, 7):
        for edit in edits(lines[index]):
            assert Audit(trust, [*lines[:index], spelt(edit), *lines[index + 1 :]]).alarms, edit


def test_a_recorder_line_cannot_be_rehashed_or_dropped(trust):
    lines = whole_log().lines
    assert "CHAIN_GAP" in Audit(trust, lines[:3] + lines[4:]).alarms
    lines[3]["summary"] = "nothing happened"
    assert "RECORDER_LINE_ALTERED" in Audit(trust, lines).alarms
    rehash(lines[3])
    assert "CHAIN_GAP" in Audit(trust, lines).alarms
    assert Audit(trust, rehashed(lines)).alarms == {"SIGNATURE_UNMATCHED"}


def test_a_transcript_root_shows_a_lost_tail(trust):
    lines = whole_log().lines
    assert "CHAIN_TRUNCATED" in Audit(trust, lines[:6] + lines[7:]).alarms


def test_ext_is_linked_as_it_was_spelt(trust):
    proxy = Proxy()
    first, second = proxy.act(ext={"b": 1.0, "a": "<é>"}), proxy.act()
    whole = Audit(trust, [go(first), second])
    assert (whole.alarms, whole.chain) == (set(), ["pass", "unknown"])
    assert Audit(trust, map(go, proxy.lines)).alarms == set()
    assert Audit(trust, [first | {"ext": {"b": 2}}, second]).alarms == {"CHAIN_GAP"}


def after_the_close(proxy):
    proxy.close()
    proxy.act()


def a_nonce_opened_twice(proxy):
    proxy.close()
    proxy.open(proxy.nonces["run_nonce"])


def a_silent_change_of_key(proxy):
    proxy.key = Signer("other")
    proxy.act()


def a_second_run(proxy):
    proxy.close()
    proxy.open()


@pytest.mark.parametrize(
    ("story", "alarm"),
    [
        (a_second_run, None),
        (Proxy.open, None),  # A restart after a crash.
        (after_the_close, "CHAIN_AFTER_END"),
        (a_nonce_opened_twice, "SESSION_BROKEN"),
        (a_silent_change_of_key, "SIGNER_CHANGED"),
        (lambda proxy: proxy.act(run_nonce="never opened"), "SESSION_BROKEN"),
        (lambda proxy: proxy.close(receipt_count=2), "SESSION_BROKEN"),
        (lambda proxy: proxy.close(open_nonce="another"), "SESSION_BROKEN"),
        (lambda proxy: proxy.act("proxy-1"), "RECEIPT_ID_CONFLICT"),
        (lambda proxy: proxy.act("proxy-1", verdict="block"), None),
        (lambda proxy: proxy.act(a_later_member="x"), "VERSION_UNSUPPORTED"),
    ],
)
def test_the_rules_of_a_run(trust, story, alarm):
    proxy = Proxy()
    proxy.open()
    proxy.act()
    story(proxy)
    assert Audit(trust, proxy.lines).alarms == {alarm} - {None}


def test_a_new_key_counts_only_by_endorsement_and_only_in_its_chain(tmp_path, trust):
    proxy, stranger = Proxy(), Proxy("next")
    proxy.open()
    proxy.act()
    endorsement = proxy.rotate("next")
    proxy.open()
    proxy.close()
    proxy.seal()
    assert Audit(trust, proxy.lines).integrity == ["valid"] * 2 + ["unknown"] * 2
    whole = Audit(trust, [*proxy.lines, endorsement])
    assert (whole.alarms, whole.chain) == (set(), ["pass"] * 4)
    assert Audit(trust, [*proxy.lines, endorsement, stranger.act()]).integrity[-1] == "unknown"
    for edit in edits(endorsement):
        assert Audit(trust, [*proxy.lines, spelt(edit)]).integrity[3] == "unknown", edit
    assert Audit(trusting(tmp_path, directory("proxy", "next")), proxy.lines).alarms == set()


def test_the_two_line_key_file(tmp_path):
    key = base64.b64encode(bytes.fromhex(Signer("proxy").public))
    (path := tmp_path / "id_ed25519.pub").write_bytes(b"pipelock-ed25519-public-v1\r\n%b\r\n" % key)
    assert Audit(load_trust(path), whole_log().lines).alarms == set()
    assert set(Audit(load_trust(path), whole_log("other").lines).integrity) == {"unknown"}
    path.write_text("pipelock-ed25519-public-v1\nAAAA\n")
    with pytest.raises(UsageError, match="no Ed25519 public key"):
        load_trust(path)


@needs_vectors
def test_the_log_of_a_running_pipelock():
    log = PUBLISHED / "fixtures" / "v3_2_0_live_chain.jsonl"
    done = cli("verify", log, "--trust", log.with_suffix(".pub"), "--json", expect=0)
    found = [json.loads(text) for text in done.stdout.splitlines()]
    assert [report["integrity"] for report in found] == ["valid"] * 17
    assert [report["chain"] for report in found].count("pass") == 16
    in_order = (json.dumps(json.loads(text), sort_keys=True).encode() for text in records(log))
    assert Audit(load_trust(log.with_suffix(".pub")), in_order).alarms == set()


@needs_vectors
@pytest.mark.parametrize(
    ("names", "alarms"),
    [
        ("valid-single.json valid-chain.jsonl", set()),
        ("valid-evidence-promote-committed.json valid-evidence-proxy-decision.json", set()),
        ("valid-evidence-shadow-delta.json", set()),
        ("invalid-signature.json", {"SIGNATURE_INVALID"}),
        ("broken-chain.jsonl", {"CHAIN_GAP"}),
        ("g1-rotated-close-count-valid.jsonl g1-rotation-endorsement.json", set()),
        (
            "g1-rotated-twice-valid.jsonl g1-rotation-endorsement-2.json g1-rotation-endorsement.json",
            set(),
        ),
        ("g1-rotated-twice-valid.jsonl g1-rotation-endorsement-2.json", {"KEY_UNKNOWN"}),
    ],
)
def test_the_published_vectors(tmp_path, names, alarms):
    folder = PUBLISHED / "conformance"
    files = (folder / name for name in ("test-key.json", "v2-test-keys.json"))
    keys = "\n".join(json.loads(path.read_text())["public_key_hex"] for path in files)
    (tmp_path / "keys").write_text(keys)
    found = records(*(folder / name for name in names.split()))
    assert Audit(load_trust(tmp_path / "keys"), found).alarms == alarms


def test_a_package_may_hold_one_step_of_an_action(store):
    proxy = whole_log()
    store.put("a.jsonl", *map(go, proxy.lines))
    store.policy = store.folder / "key"
    store.policy.write_text(proxy.key.public)
    store.run()
    intent = "FROM receipts WHERE receipt_id = 'proxy-fetch' ORDER BY position LIMIT 1"
    cli("export", store.out, "--query", intent, "--to", store.folder / "p.zip", expect=0)
    cli("reperform", store.folder / "p.zip", expect=0)
    with zipfile.ZipFile(store.folder / "p.zip") as package:
        (name,) = (name for name in package.namelist() if name.startswith("records/"))
        assert package.read(name) == go(proxy.lines[1])
