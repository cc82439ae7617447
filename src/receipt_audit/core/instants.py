"""Instants, as whole microseconds since 1970 in UTC."""

import re
from datetime import UTC, date, datetime, timedelta
from typing import Any

SECOND = 1_000_000
HOUR = 3600 * SECOND
DAY = 24 * HOUR

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_RFC3339 = re.compile(
    r"\d\d\d\d-\d\d-\d\d[Tt ]\d\d(?<!24):\d\d:\d\d(?:\.\d+|)(?:[Zz]|[+-]\d\d:[0-5]\d)",
    re.ASCII,
)


class Probe:
    """Stands for an instant in a rule, and notes the range of instants that compare as it did.

    The pipeline thus asks a rule once for all the rows in that range, without knowing the rule.
    It can only be ordered against a plain instant, so no rule can read it in another way.
    """

    __slots__ = ("_instant", "end", "start")

    def __init__(self, instant: int) -> None:
        self._instant, self.start, self.end = instant, -(2**63), 2**63 - 1

    def __lt__(self, other: int) -> bool:
        if self._instant < other:
            self.end = min(self.end, other)
            return True
        self.start = max(self.start, other)
        return False

    def __le__(self, other: int) -> bool:
        return self < other + 1

    def __ge__(self, other: int) -> bool:
        return not self < other

    def __gt__(self, other: int) -> bool:
        return not self < other + 1

    def __eq__(self, other: object) -> bool:
        raise TypeError("a rule may only ask whether a time is before or after another")


#: An instant that a rule may only order against plain ones.
Moment = int | Probe


def from_datetime(moment: datetime) -> int:
    return _in_calendar((moment - _EPOCH) // _MICROSECOND)


def to_datetime(instant: int) -> datetime:
    return _EPOCH + _in_calendar(instant) * _MICROSECOND


def _in_calendar(instant: int) -> int:
    """The first or last day of the calendar, in a time zone, may lie outside it in UTC."""
    return min(max(instant, _FIRST_DAY * DAY), (_LAST_DAY + 1) * DAY - 1)


#: What `datetime` can show.
_FIRST_DAY, _LAST_DAY = ((day - _EPOCH.date()).days for day in (date.min, date.max))


def parse(value: Any) -> int | None:
    """Read an RFC 3339 time. Anything else, a time without a zone too, gives None."""
    if type(value) is not str or not _RFC3339.fullmatch(value):
        return None
    try:
        since = datetime.fromisoformat(value.upper()) - _EPOCH
    except ValueError:
        return _leap_second(value) if value[17:19] == "60" else None
    days = since.days
    if not _FIRST_DAY <= days <= _LAST_DAY:
        return None
    return (days * 86_400 + since.seconds) * SECOND + since.microseconds


def _leap_second(value: str) -> int | None:
    """A leap second counts as the last instant of its UTC day."""
    before = parse(f"{value[:17]}59{value[19:]}")
    last = None if before is None else before - before % SECOND + SECOND - 1
    return last if last is not None and last % DAY == DAY - 1 else None


def show(instant: int) -> str:
    return to_datetime(instant).isoformat().replace("+00:00", "Z")
