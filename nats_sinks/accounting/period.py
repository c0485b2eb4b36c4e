"""Finds, by the watermarks, the part of the logs that has the messages of a period."""

from bisect import bisect_left
from collections.abc import Callable

from nats_sinks.accounting.generations import WATERMARK, Mark
from nats_sinks.accounting.history import valid_marks
from nats_sinks.store.reader import Reader
from nats_sinks.store.storage import Span


def spans_of(reader: Reader, since_ns: int, until_ns: int) -> list[Span]:
    def has_begun(mark: Mark) -> bool:
        times = [mark.at_ns, *(each.at_ns for each in (mark.latest, mark.stream_last) if each)]
        return max(times) >= since_ns

    def has_ended(mark: Mark) -> bool:
        return mark.at_ns >= until_ns

    starts, stops = dict.fromkeys(reader.sizes, 0), reader.sizes
    for log in reader.sizes:
        # One watermark further back, since records are committed between a look and its watermark.
        last_early = _mark_before(reader, log, _first_past(reader, log, has_begun) - 1)
        if last_early and (before := _mark_before(reader, log, last_early.sizes.get(log, 0))):
            starts = {each: max(start, before.sizes.get(each, 0)) for each, start in starts.items()}
        if (after := _mark_before(reader, log, _first_past(reader, log, has_ended))) and has_ended(after):
            stops = {each: min(stop, after.sizes.get(each, 0)) for each, stop in stops.items()}
    return [Span(log, start, stops[log]) for log, start in starts.items() if start < stops[log]]


def _mark_before(reader: Reader, log: str, index: int) -> Mark | None:
    notices = reader.notices_backwards(WATERMARK, Span(log, 0, min(index, reader.sizes[log])))
    return next(valid_marks(reader, notices), None)


def _first_past(reader: Reader, log: str, test: Callable[[Mark], bool]) -> int:
    """Return the index just after the first watermark that passes the test, or one beyond the log if none does."""

    def is_past(index: int) -> bool:
        return bool((mark := _mark_before(reader, log, index)) and test(mark))

    return bisect_left(range(reader.sizes[log] + 1), True, key=is_past)
