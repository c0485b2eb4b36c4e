"""Times are integer nanoseconds since the epoch: a float would round them."""

import re
from datetime import UTC, datetime, timedelta

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_BELOW_MICROSECONDS = re.compile(r"[.,][0-9]{6}([0-9]{1,3})")
_DURATION = re.compile(r"([0-9]{1,12}(?:\.[0-9]+)?) ?([a-zA-Z]+)")
_UNIT_SECONDS = {
    name: seconds
    for unit, seconds in {
        "second": 1,
        "minute": 60,
        "hour": 3600,
        "day": 86_400,
        "week": 604_800,
        "year": 31_622_400,
    }.items()
    for name in (unit[0], unit, unit + "s")
}  # A year is 366 days, so that nothing is kept too briefly.


def parse_time(text: str) -> int:
    """Read ISO 8601, as UTC if it has no zone. Raises ValueError, also outside the years 1678 to 2261."""
    moment = datetime.fromisoformat(text.upper())
    if not 1678 <= moment.year <= 2261:  # What a signed 64-bit column holds.
        raise ValueError("the year is out of range")
    if moment.tzinfo is None:
        moment = moment.replace(tzinfo=UTC)
    rest = _BELOW_MICROSECONDS.search(text)
    return (moment - _EPOCH) // _MICROSECOND * 1000 + (int(rest[1].ljust(3, "0")) if rest else 0)


def format_time(nanoseconds: int, timespec: str = "milliseconds") -> str:
    moment = _EPOCH + nanoseconds // 1000 * _MICROSECOND
    return moment.isoformat(timespec=timespec).replace("+00:00", "Z")


def parse_duration(text: str) -> int:
    """Read a length of time such as `30s`, `1.5h` or `90d`. Raises ValueError."""
    parts = _DURATION.fullmatch(text.strip())
    if not parts or (unit := parts[2].lower()) not in _UNIT_SECONDS or parts[2] == "M":  # Months or minutes?
        raise ValueError("must be a number and a unit (s, m, h, d, w or y), such as 30s or 90d")
    return round(float(parts[1]) * 1000) * _UNIT_SECONDS[unit] * 10**6
