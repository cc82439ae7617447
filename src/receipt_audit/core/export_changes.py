"""The ways in which export tools change a receipt's bytes, each with how to undo it."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import msgspec
import orjson

from receipt_audit.core.facts import Fact, Value
from receipt_audit.core.joins import Party
from receipt_audit.core.record import Record, cells_of, joined_cells
from receipt_audit.core.record_codes import RecordCode
from receipt_audit.schemas.findings import Finding

_ESCAPE = re.compile(rb"""\\([\\nrt"'])""")
_ESCAPED = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}
_ADDED = rb'"(?:_id|__v)" ?: ?(?:\{[^{}]{0,200}+\}|"[^"]{0,200}+"|\d{1,20}+)'
_MONGO_MEMBER = re.compile(rb"%b\s*+,|,\s*+%b" % (_ADDED, _ADDED))
_MONGO_NUMBER = re.compile(rb'\{\s*+"\$number(?:Int|Long|Double)" ?: ?"([-+\d.eE]++)"\s*+\}')
_DOCKER_PIECE = 16 * 1024
_LOST = "\ufffd".encode()
_LOST_CHARACTER = re.compile(rb"(?:%b){2,}" % _LOST)
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
_FORMER = b'{"former":'

CUT = RecordCode.RECORD_CHANGED_BY_EXPORT(
    "A character at a 16 KiB cut of the line was replaced, as Docker's json-file log does, so it cannot be checked. Restore it from its source, and write such characters to the log as JSON escapes."
)
BACKSLASHES = RecordCode.RECORD_CHANGED_BY_EXPORT(
    "The export added a backslash before each backslash, quote or line break, as the text form of PostgreSQL's COPY and mysqldump do. It verifies without them. Export it as CSV."
)
_MONGO = RecordCode.RECORD_CHANGED_BY_EXPORT(
    "The export added _id or wrapped numbers, as MongoDB does. It verifies without that. Leave _id out, or keep the receipt in a member of its own."
)
_APOSTROPHES = RecordCode.RECORD_CHANGED_BY_EXPORT(
    "The export doubled each apostrophe, as an SQL dump does. It verifies without that. Export it as CSV."
)
_WINDOWS = RecordCode.RECORD_CHANGED_BY_EXPORT(
    "The table was saved in Windows-1252, as Excel's plain CSV is. It verifies in UTF-8. Save it as CSV UTF-8."
)


def undone(record: Record) -> Iterator[tuple[bytes, Finding]]:
    """Yield each text that the record may have been, with the finding that names the change."""
    seen = {record.data}
    for undo, finding in _CHANGES:
        if finding is _WINDOWS and not record.columns:
            continue
        if len(record.columns) > 1:
            text = joined_cells({name: undo(cell) for name, cell in cells_of(record).items()})
        else:
            text = undo(record.data)
        if text not in seen:
            seen.add(text)
            yield text, finding


def may_be_undone(record: Record) -> bool:
    """Tell quickly whether a record that is sound JSON could have been changed all the same."""
    data = record.data  # A search for one byte is many times as fast as one for two.
    doubled = b"\\" in data and b"\\\\" in data
    if doubled and (len(record.columns) > 1 or b'\\"' not in data.replace(b"\\\\", b"")):
        return True
    return (b"'" in data and b"''" in data) or (b"$" in data and b'"$number' in data)


class _Former(msgspec.Struct, array_like=True):
    change: Finding
    digest: str | None
    values: dict[str, Value]
    body: bytes | None


class _Body(msgspec.Struct):
    former: _Former


def keep_former(fact: Fact, was: Fact, change: Finding) -> None:
    """Unsigned evidence has no signature to try. So it takes its other reading to its receipt."""
    former = msgspec.json.encode(_Former(change, was.signed_sha256, was.values, was.body))
    members = (fact.body or b"{}")[1:]
    fact.body = _FORMER + former + (b"" if members == b"}" else b",") + members


def has_former(party: Party) -> bool:
    return party.body is not None and party.body.startswith(_FORMER)


def former_of(party: Party, value: str | None) -> tuple[Party, Finding]:
    """Return such evidence as it was without the change. `value` names what its join compares."""
    was = msgspec.json.decode(party.body or b"", type=_Body).former
    stated = was.values.get(value or "")
    own = {"digest": was.digest, "body": was.body, "value": stated if type(stated) is str else None}
    return msgspec.structs.replace(party, **own), was.change


def is_cut(record: Record) -> bool:
    """Docker writes U+FFFD for each byte of a character that it cuts in two.

    A log shipper may have quoted the whole line.
    """
    data = record.data
    if len(data) <= _DOCKER_PIECE or not (
        lost_character(data) or (b"\\" in data and b"\\ufffd\\ufffd" in data)
    ):
        return False
    lines = data.split(b"\n")
    for match in _STRING.finditer(data):
        if match.end() - match.start() > _DOCKER_PIECE:
            with suppress(ValueError):
                lines += orjson.loads(match[0]).encode().split(b"\n")
    for line in lines:
        grown = 0
        for match in _LOST_CHARACTER.finditer(line):
            count = len(match[0]) // len(_LOST)
            to_cut = -(match.start() - grown) % _DOCKER_PIECE
            if 0 < to_cut < count <= 4:
                return True
            grown += len(match[0]) - count
    return False


def lost_character(text: bytes) -> bool:
    return _LOST[:1] in text and _LOST * 2 in text


def _unescaped(text: bytes) -> bytes:
    return _ESCAPE.sub(lambda match: _ESCAPED.get(match[1], match[1]), text)


def _without_mongo(most: int, text: bytes) -> bytes:
    if b'"_id"' not in text and b'"$number' not in text:
        return text
    return _MONGO_MEMBER.sub(b"", _MONGO_NUMBER.sub(rb"\1", text), count=most)


_CHANGES: tuple[tuple[Callable[[bytes], bytes], Finding], ...] = (
    (_unescaped, BACKSLASHES),
    (partial(_without_mongo, 1), _MONGO),  # The signed content may have an `_id` further in.
    (partial(_without_mongo, 0), _MONGO),
    (lambda text: text.replace(b"''", b"'"), _APOSTROPHES),
    (lambda text: text if text.isascii() else text.decode("cp1252", "replace").encode(), _WINDOWS),
)
