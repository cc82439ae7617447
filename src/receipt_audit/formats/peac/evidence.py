"""Facts about what travels with PEAC records: policies, content, pointers and a bundle's files."""

from hashlib import sha256
from typing import Any

from receipt_audit.core import instants
from receipt_audit.core.facts import Case, Fact
from receipt_audit.core.format import Profile
from receipt_audit.core.strict_json import Json
from receipt_audit.core.text import dig, label, shown
from receipt_audit.crypto import canonical
from receipt_audit.crypto.signatures import decode_base64
from receipt_audit.formats.peac.codes import COMMITMENTS, MANIFEST, POINTER, POLICY, PREIMAGE
from receipt_audit.schemas.codes import Code
from receipt_audit.trust.policy import Policy

_KEYS = "carried-keys"
_BUNDLE_VERSION = "peac-bundle/0.1"


def _digest(value: Any) -> str:
    return sha256(canonical.ecmascript(value)).hexdigest()


def _starts(value: Any, prefix: str) -> bool:
    return type(value) is str and value.startswith(prefix)


def _malformed(kind: str, why: str) -> Fact:
    return Fact(Case(kind, (Code.EVIDENCE_MALFORMED(why),)))


def _is_preimage(document: Json) -> bool:
    return type(what := document.get("evidence")) is str and what in COMMITMENTS


def _preimage(document: Json, _: Policy, carrier: Fact | None = None) -> Fact:
    """A policy that names no record stands for all that have its digest, and can fail none."""
    what, text = document["evidence"], document.get("text")
    named = label(document.get("receipt_id")) or (carrier.id if carrier else None)
    if what == "policy":
        data = canonical.ecmascript(document["body"]) if "body" in document else None
    elif type(text) is str:
        data = text.encode(errors="surrogatepass")
    else:
        data = decode_base64(document.get("body_base64"))
    if data is None or (named is None and what != "policy"):
        why = "A policy needs a body. Content needs a receipt_id, and text or body_base64."
        return _malformed(PREIMAGE, why)
    digest = sha256(data).hexdigest()
    if named is None:
        return Fact(
            Case(POLICY, ()), f"sha256:{digest}", digest, values={"policy": f"sha256:{digest}"}
        )
    return Fact(Case(PREIMAGE, ()), named, digest, values={"digests": f"{what}=sha256:{digest}"})


def _pointer(carrier: Json, _: Policy) -> Fact:
    reference = label(carrier["receipt_ref"])
    return Fact(Case(POINTER, ()), reference, _digest(reference), values={"reference": reference})


def _manifest(manifest: Json, _: Policy) -> Fact:
    if manifest["version"] != _BUNDLE_VERSION:
        unsupported = Code.VERSION_UNSUPPORTED(f"{shown(manifest['version'])} is not supported.")
        return Fact(Case(MANIFEST, (unsupported,)))
    entries = manifest.get("receipts")
    hashes = (
        [label(dig(e, ("receipt_hash",))) for e in entries] if type(entries) is list else [None]
    )
    if None in hashes:
        return _malformed(MANIFEST, "It needs a list of receipts, each with its receipt_hash.")
    digest = _digest({name: value for name, value in manifest.items() if name != "content_hash"})
    intact = manifest.get("content_hash") == f"sha256:{digest}"
    case = Case(MANIFEST, () if intact else (Code.DIGEST_MISMATCH(field="/content_hash"),))
    name, listed = f"sha256:{digest}", sorted(set(filter(None, hashes)))
    # Retention ages its signature by this too.
    created = instants.parse(manifest.get("created_at"))
    return Fact(case, name, digest, created, values={"own_id": name, "listed": listed})


def _is_key_set(document: Json) -> bool:
    keys = document.get("keys")
    if len(document) != 1 or type(keys) is not list:
        return False
    return bool(keys) and all(type(key) is dict and "kty" in key for key in keys)


def _key_set(document: Json, _: Policy) -> Fact:
    """A bundle's keys come from its sender. They are listed, and never used."""
    return Fact(Case(_KEYS, ()), digest := _digest(document), digest)


_UNSIGNED: dict[str, Any] = {"evidence": True, "signed": False}
_ON_ITS_OWN: dict[str, Any] = {**_UNSIGNED, "own_id": True, "standing": True}
PROFILES = (
    Profile(
        PREIMAGE,
        _is_preimage,
        _preimage,
        examine_carried=_preimage,
        detach=lambda document, fact: document | {"receipt_id": fact.id},
        **_UNSIGNED,
    ),
    # The profile above finds these too.
    Profile(POLICY, lambda _: False, _preimage, **_ON_ITS_OWN),
    Profile(
        POINTER,
        lambda document: _starts(document.get("receipt_ref"), "sha256:"),
        _pointer,
        precedence=120,
        own_id=True,
        **_UNSIGNED,
    ),
    Profile(
        MANIFEST,
        lambda document: _starts(document.get("version"), "peac-bundle/"),
        _manifest,
        **_ON_ITS_OWN,
    ),
    Profile(_KEYS, _is_key_set, _key_set, precedence=120, **_ON_ITS_OWN),
)
