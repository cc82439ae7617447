"""OATI receipts against their requests, envelopes, decisions, mandates and budgets."""

import random

import pytest

import issuer as make
from issuer import (
    Oati,
    edited,
    purchase,
    purchase_limits,
)
from support import GATEWAY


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
