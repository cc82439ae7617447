"""The terms of an OATI mandate, held against one action, and against a parent mandate."""

from collections.abc import Iterator
from typing import Any

from receipt_audit.core import instants
from receipt_audit.core.strict_json import Json
from receipt_audit.core.text import shown
from receipt_audit.formats.oati import codes as checks
from receipt_audit.formats.oati import schema
from receipt_audit.formats.oati.bundle import SKEW
from receipt_audit.formats.oati.codes import OatiCode
from receipt_audit.formats.oati.decimals import EXACT, amount
from receipt_audit.schemas.codes import Check, Code
from receipt_audit.schemas.findings import Finding

_LISTS = {"resource": "resources", "counterparty": "counterparties", "destination": "destinations"}
_FIXED = {
    "commerce": ("merchant_organisation_id", "service_id", "offer_id", "currency", "terms_digest"),
    "rwa": ("asset_id", "state_claim_id", "network", "token_contract", "operation", "unit"),
}
_CAPPED = {
    "commerce": {
        "quantity": "max_quantity",
        "unit_price": "max_unit_price",
        "total_amount": "max_total",
    },
    "rwa": {"quantity": "max_quantity"},
}
_KNOWN_LIMITS = ("max_calls", "max_total", "max_quantity", "one_time", "currency")


def breached(detail: str, field: str | None = None) -> Finding:
    return OatiCode.MANDATE_BREACHED(detail, field=field)


def undecided(detail: str) -> Finding:
    return Code.NOTHING_TO_COMPARE(detail, check=checks.MANDATE)


def instant(document: Json, name: str) -> int:
    """Read a time that the schema has already checked."""
    return schema.instant(document[name]) or 0


def signed_late(source: Json, occurred: int, check: Check, name: str) -> Iterator[Finding]:
    """Whoever holds the key could write a source to fit, once the action is known."""
    if (signed := instant(source["proof"], "created")) > occurred + SKEW:
        detail = f"The {name} was signed at {instants.show(signed)}, after the action."
        yield OatiCode.SIGNED_AFTER_ACTION(detail, field="/occurred_at", check=check)


def action_terms(receipt: Json, envelope: Json | None) -> Json:
    """Return the purchase or token operation. OATI's middleware leaves it to the envelope."""
    if receipt["extensions"] or envelope is None:
        return dict(receipt["extensions"])
    terms = dict(envelope["extensions"])
    if (quote := terms.get("commerce")) is not None:
        terms["commerce"] = quote | {
            "merchant_organisation_id": envelope.get("counterparty"),
            "service_id": envelope["resource"],
            "unit_price": quote.get("quoted_unit_price"),
            "total_amount": quote.get("quoted_total"),
        }
    return terms


def in_force(mandate: Json, occurred: int) -> Iterator[Finding]:
    if mandate["status"] != "active":
        yield breached(f"{shown(mandate['id'])} is {mandate['status']}.")
    if not instant(mandate, "not_before") <= occurred < instant(mandate, "expires_at"):
        yield breached(f"{shown(mandate['id'])} was not in force at the time.", "/occurred_at")


def core(mandate: Json, receipt: Json, envelope: Json | None) -> Iterator[Finding]:
    if mandate["subject"] != receipt["agent_id"]:
        yield breached(f"The mandate is for {shown(mandate['subject'])}.", "/agent_id")
    if unknown := sorted(set(mandate.get("limits", ())) - set(_KNOWN_LIMITS)):
        yield undecided(f"The mandate sets limits that no receipt shows: {shown(unknown)}.")
    if envelope is None:
        yield Code.EVIDENCE_MISSING(
            "The action cannot be checked without a trusted envelope.", check=checks.MANDATE
        )
        return
    if envelope["action"] not in mandate["actions"]:
        yield breached(f"The action {shown(envelope['action'])} is not in the mandate.")
    if envelope.get("purpose") != mandate["purpose"]:
        yield breached(f"The purpose {shown(envelope.get('purpose'))} is not the mandate's.")
    for name, plural in _LISTS.items():
        if plural in mandate and envelope.get(name) not in mandate[plural]:
            yield breached(f"The {name} {shown(envelope.get(name))} is not in the mandate.")
    if envelope.get("profile") not in (None, mandate.get("profile")):
        yield breached("The envelope's profile is not the mandate's.")


def profile_terms(mandate: Json, terms: Json) -> Iterator[Finding]:
    for profile, allowed in mandate["extensions"].items():
        if (actual := terms.get(profile)) is None:
            yield undecided(f"Neither the receipt nor its envelope gives the {profile} terms.")
            continue
        for name in _FIXED[profile]:
            if name in allowed and actual.get(name) != allowed[name]:
                detail = f"{name} is {shown(actual.get(name))}, and the mandate has {shown(allowed[name])}."
                yield breached(detail, f"/extensions/{profile}/{name}")
        for name, cap in _CAPPED[profile].items():
            yield from _at_most(
                name, actual.get(name), cap, allowed.get(cap), f"/extensions/{profile}/{name}"
            )
        if profile == "rwa":
            yield from _token_operation(allowed, actual)
    if (purchase := terms.get("commerce")) is not None:
        price, quantity, total = (
            amount(purchase.get(n)) for n in ("unit_price", "quantity", "total_amount")
        )
        if price is not None and quantity is not None and EXACT.multiply(price, quantity) != total:
            yield breached(
                "total_amount is not unit_price times quantity.",
                "/extensions/commerce/total_amount",
            )
        if mandate.get("limits", {}).get("currency") not in (None, purchase.get("currency")):
            yield breached(
                "The currency is not that of the mandate's limits.", "/extensions/commerce/currency"
            )


def _token_operation(allowed: Json, actual: Json) -> Iterator[Finding]:
    if amount(actual.get("quantity")) == 0:
        yield breached("The quantity is zero.", "/extensions/rwa/quantity")
    if actual.get("chain_transaction_hash") == "":
        yield breached(
            "The chain transaction hash is empty.", "/extensions/rwa/chain_transaction_hash"
        )
    field = "/extensions/rwa/approval_count"
    yield from _at_most(
        "minimum_approvals",
        allowed.get("minimum_approvals"),
        "approval_count",
        actual.get("approval_count"),
        field,
    )
    if allowed.get("required_roles"):
        yield undecided("The mandate requires approver roles, which a receipt does not show.")
    if allowed.get("operation") == "mint" and allowed.get("one_time") is not True:
        yield breached("A mint mandate must be one_time.")


def reserve(allowed: Json, actual: Json, claim: Json, occurred: int) -> Iterator[Finding]:
    """Hold a mint against the state claim that backs it."""
    if claim["claim_type"] != "reserve_balance":
        yield breached("The state claim is no reserve_balance.")
    if any(claim[name] != allowed.get(name) for name in ("asset_id", "unit")):
        yield breached("The state claim is for another asset or unit.")
    if not instant(claim, "observed_at") <= occurred < instant(claim, "valid_until"):
        yield breached("The state claim was not current at the time.", "/occurred_at")
    yield from _at_most("max_quantity", allowed.get("max_quantity"), "the reserve", claim["value"])
    field = "/extensions/rwa/resulting_supply"
    yield from _at_most(
        "resulting_supply", actual.get("resulting_supply"), "the reserve", claim["value"], field
    )


def narrows(child: Json, parent: Json, depth: int) -> Iterator[Finding]:
    """A delegated mandate may only narrow its parent. `depth` counts delegations below the parent."""
    if depth > _delegable(parent):
        yield breached(f"{shown(parent['id'])} does not allow this delegation.")
    wider: list[str] = [
        name
        for name in ("purpose", "profile")
        if name in parent and child.get(name) != parent[name]
    ]
    for name in ("actions", *_LISTS.values()):
        if name in parent and (name not in child or not set(child[name]) <= set(parent[name])):
            wider.append(name)
    if instant(child, "not_before") < instant(parent, "not_before"):
        wider.append("not_before")
    if instant(child, "expires_at") > instant(parent, "expires_at"):
        wider.append("expires_at")
    if _delegable(child) >= _delegable(parent) > 0:
        wider.append("delegation")
    sections = [(child.get(name, {}), parent.get(name, {})) for name in ("limits", "data_use")]
    sections += [
        (child["extensions"].get(name, {}), terms) for name, terms in parent["extensions"].items()
    ]
    for ours, theirs in sections:
        wider += [
            name for name, value in theirs.items() if not _no_wider(name, ours.get(name), value)
        ]
    if wider:
        yield breached(f"{shown(child['id'])} is wider than its parent in {shown(wider)}.")


def _delegable(mandate: Json) -> int:
    delegation = mandate.get("delegation", {"allowed": False})
    return int(delegation["max_depth"]) if delegation["allowed"] else 0


def _no_wider(name: str, child: Any, parent: Any) -> bool:
    """An amount is a ceiling, a list an allowance and a flag a permission, but for these demands."""
    if name in ("minimum_approvals", "required_roles", "one_time"):
        child, parent = parent, False if child is None and name == "one_time" else child
    ours, theirs = amount(child), amount(parent)
    if ours is not None and theirs is not None and not name.endswith(("_id", "network")):
        return ours <= theirs
    if type(child) is type(parent) is list:
        return all(item in parent for item in child)
    return bool(child == parent) or (child is False and parent is True)


def _at_most(
    name: str, value: Any, cap_name: str, cap: Any, field: str | None = None
) -> Iterator[Finding]:
    actual, most = amount(value), amount(cap)
    if actual is None or most is None:
        yield undecided(f"{name} cannot be compared with {cap_name}: one is missing or no decimal.")
    elif actual > most:
        yield breached(f"{name} ({shown(value)}) is above {cap_name} ({shown(cap)}).", field)
