"""Facts about evidence: ACR leaves, retained outputs and server replies."""

from binascii import unhexlify
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from hashlib import sha256
from typing import Annotated, Any

import msgspec
import orjson

from receipt_audit.core import instants, strict_json
from receipt_audit.core.facts import Case, Fact, Signature
from receipt_audit.core.format import Profile
from receipt_audit.core.strict_json import Json
from receipt_audit.core.text import dig, hash_hex, label, shown
from receipt_audit.crypto import canonical
from receipt_audit.crypto.signatures import ED25519, ML_DSA, SIGNATURE_BYTES, decode_base64
from receipt_audit.formats.stratalize import trees
from receipt_audit.formats.stratalize.receipts import REPEATED, SETTLEMENT_TOTAL, output_hash
from receipt_audit.formats.stratalize.settings import NAME, Settings
from receipt_audit.schemas.codes import Code
from receipt_audit.trust.policy import Policy

LEAVES, OUTPUT, REPLY = "acr-leaves", "output", "verify-unified"

_STRATALIZE_MEMBERS = frozenset(("_stratalize", "_receipt", "_agent", "receipt_id", "verified_at"))
_REPLY_MEMBERS = ("verification_urls", "base_anchor", "receipt_payment", "brief_text", "payload")


class _MalformedError(ValueError):
    pass


def _is_reply(document: Json) -> bool:
    return "synthesis_id" in document and any(name in document for name in _REPLY_MEMBERS)


def _examine(kind: str, document: Json, policy: Policy, carrier: Fact | None = None) -> Fact:
    """Reduce evidence to what its rules compare. `carrier` is the receipt that it travels with."""
    fact = Fact(_WELL_FORMED[kind], None if kind == REPLY else label(document.get("receipt_id")))
    event_id = label(document.get("synthesis_id")) if fact.id is None and kind != LEAVES else None
    if event_id is not None:
        fact.values["event_id"] = event_id
    elif carrier is not None and fact.id is None:
        fact.id = carrier.id
    try:
        if fact.id is None and event_id is None:
            raise _MalformedError("It does not say which receipt it belongs to.")
        body = _READERS[kind](document)
        fact.signed_sha256 = sha256(canonical.as_received(body)).hexdigest()
        if kind == LEAVES:
            fact.values["steps"] = body["steps"]
            fact.values["roots"] = _built_ahead(trees.Trees(body), policy, carrier)
            if SETTLEMENT_TOTAL in policy.extraction[NAME]:
                outputs = sorted(set(body["steps"] or ()))
                fact.values |= {"settles": outputs, "step": fact.id, "settled_run": fact.id}
        elif body.get("signed"):
            _seal_reply(fact, document)
    except (_MalformedError, canonical.NoCanonicalFormError, UnicodeEncodeError) as error:
        why = (
            "Its text holds an unpaired surrogate."
            if isinstance(error, UnicodeError)
            else str(error)
        )
        fact.case, body = Case(kind, (Code.EVIDENCE_MALFORMED(why),)), {}
    if carrier is not None and carrier.id == fact.id:
        # What travels with a forgery must not be held against the genuine receipt of that id.
        body["carrier"] = fact.values["carrier"] = carrier.signed_sha256
    fact.body = canonical.as_received(body)
    return fact


def _built_ahead(offered: trees.Trees, policy: Policy, carrier: Fact | None) -> str | None:
    """Build the roots that the join is likely to ask for. No result depends on which those are."""
    signed = orjson.loads(carrier.body or b"{}") if carrier and carrier.case.kind == "acr" else {}
    for pin in dict.fromkeys(own.acr_tree for own in policy.settings_of(Settings).values()):
        if pin or signed:
            offered.matched(signed, pin)
    return offered.built


def _leaves(document: Json) -> Json:
    steps, scopes = document.get("stepOutputHashes"), document.get("scopeSteps")
    if steps is None and scopes is None:
        raise _MalformedError("It has neither stepOutputHashes nor scopeSteps.")
    if steps is not None and (type(steps) is not list or None in (steps := _in_hex(steps))):
        raise _MalformedError("stepOutputHashes must be a list of SHA-256 hashes in hex.")
    return {"steps": steps, "scopes": None if scopes is None else _scope_leaves(scopes)}


class _Scope(msgspec.Struct, gc=False):
    step_index: Annotated[int, msgspec.Meta(ge=0)]
    scope_decision_hash: Any = None


def _scope_leaves(scopes: Any) -> list[str | None]:
    try:
        steps = msgspec.convert(scopes, list[_Scope])
        decisions = {step.step_index: step.scope_decision_hash for step in steps}
    except (msgspec.ValidationError, UnicodeError):
        decisions = None
    if decisions is None or len(decisions) < len(scopes):
        raise _MalformedError("scopeSteps must be a list of steps, each with its own step_index.")
    leaves = [
        trees.no_decision_leaf(index) if (decision := decisions[index]) is None else decision
        for index in sorted(decisions)
    ]
    if None in (leaves := _in_hex(leaves)):
        raise _MalformedError("A scope_decision_hash must be a SHA-256 hash in hex, or null.")
    return leaves


def _in_hex(values: list[Any]) -> list[Any]:
    """Apply `hash_hex` to each. Most lists have nothing for it to change, which one pass shows."""
    with suppress(TypeError, ValueError):
        text = "".join(values)
        if set(map(len, values)) == {64} and unhexlify(text).hex() == text:
            return values
    return list(map(hash_hex, values))


def _output(document: Json) -> Json:
    """Hash the output under every candidate, so that a later pin needs no second reading."""
    text = document.get("text")
    if type(text) is not str:
        if text is not None or "body" not in document:
            raise _MalformedError("It needs a body, or the response as text.")
        return _parsed_output(document["body"])
    hashes = {"text": sha256(text.encode()).hexdigest()}
    try:
        found = _parsed_output(strict_json.parse(text.encode())[0])
    except (strict_json.RefusedError, canonical.NoCanonicalFormError):
        found = {"hashes": dict.fromkeys(("jcs", "jcs-bare", "jcs-data"), "")}
    hashes |= found["hashes"]
    if "body" in document and _body_hashes(document["body"])["jcs"] != hashes["jcs"]:
        raise _MalformedError("Its body and its text are different outputs.")
    return found | {"hashes": hashes}


def _parsed_output(body: Any) -> Json:
    """`beside` lists members that the candidate `jcs-data` would leave uncovered."""
    found: Json = {"hashes": _body_hashes(body)}
    if found["hashes"]["jcs-data"] and (beside := body.keys() - _STRATALIZE_MEMBERS - {"data"}):
        found["beside"] = shown(sorted(beside))
    return found


def _body_hashes(body: Any) -> dict[str, str]:
    """An empty hash stands for a candidate that this body cannot meet."""
    whole = sha256(canonical.jcs(body)).hexdigest()
    hashes = {"jcs": whole, "jcs-bare": whole, "jcs-data": ""}
    if type(body) is dict:
        if not _STRATALIZE_MEMBERS.isdisjoint(body):
            bare = {name: body[name] for name in body if name not in _STRATALIZE_MEMBERS}
            hashes["jcs-bare"] = sha256(canonical.jcs(bare)).hexdigest()
        if "data" in body:
            hashes["jcs-data"] = sha256(canonical.jcs(body["data"])).hexdigest()
    return hashes


def _reply(document: Json) -> Json:
    """Keep the hashes and the text that the reply states, and none of its verdicts."""
    stated = (dig(document, (name, "output_hash")) for name in ("signature", "payload"))
    body: Json = {
        "stated": sorted({output_hash(value) or "" for value in stated if value is not None})
    }
    if "" in body["stated"]:
        raise _MalformedError("Its output_hash is not a SHA-256 hash in hex.")
    if type(document.get("brief_text")) is str:
        body |= _output({"text": document["brief_text"]})
    if (
        dig(document, ("payload", "synthesis_id"), document["synthesis_id"])
        != document["synthesis_id"]
    ):
        raise _MalformedError("Its payload is that of another synthesis.")
    repeated = [document.get(f"receipt_{name}") for name in REPEATED]
    if repeated != [None] * len(repeated):
        body["repeated"] = canonical.jcs(repeated).decode()
    if (
        dig(document, ("signature", "signature")) is not None
        and document.get("payload") is not None
    ):
        body["signed"] = sha256(canonical.jcs(document["payload"])).hexdigest()
    return body


def _seal_reply(fact: Fact, document: Json) -> None:
    """Stratalize says that the payload is signed, and not in which form."""
    payload, envelope = document["payload"], document["signature"]
    algorithm, value = envelope.get("algorithm") or ML_DSA, decode_base64(envelope["signature"])
    if (
        algorithm not in (ML_DSA, ED25519)
        or value is None
        or len(value) != SIGNATURE_BYTES[algorithm]
    ):
        raise _MalformedError("Its signature is no ML-DSA-65 or Ed25519 signature in base64url.")
    texts = {"jcs": canonical.jcs(payload), "json": canonical.as_received(payload)}
    forms = texts | {f"sha256-{name}": sha256(text).digest() for name, text in texts.items()}
    forms |= {
        f"sha256-hex-{name}": sha256(text).hexdigest().encode() for name, text in texts.items()
    }
    fact.case = Case(REPLY, (), (Signature(None, algorithm, True, guessed=True),))
    fact.seals = ((value, forms),)
    times = (instants.parse(dig(payload, (name,))) for name in ("signed_at", "created_at"))
    fact.signed_at = next((time for time in times if time is not None), None)


def _detach(kind: str, part: Json, fact: Fact) -> Json:
    owner = {"receipt_id": fact.id} if fact.id else {"synthesis_id": fact.text("event_id")}
    return owner | part | ({} if kind == REPLY else {"evidence": kind})


def _profile(kind: str, recognises: Callable[[Json], bool], **more: Any) -> Profile:
    return Profile(
        kind,
        recognises,
        partial(_examine, kind),
        evidence=True,
        signed=False,
        examine_carried=partial(_examine, kind),
        detach=partial(_detach, kind),
        **more,
    )


_READERS: dict[str, Callable[[Json], Json]] = {
    LEAVES: _leaves,
    OUTPUT: _output,
    REPLY: _reply,
}
_WELL_FORMED = {kind: Case(kind, ()) for kind in _READERS}
PROFILES = (
    _profile(LEAVES, lambda document: document.get("evidence") == LEAVES, member="merkleLeaves"),
    _profile(OUTPUT, lambda document: document.get("evidence") == OUTPUT),
    _profile(REPLY, _is_reply, precedence=110),
)
