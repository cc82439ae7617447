"""The layouts of OATI 1.0 documents and of the Commerce and RWA profiles 0.1, as JSON Schema."""

import json
from functools import cache, lru_cache
from typing import Any, NamedTuple

import jsonschema_rs

from receipt_audit.core import instants
from receipt_audit.core.strict_json import Json
from receipt_audit.core.text import printable

#: The member of `extensions` that each profile fills.
EXTENSION_OF = {
    f"https://specs.intelliger.ai/oati/profiles/{name}/v0.1": name for name in ("commerce", "rwa")
}
DECIMAL_PATTERN = r"(0|[1-9][0-9]*)(\.[0-9]+)?"
_MOST_VIOLATIONS = 10

#: The schema and the checks read each time of a document, and each action reads its mandate's.
instant = lru_cache(maxsize=64)(instants.parse)


def _closed(required: Json, optional: Json | None = None) -> Json:
    return {
        "type": "object",
        "properties": required | (optional or {}),
        "required": list(required),
        "additionalProperties": False,
    }


def _each(names: str, schema: Json) -> Json:
    return dict.fromkeys(names.split(), schema)


def _text(least: int = 0, **more: Any) -> Json:
    return {"type": "string", **more} | ({"minLength": least} if least else {})


def _id(kind: str) -> Json:
    return _text(pattern=f"^oati:{kind}:[A-Za-z0-9._:-]+$")


def _one_of(names: str) -> Json:
    return {"enum": names.split()}


def _count(least: int) -> Json:
    return {"type": "integer", "minimum": least}


def _set(item: Json, least: int = 0) -> Json:
    return {"type": "array", "items": item, "uniqueItems": True, "minItems": least}


_TIME, _URI = _text(format="date-time"), _text(format="uri")
_DECIMAL, _CURRENCY = _text(pattern=f"^{DECIMAL_PATTERN}$"), _text(pattern="^[A-Z]{3}$")
_OBJECT, _BOOLEAN = {"type": "object"}, {"type": "boolean"}
_VERSION = {"oati_version": {"const": "1.0"}}
_VERDICT = {"decision": _one_of("allow deny transform approval_required")}
_PARTIES = {"agent_id": _id("agent"), "organisation_id": _id("org"), "mandate_id": _id("mandate")}
_EXTENSIBLE = {"profile": _URI, "extensions": _OBJECT}
_OFFER = _each("merchant_organisation_id service_id offer_id", _text()) | {"currency": _CURRENCY}
_TOKEN = _each("asset_id state_claim_id network token_contract unit", _text()) | {
    "operation": _one_of("mint burn transfer redeem publish_state")
}
_PROOF = _closed(
    {
        "type": {"const": "OatiJwsProof2026"},
        "algorithm": _one_of("EdDSA ES256"),
        "cryptosuite": _one_of("eddsa-jcs-2022 ecdsa-jcs-2019"),
        **_each("created expires", _TIME),
        "verification_method": _id("key"),
        "proof_purpose": {"const": "assertionMethod"},
        "audience": {"oneOf": [_text(1), _set(_text(1), 1)]},
        "nonce": _text(16),
        "signature": _text(pattern=r"^[A-Za-z0-9_-]+\.\.[A-Za-z0-9_-]+$"),
    }
)

_SCHEMAS = {
    "proof": _PROOF,
    "oati": _closed(
        _VERSION | _PARTIES | _VERDICT | {
            "id": _id("receipt"),
            "transaction_id": _id("tx"),
            "outcome": _one_of("succeeded failed denied pending unknown"),
            "occurred_at": _TIME,
            "issuer": _text(1),
            "proof": _PROOF,
        },
        _EXTENSIBLE | _each("policy_digest request_digest response_digest commercial_profile", _text()),
    ),
    "envelope": _closed(
        _VERSION | _PARTIES | _each("action resource", _text(1)) | {"id": _id("tx"), "issued_at": _TIME, "nonce": _text(16)},
        _EXTENSIBLE
        | _each("purpose destination counterparty commercial_profile request_digest", _text())
        | {"protocol": _one_of("http grpc mcp a2a"), "proof": _PROOF},
    ),
    "decision": _closed(
        _VERSION | _VERDICT | _each("policy_digest issuer", _text(1))
        | {"id": _id("decision"), "transaction_id": _id("tx"), "decided_at": _TIME},
        {
            "reason_codes": _set(_text()),
            "obligations": {"type": "array", "items": _OBJECT},
            "expires_at": _TIME,
            "proof": _PROOF,
        },
    ),
    "mandate": _closed(
        _VERSION | _each("issuer purpose", _text(1)) | _each("not_before expires_at", _TIME) | {
            "id": _id("mandate"),
            "subject": _id("agent"),
            "actions": _set(_text(), 1),
            "status": _one_of("active suspended revoked expired consumed"),
        },
        _EXTENSIBLE | _each("resources counterparties destinations", _set(_text())) | _each("limits data_use", _OBJECT) | {
            "sponsor": _text(),
            "parent_mandate": _id("mandate"),
            "delegation": _closed({"allowed": _BOOLEAN, "max_depth": _count(0)}),
            "proof": _PROOF,
        },
    ),
    "state-claim": _closed(
        _VERSION | _each("unit issuer", _text()) | _each("observed_at valid_until", _TIME) | {
            "id": _id("claim"),
            "profile": {"const": "https://specs.intelliger.ai/oati/profiles/rwa/v0.1"},
            "asset_id": _id("asset"),
            "claim_type": _one_of("reserve_balance nav eligibility covenant custody collateral"),
            "value": _DECIMAL,
            "issuer_role": _one_of("custodian administrator oracle auditor"),
            "evidence": _closed({"digest": _text(8), "media_type": _text()}, {"uri": _URI}),
            "proof": _PROOF,
        }
    ),
    "oati/commerce": _closed(
        _OFFER | _each("unit_price total_amount", _DECIMAL) | {
            "terms_digest": _text(),
            "quantity": _count(1),
            "fulfilment_status": _one_of("fulfilled partial failed refunded"),
        },
        {"billing_reference": _text()},
    ),
    "oati/rwa": _closed(
        _TOKEN | _each("quantity resulting_supply", _DECIMAL) | {"chain_transaction_hash": _text(), "approval_count": _count(0)}
    ),
    "mandate/commerce": _closed(
        _OFFER | _each("max_unit_price max_total", _DECIMAL) | {"max_quantity": _count(1)},
        {"billing_model": _one_of("per_request per_unit subscription fixed"), "terms_digest": _text()},
    ),
    "mandate/rwa": _closed(
        _TOKEN | {"max_quantity": _DECIMAL, "one_time": _BOOLEAN, "minimum_approvals": _count(1)},
        {"required_roles": _set(_text())},
    ),
}  # fmt: skip


class Violation(NamedTuple):
    #: OATI's own code: `SCHEMA_` and the JSON Schema keyword in capitals.
    rule: str
    field: str
    detail: str


@cache
def _validator(name: str) -> jsonschema_rs.Draft202012Validator:
    formats = {"date-time": lambda text: instant(text) is not None}
    return jsonschema_rs.Draft202012Validator(
        _SCHEMAS[name], formats=formats, validate_formats=True
    )


def violations(name: str, value: Any) -> list[Violation]:
    """Check a value that has a canonical form against one of the layouts."""
    validator = _validator(name)
    try:
        if validator.is_valid(value):
            return []
    except ValueError:
        pass  # The validator takes plain floats only, which the round trip below provides.
    errors = list(validator.iter_errors(json.loads(json.dumps(value))))
    return [
        Violation(
            f"SCHEMA_{error.kind.name.upper()}",
            printable("".join(f"/{step}" for step in error.instance_path)),
            printable(f"{error.message}."),
        )
        for error in errors[:_MOST_VIOLATIONS]
    ]
