"""Times are integer nanoseconds since the epoch: a float would round them."""

import re
from datetime import UTC, datetime, timedelta

from nats_sinks.common.memo import Memo

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
# `fromisoformat` alone takes any character between the date and the time, and so reads many numbers as dates.
_ISO = re.compile(
    r"(\d{4}-\d\d-\d\d|\d{4}/\d\d/\d\d|\d{8}|\d{4}-W\d\d-\d|\d{4}W\d{3})"
    r"(?:[T ](\d\d(?::\d\d){0,2}|\d{4}|\d{6})(?:[.,](\d+))?"
    r"(?: ?(?:Z|UTC|GMT)| ?([+-]\d\d(?::?[0-5]\d)?)(?: [A-Z]{3,5}|\[[A-Z_/+0-9-]+\])?)?| ?UTC|Z)?",
    re.ASCII,
)
_USUAL = re.compile(r"(\d{4}-\d\d-\d\dT\d\d):([0-5]\d):([0-5]\d)(?:\.(\d{1,9}))?Z", re.ASCII)
_MAIL = re.compile(rf"(?:[A-Z]{{3}}, )?(\d\d?) ({'|'.join(_MONTHS)}) (\d{{4}}) (\d\d:.+)", re.ASCII)
_EPOCH_COUNT = re.compile(r"([1-4]\d{9}(?:\d{3}){0,3})(?:\.(\d+))?", re.ASCII)
_LOOKS_LIKE_A_DATE = re.compile(r"(19[7-9]|2[01]\d)\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])([01]\d|2[0-3])")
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
    """Read a time, as UTC if it has no zone. Raises ValueError for whatever could mean another instant.

    It takes ISO 8601, the dates of HTTP and mail, and the epoch's seconds, milli-, micro- or nanoseconds.
    """
    if usual := _USUAL.fullmatch(text):  # A third of the cost, since many times share their hour.
        hour, minutes, seconds, fraction = usual.groups("")
        return _hours[hour] + int(minutes) * 60_000_000_000 + int(seconds + fraction.ljust(9, "0"))
    return _parse_any_time(text)


def _parse_any_time(text: str) -> int:
    text = text.strip().upper()
    if epoch := _EPOCH_COUNT.fullmatch(text):
        return _from_epoch_count(epoch[1], epoch[2] or "")
    if mail := _MAIL.fullmatch(text):
        day, month, year, rest = mail.groups()
        text = f"{year}-{_MONTHS.index(month) + 1:02}-{day:0>2} {rest}"
    if not (parts := _ISO.fullmatch(text)):
        raise ValueError("it is no time that can be read in one way only")
    date, clock, fraction, offset = parts.groups("")
    moment = datetime.fromisoformat(f"{date.replace('/', '-')}T{clock or '00'}{offset or 'Z'}")
    if not 1678 <= moment.year <= 2261:  # What a signed 64-bit column holds.
        raise ValueError("the year is out of range")
    if fraction and len(clock.replace(":", "")) < 6:
        raise ValueError("only seconds may have a fraction")
    return (moment - _EPOCH) // _MICROSECOND * 1000 + int(fraction[:9].ljust(9, "0"))


_hours = Memo(_parse_any_time)


def _from_epoch_count(digits: str, fraction: str) -> int:
    """From 2001 to 2128 the count of digits gives the unit, and the first ten are the seconds."""
    if _LOOKS_LIKE_A_DATE.match(digits):
        raise ValueError("it could be a date and an hour, or a count since 1970")
    return int((digits + fraction)[:19].ljust(19, "0"))


def format_time(nanoseconds: int, timespec: str = "milliseconds") -> str:
    try:
        moment = _EPOCH + nanoseconds // 1000 * _MICROSECOND
    except OverflowError:  # A damaged file can have any number.
        return "(no valid time)"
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
