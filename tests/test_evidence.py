"""The match: Stratalize evidence, checks across the store, and the join itself."""

import json

import pytest

import receipt_audit
from receipt_audit.formats.stratalize.trees import CONSTRUCTIONS

import issuer as make
from issuer import (
    Stratalize,
    edited,
    leaves,
    line,
    output,
    output_evidence,
)
from support import DEMO, GATEWAY, KEY, ROOT, cli, codes, table

STEPS = leaves("a", "vwxyz")
ACR = KEY.acr("a", STEPS)


@pytest.mark.parametrize("construction", CONSTRUCTIONS)
def test_every_construction_pinned_or_not(store, construction):
    steps = leaves("a", "tuvwxyz")
    receipt = KEY.acr("a", steps, construction)
    (finding,) = [f for f in store.verify(receipt, steps).findings if f.check == "step_root"]
    assert (finding.result, finding.rule, finding.detail[:8]) == (
        "pass",
        f'candidate: acr_tree = "{construction}"',
        "7 leaves",
    )
    for pinned in CONSTRUCTIONS:
        report = store.trusting(acr_tree=pinned).verify(receipt, steps)
        assert (report.binding, report.authority) == (
            ("pass",) * 2 if pinned == construction else ("fail",) * 2
        )


def padded(steps, scopes=True):
    more = [steps["scopeSteps"][-1] | {"step_index": 3}] if scopes else []
    return steps | {
        "stepOutputHashes": steps["stepOutputHashes"] + steps["stepOutputHashes"][-1:],
        "scopeSteps": steps["scopeSteps"] + more,
    }


def test_leaves_that_share_a_root_with_the_true_ones_do_not_pass(store):
    store.trusting(acr_tree="bytes-duplicate")
    three, none = leaves("a", "xyz"), leaves("a", "")
    receipt = KEY.acr("a", three)
    assert store.verify(receipt, padded(three, scopes=False)).binding == "fail"
    assert store.verify(receipt, padded(three)).binding == "unknown"
    lone = edited(three, "/scopeSteps") | {
        "stepOutputHashes": [receipt["binding"]["step_receipts_merkle_root"]]
    }
    assert "LONE_LEAF_UNBACKED" in codes(store.verify(receipt, lone))
    assert (
        store.verify(
            KEY.acr("a", none), edited(none, "/scopeSteps") | {"stepOutputHashes": [make.sha("")]}
        ).binding
        == "fail"
    )
    repeated = leaves("a", "xyzz")
    assert store.verify(KEY.acr("a", repeated), repeated).binding == "pass"


def test_scope_leaves_go_by_index_and_hex_may_be_in_any_case(store):
    reordered = STEPS | {
        "scopeSteps": STEPS["scopeSteps"][::-1],
        "stepOutputHashes": [h.upper() for h in STEPS["stepOutputHashes"]],
    }
    report = store.verify(ACR, reordered)
    assert (report.binding, report.authority) == ("pass", "pass")


@pytest.mark.parametrize(
    ("pointer", "value"),
    [
        ("/stepOutputHashes", "x"),
        ("/stepOutputHashes/0", 5),
        ("/scopeSteps/1/step_index", 0),
        ("/scopeSteps/0", None),
        ("/scopeSteps/0/scope_decision_hash", ""),
    ],
)
def test_malformed_evidence_gets_a_finding_and_never_a_pass(store, pointer, value):
    store.put("a.jsonl", ACR, edited(STEPS, pointer, value))
    assert store.run().exit_code() == 4
    assert (store.column("binding"), store.found("EVIDENCE_MALFORMED")) == ({"a": "unknown"}, ["a"])
    assert [row["status"] for row in store.table("evidence")] == ["unusable"]


RESPONSE = output("g") | {"receipt_id": "g", "verified_at": "later"}
TEXT = json.dumps(RESPONSE, indent=1)


@pytest.mark.parametrize(
    ("name", "preimage"),
    [
        ("text", TEXT),
        ("jcs", make.jcs(RESPONSE)),
        ("jcs-bare", make.jcs(output("g"))),
        ("jcs-data", make.jcs(RESPONSE["data"])),
    ],
)
def test_each_output_hash(store, name, preimage):
    receipt = KEY.gsr("g", output_hash=make.sha(preimage))
    kept = {"evidence": "output", "synthesis_id": "syn-g", "text": TEXT}
    changed = kept | {"text": TEXT.replace("4.25", "5")}
    # With no pin, a match of `data` alone says nothing of the members beside it.
    assert (store.verify(receipt, kept).binding, store.verify(receipt, changed).binding) == (
        "unknown" if name == "jcs-data" else "pass",
        "unknown",
    )
    store.trusting(output_hash=name)
    assert (store.verify(receipt, kept).binding, store.verify(receipt, changed).binding) == (
        "pass",
        "fail",
    )
    parsed = store.verify(receipt, {"evidence": "output", "receipt_id": "g", "body": RESPONSE})
    assert parsed.binding == ("unknown" if name == "text" else "pass")


def test_the_summary_names_the_line_that_would_pin_a_match(store):
    store.put("a.jsonl", KEY.gsr("g"), output_evidence("g"))
    assert (
        'output_hash = "jcs"'
        in cli("run", store.archive, "--trust", store.policy, "--out", store.out, expect=0).stdout
    )


def test_a_receipt_that_is_not_valid_passes_no_claim(store):
    for receipt in (Stratalize("stranger").gsr("g"), edited(KEY.gsr("g"), "/payment/asset", "DAI")):
        store.trusting(witnesses=[make.anchor_witness(receipt), make.outcome_witness("g")])
        report = store.verify(receipt, output_evidence("g"))
        assert (report.binding, report.anchor, report.outcome) == ("unknown",) * 3


def test_proofs_and_replies_are_held_against_the_gsr_and_never_believed(store):
    good, other = make.proofs(["g", "h"])
    reply = {
        "synthesis_id": "syn-g",
        "valid": True,
        "base_anchor": {},
        "signature": {"output_hash": make.sha("other")},
    }
    positioned = edited(
        good,
        "/local_proof/proof_path/0",
        {"position": "left", "data": good["local_proof"]["proof_path"][0][2:].upper()},
    )
    store.put(
        "a.jsonl",
        KEY.gsr("g"),
        KEY.gsr("h", output_hash=make.sha("else")),
        positioned | {"valid": True},
        other,
        reply,
    )
    store.trusting(synthesis_leaf=make.LEAF_TEMPLATE).run()
    assert (store.found("SYNTHESIS_AGREES"), store.found("SYNTHESIS_DISAGREES")) == (
        ["syn-g"],
        ["", "syn-h"],
    )
    assert store.column("integrity")["syn-g"] == "unknown"
    store.trusting(
        synthesis_leaf=make.LEAF_TEMPLATE, witnesses=[make.anchor_witness(good)]
    ).backfill()
    assert store.column("integrity")["syn-g"] == "valid"


def test_what_is_merely_absent_leaves_the_exit_code_alone(store):
    store.put(
        "a.jsonl",
        ACR,
        STEPS,
        *make.proofs("pq"),
        {"synthesis_id": "s", "reason": "pending_anchor"},
        GATEWAY.mandate(),
    )
    summary = store.run()
    assert (summary.unknown, summary.exit_code()) == (3, 0)
    assert store.found("STEP_WITHOUT_GSR") == store.found("ANCHOR_LONG_PENDING") == ["a"]
    assert store.trusting(anchor_within_hours=48).backfill().exit_code() == 3
    assert store.found("ANCHOR_OVERDUE") == ["a"]


def test_a_step_needs_a_valid_gsr(store):
    store.put("a.jsonl", ACR, STEPS, *map(KEY.gsr, "vwxy"), Stratalize("stranger").gsr("z"))
    store.run(workers=2)
    assert [
        row["detail"] for row in store.table("findings") if row["code"] == "STEP_WITHOUT_GSR"
    ] == ["1 of 5 steps have no valid GSR."]


def test_one_id_on_different_content(store):
    genuine, copy = KEY.gsr("forged"), KEY.gsr("copied")
    forgery = {
        "receipt": edited(genuine, "/payment/asset", "DAI"),
        "evidence": [{"evidence": "output", "body": 1}],
    }
    store.put(
        "a.jsonl", genuine, copy, KEY.gsr("twice"), forgery, Stratalize("stranger").gsr("forged")
    )
    store.put("b.jsonl", copy, KEY.gsr("twice", note="again"))
    store.trusting(output_hash="jcs").run()
    assert store.found("RECEIPT_COPY") == ["copied"] * 2
    assert store.found("RECEIPT_ID_CONFLICT") == ["forged"] * 2 + ["twice"] * 2
    first = next(
        row["record_id"]
        for row in store.table("receipts")
        if row["position"] == 1 and row["receipt_id"] == "forged"
    )
    assert all(
        row["result"] != "fail" for row in store.table("findings") if row["record_id"] == first
    )


def test_nonces_and_payments_are_used_once(store):
    nonce, paid = {"nonce": "n" * 16}, KEY.gsr("p1")
    shouted = paid["payment"] | {"tx_hash": paid["payment"]["tx_hash"].upper()}
    first = GATEWAY.receipt("n1", proof=nonce)
    store.put(
        "a.jsonl",
        first,
        first,
        GATEWAY.receipt("n2", proof=nonce),
        GATEWAY.receipt("n3", proof=nonce | {"audience": "else"}),
    )
    store.put(
        "b.jsonl",
        paid,
        KEY.gsr("p2", payment=shouted),
        KEY.gsr("own"),
        edited(KEY.gsr("own"), "/receipt_id", "forged"),
    )
    store.trusting(
        fields={"payment_reference": "/payment/tx_hash", "amount": "/payment/amount_usd"}
    ).run()
    assert store.found("NONCE_REUSED") == ["oati:receipt:n1"] * 2 + ["oati:receipt:n2"]
    assert (store.found("PAYMENT_REUSED"), store.column("amount")["p1"]) == (["p1", "p2"], "0.02")


def test_evidence_that_conflicts_or_belongs_to_no_receipt(store):
    store.put(
        "a.jsonl",
        output_evidence("g"),
        output_evidence("nobody"),
        KEY.gsr("g"),
        output_evidence("g"),
    )
    assert store.trusting(output_hash="jcs").run().exit_code() == 4
    assert (store.found("EVIDENCE_ORPHANED"), store.column("binding")) == (
        ["nobody"],
        {"g": "pass"},
    )
    store.put("b.jsonl", edited(output_evidence("g"), "/body/source", "elsewhere"))
    store.run()
    assert (store.found("EVIDENCE_CONFLICT"), store.column("binding")) == (["g"], {"g": "fail"})


def test_one_key_shared_by_100_000_receipts(store):
    """Every one of them meets the same evidence, in one bucket."""
    proof = make.proofs("ab")[0] | {"synthesis_id": "syn-g"}
    store.put("a.jsonl", KEY.gsr("g", output_hash=proof["output_hash"]), *[line(proof)] * 100_000)
    assert store.run(workers=2).receipts == 100_001
    assert (
        cli(
            "query",
            store.out,
            "SELECT count(*) n FROM findings WHERE code = 'SYNTHESIS_AGREES'",
            "--json",
        ).stdout
        == '{"n": 100000}\n'
    )


def test_crowded_evidence_is_bounded(store):
    report = store.verify(KEY.gsr("g"), *(output_evidence("g") | {"body": n} for n in range(65)))
    assert "EVIDENCE_UNUSABLE" in codes(report)


SETS = ROOT / "fixtures" / "conformance" / "sets"


@pytest.mark.parametrize(
    "folder",
    [DEMO, SETS / "oati", SETS / "evidence-pinned", SETS / "evidence-unpinned"],
    ids=lambda f: f.name,
)
def test_the_bucketed_join_agrees_with_the_plain_loop(folder, tmp_path):
    archive = next(folder.glob("archive*"))
    printed = cli("verify", archive, "--trust", folder / "policy.toml", "--json").stdout
    reports = [json.loads(text) for text in printed.splitlines()]
    expected = sorted(
        (r["receiptId"] or "", *f.values())
        for r in reports
        for f in [f | {"field": f["field"] or ""} for f in r["findings"]]
    )
    run_dir = receipt_audit.run(
        archive, receipt_audit.load_trust(folder / "policy.toml"), tmp_path, workers=3
    ).run_dir
    receipts = {row["record_id"] for row in table(run_dir, "receipts")}
    rows = (
        list(row.values()) for row in table(run_dir, "findings") if row["record_id"] in receipts
    )
    assert sorted(tuple(value or "" for value in row[1:]) for row in rows) == expected


def test_verify_takes_evidence_from_other_files(store):
    receipt = store.put("a.jsonl", GATEWAY.receipt("r"))
    store.put(
        "kept/b.jsonl",
        *GATEWAY.sources("r"),
        GATEWAY.mandate(),
        output_evidence("of another receipt"),
    )
    report = json.loads(
        cli(
            "verify",
            receipt,
            "--trust",
            store.policy,
            "--evidence",
            store.archive,
            "--json",
            expect=0,
        ).stdout
    )
    assert (report["binding"], report["authority"], report["unresolvedEvidence"]) == (
        "pass",
        "pass",
        ["outcome witness"],
    )


def test_verify_reports_what_is_wrong_with_the_evidence_itself(store):
    command = ("verify", store.put("a.jsonl", KEY.gsr("g")), "--trust", store.policy, "--evidence")
    reply = {"synthesis_id": "syn-g", "payload": {"output_hash": "0" * 64}}
    assert "SYNTHESIS_DISAGREES" in cli(*command, store.put("b.jsonl", reply), expect=3).stderr
    assert (
        "EVIDENCE_MALFORMED"
        in cli(*command, store.put("b.jsonl", {"evidence": "output"}), expect=4).stderr
    )


def test_inner_nodes_beside_the_true_leaves_are_a_conflict(store):
    steps = leaves("a", "wxyz")
    halves = [
        make.acr_root(steps["stepOutputHashes"][n : n + 2], "bytes-duplicate") for n in (0, 2)
    ]
    inner = edited(steps, "/scopeSteps") | {"stepOutputHashes": halves}
    assert store.verify(KEY.acr("a", steps), steps, inner).binding == "unknown"


def test_malformed_leaves_on_a_forgery_do_not_taint_the_genuine_receipt(store):
    forgery = {"receipt": edited(ACR, "/cost", 0), "merkleLeaves": 5}
    assert store.verify(ACR, STEPS, forgery).binding == "pass"


def test_a_proofs_members_cannot_be_split_anew_under_the_same_leaf(store):
    proof = make.proofs("ab")[0]
    hour, rest = proof["created_at"].split(":", 1)
    moved = {
        "synthesis_id": f"syn-a:{proof['output_hash']}",
        "output_hash": hour,
        "created_at": rest,
    }
    store.trusting(synthesis_leaf=make.LEAF_TEMPLATE, witnesses=[make.anchor_witness(proof)])
    assert [store.verify(p).integrity for p in (proof, proof | moved)] == ["valid", "invalid"]


@pytest.mark.parametrize("carried", [True, False])
def test_roots_built_under_one_pin_decide_nothing_under_another(store, carried):
    steps = leaves("a", "vwxyz")
    steps["stepOutputHashes"][0] = "0X" + steps["stepOutputHashes"][0].upper()
    acr = KEY.acr("a", leaves("a", "vwxyz"), "hex-promote")
    store.put("a.jsonl", *([{"receipt": acr, "merkleLeaves": steps}] if carried else [acr, steps]))
    store.trusting(acr_tree="hex-promote").run()
    assert store.found("ROOT_MATCHES") == ["a", "a"]
    assert store.trusting(acr_tree="rfc6962").backfill(accept_policy="test").reused == 1
    assert (store.found("ROOT_MATCHES"), store.found("ROOT_MISMATCH")) == ([], ["a", "a"])


def test_an_attestation_finds_its_key_whichever_verified_last(store):
    keys = [make.Stratalize(f"key {number}") for number in range(7)]
    trust = store.trusting(keys[0].keys(*keys[1:6])).trust
    for number in (5, 5, 0, 3, 6, 4, 1, 2, 0):
        (report,) = receipt_audit.verify(keys[number].attest({"n": number}), trust)
        known = ("valid", keys[number].id) if number < 6 else ("unknown", None)
        assert (report.integrity, report.key_id) == known
