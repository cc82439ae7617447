"""Keep a private key that was given by mistake out of a run's copy of its key files.

Thirty-two bare bytes do not say which half of an Ed25519 key they are, and one private key in sixteen
reads as a public one. Nobody can sign for that reading. So bytes that verified a signature are
public, and of any others the copy has only the SHA-256, which says nothing of a private key.
"""

import json
import re
from collections.abc import Container, Iterable, Iterator
from typing import Any

from receipt_audit.core.facts import Signature
from receipt_audit.crypto import public_keys
from receipt_audit.trust import key_files
from receipt_audit.trust.keys import Key, fingerprint
from receipt_audit.trust.policy import IssuerSource, Policy
from receipt_audit.trust.sources import open_key_file

_BARE = r"(?:ed25519:)?(?:(?:0x)?[0-9a-f]{64}|[\w+/-]{43}=?)"
#: A PEM block is matched only to be passed over: a line of it may be just as long.
_OUTSIDE_PEM = re.compile(
    rf"(-----BEGIN[^-]*-----[^-]*-----END)|(?:(?<=\\n)|(?<![\w+/-])){_BARE}(?![\w+/-])", re.I | re.A
)


def withheld(sources: Iterable[IssuerSource]) -> set[str]:
    """Return the fingerprints of the keys that a run's copy lacks."""
    return {key for source in sources for key in key_files.WITHHELD.findall(source.key_document)}


def kept_sources(policy: Policy, public: Container[str]) -> Iterator[IssuerSource]:
    """Return the policy's sources, less each bare key whose fingerprint is not `public`."""
    unnamed = {key.fingerprint: key for key in policy.keys.values() if not key.named}
    doubted = {digest: key for digest, key in unnamed.items() if digest not in public}
    for source in policy.sources:
        if unnamed:
            text = _document(source, policy, public)
            source = source._replace(
                settings=_settings(source.settings, doubted), key_document=text
            )
        yield source


def _document(source: IssuerSource, policy: Policy, public: Container[str]) -> str:
    file = open_key_file(source, policy.formats)
    if file.general and file.document.keys() == {key_files.TEXT}:
        return _text(file.document[key_files.TEXT], public)
    entries: Any = file.document.get("keys")
    if not file.general or type(entries) not in (str, list):
        return source.key_document
    entries = [entries] if type(entries) is str else entries
    kept = [_text(entry, public) if type(entry) is str else entry for entry in entries]
    return source.key_document if kept == entries else json.dumps(file.document | {"keys": kept})


def _text(text: str, public: Container[str]) -> str:
    def kept(match: re.Match[str]) -> str:
        if match[1]:
            return match[0]
        if not (keys := public_keys.from_text(match[0])):  # It stands in a note.
            return "…"
        digest = fingerprint(keys[0].material)
        return match[0] if digest in public else f"withheld:{digest}"

    whole = "".join(text.split())
    if not public_keys.from_text(whole):
        return _OUTSIDE_PEM.sub(kept, text)
    return text if (less := _OUTSIDE_PEM.sub(kept, whole)) == whole else less


def _settings(settings: dict[str, Any], doubted: dict[str, Key]) -> dict[str, Any]:
    """`key_history` may name a key by the key itself."""

    def renamed(entry: dict[str, Any]) -> dict[str, Any]:
        names = (Signature(entry["key_id"]), Signature(entry["key_id"].lower()))
        meant = (key.id for key in doubted.values() if any(map(key.is_named_by, names)))
        return entry | {"key_id": next(meant, entry["key_id"])}

    history = settings.get("key_history")
    return settings | {"key_history": list(map(renamed, history))} if history else settings
