"""Reads a directory of segments: through the index as far as it can be trusted, and the rest from the segments."""

import errno
import logging
import os
import shutil
import sqlite3
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from nats_sinks.common import ranges
from nats_sinks.common.ranges import Range
from nats_sinks.errors import StoreUnavailable
from nats_sinks.ledger.commit import Commit
from nats_sinks.records.record import Ref, count_statuses
from nats_sinks.store.storage import (
    END,
    EVERYTHING,
    Arrival,
    CrossCheck,
    RawBatch,
    Space,
    Span,
    Storage,
    Subtrees,
    UploadLag,
    Wanted,
)
from nats_sinks_file.cold.bucket import Bucket
from nats_sinks_file.cold.stub import PURGE
from nats_sinks_file.cold.tier import waiting_segments
from nats_sinks_file.compression import differing_twins
from nats_sinks_file.crosscheck import IndexCheck
from nats_sinks_file.folder import Folder, segment_at
from nats_sinks_file.index import (
    BLOCK,
    BLOCK_HEIGHT,
    REBUILD_ADVICE,
    RUN,
    Index,
    Progress,
    index_path,
)
from nats_sinks_file.indexer import Indexer, matches_log
from nats_sinks_file.options import FileOptions
from nats_sinks_file.segments import LogFiles

REPLICA_MARK = "replica"

_STATS_FOR_LAG = 100
_FIRST_LOOK = 16 * RUN
"""So many entries are looked up at once, and then eight times as many. A first page then costs the same in any log."""

logger = logging.getLogger(__name__)


def _in_window(index: Index, blocks: set[int], wanted: Wanted) -> set[int]:
    if not (blocks and wanted.has_window):
        return blocks
    return blocks - index.times.outside(wanted, range(min(blocks), max(blocks) + 1))


class FileStorage(Storage):
    subtree_height = BLOCK_HEIGHT

    def __init__(self, options: FileOptions) -> None:
        self.directory = options.directory
        self.folder = Folder(options.directory, Bucket(options.cold) if options.cold else None)
        self.live_indexes: dict[str, Indexer] = {}
        """A writer's own, which have what is not saved yet."""
        self._listings: dict[str, LogFiles] = {}
        self._whole: dict[str, list[int]] = {}
        """By log, the listing in which it was last found to lack no segment."""
        self._warned: set[str] = set()

    @contextmanager
    def faults(self) -> Iterator[None]:
        try:
            with self.folder.faults():
                yield
        except StoreUnavailable:
            self._listings.clear()
            raise

    # Where it is

    def describe(self) -> str:
        return str(self.directory)

    def locations(self) -> tuple[str, ...]:
        return (os.path.realpath(self.directory),)

    def is_at(self, location: str) -> bool:
        with suppress(OSError):
            return self.directory.samefile(location)
        return super().is_at(location) or os.path.realpath(location) in self.locations()

    def has_log_at(self, location: str, log: str) -> bool | None:
        try:
            return log in Folder(Path(location)).log_ids() if Path(location).is_absolute() else None
        except FileNotFoundError, NotADirectoryError:
            return False
        except OSError:
            return None

    def is_replica(self) -> bool:
        with self.faults():
            return (self.directory / REPLICA_MARK).exists() or self.folder.is_bucket_alone()

    def space(self) -> Space | None:
        with self.faults():
            if not self.directory.exists() or self.folder.is_bucket_alone():
                return None
            known: dict[str, int] = {}
            for log in self.logs():
                with suppress(sqlite3.Error), self._index(log) as index:
                    known |= index.catalogue.sizes()
            names = self.folder.listing().names
            used = sum(map(known.__getitem__, names & known.keys()))
            for name in names - known.keys():
                with suppress(FileNotFoundError):
                    used += (self.directory / name).stat().st_size
            return Space(used, shutil.disk_usage(self.directory).free)

    def upload_lag(self) -> UploadLag | None:
        with self.faults():
            if not (self.folder.bucket and self.directory.exists()) or self.is_replica():
                return None
            waiting, oldest = waiting_segments(self.folder), time.time()
            for segment in waiting[:_STATS_FOR_LAG]:
                with suppress(FileNotFoundError):
                    oldest = min(oldest, segment.path.stat().st_mtime)
            seconds = round(time.time() - oldest, 1)
            return UploadLag(self.folder.bucket.url, len(waiting), seconds, len(self.folder.ending_in(PURGE)))

    # The logs

    def _files(self, log: str, up_to: int = END) -> LogFiles:
        """Look at the directory, unless the last listing has the segments of the entries up to this one."""
        known = self._listings.get(log)
        if not (known and known.firsts and up_to < known.firsts[-1]):
            known = self._listings[log] = LogFiles(self.folder, log)
        return known

    def exists(self) -> bool:
        with self.faults():
            return self.folder.exists()

    def logs(self) -> list[str]:
        self._listings.clear()
        with self.faults():
            return self.folder.log_ids() if self.folder.exists() else []

    def head(self, log: str) -> Commit | None:
        with self.faults():
            if not (self.folder.exists() and (last := (files := self._files(log)).last)):
                return None
            head = files.commit_before()
            if last.is_cold:
                return head
            # The writer may not have synced it yet. Read-only media refuse, and need no sync.
            with last.open() as file:
                try:
                    if not file.frames:
                        os.fsync(file.fileno())
                except OSError as error:
                    if error.errno not in (errno.EROFS, errno.EINVAL):
                        raise
            return head

    def commit_before(self, log: str, index: int) -> Commit | None:
        with self.faults():
            return self._files(log, index).commit_before(index) if self.folder.exists() else None

    def batches(self, log: str, start: int = 0, stop: int = END) -> Iterator[RawBatch]:
        with self.faults():
            yield from self._files(log, stop).batches(start, stop)

    def lines(self, span: Span) -> list[bytes]:
        with self.faults():
            return [line[:-1] for line in self._files(span.log, span.stop).lines(span.start, span.stop)]

    def few_lines(self, span: Span, max_bytes: int) -> list[bytes] | None:
        lines = []
        with self.faults():
            for line in self._files(span.log, span.stop).lines(span.start, span.stop):
                if (max_bytes := max_bytes - len(line)) < 0:
                    return None
                lines.append(line[:-1])
        return lines

    def absent(self, log: str) -> list[str]:
        with self.faults():
            files = self._files(log)
            if self._whole.get(log) is files.firsts:
                return []
            known: dict[int, int] = {}
            with suppress(sqlite3.Error), self._index(log) as index:
                self._progress(index, log)
                known = index.catalogue.stops()
            if not (holes := list(files.holes(known))):
                self._whole[log] = files.firsts
            return [
                f"its entries {first}-{last}, which began with {segment_at(self.directory, log, first).path}. "
                "Put those segments back as they were"
                for first, last in holes
            ]

    # The index

    @contextmanager
    def _index(self, log: str) -> Iterator[Index]:
        if live := self.live_indexes.get(log):
            yield live
        else:
            with Index.open(index_path(self.directory, log)) as saved:
                yield saved

    def _progress(self, index: Index, log: str) -> Progress:
        if isinstance(index, Indexer):
            return index.done
        progress = index.progress()
        if not matches_log(progress, self._files(log, progress.size)):
            raise sqlite3.DatabaseError("it was made from other segments")
        return progress

    def candidates(self, field: str, values: Sequence[str], after: Ref | None) -> Iterator[Span]:
        return self.wanted_candidates(field, values, after, Wanted())

    def wanted_candidates(self, field: str, values: Sequence[str], after: Ref | None, wanted: Wanted) -> Iterator[Span]:
        def blocks(index: Index, progress: Progress, start: int, stop: int) -> set[int]:
            found = {block for value in values for block in index.blocks(value, start, stop)}
            return _in_window(index, found, wanted)

        for log in self.logs():
            if after is None or log >= after.log:
                start = after.index + 1 if after and after.log == log else 0
                yield from self._spans(Span(log, start, END), blocks)

    def narrowed(self, span: Span, wanted: Wanted) -> Iterable[Span]:
        def blocks(index: Index, progress: Progress, start: int, stop: int) -> set[int]:
            return _in_window(index, set(range(start // BLOCK, -(-stop // BLOCK))), wanted)

        return self._spans(span, blocks) if wanted.has_window else [span]

    def times(self, wanted: Wanted) -> list[tuple[int, int]]:
        found = []
        for log in self.logs():
            with self.faults(), suppress(sqlite3.Error), self._index(log) as index:
                self._progress(index, log)
                found += index.times.within(wanted)
        return found

    def notice_candidates_backwards(self, kinds: Sequence[str]) -> Iterator[Span]:
        for log in reversed(self.logs()):
            stop, size = head.size if (head := self.head(log)) else 0, _FIRST_LOOK
            while stop:
                start = max(0, stop - size)
                yield from reversed(list(self.notice_candidates(kinds, Span(log, start, stop))))
                stop, size = start, 8 * size

    def notice_candidates(self, kinds: Sequence[str], within: Span | None = None) -> Iterator[Span]:
        def blocks(index: Index, progress: Progress, start: int, stop: int) -> Iterator[int]:
            return (block for kind in kinds for block in index.notice_blocks(progress, kind, start, stop))

        for span in [within] if within else [Span(log, 0, END) for log in self.logs()]:
            live = self.live_indexes.get(span.log)
            if live and (places := live.recent_notices(kinds, span.start, span.stop)) is not None:
                yield from (Span(span.log, at, at + 1) for at in places)
                continue
            for log, start, stop in self._spans(span, blocks):
                with self.faults():
                    parts = list(self._files(log, stop).narrowed_to_notices(start, stop, kinds))
                yield from (Span(log, *part) for part in parts)

    def arrivals(self, stream: str, first: int, last: int) -> Iterator[Arrival]:
        def blocks(index: Index, progress: Progress, start: int, stop: int) -> Iterator[int]:
            return index.delivery_blocks(progress, stream, first, last)

        with self.faults():
            for log in self.logs():
                size = head.size if (head := self.head(log)) else 0
                # At one look, since `blocks` goes by sequence and not by place.
                for _, start, stop in self._spans(Span(log, 0, size), blocks, END):
                    for each in self._files(log, stop).deliveries(start, stop):
                        if each.stream == stream and first <= each.sequence <= last and not each.is_replay:
                            yield Arrival(log, each.log_index, each.sequence, each.latest_ns)

    def published_between(self, arrival: Arrival) -> tuple[int, int]:
        with self.faults():
            for each in self._files(arrival.log).deliveries(arrival.log_index, arrival.log_index + 1):
                return each.earliest_ns, each.latest_ns
        return arrival.jetstream_at_ns, arrival.jetstream_at_ns

    def stored_before(self, log: str, time_ns: int, among: Sequence[Range] = EVERYTHING) -> list[Span]:
        with self.faults():
            try:
                with self._index(log) as index:
                    indexed = self._progress(index, log).size
                    blocks = ranges.merge((first // BLOCK, min(last, indexed) // BLOCK) for first, last in among)
                    found = index.catalogue.stored_before(max(-END, min(time_ns, END)), blocks)
            except sqlite3.Error as error:
                self._warn_of_index(log, error)
                return [Span(log, 0, END)]
            size = head.size if (head := self.head(log)) else 0
        return [Span(log, first, last + 1) for first, last in ranges.merge([*found, (indexed, size - 1)])]

    def _spans(
        self, within: Span, find: Callable[[Index, Progress, int, int], Iterable[int]], size: int = _FIRST_LOOK
    ) -> Iterator[Span]:
        """Yield the blocks that `find` names, and then whatever the index does not cover."""
        log, start, stop = within
        while start < stop:
            end, blocks = min(stop, start - start % RUN + size), set[int]()
            with self.faults():
                try:
                    with self._index(log) as index:
                        progress = self._progress(index, log)
                        indexed = min(end, progress.size)
                        blocks = set(find(index, progress, start, indexed))
                except sqlite3.Error as error:
                    self._warn_of_index(log, error)
                    indexed = 0
            if indexed < end:
                end = stop
            found = [(block * BLOCK, (block + 1) * BLOCK - 1) for block in blocks]
            for first, last in ranges.within([*found, (indexed, END - 1)], [(start, end - 1)]):
                yield Span(log, first, last + 1)
            start, size = end, 8 * size

    def _warn_of_index(self, log: str, error: sqlite3.Error) -> None:
        if log not in self._warned and not self.folder.is_bucket_alone():
            logger.warning("Reading all of log %s, as its index cannot be used: %s. %s.", log, error, REBUILD_ADVICE)
            self._warned.add(log)

    def subtrees(self, log: str, index: int) -> Subtrees | None:
        with suppress(sqlite3.Error), self._index(log) as opened:
            return opened.subtrees(index)
        return None

    def explain(self, field: str) -> str:
        return f"Look up the value's hash in {self.directory}/*.index.sqlite, read those blocks, and compare {field}."

    def counts(self) -> Mapping[str, int]:
        total: Counter[str] = Counter()
        with self.faults():
            for log in self.logs():
                progress = Progress()
                with suppress(sqlite3.Error), self._index(log) as index:
                    progress = self._progress(index, log)
                files = self._files(log)
                head = files.commit_before()
                total.update(progress.statuses)
                total.update(count_statuses(files.entries(progress.size, head.size if head else 0)))
        return total

    def cross_check(self, span: Span) -> CrossCheck:
        with self.faults():
            return IndexCheck(self, self.folder, span)

    def seams(self, span: Span, step: int) -> Iterator[int]:
        """Only where a segment begins: a search within a forged one could pass over lines."""
        with self.faults():
            firsts, last = self._files(span.log).firsts, span.start
        for first in firsts:
            if last + step <= first < span.stop:
                yield (last := first)

    def close(self) -> None:
        if self.folder.bucket:
            self.folder.bucket.disconnect()

    def strays(self) -> list[str]:
        with self.faults():
            if not self.folder.exists():
                return []
            return [str(path) for path in (*self.folder.strays(), *differing_twins(self.folder))]
