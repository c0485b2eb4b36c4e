"""For `verify`: finds a catalogue that would hide a segment's loss, or entries from a search."""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence

from nats_sinks.records.record import Entry, Record
from nats_sinks.store.storage import Span
from nats_sinks_file import index
from nats_sinks_file.block_times import Times
from nats_sinks_file.catalogue import Period
from nats_sinks_file.folder import Folder
from nats_sinks_file.index import BLOCK, REBUILD_ADVICE, RUN, Index, Progress
from nats_sinks_file.segments import LogFiles


def _times_of_records(entries: Iterable[Entry]) -> Times | None:
    """Not of tombstones, or an index from before an erasure would fail."""
    return Times.of([entry for entry in entries if type(entry) is Record])


def _hidden(
    periods: dict[int, Period], times: dict[int, Times], block: int, period: Period, its_times: Times
) -> str | None:
    """Say what the saved periods and times hide of a block's records."""
    if not (block in periods and periods[block].covers(period)):
        return f"from retention when entry {period.first} was stored"
    if block in times and not times[block].covers(its_times):
        return f"records from --since and --until, from about entry {period.first} on"
    return None


class CatalogueCheck:
    """Checks a span of entries against an index that covers them as far as `progress` says."""

    def __init__(self, folder: Folder, span: Span, progress: Progress) -> None:
        self._folder, self._span, self._progress = folder, span, progress
        self._path = index.index_path(folder.path, span.log)
        self._periods: dict[int, Period] = {}
        self._times: dict[int, Times] = {}
        self._faults: list[str] = []
        self._left_out: int | None = None

    def take(self, entries: Sequence[Entry]) -> None:
        """Give it the span's entries that the index covers, in order."""
        for block, group in index.by_block(entries):
            if self._left_out is None and not self._progress.covers(block, group):
                self._left_out = group[0].log_index
            if period := Period.of(group):
                earlier = self._periods.get(block)
                self._periods[block] = earlier.followed_by(period) if earlier else period
            if times := _times_of_records(group):
                self._times[block] = times.joined(self._times.get(block))
        if len(self._periods) >= RUN // BLOCK:
            self._faults += self._compare_periods()

    def finish(self) -> Iterator[str]:
        yield from [*self._faults, *self._compare_periods()][:1]
        yield from self._compare_segments()
        if self._left_out is not None:
            what = f"hides notices, or messages from the check for redelivery, from about entry {self._left_out} on"
            yield f"{self._path.name} {what}. {REBUILD_ADVICE}"

    def _compare_periods(self) -> Iterator[str]:
        expected, expected_times, self._periods, self._times = self._periods, self._times, {}, {}
        blocks = min(expected, default=0), max(expected, default=-1)
        try:
            with Index.open(self._path) as saved:
                periods, times = saved.catalogue.periods(*blocks), saved.times.of(*blocks)
                if saved.progress().size < self._progress.size:
                    return  # It is being rebuilt.
        except sqlite3.Error:
            return
        for block, period in expected.items():
            if not _hidden(periods, times, block, period, expected_times[block]):
                continue
            # Retention may have erased those records since we read them.
            entries = list(LogFiles(self._folder, self._span.log).entries(period.first, period.last + 1))
            now, times_now = Period.of(entries), _times_of_records(entries)
            if now and times_now and (what := _hidden(periods, times, block, now, times_now)):
                yield f"{self._path.name} hides {what}. {REBUILD_ADVICE}"
                return

    def _compare_segments(self) -> Iterator[str]:
        try:
            with Index.open(self._path) as saved:
                stops = saved.catalogue.stops() if self._progress.size else {}
        except sqlite3.Error:
            return
        files = LogFiles(self._folder, self._span.log)
        for segment in files.within(self._span.start, self._span.stop):
            # A smaller one only makes readers open the segment.
            if type(stop := stops.get(segment.first)) is int and files.stop_of(segment) < stop:
                yield (
                    f"{segment.path.name} ends before entry {stop}, where {self._path.name} has its end. "
                    f"If the segment is whole, {REBUILD_ADVICE}"
                )
