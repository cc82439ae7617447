"""Take untrusted values out of a record: as bounded text, as hashes, or by JSON pointer."""

import re
from binascii import unhexlify
from hashlib import sha256
from typing import Any

from receipt_audit.core.limits import TEXT_CHARS

_INDEX = re.compile(r"0|[1-9][0-9]{0,8}")

Path = tuple[str, ...]


def printable(text: str) -> str:
    """Bound the text and make it encodable. Texts that differ stay different, as ids must."""
    if len(text) <= TEXT_CHARS and text.isascii():
        return text
    clean = text.encode(errors="backslashreplace").decode()
    if clean == text and len(text) <= TEXT_CHARS:
        return text
    digest = sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]
    return f"{clean[: TEXT_CHARS - 34]}…#{digest}"


def label(value: Any) -> str | None:
    """Return a non-empty string as printable text, and None for anything else."""
    if type(value) is not str or not value:
        return None
    return value if len(value) <= TEXT_CHARS and value.isascii() else printable(value)


def shown(value: Any) -> str:
    """Quote a value briefly for a finding's detail."""
    text = repr(value)
    return text if len(text) <= 90 else f"{text[:89]}…"


def hash_hex(value: Any) -> str | None:
    """Return 32 bytes of hex (any case, `0x` optional) in lower case, and None for all else."""
    if type(value) is not str:
        return None
    if len(value) != 64:
        if len(value) != 66 or value[:2] not in ("0x", "0X"):
            return None
        value = value[2:]
    try:
        return unhexlify(value).hex()
    except ValueError:
        return None


def split_pointer(pointer: str) -> Path:
    """Split an RFC 6901 pointer once, so that each record pays only for the look-ups."""
    return tuple(part.replace("~1", "/").replace("~0", "~") for part in pointer.split("/")[1:])


def dig(value: Any, path: Path, default: Any = None) -> Any:
    """Follow member names and array indexes. Return the default where the path ends early."""
    for step in path:
        if type(value) is dict and step in value:
            value = value[step]
        elif type(value) is list and _INDEX.fullmatch(step) and int(step) < len(value):
            value = value[int(step)]
        else:
            return default
    return value


def visible(text: str) -> str:
    """Spell out control characters, and those that reorder or hide text, before showing it."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
