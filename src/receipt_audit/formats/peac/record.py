"""Examine a PEAC record: a compact JWS, bare or in a carrier."""

import re
from collections.abc import Iterator
from dataclasses import replace
from hashlib import sha256
from typing import Any

import msgspec

from receipt_audit.core import instants, strict_json
from receipt_audit.core.facts import Case, Fact, Signature, Value
from receipt_audit.core.format import Profile, broken
from receipt_audit.core.strict_json import Json
from receipt_audit.core.text import label, printable, shown
from receipt_audit.crypto import jws, signatures
from receipt_audit.formats.peac import claims, joins
from receipt_audit.formats.peac.claims import RULE
from receipt_audit.formats.peac.codes import COMMITMENTS, COMMITTED, RECORD, SEAL
from receipt_audit.formats.peac.extensions import PREFIX
from receipt_audit.schemas.codes import Code
from receipt_audit.schemas.findings import Finding, Findings
from receipt_audit.trust import hosts
from receipt_audit.trust.keys import Key
from receipt_audit.trust.policy import Policy

_CURRENT = ("interaction-record+jwt", "application/interaction-record+jwt")
_FROZEN = "peac-receipt/0.1"
_REFUSED_HEADERS = frozenset(("jwk", "x5c", "x5u", "jku", "crit", "zip"))
_MOST_BYTES, _LONGEST_KID = 262_144, 256
_DIGEST = re.compile(r"sha256:[0-9a-f]{64}")
_NOTHING: Json = {}

_LAID_OUT = Code.SCHEMA_VALID(rule="PEAC header and claims")
_WRONG_REFERENCE = Code.DIGEST_MISMATCH(field="/receipt_ref", rule="SHA-256 of the whole JWS")
_AWAITED = {
    name: Code.EVIDENCE_MISSING(f"Not supplied: the {name}.", field=field, check=COMMITTED)
    for name, field in COMMITMENTS.items()
}


def _is_record(text: str) -> bool:
    header = jws.header_of(text)
    if header is None:
        return False
    named = str(header.get("typ")).startswith((*_CURRENT, "peac"))
    return named or "peac_version" in (jws.payload_of(text) or ())


def _in_carrier(carrier: Json, policy: Policy) -> Fact:
    if type(text := carrier["receipt_jws"]) is not str:
        return Fact(Case(RECORD, (broken("It is not a compact JWS.", "/receipt_jws", RULE),)))
    fact = _examine(text, policy)
    reference = fact.text("reference")
    if reference and carrier.get("receipt_ref") not in (None, reference):
        findings = (*fact.case.findings, _WRONG_REFERENCE)
        fact.case = msgspec.structs.replace(fact.case, findings=findings)
    return fact


def _examine(text: str, policy: Policy) -> Fact:
    if len(text) > _MOST_BYTES:
        return Fact(Case(RECORD, (Code.LIMIT_EXCEEDED("It is larger than 256 KiB.", rule=RULE),)))
    try:
        token = jws.parse(text)
    except strict_json.RefusedError as error:
        return Fact(Case(RECORD, (error.finding,)))
    except jws.MalformedError as error:
        return Fact(Case(RECORD, (broken(str(error), rule=RULE),)))
    header, payload = token.header, token.payload
    findings = list(_header(token))
    signature = Signature(label(header.get("kid")), signatures.ED25519, sealed=not findings)
    seals = ((token.signature, token.message),) if signature.sealed else ()
    digest = sha256(token.message).hexdigest()
    if header.get("typ") == _FROZEN and payload.keys() == {"content_hash"}:
        case = Case(SEAL, tuple(findings), (signature,))
        sealed = label(payload["content_hash"])
        return Fact(case, sealed, digest, seals=seals, values={"own_id": sealed})

    findings += _claims(token, len(text))
    if all(finding.result == "pass" for finding in findings):
        findings.append(_LAID_OUT)
    values = _old_values(payload) if header.get("typ") == _FROZEN else _values(payload)
    findings += [_AWAITED[name] for name in COMMITMENTS if values.get(name)]
    values["iss"] = issuer = label(payload.get("iss"))
    values["reference"] = f"sha256:{sha256(text.encode(errors='replace')).hexdigest()}"
    record_id = label(payload.get("rid")) or label(payload.get("jti")) or digest
    if "parents" in values:
        values["own_id"] = record_id
    issued = payload.get("iat")
    dated = type(issued) is int and 0 <= issued <= claims.LAST_SECOND
    critical = policy.critical_in(payload) if policy.critical_paths else ()
    return Fact(
        Case(RECORD, tuple(findings), (signature,), issuer, critical=critical),
        record_id,
        digest,
        payload["iat"] * instants.SECOND if dated else None,
        seals,
        values,
    )


def _header(token: jws.Token) -> Iterator[Finding]:
    header, kid = token.header, token.header.get("kid")
    if header.get("alg") != "EdDSA":
        yield Code.PROOF_MALFORMED(f"alg is {shown(header.get('alg'))}, not EdDSA.", rule=RULE)
    elif len(token.signature) != signatures.SIGNATURE_BYTES[signatures.ED25519]:
        yield Code.SIGNATURE_INVALID("The signature is not 64 bytes in unpadded base64url.")
    if type(kid) is not str or not 0 < len(kid) <= _LONGEST_KID:
        yield broken("The header needs a kid of 1 to 256 characters.", rule=RULE)
    if not _REFUSED_HEADERS.isdisjoint(header) or header.get("b64") is False:
        yield broken("The header carries or points to a key, or has crit, zip or b64.", rule=RULE)


def _claims(token: jws.Token, size: int) -> Iterator[Finding]:
    declared, version = token.header.get("typ"), token.payload.get("peac_version")
    flaws = [f for f in map(claims.flaw_in_json, (token.header, token.payload)) if f is not None]
    if flaws:
        yield from flaws
    elif declared == _FROZEN:
        yield from claims.check_old(token.payload)
    elif declared in _CURRENT and (type(version) is not str or version == "0.2"):
        yield from claims.check(token.payload, size)
    elif declared in _CURRENT or str(declared).startswith("peac"):
        yield Code.VERSION_UNSUPPORTED(f"{shown(version or declared)} is not supported.", rule=RULE)
    else:
        yield broken(f"The header's typ must be {_CURRENT[0]}.", rule=RULE)


def _part(holder: Json, name: str) -> Json:
    part: Any = holder.get(name)
    return part if type(part) is dict else _NOTHING


def _digest(value: Any) -> str | None:
    return value if type(value) is str and _DIGEST.fullmatch(value) else None


def _values(payload: Json) -> dict[str, Value]:
    """A forged or malformed record keeps its row, so nothing here relies on the layout."""
    groups = _part(payload, "extensions")
    commerce, access = _part(groups, f"{PREFIX}commerce"), _part(groups, f"{PREFIX}access")
    action, links = _part(groups, f"{PREFIX}agent-action"), _part(groups, f"{PREFIX}correlation")
    policy = _digest(_part(payload, "policy").get("digest"))
    content = _digest(_part(payload, "representation").get("content_hash"))
    reference, event = label(commerce.get("reference")), label(commerce.get("event"))
    needs = links["depends_on"][:64] if type(links.get("depends_on")) is list else ()
    parents = [name for name in map(label, (links.get("parent_jti"), *needs)) if name]
    values: dict[str, Value] = {
        "agent": label(
            _part(payload, "actor").get("id") or action.get("agent_ref") or payload.get("sub")
        ),
        "tool": label(access.get("action") or action.get("action_ref") or payload.get("type")),
        "decision": label(access.get("decision")),
        "claimed_outcome": event or label(action.get("event_kind")),
    }
    # A challenge asks for a payment, and so records none.
    if commerce and payload.get("kind") == "evidence":
        values["amount"] = label(commerce.get("amount_minor"))
        values["asset"] = label(commerce.get("currency"))
        values["payment_reference"] = reference
        # Holds, partial captures and refunds rightly repeat the reference of their payment.
        if (
            reference
            and event in (None, "settlement")
            and payload.get("type") == f"{PREFIX}payment"
        ):
            values["payment"] = printable(f"{payload.get('iss')} {event} {reference}")
    if parents:
        values["parents"] = list(dict.fromkeys(parents))
    if policy or content:
        values |= {"policy": policy, "mandate_id": policy, "content": content}
        values["digests"] = " ".join(f"{n}={values[n]}" for n in COMMITMENTS if values[n])
    return values


def _old_values(payload: Json) -> dict[str, Value]:
    amount, reference = payload.get("amt"), label(_part(payload, "payment").get("reference"))
    return {
        "agent": label(payload.get("sub")),
        "tool": label(payload.get("aud")),
        "amount": str(amount) if type(amount) is int else None,
        "asset": label(payload.get("cur")),
        "payment_reference": reference,
        "payment": reference and printable(f"{payload.get('iss')} {reference}"),
    }


def _authorises(case: Case, key: Key, policy: Policy) -> Findings:
    """PEAC finds a key by `iss` and `kid` together, so one issuer cannot sign as another."""
    names, declared = hosts.names_of(key, policy.settings(key)), case.declared_issuer
    if not names or declared is None:
        return ()
    if declared in names or hosts.covers(hosts.hosts_among(names), hosts.host_of(declared)):
        return (Code.SIGNER_MATCHES(field="/iss", rule=RULE),)
    detail = printable(f"The key signs for {', '.join(names)}, and the record is from {declared}.")
    return (Code.SIGNER_MISMATCH(detail, field="/iss", rule=RULE),)


_BARE = Profile(
    RECORD,
    _is_record,
    _examine,
    reads=str,
    title="PEAC record",
    authorises=_authorises,
    awaits={COMMITTED: "policy or content"},
    amend=joins.amend,
    caveat="A PEAC record is its issuer's word on what it observed. PEAC has no hash chain, so nothing shows that the last records are all there.",
)
#: Only a way in: the facts that it gives are of the kind `peac`.
_CARRIER = replace(
    _BARE,
    name="peac-carrier",
    recognises=lambda document: document.get("receipt_jws") is not None,
    examine=_in_carrier,
    reads=dict,
)
#: A bundle's signature is a token too, so `_BARE` finds it. It has no time to hold against the
#: dates of its key, which `signed=False` says.
_SEAL = Profile(
    SEAL, lambda _: False, _examine, reads=str, evidence=True, own_id=True, signed=False
)
PROFILES = (_BARE, _CARRIER, _SEAL)
