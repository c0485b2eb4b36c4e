"""Asks the store which messages of a generation it has."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from nats_sinks.accounting.generations import WATERMARK, Generation, Message
from nats_sinks.accounting.look import same_consumer
from nats_sinks.common import ranges
from nats_sinks.common.ranges import Range
from nats_sinks.records.record import NULL, Entry, Notice, Record, Tombstone, is_replay
from nats_sinks.store.reader import Reader, windows_backwards
from nats_sinks.store.storage import Arrival, Span

_AT_ONCE = 65_536
_NEAR = 4096
"""Ranges that are closer than this are looked up together."""
_LAST_WINDOWS = 5
"""About 5,000 entries of each log."""


class Latest(NamedTuple):
    message: Message | None
    delivered: int
    """The present consumer is known to have made this many deliveries."""


def _was_delivered(message: Record | Tombstone) -> bool:
    """A healed message was not, and an erased one no longer says."""
    return isinstance(message, Record) and message.consumer_sequence > 0


def _without_content(entry: Entry) -> Entry:
    """Let go of the line, which can be very large."""
    if isinstance(entry, Record):
        entry.payload = entry.mission_metadata = entry.security_labels = NULL
    return entry


class Stored:
    def __init__(self, reader: Reader, generation: Generation) -> None:
        self._reader, self._generation = reader, generation

    def _arrivals(self, first: int, last: int) -> Iterator[Arrival]:
        sizes, generation = self._reader.sizes, self._generation
        found = self._reader.storage.arrivals(generation.stream, first, last)
        signed = (each for each in found if each.log_index < sizes.get(each.log, 0))
        return signed if generation.has_all else filter(generation.has, signed)

    def between(self, first: int, last: int) -> list[Range]:
        found: list[Range] = []
        arrivals = self._arrivals(first, last)
        while some := [each.sequence for each in islice(arrivals, _AT_ONCE)]:
            found += ranges.from_numbers(some)
        return ranges.merge(found)

    def lowest(self, first: int, last: int) -> int | None:
        """Return the lowest stored sequence in a range of any width. Each step reads only a few of its records."""
        lowest = None
        while some := [each.sequence for each in islice(self._arrivals(first, last), _NEAR)]:
            lowest = min(some)
            last = lowest - 1
        return lowest

    def among(self, sequences: list[Range]) -> list[Range]:
        clusters = ranges.merge((first, last + _NEAR) for first, last in sequences)
        found = [span for first, last in clusters for span in self.between(first, last - _NEAR)]
        return ranges.within(found, sequences)

    def _windows(self, sequence: int) -> list[tuple[int, int]]:
        return list(map(self._reader.storage.published_between, self._arrivals(sequence, sequence)))

    def has(self, message: Message) -> bool:
        return any(earliest <= message.at_ns <= latest for earliest, latest in self._windows(message.sequence))

    def earliest_times(self, sequence: int) -> list[int]:
        """Return when the messages with that sequence were published. For an erased one, it may have been later."""
        return [earliest for earliest, _ in self._windows(sequence)]

    def latest_times(self, sequence: int) -> list[int]:
        return [each.jetstream_at_ns for each in self._arrivals(sequence, sequence)]

    def latest(self) -> Latest:
        """Return the highest message, or one nearly so: it reads the watermark and the end of each log."""
        mark, source = self._generation.mark, self._generation.source
        spans = (Span(log, mark.sizes.get(log, 0), size) for log, size in self._reader.sizes.items())
        recent = [(span.log, each) for span in spans for each in self._last_messages(span)]
        messages = [Message(entry.stream_sequence, entry.jetstream_at_ns) for _, entry in recent]
        deliveries = [
            entry.consumer_sequence
            for log, entry in recent
            if isinstance(entry, Record)
            and entry.consumer == source["consumer"]
            and entry.log_index >= source.get("sizes", {}).get(log, 0)
            and "sizes" in source
        ]
        if same_consumer(mark.created, source["created"]):
            deliveries.append(mark.delivered)
        return Latest(max(filter(None, [mark.latest, *messages]), default=None), max(deliveries, default=0))

    def position_after(self, deliveries: int) -> int:
        """Return the highest sequence that the present consumer had brought us after that many deliveries."""
        highest, starts = 0, self._generation.source.get("sizes", {})
        for log, size in self._reader.sizes.items():
            low, high = starts.get(log, 0), size
            while low < high:
                middle = (low + high + 1) // 2
                found = self._last_messages(Span(log, low, middle), _was_delivered)
                records = [each for each in found if isinstance(each, Record)]
                early = [each.stream_sequence for each in records if each.consumer_sequence <= deliveries]
                highest = max([highest, *early])
                low, high = (middle, high) if len(early) == len(records) else (low, middle - 1)
        return highest

    def watermark_after(self, deliveries: int) -> int:
        """Return the last watermark from when the present consumer had made no more than that many deliveries."""
        highest, starts = 0, self._generation.source.get("sizes", {})
        for log, size in self._reader.sizes.items():
            for _, notice in self._reader.notices_backwards(WATERMARK, Span(log, starts.get(log, 0), size)):
                if notice.data["generation"] == self._generation.id and notice.data["delivered"] <= deliveries:
                    highest = max(highest, notice.data["through"])
                    break
        return highest

    def _last_messages(
        self, within: Span, test: Callable[[Record | Tombstone], bool] = lambda each: True
    ) -> list[Record | Tombstone]:
        reader, generation, log = self._reader, self._generation, within.log
        for span in islice(windows_backwards(within), _LAST_WINDOWS):
            entries = (_without_content(entry) for lines in reader.read(span) for _, entry in reader.decode(log, lines))
            messages = [each for each in entries if not isinstance(each, Notice) and not is_replay(each)]
            ours = [
                each
                for each in messages
                if each.stream == generation.stream
                and test(each)
                and generation.has(Arrival(log, each.log_index, each.stream_sequence, each.jetstream_at_ns))
            ]
            if ours:
                return ours
        return []
