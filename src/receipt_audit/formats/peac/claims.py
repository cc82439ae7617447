"""Check the claims of a PEAC record, in Wire 0.2 and in the frozen Wire 0.1."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Annotated, Any, Literal

import msgspec
import orjson
from msgspec import UNSET, Meta, UnsetType

from receipt_audit.core import instants
from receipt_audit.core.format import broken
from receipt_audit.core.strict_json import Json
from receipt_audit.core.text import printable, shown
from receipt_audit.crypto import canonical
from receipt_audit.formats.peac.codes import PeacCode
from receipt_audit.formats.peac.extensions import (
    PREFIX,
    Closed,
    Digest,
    Extensions,
    Https,
    Long,
    LongNote,
    Name,
    Note,
)
from receipt_audit.schemas.codes import Code
from receipt_audit.schemas.findings import Finding

RULE = "PEAC Wire 0.2"
#: Unix seconds, up to the year 9999.
LAST_SECOND = 253_402_300_799

_OLD_RULE = "PEAC Wire 0.1"
_OLD_CLAIMS = frozenset(("aud", "rid", "amt", "cur", "payment"))
_Seconds = Annotated[int, Meta(ge=0, le=LAST_SECOND)]
_ISSUER = re.compile(
    r"did:[a-z0-9]+:[^#?/]+|https://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:(?!443\Z)[1-9][0-9]{0,4})?"
)
_TYPE = re.compile(
    r"[a-z][a-z0-9+.-]*://.*|(?=[^/]*\.)[a-zA-Z0-9][a-zA-Z0-9.-]*/[a-zA-Z0-9][a-zA-Z0-9._-]*"
)
_LABEL = r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?"
_EXTENSION = re.compile(
    rf"(?=[^/]{{1,253}}/)(?=.{{,512}}\Z){_LABEL}(\.{_LABEL})+/[a-z0-9][a-z0-9_-]*"
)
#: Surrogates and noncharacters, which I-JSON forbids.
_FORBIDDEN = re.compile(
    "[\ud800-\udfff\ufdd0-\ufdef"
    + "".join(chr(plane << 16 | low) for plane in range(17) for low in (0xFFFE, 0xFFFF))
    + "]"
)
_SAFE_NUMBER = 2**53 - 1
#: PEAC's kernel constraints, and its budget for one extension group.
_MOST_DEPTH, _MOST_NODES, _MOST_GROUP_BYTES = 32, 100_000, 65_536
_LONGEST: dict[type, int] = {str: 65_536, list: 10_000, dict: 1000}
#: The extension group that evidence of each core type should have.
_GROUPS = {
    "payment": "commerce", "access-decision": "access", "identity-attestation": "identity",
    "consent-record": "consent", "privacy-signal": "privacy", "safety-review": "safety",
    "compliance-check": "compliance", "provenance-record": "provenance",
    "attribution-event": "attribution", "purpose-declaration": "purpose",
}  # fmt: skip
_Pillar = Literal[
    "access", "attribution", "commerce", "compliance", "consent", "identity", "privacy",
    "provenance", "purpose", "safety",
]  # fmt: skip


class _Actor(Closed):
    id: Name
    proof_type: Literal[
        "ed25519-cert-chain", "eat-passport", "eat-background-check", "sigstore-oidc", "did",
        "spiffe", "x509-pki", "custom",
    ]  # fmt: skip
    origin: Annotated[str, Meta(max_length=2048, pattern=r"\A(?i:https?)://[^/?#@]+/?\Z")]
    proof_ref: LongNote = ""
    intent_hash: Digest = ""


class _Policy(msgspec.Struct):
    digest: Digest
    uri: Https = ""
    version: Note = ""


class _Representation(Closed):
    content_hash: Digest = ""
    content_type: Note = ""
    content_length: Annotated[int, Meta(ge=0)] = 0


class _Claims(Closed):
    peac_version: Literal["0.2"]
    kind: Literal["evidence", "challenge"]
    type: Name
    iss: Long
    iat: _Seconds
    jti: Name
    sub: LongNote = ""
    pillars: Annotated[tuple[_Pillar, ...], Meta(min_length=1)] = ()
    actor: _Actor | UnsetType = UNSET
    policy: _Policy | UnsetType = UNSET
    representation: _Representation | UnsetType = UNSET
    occurred_at: Name = ""
    purpose_declared: Note = ""
    extensions: Extensions | UnsetType = UNSET


class _OldClaims(msgspec.Struct):
    iss: Long
    iat: _Seconds


def _is_plain(value: Json) -> bool:
    """Tell from its text that a value can have no flaw, which takes longer to ask."""
    try:
        text = orjson.dumps(value)
    except orjson.JSONEncodeError:  # A surrogate, or an `AwkwardNumber`, as each unsafe one is.
        return False
    return (
        len(text) < _LONGEST[dict] * len('"":0')
        and text.isascii()
        and text.count(b"{") + text.count(b"[") < _MOST_DEPTH
    )


def flaw_in_json(value: Json) -> Finding | None:
    """Hold a header or payload against I-JSON and the limits, one level at a time."""
    if _is_plain(value):
        return None
    level: list[Any] = [value]
    nodes = 0
    for _ in range(_MOST_DEPTH + 1):
        nodes += len(level)
        below: list[Any] = []
        for node in level:
            kind = type(node)
            if kind in _LONGEST and len(node) > _LONGEST[kind]:
                return Code.LIMIT_EXCEEDED("A string, array or object is too long.", rule=RULE)
            if kind is list:
                below += node
            elif kind is dict or kind is str:
                text = "".join(node) if kind is dict else node
                if not text.isascii() and _FORBIDDEN.search(text):
                    return broken("It holds a lone surrogate or a noncharacter.", rule="I-JSON")
                if kind is dict:
                    below += node.values()
            elif node is not None and abs(node) > _SAFE_NUMBER:
                return broken("It holds a number beyond the safe range.", rule="I-JSON")
        if nodes > _MOST_NODES:
            break
        if not (level := below):
            return None
    return Code.LIMIT_EXCEEDED("It nests too deeply, or has too many values.", rule=RULE)


def check(payload: Json, size: int) -> Iterator[Finding]:
    """Wire 0.2. `size` is that of the whole token."""
    try:
        claims = msgspec.convert(payload, _Claims)
    except msgspec.ValidationError as error:
        yield broken(printable(f"{error}."), rule=RULE)
        return
    if not _ISSUER.fullmatch(claims.iss):
        yield broken("It must be a lower-case https origin, or a DID.", "/iss", RULE)
    if not _TYPE.fullmatch(claims.type):
        yield broken("It must be an absolute URI, or dotted.domain/segment.", "/type", RULE)
    if len(claims.pillars) > 1 and list(claims.pillars) != sorted(set(claims.pillars)):
        yield broken("They must be sorted, and none repeated.", "/pillars", RULE)
    if claims.occurred_at:
        yield from _occurrence(claims)
    extensions = payload.get("extensions", {})
    for name, group in extensions.items():
        if not _is_extension_name(name):
            yield broken(f"{shown(name)} is not dotted.domain/segment.", "/extensions", RULE)
            break
        if size > _MOST_GROUP_BYTES and len(canonical.as_received(group)) > _MOST_GROUP_BYTES:
            yield Code.LIMIT_EXCEEDED("An extension group is larger than 64 KiB.", rule=RULE)
    # PEAC's strict mode refuses this, yet many of its own valid cases do it.
    wanted = _GROUPS.get(claims.type.removeprefix(PREFIX))
    if wanted and claims.kind == "evidence" and PREFIX + wanted not in extensions:
        detail = f"Note: its type calls for the extension {PREFIX}{wanted}."
        yield PeacCode.CLAIMS_IRREGULAR(detail, field="/extensions", rule=RULE)


def check_old(payload: Json) -> Iterator[Finding]:
    """Wire 0.1. PEAC's own signed examples lack some of its claims, so only a few are required."""
    try:
        msgspec.convert(payload, _OldClaims)
    except msgspec.ValidationError as error:
        yield broken(printable(f"{error}."), rule=_OLD_RULE)
    if "peac_version" in payload:
        yield broken(
            "The header says Wire 0.1, which has no such claim.", "/peac_version", _OLD_RULE
        )
    if absent := sorted(_OLD_CLAIMS - payload.keys()):
        detail = f"Note: a Wire 0.1 payment receipt would also have {', '.join(absent)}."
        yield PeacCode.CLAIMS_IRREGULAR(detail, rule=_OLD_RULE)


def _occurrence(claims: _Claims) -> Iterator[Finding]:
    occurred = instants.parse(claims.occurred_at)
    if occurred is None:
        yield broken("It must be an RFC 3339 time with an offset.", "/occurred_at", RULE)
    elif claims.kind == "challenge":
        yield broken("A challenge may not have it.", "/occurred_at", RULE)
    elif occurred >= (claims.iat + 1) * instants.SECOND:
        detail = "Note: the event is dated after the record of it."
        yield PeacCode.CLAIMS_IRREGULAR(detail, field="/occurred_at", rule=RULE)


@lru_cache(maxsize=256)
def _is_extension_name(name: str) -> bool:
    return _EXTENSION.fullmatch(name) is not None
