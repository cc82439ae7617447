"""Read policy files, and merge what several of them say."""

import json
import re
import tomllib
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, date, datetime, time
from typing import Any

import msgspec

from receipt_audit.core.strict_json import Json
from receipt_audit.crypto.signatures import ALIASES
from receipt_audit.errors import UsageError
from receipt_audit.schemas.policy import TEXT_PATTERN, Issuer, PolicyFile, Rules
from receipt_audit.trust.key_files import WITHHELD

#: A line that sets a name or opens a table. The padding of base64 does neither.
_TOML_LINE = re.compile(
    r"""^[ \t]*([\w"'.-]+[ \t]*=[ \t]*[^=\s"',]|[\w.-]+[ \t]+=|\[\[?[ \t]*[A-Za-z])""", re.M
)


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Turn a parser's complaint into a one-line usage error that names the file."""
    try:
        yield
    except ValueError as error:
        problem = str(error).replace(
            f"Expected `str` matching regex {TEXT_PATTERN!r}", "Expected some text"
        )
        raise UsageError(f"{name}: {problem}") from None
    except RecursionError:
        raise UsageError(f"{name}: nested too deeply") from None


def decode(data: bytes) -> str:
    """Decode a trust file, which must be UTF-8."""
    encoding = json.detect_encoding(data)
    if not encoding.startswith("utf-8"):
        raise ValueError(f"the file is {encoding.upper()}; save it as UTF-8")
    if WITHHELD.search(text := data.decode(encoding)):
        raise ValueError("it is a run's copy, which lacks a key; give the issuer's own key file")
    return text


def is_policy(text: str) -> bool:
    """Tell a policy, even one with a mistake, from a key file."""
    return not text.lstrip().startswith(("{", "-----BEGIN")) and _TOML_LINE.search(text) is not None


def parse_toml(text: str) -> Json:
    """Name the character at fault where nobody could see it, as after copying from a web page."""
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        at = re.search(r"at line (\d+), column (\d+)", str(error))
        lines = text.replace("\r\n", "\n").split("\n")
        found = lines[int(at[1]) - 1][int(at[2]) - 1 :][:1] if at else ""
        if found == "\r":
            raise ValueError("its lines end in CR alone; save it with LF or CRLF") from None
        if not found.isascii():
            name = unicodedata.name(found, "").lower()
            raise ValueError(f"{error}: U+{ord(found):04X} {name}; type it again") from None
        raise


def parse_policy_file(text: str) -> PolicyFile:
    """Read one policy file, and give each issuer the file-wide settings."""
    try:
        document = parse_toml(text)
    except ValueError as error:
        raise ValueError(f"neither a key file nor a policy in TOML: {error}") from None
    file = msgspec.convert(msgspec.to_builtins(_with_instants(document)), PolicyFile)
    if any(not waiver.selectors for waiver in file.waivers):
        raise ValueError("a waiver needs a code, receipt_id, key_id or archive")
    for issuer in file.issuers:
        common(issuer)
    issuers = tuple(restricted(issuer, file) for issuer in file.issuers)
    return msgspec.structs.replace(file, issuers=issuers)


def common(settings: Json) -> Issuer:
    """Read the settings that an issuer of any format has."""
    names = settings.keys() & Issuer.__struct_fields__
    return msgspec.convert({name: settings[name] for name in names}, Issuer)


def restricted(settings: Json, file: PolicyFile) -> Json:
    issuer, added = common({"name": "bare"} | settings), dict[str, Any]()
    lists = [
        {ALIASES.get(name, name) for name in names}
        for names in (file.algorithms, issuer.algorithms)
        if names is not None
    ]
    if lists:
        added["algorithms"] = sorted(set.intersection(*lists))
    if critical := [*file.critical_fields, *issuer.critical_fields]:
        added["critical_fields"] = critical
    return settings | added


def merged_rules(files: Sequence[PolicyFile]) -> Rules:
    """Lists are joined. Any other setting that several files give must be the same in each."""
    merged: dict[str, Any] = {}
    for name in Rules.__struct_fields__:
        for value in filter(None, (getattr(file, name) for file in files)):
            if isinstance(value, tuple):
                merged[name] = merged.get(name, ()) + value
            elif merged.setdefault(name, value) != value:
                raise UsageError(f"the policies disagree on {name}")
    return Rules(**merged)


def _with_instants(value: Any, name: str = "") -> Any:
    """A plain date stands for the start of that day, in UTC."""
    if isinstance(value, dict):
        return {key: _with_instants(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_instants(item) for item in value]
    if isinstance(value, datetime) or not (name == "expires" or name.endswith("_at")):
        return value
    try:
        return datetime.combine(msgspec.convert(value, date), time(), UTC)
    except ValueError:
        return value
