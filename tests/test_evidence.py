"""The match: receipts against their evidence, and against each other."""

import json
import random

import pytest

import receipt_audit
from receipt_audit.core.merkle import CONSTRUCTIONS

import issuer as make
from issuer import (
    Oati,
    Stratalize,
    edited,
    leaves,
    line,
    output,
    output_evidence,
    purchase,
    purchase_limits,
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
    assert (store.verify(receipt, kept).binding, store.verify(receipt, changed).binding) == (
        "pass",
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


def oati(store, receipt=(), envelope=(), mandate=(), *more):
    sources = [*GATEWAY.sources("r", **dict(envelope)), GATEWAY.mandate(**dict(mandate)), *more]
    return store.verify(GATEWAY.receipt("r", **dict(receipt)), *sources)


def parent(**members):
    return GATEWAY.mandate("parent", delegation={"allowed": True, "max_depth": 1}, **members)


CLAIM, PARENT = GATEWAY.state_claim(), {"parent_mandate": "oati:mandate:parent"}
QUOTE = {
    "commerce": {
        "offer_id": "tiles",
        "currency": "EUR",
        "quantity": 1,
        "quoted_unit_price": "0.1",
        "quoted_total": "0.100",
    }
}


@pytest.mark.parametrize(
    ("case", "binding", "authority"),
    [
        ((), "pass", "pass"),
        (({"request_digest": f"sha256:{'0' * 64}"},), "fail", "pass"),
        (
            ({"request_digest": f"sha256:{'0' * 64}", "decision": "deny", "outcome": "denied"},),
            "unknown",
            "unknown",
        ),
        (({"policy_digest": "sha256:q"},), "pass", "fail"),
        (((), {"organisation_id": "oati:org:else"}), "fail", "pass"),
        (((), {"action": "sell"}), "pass", "fail"),
        (((), {"purpose": "fun"}), "pass", "fail"),
        (((), (), {"resources": []}), "pass", "fail"),
        (((), (), {"destinations": ["there"]}), "pass", "fail"),
        (((), (), {"subject": "oati:agent:else"}), "pass", "fail"),
        (((), (), {"status": "suspended"}), "pass", "fail"),
        (((), (), {"expires_at": make.AT}), "pass", "fail"),
        (((), (), {"not_before": make.AT}), "pass", "pass"),
        (((), (), {"limits": {"max_speed": 1}}), "pass", "unknown"),
        (((), (), (), GATEWAY.mandate(purpose="rival")), "pass", "unknown"),
        (((), (), (), edited(GATEWAY.envelope("r"), "/proof")), "unknown", "unknown"),
        ((purchase(), {"extensions": QUOTE}, purchase_limits()), "pass", "pass"),
        ((purchase("0.2"), {"extensions": QUOTE}, purchase_limits()), "fail", "pass"),
        ((purchase(quantity=2), (), purchase_limits()), "pass", "fail"),
        ((purchase(currency="USD"), (), purchase_limits()), "pass", "fail"),
        ((purchase("0.3" + "0" * 40 + "1"), (), purchase_limits()), "pass", "fail"),
        (((), (), purchase_limits()), "pass", "unknown"),
        (
            ((), {"extensions": QUOTE, "counterparty": "oati:org:shop"}, purchase_limits()),
            "pass",
            "pass",
        ),
        ((make.mint(), (), make.mint_limits(), CLAIM), "pass", "pass"),
        ((make.mint(), (), make.mint_limits()), "pass", "unknown"),
        ((make.mint(approval_count=1), (), make.mint_limits(), CLAIM), "pass", "fail"),
        ((make.mint(quantity="0"), (), make.mint_limits(), CLAIM), "pass", "fail"),
        ((make.mint(resulting_supply="1000.01"), (), make.mint_limits(), CLAIM), "pass", "fail"),
        ((make.mint(), (), make.mint_limits(one_time=False), CLAIM), "pass", "fail"),
        (
            (make.mint(), (), make.mint_limits(), GATEWAY.state_claim(valid_until=make.AT)),
            "pass",
            "fail",
        ),
        ((make.mint(), (), make.mint_limits(), edited(CLAIM, "/value", "9999")), "pass", "unknown"),
        (((), (), PARENT), "pass", "unknown"),
        (((), (), PARENT, parent(actions=["buy", "sell"])), "pass", "pass"),
        (((), (), PARENT, GATEWAY.mandate("parent")), "pass", "fail"),
        (
            ((), (), PARENT | {"data_use": {"days": 9}}, parent(data_use={"days": 1})),
            "pass",
            "fail",
        ),
        (
            (
                (),
                (),
                PARENT | {"limits": {"max_calls": 2, "one_time": True}},
                parent(limits={"max_calls": 3, "one_time": False}),
            ),
            "pass",
            "pass",
        ),
        (
            ((), (), PARENT | {"delegation": {"allowed": True, "max_depth": 1}}, parent()),
            "pass",
            "fail",
        ),
        (({"decision": "transform"}, {"action": "sell"}), "pass", "fail"),
        (({"decision": "deny"}, {"action": "sell"}), "pass", "fail"),
        (((), {"issued_at": "2026-08-03T09:00:31Z"}), "fail", "pass"),
        (
            (purchase(), {"extensions": QUOTE, "resource": "weapons"}, purchase_limits()),
            "fail",
            "pass",
        ),
        (((), (), PARENT, parent(resources=["maps"])), "pass", "fail"),
        (((), (), PARENT, parent(limits={"max_calls": 3})), "pass", "fail"),
        (((), (), PARENT, parent(parent_mandate="oati:mandate:m")), "pass", "fail"),
    ],
)
def test_oati_sources(store, case, binding, authority):
    report = oati(store, *case)
    assert (report.integrity, report.binding, report.authority) == ("valid", binding, authority)


def test_a_source_is_verified_and_a_mandates_revocation_bears_on_later_actions(store):
    report = store.verify(
        GATEWAY.receipt("r"), *Oati("stranger").sources("r"), Oati("stranger").mandate()
    )
    assert (report.binding, report.authority) == ("unknown", "unknown")
    for at, authority in ((make.AT, "fail"), ("2026-08-03T09:00:01Z", "pass")):
        store.trusting(
            bundle=GATEWAY.bundle(
                revocations=[{"target": "oati:mandate:m", "status": "revoked", "effective_at": at}]
            )
        )
        assert oati(store).authority == authority


def order(number, total="0.1", envelope=(), **members):
    at = f"2026-08-{number:02}T00:00:00Z"
    return [
        GATEWAY.receipt(str(number), at, **purchase(total), **members),
        *GATEWAY.sources(str(number), at, **dict(envelope)),
    ]


def test_a_budget_is_spent_exactly_in_order_by_distinct_allowed_receipts(store):
    forged = edited(order(6)[0], "/occurred_at", "2026-08-01T00:00:00Z")
    records = [
        *order(1),
        *order(1),
        *order(2, decision="deny", outcome="denied"),
        *order(3, "0.2"),
        *order(4, "0.000000000000000000000000000000001"),
        *order(5, "0"),
    ]
    random.Random(1).shuffle(records)
    store.put("a.jsonl", *records, forged, GATEWAY.mandate(**purchase_limits("0.3")))
    store.run(workers=2)
    assert "mandate" not in store.column("unresolved_evidence")["oati:receipt:4"]
    assert store.found("BUDGET_EXCEEDED") == ["oati:receipt:4", "oati:receipt:5"]
    assert [store.column("authority")[f"oati:receipt:{n}"] for n in (1, 3, 4)] == [
        "pass",
        "pass",
        "fail",
    ]


@pytest.mark.parametrize(
    ("limits", "code"),
    [
        ({"max_calls": 1}, "BUDGET_EXCEEDED"),
        ({"one_time": 1}, "BUDGET_EXCEEDED"),
        ({"max_total": "0.15"}, "BUDGET_EXCEEDED"),
        ({"max_quantity": "1"}, "BUDGET_EXCEEDED"),
        ({}, "IDEMPOTENCY_KEY_REUSED"),
    ],
)
def test_the_other_cumulative_limits(store, limits, code):
    envelope = {"extensions": {"commerce": {"idempotency_key": "k"}}}
    store.put(
        "a.jsonl",
        *order(2, envelope=envelope),
        *order(1, envelope=envelope),
        GATEWAY.mandate(limits=limits),
    )
    store.run()
    assert store.found(code) == ["oati:receipt:2"]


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


def test_an_expired_decision_authorises_nothing(store):
    envelope, _, request = GATEWAY.sources("r")
    expired = GATEWAY.decision("r", expires_at="2026-08-03T08:59:30Z")
    assert (
        store.verify(GATEWAY.receipt("r"), envelope, expired, request, GATEWAY.mandate()).authority
        == "fail"
    )


def test_a_general_quantity_limit_is_not_cumulative_under_a_profile(store):
    store.put(
        "a.jsonl",
        *order(1),
        *order(2),
        GATEWAY.mandate(limits={"max_quantity": 1}, **purchase_limits()),
    )
    assert store.run().exit_code() == 0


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
