"""Parse JSON strictly, into values that `canonical` can write at native speed."""

import json
import math
import re
from collections.abc import Iterable
from decimal import Decimal
from itertools import chain
from typing import Any

import jiter

from receipt_audit.core import limits
from receipt_audit.core.text import printable
from receipt_audit.schemas.codes import Code
from receipt_audit.schemas.findings import Finding

Json = dict[str, Any]

_EXACT = 2**53
_SURROGATE_ESCAPE = re.compile(rb"\\u[dD][89a-fA-F]")


class AwkwardNumber(float):
    """A binary64 that orjson would print otherwise than ECMAScript does."""

    #: It was written as an integer with more digits than it keeps.
    rounded = False


class RefusedError(ValueError):
    """The bytes are not JSON that every reader would agree on."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding.detail)
        self.finding = finding


def parse(data: bytes, most_bytes: int = limits.RECORD_BYTES) -> tuple[Any, bool]:
    """Return the value, with binary64 numbers, and whether any integer lost digits to that."""
    if len(data) > most_bytes:
        raise RefusedError(Code.RECORD_TOO_LARGE())
    try:
        value = jiter.from_json(data, catch_duplicate_keys=True, cache_mode="keys")
    except ValueError as error:
        value = _parse_refused(data, str(error))
    # This loop runs for every value of a store, so it is flat, and only looks.
    groups: list[Iterable[Any]] = [(value,)]
    odd = False  # Some number would be written differently by orjson and by ECMAScript.
    depth, last_of_level = -1, groups[0]
    for group in groups:
        for node in group:
            if type(node) is str:
                continue
            if type(node) is dict:
                groups.append(node.values())
            elif type(node) is list:
                groups.append(node)
            elif (type(node) is float or type(node) is int) and _is_odd(node):
                odd = True
        if group is last_of_level:
            depth, last_of_level = depth + 1, groups[-1]
    if depth > limits.DEPTH:
        raise RefusedError(Code.RECORD_TOO_DEEP())
    if not odd:
        return value, False
    holder = [value]
    rounded = _to_binary64([holder, *chain.from_iterable(groups)])
    return holder[0], rounded


def lost_digits(value: Any) -> bool:
    """Tell whether this part of a parsed value has an integer that lost digits."""
    if type(value) is dict or type(value) is list:
        return any(map(lost_digits, value.values() if type(value) is dict else value))
    return type(value) is AwkwardNumber and value.rounded


def _parse_refused(data: bytes, reason: str) -> Any:
    """Name the cause of a refusal. Unpaired surrogates are none: some formats allow them."""
    try:
        text = data.decode()
    except UnicodeDecodeError as error:
        raise RefusedError(Code.RECORD_NOT_UTF8(f"Byte {error.start + 1} is not UTF-8.")) from None
    if reason.startswith("recursion limit"):
        raise RefusedError(Code.RECORD_TOO_DEEP())
    if reason.startswith("Detected duplicate key"):
        raise RefusedError(Code.RECORD_DUPLICATE_MEMBER(printable(f"{reason}.")))
    if reason.startswith("number out of range"):
        raise RefusedError(Code.RECORD_NUMBER_NOT_FINITE())
    if _SURROGATE_ESCAPE.search(data):
        try:
            return json.loads(text, object_pairs_hook=_unique_members)
        except RecursionError:
            raise RefusedError(Code.RECORD_TOO_DEEP()) from None
        except RefusedError:
            raise
        except ValueError as error:
            reason = str(error)
    raise RefusedError(Code.RECORD_NOT_JSON(f"Not JSON: {reason}."))


def _unique_members(pairs: list[tuple[str, Any]]) -> Json:
    members = dict(pairs)
    if len(members) < len(pairs):
        raise RefusedError(Code.RECORD_DUPLICATE_MEMBER())
    return members


def _to_binary64(nodes: list[Any]) -> bool:
    """Mend the numbers in place. Tell whether an integer lost digits."""
    rounded = False
    for node in nodes:
        if type(node) is dict or type(node) is list:
            for place, value in node.items() if type(node) is dict else enumerate(node):
                if (type(value) is float or type(value) is int) and _is_odd(value):
                    node[place] = number = _number(value)
                    if isinstance(number, AwkwardNumber) and type(value) is int:
                        number.rounded = Decimal(repr(number)) != value
                        rounded = rounded or number.rounded
    return rounded


def _is_odd(number: float) -> bool:
    if type(number) is int:
        return not -_EXACT < number < _EXACT
    return number.is_integer() or not (1e-5 <= abs(number) < _EXACT or abs(number) < 1e-6)


def _number(value: float) -> int | AwkwardNumber:
    if abs(value) < _EXACT and value == int(value):
        return int(value)
    try:
        number = AwkwardNumber(value)
    except OverflowError:
        raise RefusedError(Code.RECORD_NUMBER_NOT_FINITE()) from None
    if not math.isfinite(number):
        raise RefusedError(Code.RECORD_NUMBER_NOT_FINITE())
    return number
