"""Counts and time ranges for each zone of a log, so that nothing needs to scan a whole table.

A zone's tally is a row of the keys table. It is derived from the columns, and `verify` derives it again. A zone
without one is measured when it is needed, by a statement that reads that zone alone.
"""

from collections import Counter
from collections.abc import Iterator

import msgspec

from nats_sinks.common import ranges
from nats_sinks.common.strictjson import NOT_JSON, encode
from nats_sinks.store.storage import END, Span, Wanted
from nats_sinks_sql.rows import REFUSED, KeyRow
from nats_sinks_sql.schema import TALLY_FIELD
from nats_sinks_sql.statements import COMMITS_PAGE
lazy from nats_sinks_sql.storage import SqlStorage

SIZE = 65_536
_CLOCKS = ("created", "jetstream", "stored")


class Tally(msgspec.Struct):
    counts: dict[str, int] = {}
    """By effective status."""
    erased_entries: int = 0
    """It only grows, so of two tallies of a zone, the one with more is the later."""
    times: dict[str, tuple[int, int]] = {}
    """By clock, the earliest and latest time. An erased record has JetStream's for all of them."""
    live_from_ns: int = END
    """When the first record that is not erased was stored."""

    def add(self, status: str, replayed: int, count: int, times: list[tuple[int, int]]) -> None:
        counts = Counter(self.counts)
        counts[status] += count
        if replayed:  # It is one message with the record that it supersedes.
            counts["erased" if status == "erased" else "quarantined"] -= count
        self.counts = dict(sorted(counts.items()))
        for clock, (earliest, latest) in zip(_CLOCKS, times, strict=True):
            before = self.times.get(clock, (earliest, latest))
            self.times[clock] = min(earliest, before[0]), max(latest, before[1])
        if status == "erased":
            self.erased_entries += count
        else:
            self.live_from_ns = min(self.live_from_ns, times[-1][0])

    def overlaps(self, wanted: Wanted) -> bool:
        earliest, latest = self.times.get(wanted.clock, (END, -END))
        return wanted.since_ns <= latest and earliest < wanted.until_ns

    def is_within(self, wanted: Wanted) -> bool:
        earliest, latest = self.times.get(wanted.clock, (END, -END))
        return wanted.since_ns <= earliest and latest < wanted.until_ns


def span_of(log: str, zone: int) -> Span:
    return Span(log, zone * SIZE, (zone + 1) * SIZE)


def _prefix(log: str, zone: int) -> str:
    return f"{TALLY_FIELD} {log} {zone:012d} "


class Zones:
    def __init__(self, storage: SqlStorage) -> None:
        self._storage, self._sql = storage, storage.sql

    def saved(self, log: str, first: int = 0, last: int = 10**12 - 1) -> dict[int, Tally]:
        found: dict[int, Tally] = {}
        after, until = _prefix(log, first), _prefix(log, last) + "~"
        while True:
            page = self._storage.select(self._sql.tallies, after, until)
            for (after,) in page:
                try:
                    zone, text = after.removeprefix(f"{TALLY_FIELD} {log} ").split(" ", 1)
                    tally = msgspec.json.decode(text, type=Tally)
                    if tally.erased_entries >= found.get(int(zone), tally).erased_entries:
                        found[int(zone)] = tally
                except NOT_JSON:  # The zone is measured, then.
                    continue
            if len(page) < COMMITS_PAGE:
                return found

    def measure(self, log: str, zone: int) -> Tally:
        storage, span, tally = self._storage, span_of(log, zone), Tally()
        erased = storage.erased.summaries(span)
        # Rows that wait for their partition to be dropped are erased already.
        waiting = [(row.first_index, row.last_index) for row in erased if row.waiting_since_ns]
        for first, last in ranges.holes(span.start, span.stop - 1, waiting):
            for status, replayed, refused, count, *at in storage.select(self._sql.measure, log, first, last + 1):
                times = list(zip(at[::2], at[1::2], strict=True))
                if refused == REFUSED:  # Its row lacks the publisher's time.
                    times[0] = -END, END
                tally.add(status, replayed, count, times)
        for row in erased:
            count = row.last_index - row.first_index + 1
            tally.add("erased", row.replayed, count, [(row.earliest_ns, row.latest_ns)] * len(_CLOCKS))
        return tally

    def save(self, log: str, zone: int) -> None:
        """Call it only for a zone that the log has filled."""
        value = _prefix(log, zone) + encode(self.measure(log, zone)).decode()
        row = KeyRow(log, span_of(log, zone).stop - 1, None, TALLY_FIELD, value, None, None)
        self._storage.session.insert((self._storage.dialect.schema.keys, [row]))

    def _size(self, log: str) -> int:
        return head.size if (head := self._storage.head(log)) else 0

    def unsaved(self) -> Iterator[tuple[str, int]]:
        """Yield the zones that are full and have no tally."""
        for log in self._storage.logs():
            saved = self.saved(log) if (full := self._size(log) // SIZE) else {}
            yield from ((log, zone) for zone in range(full) if zone not in saved)

    def save_if_full(self, log: str, zone: int) -> None:
        if zone < self._size(log) // SIZE:
            self.save(log, zone)

    def _all(self, log: str) -> Iterator[tuple[int, Tally | None]]:
        size = self._size(log)
        saved = self.saved(log) if size >= SIZE else {}
        return ((zone, saved.get(zone) if zone < size // SIZE else None) for zone in range(-(-size // SIZE)))

    def counts(self) -> Counter[str]:
        total: Counter[str] = Counter()
        for log in self._storage.logs():
            for zone, tally in self._all(log):
                total.update((tally or self.measure(log, zone)).counts)
        return total

    def stored_before(self, log: str, time_ns: int) -> list[Span]:
        zones = (zone for zone, tally in self._all(log) if (tally or self.measure(log, zone)).live_from_ns <= time_ns)
        return [Span(log, first * SIZE, (last + 1) * SIZE) for first, last in ranges.from_numbers(zones)]

    def _in_window(self, log: str, wanted: Wanted) -> list[Tally] | None:
        zones = list(self._all(log))
        if sum(tally is None for _, tally in zones) > 2:
            return None
        return [tally for zone, saved in zones if (tally := saved or self.measure(log, zone)).overlaps(wanted)]

    def stored_between(self, wanted: Wanted) -> tuple[int, int] | None:
        """Return when the records of a window were stored. None if finding that out would take long."""
        earliest, latest = END, -1
        for log in self._storage.logs():
            if (tallies := self._in_window(log, wanted)) is None:
                return None
            for tally in tallies:
                earliest, latest = min(earliest, tally.times["stored"][0]), max(latest, tally.times["stored"][1])
        return earliest, latest

    def times(self, log: str, wanted: Wanted) -> list[tuple[int, int]]:
        """Return the earliest and latest time of each zone in the window, unless finding that out would take long."""
        return [tally.times[wanted.clock] for tally in self._in_window(log, wanted) or ()]

    def narrowed(self, span: Span, wanted: Wanted) -> Iterator[Span]:
        """Leave out only blocks whose every row is there and is not wanted, so that a deleted row is still missed."""
        storage, log, height = self._storage, span.log, self._storage.subtree_height
        zones = range(span.start // SIZE, -(-span.stop // SIZE))
        saved = self.saved(log, zones.start, zones.stop)
        sql, binds = self._sql.unwanted_blocks(wanted)
        for zone in zones:
            _, start, stop = span_of(log, zone)
            start, stop, tally = max(start, span.start), min(stop, span.stop), saved.get(zone)
            if tally and not tally.overlaps(wanted):
                continue
            is_all_wanted = tally and tally.is_within(wanted) and not wanted.metadata_texts
            blocks = [] if is_all_wanted else storage.select(sql, log, start, stop, *binds)
            unwanted = [(int(block) << height, (int(block) + 1 << height) - 1) for (block,) in blocks]
            yield from (Span(log, first, last + 1) for first, last in ranges.holes(start, stop - 1, unwanted))

    def faults(self, span: Span) -> Iterator[str]:
        """Check the zones that end in the span."""
        first, last = span.start // SIZE, min(span.stop // SIZE - 1, 10**11)
        for zone in self.saved(span.log, first, last) if first <= last else ():
            # Twice, since an erasure may come between the two reads.
            if not any(self._is_right(span.log, zone) for _ in range(2)):
                yield (
                    f"the tally of its entries from {zone * SIZE} on is wrong. Have the owner delete the rows of "
                    f"{self._storage.dialect.schema.keys.name} whose FIELD_NAME is '{TALLY_FIELD}'"
                )

    def _is_right(self, log: str, zone: int) -> bool:
        measured = self.measure(log, zone)
        return self.saved(log, zone, zone).get(zone, measured) == measured
