"""JSON as Pipelock's Go code writes it: members in the order of their struct, and HTML escaped."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from receipt_audit.core.strict_json import Json
from receipt_audit.crypto import canonical

_ESCAPES = [(mark.encode(), b"\\u%04x" % ord(mark)) for mark in "<>&"]
_SEPARATORS = [(mark.encode(), b"\\u%04x" % ord(mark)) for mark in "\u2028\u2029"]
_MEMBERS = msgspec.json.Decoder(dict[str, msgspec.Raw])
_STRING_OR_SPACE = re.compile(rb'("(?:[^"\\]++|\\.)*+")|\s+')


class _Plan(NamedTuple):
    """What is to be done with an object of certain members. A log has few such sets."""

    #: Their order, unless they are in it.
    names: tuple[str, ...] | None
    optional: list[str]
    nested: list[str]


class Struct:
    """A Go struct's member names, in order. One that ends in `?` is left out when it is empty."""

    def __init__(self, names: str, **nested: "Struct") -> None:
        self._always = {name.rstrip("?"): name[-1] != "?" for name in names.split()}
        self._nested = nested
        self._plan = lru_cache(maxsize=64)(self._planned)

    def arranged(self, value: Any, unknown: list[str]) -> Any:
        """Return the value as Go would write it. Names that the struct lacks go to `unknown`.

        An object with such a name keeps its order, which is right if a later release wrote it.
        """
        if type(value) is list:
            return [self.arranged(item, unknown) for item in value]
        if type(value) is not dict:
            return value
        if (plan := self._plan(tuple(value))) is None:
            unknown += (name for name in value if name not in self._always)
            return value
        names, optional, nested = plan
        ordered = value.copy() if names is None else {name: value[name] for name in names}
        for name in optional:
            # A pointer to an empty struct is not empty.
            if not (item := ordered[name]) and not (item == {} and name in self._nested):
                del ordered[name]
        for name in nested:
            if name in ordered:
                ordered[name] = self._nested[name].arranged(ordered[name], unknown)
        return ordered

    def _planned(self, names: tuple[str, ...]) -> _Plan | None:
        if not self._always.keys() >= set(names):
            return None
        ordered = tuple(name for name in self._always if name in names)
        return _Plan(
            None if ordered == names else ordered,
            [name for name in ordered if not self._always[name]],
            [name for name in ordered if name in self._nested],
        )


class Map(Struct):
    """A Go map, whose names are sorted."""

    def __init__(self) -> None:
        super().__init__("")

    def arranged(self, value: Any, unknown: list[str]) -> Any:
        return dict(sorted(value.items())) if type(value) is dict else value


def dumps(value: Any) -> bytes:
    return _escaped(canonical.as_received(value))


def raw(text: bytes, *path: str) -> bytes | None:
    """Write a member as a `json.RawMessage`: spaces go, and numbers and escapes keep their spelling."""
    try:
        for name in path:
            if text.startswith(b'"'):
                text = msgspec.json.decode(text, type=str).encode()
            text = bytes(_MEMBERS.decode(text)[name])
    except (ValueError, KeyError):
        return None
    return _escaped(_STRING_OR_SPACE.sub(rb"\1", text))


def _escaped(text: bytes) -> bytes:
    for mark, escape in _ESCAPES + _SEPARATORS if 0xE2 in text else _ESCAPES:
        text = text.replace(mark, escape)
    return text


def count(document: Json, name: str) -> int | None:
    """Read a member that is an unsigned integer. Absent is zero, as Go has it."""
    value = document.get(name, 0)
    return value if type(value) is int and value >= 0 else None
