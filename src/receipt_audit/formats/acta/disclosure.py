"""Selective disclosure: fields that a receipt holds only as leaves under an RFC 6962 root."""

from collections.abc import Iterator
from hashlib import sha256
from typing import Annotated, Any

import msgspec

from receipt_audit.core.facts import Case, Fact
from receipt_audit.core.format import Profile
from receipt_audit.core.joins import CONFIRMED, Answer, Context, Join, Party
from receipt_audit.core.strict_json import Json
from receipt_audit.core.text import hash_hex, label
from receipt_audit.crypto import canonical
from receipt_audit.formats.acta.codes import NAME, ActaCode
from receipt_audit.formats.acta.links import digest_of
from receipt_audit.schemas.codes import Code
from receipt_audit.trust.policy import Policy

ROOT = "committed_fields_root"

_KIND = "acta-disclosure"
_PARENT = "parent_receipt_hash"
_PACKAGE = "scopeblind.selective_disclosure.v0"
#: The join's key, and the root that a receipt commits to or that a disclosure leads to.
_MEETS, _LEADS_TO = "disclosure_of", "fields_root"
_MATCHES, _MISMATCH = (ActaCode.DISCLOSURE_MATCHES(),), (ActaCode.DISCLOSURE_MISMATCH(),)


class _Proof(msgspec.Struct):
    index: Annotated[int, msgspec.Meta(ge=0)]
    siblings: list[Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]]
    tree_size: int = 0
    #: As the gateway spells it.
    gateway_size: int = msgspec.field(default=0, name="treeSize")


class _Field(msgspec.Struct):
    name: str
    salt: str
    value: Any
    proof: _Proof


def expect(receipt: Fact, root: str | None, whole: str) -> None:
    """Let disclosures find a receipt by its hash, by its content, or by the root alone."""
    receipt.values[_MEETS] = [name for name in (whole, receipt.signed_sha256, root) if name]
    receipt.values |= {_LEADS_TO: root, "event_id": whole}


def _root(field: _Field) -> str | None:
    """Walk an inclusion proof as RFC 9162 section 2.1.3.2 does. None if it has the wrong length."""
    leaf = canonical.jcs({"name": field.name, "salt": field.salt, "value": field.value})
    node, proof = sha256(b"\0" + leaf).digest(), field.proof
    index, last = proof.index, (proof.tree_size or proof.gateway_size) - 1
    if index > last:
        return None
    for sibling in map(bytes.fromhex, proof.siblings):
        if last == 0:
            return None
        if index % 2 or index == last:
            node = sha256(b"\1" + sibling + node).digest()
            while index and not index % 2:
                index, last = index // 2, last // 2
        else:
            node = sha256(b"\1" + node + sibling).digest()
        index, last = index // 2, last // 2
    return node.hex() if last == 0 else None


def _recognises(document: Json) -> bool:
    if "salt" in document:
        return type(proof := document.get("proof")) is dict and "siblings" in proof
    return "disclosures" in document and document.get("type") == _PACKAGE


def _examine(document: Json, _: Policy, carrier: Fact | None = None) -> Fact:
    listed = [document] if "salt" in document else document["disclosures"]
    try:
        fields = msgspec.convert(listed, Annotated[list[_Field], msgspec.Meta(min_length=1)])
        roots, digest = set(map(_root, fields)), sha256(canonical.jcs(listed)).hexdigest()
    except ValueError as error:
        return Fact(Case(_KIND, (Code.EVIDENCE_MALFORMED(label(f"The disclosure: {error}")),)))
    root = roots.pop() if len(roots) == 1 else None
    parent = digest_of(document.get(_PARENT))
    meets = (carrier and carrier.signed_sha256) or parent or hash_hex(document.get(ROOT)) or root
    fact = Fact(Case(_KIND, (Code.SCHEMA_VALID(),)), carrier.id if carrier else None, digest)
    # One that names no receipt is remembered by its root.
    event = parent if carrier else meets
    fact.values = {_MEETS: [meets] if meets else None, _LEADS_TO: root, "event_id": event}
    return fact


def _against_root(parties: list[Party], _: Context) -> Iterator[Answer]:
    receipts = [party for party in parties if party.kind == NAME]
    disclosures = [party for party in parties if party.kind == _KIND]
    disclosed = {party.value for party in disclosures}
    if not disclosed:
        return
    for receipt in receipts:
        yield Answer(receipt.ref, _MATCHES if disclosed == {receipt.value} - {None} else _MISMATCH)
    committed = {receipt.value for receipt in receipts if receipt.integrity == "valid"} - {None}
    for party in disclosures:
        yield Answer(party.ref, CONFIRMED if party.value in committed else ())


DISCLOSURE = Profile(
    _KIND,
    _recognises,
    _examine,
    title="Disclosed fields",
    evidence=True,
    signed=False,
    examine_carried=_examine,
    detach=lambda document, own: document | {_PARENT: next(iter(own.keys(_MEETS)), None)},
)
DISCLOSED = Join(
    "acta disclosures",
    _MEETS,
    (NAME,),
    (_KIND,),
    (_against_root,),
    value=_LEADS_TO,
    bodies=(_KIND,),
    packed=True,
)
