"""Times are integer nanoseconds since the epoch: a float would round them."""

import re
from datetime import UTC, datetime, timedelta

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_BELOW_MICROSECONDS = re.compile(r"[.,][0-9]{6}([0-9]{1,3})")
_DURATION = re.compile(r"([0-9]{1,12}(?:\.[0-9]+)?) ?([a-zA-Z]+)")
_DAY = 86_400
# Months and years are as long as they can be, so that nothing is kept too briefly.
_UNITS = (
    ("s", "second", 1),
    ("min", "minute", 60),
    ("h", "hour", 3600),
    ("d", "day", _DAY),
    ("w", "week", 7 * _DAY),
    ("mo", "month", 31 * _DAY),
    ("y", "year", 366 * _DAY),
)
_UNIT_SECONDS = {name: seconds for short, word, seconds in _UNITS for name in (short, word, word + "s")}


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
    """Read a length of time such as `30s`, `1.5h` or `6mo`, in nanoseconds. Raises ValueError, also for a bare `m`."""
    parts = _DURATION.fullmatch(text.strip())
    unit = parts[2].lower() if parts else None
    if parts and unit == "m":
        raise ValueError(f"`{parts[2]}` is ambiguous: write {parts[1]}min for minutes, or {parts[1]}mo for months")
    if not parts or unit not in _UNIT_SECONDS:
        raise ValueError("must be a number and a unit (s, min, h, d, w, mo or y), such as 30s or 90d")
    return round(float(parts[1]) * 1000) * _UNIT_SECONDS[unit] * 10**6


def parse_age(text: str) -> int:
    """Read how long ago something was. As `parse_duration`, but `15m` is minutes: a wrong guess here erases nothing."""
    parts = _DURATION.fullmatch(text.strip())
    return parse_duration(f"{parts[1]}min" if parts and parts[2] == "m" else text)
