"""Numbers, times and lengths of time as a lay reader expects them."""

from nats_sinks.common.times import format_time

_UNITS = (("year", 364 * 86_400), ("day", 86_400), ("hour", 3600), ("minute", 60), ("second", 1))


def counted(count: int, noun: str, several: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else several or noun + 's'}"


def moment(at_ns: object) -> str:
    """In UTC. A damaged store can hold anything where a time belongs."""
    if not (isinstance(at_ns, int) and abs(at_ns) < 2**63):
        return "-"
    return format_time(at_ns, "seconds").replace("T", " ").removesuffix("Z")


def length(seconds: float) -> str:
    for unit, size in _UNITS:
        if seconds >= size:
            number = f"{seconds / size:,.{1 if seconds < 10 * size else 0}f}".removesuffix(".0")
            return f"{number} {unit}{'s' * (number != '1')}"
    return f"{seconds * 1000:.0f} ms"


def describe_standing(waiting_entries: int, waiting_seconds: float) -> str:
    if not waiting_entries:
        return "up to date"
    return f"{counted(waiting_entries, 'entry', 'entries')} not yet witnessed, the oldest for {length(waiting_seconds)}"
