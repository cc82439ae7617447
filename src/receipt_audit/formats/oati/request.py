"""The retained HTTP request of a transaction, which is unsigned evidence."""

from hashlib import sha256

import orjson

from receipt_audit.core.facts import Case, Fact
from receipt_audit.core.format import Profile
from receipt_audit.core.strict_json import Json
from receipt_audit.core.text import label
from receipt_audit.crypto import canonical
from receipt_audit.crypto.signatures import decode_base64
from receipt_audit.schemas.codes import Code
from receipt_audit.trust.policy import Policy

REQUEST = "request"

_WELL_FORMED = Case(REQUEST, ())


def _examine(document: Json, _: Policy, carrier: Fact | None = None) -> Fact:
    event_id = label(document.get("transaction_id")) or (
        carrier.text("event_id") if carrier else None
    )
    method, target = document.get("method"), document.get("target")
    content = decode_base64(document.get("body_base64"))
    fact = Fact(_WELL_FORMED, values={"event_id": event_id}, body=b"{}")
    if event_id is None:
        return _malformed(fact, "It does not say which receipt it belongs to.")
    if type(method) is not str or type(target) is not str or content is None:
        return _malformed(fact, "It needs a method, a target and body_base64.")
    preimage = {"body_sha256": _digest(content), "method": method.upper(), "target": target}
    try:
        fact.body = orjson.dumps({"request_digest": _digest(canonical.jcs(preimage))})
    except canonical.NoCanonicalFormError as error:
        return _malformed(fact, str(error))
    fact.signed_sha256 = sha256(fact.body).hexdigest()
    return fact


def _malformed(fact: Fact, why: str) -> Fact:
    fact.case = Case(REQUEST, (Code.EVIDENCE_MALFORMED(why),))
    return fact


def _digest(data: bytes) -> str:
    return f"sha256:{sha256(data).hexdigest()}"


PROFILE = Profile(
    REQUEST,
    lambda document: document.get("evidence") == REQUEST,
    _examine,
    evidence=True,
    signed=False,
    examine_carried=_examine,
    detach=lambda part, fact: {"transaction_id": fact.text("event_id")} | part,
)
