"""Examine an x402 receipt or offer, as a JWS or under EIP-712."""

import re
from functools import lru_cache
from hashlib import sha256
from typing import Any

import msgspec

from receipt_audit.core import instants, strict_json
from receipt_audit.core.facts import Case, Fact, Signature, Value
from receipt_audit.core.format import Profile, Review, broken
from receipt_audit.core.strict_json import Json
from receipt_audit.core.text import hash_hex, label, printable, shown
from receipt_audit.crypto import canonical, ethereum, jws, signatures
from receipt_audit.crypto.hashes import keccak
from receipt_audit.crypto.signatures import ED25519, EIP712, ES256, ES256K
from receipt_audit.formats.x402.codes import HOST, OFFERED, X402Code
from receipt_audit.formats.x402.payloads import (
    LAST_SECOND,
    OFFER,
    RECEIPT,
    Offer,
    Receipt,
    typed_message,
)
from receipt_audit.schemas.codes import OUTCOME, Code
from receipt_audit.schemas.findings import Finding, Findings
from receipt_audit.trust import hosts
from receipt_audit.trust.keys import Key, fingerprint
from receipt_audit.trust.policy import Policy

_RULE = "x402 offer and receipt extension"
_ENVELOPE = ("format", "signature", "acceptIndex")
_SIGNED = {kind: frozenset(kind.__struct_encode_fields__) for kind in (Receipt, Offer)}
_RECOVERABLE = re.compile(r"0x[0-9a-fA-F]{130}")

_LAID_OUT = Code.SCHEMA_VALID(rule=_RULE)
_UNSIGNED = Code.MEMBERS_UNSIGNED(rule=_RULE)
_UNRECOVERABLE = Code.SIGNATURE_INVALID(
    "The signature is not 65 bytes in hex from which a signer can be recovered.", field="/signature"
)


def _recognises(document: Json) -> bool:
    return "signature" in document and document.get("format") in ("jws", "eip712")


def _is_token(text: str) -> bool:
    return "resourceUrl" in (jws.payload_of(text) or ())


def _examine(document: Json, policy: Policy) -> Fact:
    unsigned = dict(document)
    for name in _ENVELOPE:
        unsigned.pop(name, None)
    if document["format"] == "eip712":
        return _typed(unsigned.pop("payload", None), document["signature"], unsigned)
    if type(document["signature"]) is not str:
        return Fact(Case(RECEIPT, (broken("It is not a compact JWS.", "/signature", _RULE),)))
    return _token(document["signature"], unsigned, policy)


def _token(text: str, unsigned: Json, policy: Policy) -> Fact:
    try:
        token = jws.parse(text)
    except strict_json.RefusedError as error:
        return Fact(Case(RECEIPT, (error.finding,)))
    except jws.MalformedError as error:
        return Fact(Case(RECEIPT, (broken(str(error), "/signature", _RULE),)))
    kind, payload, findings = _read(token.payload)
    header = token.header
    signature, flaws = _signed_by(
        label(header.get("kid")), label(header.get("alg")), "crit" in header, len(token.signature)
    )
    findings += flaws
    # A reader could take a payload beside the token for the signed one.
    if (copy := unsigned.pop("payload", None)) is not None and (
        canonical.ecmascript(copy) != canonical.ecmascript(token.payload)
    ):
        findings += (broken("It differs from the payload of the JWS.", "/payload", _RULE),)
    digest = sha256(token.message).hexdigest()
    fact = _fact(kind, payload, findings, signature, unsigned)
    fact.id = fact.signed_sha256 = digest
    if policy.critical_paths:
        critical = policy.critical_in({"payload": token.payload})
        fact.case = msgspec.structs.replace(fact.case, critical=critical)
    fact.seals = ((token.signature, token.message),) if signature.sealed else ()
    return fact


@lru_cache(maxsize=1024)
def _signed_by(
    key_id: str | None, declared: str | None, critical: bool, length: int
) -> tuple[Signature, Findings]:
    algorithm = signatures.ALIASES.get(declared or "", declared)
    flaws: Findings = () if key_id else (broken("The header has no kid.", "/signature", _RULE),)
    if (flaw := _unusable(algorithm, critical, length)) is not None:
        flaws += (flaw,)
    return Signature(key_id, algorithm, sealed=not flaws), flaws


def _unusable(algorithm: str | None, critical: bool, length: int) -> Finding | None:
    if algorithm is None or algorithm.lower() == "none" or algorithm.startswith("HS"):
        return Code.PROOF_MALFORMED(f"{shown(algorithm)} is no public-key algorithm.", rule=_RULE)
    if critical:
        return Code.VERSION_UNSUPPORTED("The header has critical extensions.", rule="RFC 7515")
    if algorithm not in (ED25519, ES256, ES256K):
        return Code.VERSION_UNSUPPORTED(f"The algorithm {shown(algorithm)} is not supported.")
    if length != signatures.SIGNATURE_BYTES[algorithm]:
        return Code.SIGNATURE_INVALID("The signature is not 64 bytes in unpadded base64url.")
    return None


def _typed(stated: Any, signature: Any, unsigned: Json) -> Fact:
    """A changed payload does not fail here. It recovers an address that no policy has."""
    if type(stated) is not dict:
        return Fact(Case(RECEIPT, (broken("It is not an object.", "/payload", _RULE),)))
    kind, payload, findings = _read(stated)
    if payload is None:
        return Fact(Case(kind, findings))
    try:
        message = typed_message(payload)
    except UnicodeEncodeError:
        return Fact(Case(kind, (Code.CANONICAL_IMPOSSIBLE(field="/payload", rule=EIP712),)))
    if extra := stated.keys() - _SIGNED[type(payload)]:
        unsigned["payload"] = {name: stated[name] for name in extra}
    digest, address = keccak(message), None
    if type(signature) is str and _RECOVERABLE.fullmatch(signature):
        address = ethereum.recover(bytes.fromhex(signature[2:]), digest)
    if address is None:
        findings += (_UNRECOVERABLE,)
    fact = _fact(kind, payload, findings, _signer(address), unsigned)
    fact.id, fact.signed_sha256, fact.body = digest.hex(), sha256(message).hexdigest(), b"{}"
    return fact


@lru_cache(maxsize=1024)
def _signer(address: bytes | None) -> Signature:
    if address is None:
        return Signature(algorithm=EIP712)
    name, digest = ethereum.checksummed(address), fingerprint(address)
    return Signature(name, EIP712, fingerprint=digest, tried=(digest,), verified_by=digest)


def _read(stated: Json) -> tuple[str, Receipt | Offer | None, Findings]:
    is_offer = "payer" not in stated and ("scheme" in stated or "payTo" in stated)
    layout: type[Receipt | Offer] = Offer if is_offer else Receipt
    if type(version := stated.get("version")) is int and version != 1:
        return layout.kind, None, (Code.VERSION_UNSUPPORTED(field="/payload/version"),)
    try:
        return layout.kind, msgspec.convert(stated, layout), (_LAID_OUT,)
    except (msgspec.ValidationError, UnicodeError) as error:
        return layout.kind, None, (broken(printable(f"{error}."), "/payload", _RULE),)


def _fact(
    kind: str,
    payload: Receipt | Offer | None,
    findings: Findings,
    signature: Signature,
    unsigned: Json,
) -> Fact:
    host = None if payload is None else hosts.host_of(payload.resource_url)
    values: dict[str, Value] = {}
    signed_at = None
    if type(payload) is Receipt:
        reference, signed_at = label(payload.transaction), payload.issued_at * instants.SECOND
        values = {
            "agent": label(payload.payer),
            "tool": label(payload.resource_url.partition("?")[0]),
            "payment_reference": reference,
            "payment": reference and (hash_hex(reference) or reference),
        }
    elif type(payload) is Offer and 0 < (payload.valid_until or 0) <= LAST_SECOND:
        values["valid_until"] = (payload.valid_until or 0) * instants.SECOND
    if payload is not None:
        values["resource"] = printable(f"{payload.network} {payload.resource_url}")
    if unsigned:
        findings += (_UNSIGNED,)
        values["unsigned"] = sha256(canonical.ecmascript(unsigned)).hexdigest()
    return Fact(Case(kind, findings, (signature,), host), None, None, signed_at, (), values)


def _authorises(case: Case, key: Key, policy: Policy) -> Findings:
    own = hosts.hosts_among(hosts.names_of(key, policy.settings(key)))
    # A key file's id can show a host to be right. It is only a label, so it shows none wrong.
    if hosts.covers(
        own or hosts.hosts_among((key.id,) if "#" in key.id else ()), case.declared_issuer
    ):
        return (X402Code.HOST_AUTHORISED(),)
    if not own or _LAID_OUT not in case.findings:
        return ()
    detail = f"The key signs for {', '.join(own)}, and the resource is at {case.declared_issuer or 'no plain host'}."
    return (X402Code.HOST_NOT_AUTHORISED(printable(detail)),)


def _all_keys_known(policy: Policy) -> bool:
    issuers = policy.by_format.get(RECEIPT, {}).values()
    return bool(issuers) and all(issuer.keys_complete for issuer in issuers)


def _stranger(case: Case, _id: str | None, _body: Json, policy: Policy) -> Findings:
    signature = case.signatures[0]
    if signature.fingerprint is None or policy.keys_for(case.kind, signature):
        return ()
    return (Code.SIGNATURE_INVALID("No address of the issuer signed it.", rule="keys_complete"),)


_REVIEW = Review(_all_keys_known, _stranger)

# Only the payload tells a receipt from an offer, so each `examine` gives facts of both kinds:
# the first for the usual envelope, and the second for a JWS that was saved without one.
PROFILES = (
    Profile(
        RECEIPT,
        _recognises,
        _examine,
        title="x402 receipt",
        authorises=_authorises,
        review=_REVIEW,
        repeats=True,
        awaits={OFFERED: "offer", HOST: "the hosts of the key", OUTCOME: "outcome witness"},
        caveat="An x402 receipt is the seller's word that it was paid. It states no amount, and nothing about what was delivered.",
    ),
    Profile(
        OFFER,
        _is_token,
        lambda text, policy: _token(text, {}, policy),
        reads=str,
        precedence=110,
        title="x402 offer",
        evidence=True,
        own_id=True,
        standing=True,
        signed=False,  # It has a signature, but no time to hold against the dates of its key.
        authorises=_authorises,
        review=_REVIEW,
        repeats=True,
    ),
)
