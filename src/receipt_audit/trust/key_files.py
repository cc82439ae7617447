"""Read the key files that belong to no format: JWKS, JWK, DID documents, PEM and lines of keys."""

import re
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from receipt_audit.core import instants
from receipt_audit.core.strict_json import Json
from receipt_audit.core.text import dig, label
from receipt_audit.crypto import public_keys, signatures
from receipt_audit.crypto.public_keys import PublicKey
from receipt_audit.schemas.codes import Code
from receipt_audit.trust.keys import Key, Revocation, Window

TITLE = "a JWK Set with a key for signatures or a DID document"
#: A file that is not JSON is shown to each reader as an object with this one member.
TEXT = "text"
#: The role in `Key.speaks_for` of the DID whose document lists a key.
CONTROLLER = "controller"
#: Stands for a bare key in a run's copy of a key file. See `bare_keys`.
WITHHELD = re.compile("withheld:([0-9a-f]{64})")

_RULE = "the key file"
_PEM = re.compile(r"-----BEGIN ([A-Z0-9 ]+)-----([^-]*)-----END \1-----")
_PRIVATE_TEXT = re.compile(
    r"PRIVATE KEY-----|^[\w-]*(private|secret)[\w-]*\s*([:=]|$)", re.I | re.M
)
_PRIVATE_NAME = re.compile(r"priv($|ate|_?key)|secret|seed|mnemonic|ciphertext", re.I)
_JSON_LINE = re.compile(r"^[ \t]*\{", re.M)
_WALLET_SECRET = re.compile("0x[0-9a-f]{64}", re.I)
_BOUNDS = {"valid_from": 0, "nbf": 0, "valid_until": 1, "exp": 1, "expires": 1}
_OTHER_PURPOSES = ("authentication", "keyAgreement", "capabilityInvocation", "capabilityDelegation")


def refuse_private(document: Json) -> None:
    """Each run keeps a copy of its key files, and a package hands them to outsiders."""
    values: list[Any] = [document]
    for value in values:
        if type(value) is dict:
            values += value.values()
            secret = ("kty" in value and ("d" in value or "k" in value)) or any(
                _PRIVATE_NAME.search(name) and type(item) in (str, list) and item
                for name, item in value.items()
            )
        else:
            values += value if type(value) is list else ()
            secret = type(value) is str and _PRIVATE_TEXT.search(value) is not None
        if secret:
            raise ValueError("it holds a private key; give only the public half")


def read(document: Json) -> list[Key]:
    """Return the keys of a file of a general kind, and none for any other JSON."""
    if document.keys() == {TEXT} and type(document[TEXT]) is str:
        return list(_from_text(document[TEXT]))
    if type(resolved := document.get("didDocument")) is dict:  # As a DID resolver answers.
        deactivated = dig(document, ("didDocumentMetadata", "deactivated")) is True
        return [replace(key, inactive=key.inactive or deactivated) for key in _from_did(resolved)]
    if "verificationMethod" in document or "assertionMethod" in document:
        return list(_from_did(document))
    keys: list[Key] = []
    for entry in [document] if "kty" in document else _listed(document.get("keys")):
        if type(entry) is str:
            keys += _from_text(entry)
        elif type(entry) is dict:
            found = public_keys.from_jwk(entry)
            keys += _entry(label(entry.get("kid")), [found] if found else [], entry)
    # RFC 7517 lets keys of different types share an id.
    usable = {key.id for key in keys if key.material}
    return [key for key in keys if key.material or key.id not in usable]


def restricted(key: Key, entry: Json) -> Key:
    """Apply the dates and the status that stand beside a key. One that is unreadable is no licence."""
    for name in (*_BOUNDS, "revoked_at", "revoked"):
        if (value := entry.get(name)) is None or value is False or value == "":
            continue
        at = _instant(value)
        if name == "revoked" and value is True:
            key = replace(
                key, revoked_undated=Code.KEY_REVOKED("Its key file marks the key revoked.")
            )
        elif at is None:
            flaw = Code.KEY_RECORD_DEFECTIVE(f"The key's {name} is no time with a zone.")
            key = replace(key, objections=(*key.objections, flaw))
        elif name in _BOUNDS:
            window = Window(_RULE, None, at) if _BOUNDS[name] else Window(_RULE, at)
            key = replace(key, windows=(*key.windows, window))
        else:
            revocation = Revocation(_RULE, at, "The key", scheduled=True)
            key = replace(key, revocations=(*key.revocations, revocation))
    status = str(entry.get("status") or "active").lower()
    if status in ("revoked", "compromised"):
        if not key.revocations:
            revoked = Code.KEY_REVOKED(f"Its key file marks the key {status}.")
            key = replace(key, revoked_undated=revoked)
    elif status not in ("active", "current", "valid") or entry.get("active") is False:
        key = replace(key, inactive=True)
    return key


def _instant(value: Any) -> int | None:
    if type(value) is int:
        return (
            instants.parse(instants.show(value * instants.SECOND)) if 0 <= value < 2**37 else None
        )
    is_day = type(value) is str and len(value) == len("2026-01-31")
    return instants.parse(f"{value}T00:00:00Z" if is_day else value)


def _entry(name: str | None, found: list[PublicKey], entry: Json) -> list[Key]:
    if len(found) == 1:
        return [restricted(Key.public(name, found[0]), entry)]
    kind = label(entry.get("alg") or entry.get("kty") or entry.get("type")) or "unknown"
    return [] if name is None else [Key.unfamiliar(name, kind)]


def _listed(value: Any) -> list[Any]:
    return value if type(value) is list else [] if value is None else [value]


def _from_did(document: Json) -> Iterator[Key]:
    did = label(document.get("id"))
    if did is None:
        raise ValueError("the DID document has no id")

    def name_of(method: Any) -> str | None:
        name = label(method.get("id") if type(method) is dict else method)
        return f"{did}{name}" if name and name.startswith("#") else name

    asserting = _listed(document.get("assertionMethod"))
    for_signing = set(map(name_of, asserting))
    otherwise = {name_of(m) for purpose in _OTHER_PURPOSES for m in _listed(document.get(purpose))}
    for method in (*_listed(document.get("verificationMethod")), *asserting):
        if type(method) is not dict:
            continue
        name = name_of(method)
        jwk = method["publicKeyJwk"] if type(method.get("publicKeyJwk")) is dict else {}
        for key in _entry(name, _from_method(method, jwk), jwk | method):
            # DID Core 5.3.2: only an assertion method may sign statements for the DID.
            if name not in for_signing and ("assertionMethod" in document or name in otherwise):
                why = Code.KEY_RECORD_DEFECTIVE(
                    "Its DID document does not list it under assertionMethod."
                )
                key = replace(key, objections=(*key.objections, why))
            yield replace(key, speaks_for=((did, CONTROLLER),))


def _from_method(method: Json, jwk: Json) -> list[PublicKey]:
    if jwk:
        return [key] if (key := public_keys.from_jwk(jwk)) else []
    kind, found = str(method.get("type")).lower(), list[PublicKey]()
    for name in ("publicKeyMultibase", "publicKeyHex", "blockchainAccountId", "ethereumAddress"):
        if type(method.get(name)) is str:
            found = found or public_keys.from_text(method[name])
    if type(method.get("publicKeyBase58")) is str:
        found = found or public_keys.from_base58(method["publicKeyBase58"])
    if type(method.get("publicKeyPem")) is str:
        found = found or list(_from_pem(method["publicKeyPem"]))
    if len(found) > 1:  # A compressed point, whose curve only the type gives.
        found = [key for key in found if (key.algorithm == signatures.ES256K) == ("256k1" in kind)]
    return [] if "x25519" in kind else found


def _from_pem(text: str) -> Iterator[PublicKey]:
    # An environment file or a JSON string keeps the line ends as the two characters \n.
    blocks = _PEM.findall(text.replace("\\n", "\n"))
    if len(blocks) != text.count("-----BEGIN"):
        raise ValueError("a PEM block is cut off or damaged")
    for number, (kind, body) in enumerate(blocks, 1):
        if kind != "PUBLIC KEY":
            continue
        try:
            key = public_keys.from_der(signatures.decode_base64("".join(body.split())) or b"")
        except ValueError:
            raise ValueError(f"PEM block {number} is damaged") from None
        if key is not None:
            yield key


def _from_text(text: str) -> Iterator[Key]:
    """No message quotes the text, which may be a secret that was given by mistake."""
    if any(_WALLET_SECRET.fullmatch(word) for _, word in _words(text)):
        raise ValueError(
            "0x and 64 digits is how an Ethereum private key is written; give its address or, "
            "if this is an Ed25519 public key, drop the 0x"
        )
    if "-----BEGIN" in text:
        yield from (Key.public(None, key) for key in _from_pem(text))
        # Notes may stand around the blocks. A key there counts only on a line of its own.
        for line in _PEM.sub("", text.replace("\\n", "\n")).splitlines():
            yield from _from_word(line.strip())
        return
    if whole := _from_word("".join(text.split())):  # One key, perhaps wrapped by a tool.
        yield from whole
        return
    for number, word in _words(text):
        if found := _from_word(word):
            yield from found
        elif _JSON_LINE.search(text):
            raise ValueError("other text stands before its JSON; leave only the JSON")
        else:
            raise ValueError(
                f"line {number} is no public key in hex, base64 or multibase, and no Ethereum "
                "address; if it is a private key, give only the public half"
            )


def _from_word(word: str) -> list[Key]:
    if (withheld := WITHHELD.fullmatch(word)) is None:
        return [Key.public(None, key) for key in public_keys.from_text(word)]
    # It keeps the key's id and history. Zeros are a point of small order, which verifies nothing.
    digest = withheld[1]
    name = f"ed25519-{digest[:16]}"
    return [Key(name, signatures.ED25519, bytes(32), digest, named=False, spellings=(digest,))]


def _words(text: str) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(text.splitlines(), 1):
        for word in re.findall(r"""[^\s,;"']+""", re.split(r"(?:^|\s)#", line, maxsplit=1)[0]):
            yield number, word
