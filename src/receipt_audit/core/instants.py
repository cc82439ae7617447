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
_MILLISECONDS = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:[0-5]\d\.\d{3}Z", re.ASCII)


def from_datetime(moment: datetime) -> int:
    return (moment - _EPOCH) // _MICROSECOND


def to_datetime(instant: int) -> datetime:
    return _EPOCH + instant * _MICROSECOND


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


def parse_milliseconds(value: Any) -> int | None:
    """Read the one form that ScoreCompute allows: UTC, with three decimals."""
    return parse(value) if type(value) is str and _MILLISECONDS.fullmatch(value) else None


def show(instant: int) -> str:
    return (
        to_datetime(min(max(instant, _FIRST_DAY * DAY), (_LAST_DAY + 1) * DAY - 1))
        .isoformat()
        .replace("+00:00", "Z")
    )
