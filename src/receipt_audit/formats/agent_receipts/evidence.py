"""Facts about evidence: the daemon's signed checkpoints, and an action's retained parameters."""

from hashlib import sha256

import msgspec

from receipt_audit.core import instants
from receipt_audit.core.facts import Case, Fact, Link
from receipt_audit.core.format import Profile
from receipt_audit.core.strict_json import Json
from receipt_audit.core.text import label, printable
from receipt_audit.crypto import canonical
from receipt_audit.formats.agent_receipts import layout
from receipt_audit.formats.agent_receipts.receipt import NAME, bare, multibase, signature_of
from receipt_audit.schemas.codes import Code
from receipt_audit.trust.policy import Policy

_SIGNED = ("chain_id", "sequence", "receipt_hash", "timestamp")


def _payload(document: Json) -> Json | None:
    """A checkpoint is a line of the anchor log, or that line's payload alone."""
    if document.get("event_type") == "checkpoint" and "anchored_at" in document:
        return payload if type(payload := document.get("payload")) is dict else {}
    return document if all(name in document for name in (*_SIGNED, "signature")) else None


def _malformed(kind: str, why: str, identifier: str | None = None) -> Fact:
    return Fact(Case(kind, (Code.EVIDENCE_MALFORMED(printable(why)),)), identifier)


def _checkpoint(document: Json, _: Policy) -> Fact:
    payload = _payload(document) or {}
    try:
        stated = msgspec.convert(payload, layout.Checkpoint)
        message = canonical.jcs({name: payload[name] for name in _SIGNED})
    except ValueError as error:
        return _malformed(CHECKPOINT.name, f"The checkpoint is malformed: {error}.")
    if (time := instants.parse(stated.timestamp)) is None:
        return _malformed(CHECKPOINT.name, "The checkpoint's timestamp is no RFC 3339 time.")
    chain_id, digest = printable(stated.chain_id), sha256(message).hexdigest()
    saw = bare(stated.receipt_hash)
    return Fact(
        Case(CHECKPOINT.name, (), (signature_of(stated.verification_method),)),
        # A daemon may anchor one head twice, so only the digest tells checkpoints apart.
        printable(f"{chain_id} at {stated.sequence} ({digest[:16]})"),
        digest,
        time,
        ((multibase(stated.signature), message),),
        links=(Link(NAME, saw, chain=chain_id, sequence=stated.sequence, checkpoint=True),),
    )


def _parameters(document: Json, _: Policy, carrier: Fact | None = None) -> Fact:
    identifier = label(document.get("receipt_id")) or (carrier.id if carrier else None)
    if identifier is None or "body" not in document:
        return _malformed(PARAMETERS.name, "It needs a receipt_id and a body.", identifier)
    try:
        digest = sha256(canonical.jcs(document["body"])).hexdigest()
    except canonical.NoCanonicalFormError as error:
        return _malformed(PARAMETERS.name, str(error), identifier)
    fact = Fact(Case(PARAMETERS.name, ()), identifier, digest)
    body: Json = {"hashes": {"jcs": digest}}
    if carrier is not None and carrier.id == identifier:
        # What travels with a forgery must not be held against the genuine receipt of that id.
        body["carrier"] = fact.values["carrier"] = carrier.signed_sha256
    fact.body = canonical.as_received(body)
    return fact


CHECKPOINT: Profile = Profile(
    "agent-receipt-checkpoint",
    lambda document: _payload(document) is not None,
    _checkpoint,
    evidence=True,
    own_id=True,
)
PARAMETERS: Profile = Profile(
    "parameters",
    lambda document: document.get("evidence") == "parameters",
    _parameters,
    evidence=True,
    signed=False,
    examine_carried=_parameters,
    detach=lambda part, fact: {"receipt_id": fact.id} | part,
)
