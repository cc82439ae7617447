"""Take a compact JWS apart (RFC 7515). Its signature covers the text as received."""

import re
from functools import lru_cache
from typing import NamedTuple

import pybase64

from receipt_audit.core import strict_json
from receipt_audit.core.strict_json import Json

#: The longest header by which a bare token is recognised, and that is kept once parsed.
_USUAL_HEADER = 8192
#: The header is a JSON object, so its encoding starts with that of `{`.
_TOKEN = re.compile(rf"(e[w-z][\w-]{{2,{_USUAL_HEADER}}}+)\.[a-zA-Z0-9_.=+/-]*+", re.ASCII)


class MalformedError(ValueError):
    """The text is no compact JWS with a JSON object for its payload."""


class Token(NamedTuple):
    #: Shared between the tokens that have the same one, so never to be changed.
    header: Json
    payload: Json
    message: bytes
    #: Empty where it is not unpadded base64url.
    signature: bytes


def header_of(text: str) -> Json | None:
    """Return the header of a text that looks like one JWS, even a damaged one."""
    token = _TOKEN.fullmatch(text)
    return None if token is None else _header(token[1])


def payload_of(text: str) -> Json | None:
    """Return the payload of such a text, for telling formats apart."""
    if header_of(text) is None:
        return None
    try:
        return _object(_decode(text.split(".", 2)[1]), "payload")
    except ValueError:
        return None


def parse(text: str) -> Token:
    """Raise MalformedError, or `strict_json.RefusedError` where header or payload is refused."""
    parts = text.split(".", 3)
    if len(parts) != 3:
        raise MalformedError("A JWS has three segments.")
    head, body, tail = parts
    header = _header(head) if len(head) <= _USUAL_HEADER else None
    if header is None:
        header = _object(_decode(head), "header")
    payload, message = _object(_decode(body), "payload"), f"{head}.{body}".encode()
    return Token(header, payload, message, _decode(tail) or b"")


def _decode(segment: str) -> bytes | None:
    """Allow only the one spelling of the bytes, so that no changed text verifies."""
    try:
        return pybase64.b64decode(segment, b"-_", padded=False, canonical=True, ignorechars=b"")
    except ValueError:
        return None


@lru_cache(maxsize=256)
def _header(segment: str) -> Json | None:
    try:
        return _object(_decode(segment), "header")
    except ValueError:
        return None


def _object(data: bytes | None, name: str) -> Json:
    if data is None:
        raise MalformedError(f"The {name} of the JWS is not unpadded base64url.")
    value = strict_json.parse(data)[0]
    if type(value) is not dict:
        raise MalformedError(f"The {name} of the JWS is not a JSON object.")
    return value
