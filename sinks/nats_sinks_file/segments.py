"""Reads a log's segments. A segment is entry lines, with a commit line after each batch.

Every entry line carries its index, so an entry is found by bisection and no offsets are kept anywhere.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Mapping
from functools import partial
from io import BytesIO
from itertools import pairwise

from nats_sinks.common.ranges import Range
from nats_sinks.ledger.commit import COMMIT_PREFIX, Commit, decode_commit
from nats_sinks.records.record import Entry, decode_entry
from nats_sinks.store import runs
from nats_sinks.store.receipts import MAX_RANGE_RECORDS
from nats_sinks.store.storage import END, RawBatch
from nats_sinks_file.cold.outline import Outline, Seen, deliveries_of
from nats_sinks_file.cold.stub import stub_name
from nats_sinks_file.folder import Folder, is_segment_name, stem_of
from nats_sinks_file.segment_file import Segment, SegmentFile

MAX_LINE_BYTES = 2**28
"""A line takes up to twice its body, and NATS allows bodies of 64 MiB."""

_ENTRY_START = re.compile(rb'\{"schema":"[a-z0-9_.]+","log_index":([0-9]{1,15}),')
_READ_BYTES = 2**16
_NOT_ENTRIES = (COMMIT_PREFIX, runs.PREFIX)
_LF = ord("\n")
# More than any batch that we write, so that a file with no commit lines is still read in bounded memory.
_MAX_BATCH_BYTES = 2**28


def entry_index(line: bytes) -> int | None:
    start = _ENTRY_START.match(line)
    return int(start[1]) if start else None


def first_entry_index(lines: bytes) -> int | None:
    """A commit line is followed by an entry, so one of the first two lines is an entry."""
    start = _ENTRY_START.match(lines) or _ENTRY_START.match(lines, lines.find(b"\n") + 1)
    return int(start[1]) if start else None


def _line_end(file: SegmentFile, start: int, limit: int) -> int:
    """The offset just past the next line end, or `limit` if there is none before it."""
    step = 2**12
    while start < limit and (chunk := file.read_at(min(step, limit - start), start)):
        if (at := chunk.find(b"\n")) >= 0:
            return start + at + 1
        start, step = start + len(chunk), min(4 * step, 2**20)
    return limit


def read_line(file: SegmentFile) -> bytes:
    """A line above the limit comes back as its start and a zero byte, so it reads as damaged and costs no memory."""
    return _completed(file, file.readline(_READ_BYTES))


def _completed(file: SegmentFile, line: bytes) -> bytes:
    if len(line) < _READ_BYTES or line.endswith(b"\n"):
        return line
    start = file.tell() - len(line)
    end = _line_end(file, start + len(line), file.size)
    if end - start <= MAX_LINE_BYTES:
        file.seek(start)
        return file.read(end - start)
    file.seek(end - 1)
    return line + (b"\0\n" if file.read(1) == b"\n" else b"\0")


def read_lines(file: SegmentFile) -> Iterator[bytes]:
    return iter(partial(read_line, file), b"")


def _line_starts(file: SegmentFile) -> Iterator[bytes]:
    """Go past each line, and yield only its start."""
    while line := file.readline(_READ_BYTES):
        if line[-1] != _LF:
            file.seek(_line_end(file, file.tell(), file.size))
        yield line


def commits_backwards(file: SegmentFile, end: int) -> Iterator[tuple[Commit | None, int]]:
    """Each whole commit line that starts before `end`, last first, with the offset just past it."""
    marker, step = b"\n" + COMMIT_PREFIX, 2**13
    end -= 1  # The marker starts a byte before its line.
    while end > 0:
        start = max(0, end - step)
        chunk = file.read_at(end - start + len(marker) - 1, start)
        at = len(chunk)
        while (at := chunk.rfind(marker, 0, at)) >= 0:
            file.seek(start + at + 1)
            if (line := read_line(file)).endswith(b"\n"):
                yield decode_commit(line[:-1]), file.tell()
        end, step = start, min(2 * step, _READ_BYTES)


def _seek_entry(file: SegmentFile, index: int) -> int:
    """Go to the first entry line whose index is at least `index`, or to the end."""
    low, high = file.bounds(index)  # No such line starts before `low`, which is the start of a line.
    while high - low > 4096:
        middle = (low + high) // 2
        found = index
        if file.seek(_line_end(file, middle, high)) < high:
            found = next((found for found in map(entry_index, _line_starts(file)) if found is not None), index)
        if found < index:
            low = file.tell()
        else:
            high = middle
    file.seek(low)
    for line in _line_starts(file):
        if (entry_index(line) or 0) >= index:
            break
        low = file.tell()
    return file.seek(low)


def commit_in(file: SegmentFile, index: int | None) -> Commit | None:
    """Return the segment's last sound commit line before the entry `index`, or of all."""
    for commit, _ in commits_backwards(file, file.size if index is None else _seek_entry(file, index)):
        if commit and (index is None or commit.size <= index):
            return commit
    return None


class LogFiles:
    """The segments of one log, as they were when this was made. Making it costs nothing for each of them."""

    def __init__(self, folder: Folder, log: str) -> None:
        self.folder, self.log, self.listing = folder, log, folder.listing()
        self.firsts = self.listing.firsts.get(log, [])
        """The first entry of each segment."""

    def _at(self, position: int) -> Segment:
        return self.folder.segment(self.listing, self.log, self.firsts[position])

    def _position(self, index: int) -> int:
        return max(0, bisect_right(self.firsts, index) - 1)

    @property
    def last(self) -> Segment | None:
        return self._at(-1) if self.firsts else None

    def segment_of(self, index: int) -> Segment:
        return self._at(self._position(index))

    def within(self, start: int = 0, stop: int = END) -> Iterator[Segment]:
        """Yield the segments that hold the entries from `start` up to `stop`."""
        return map(self._at, range(self._position(start), bisect_left(self.firsts, stop) if start < stop else 0))

    def sealed_names(self) -> set[str]:
        """Return the files of all segments but the last."""
        low, high = stem_of(self.log, 0), stem_of(self.log, self.firsts[-1] if self.firsts else 0)
        return {name for name in self.listing.names if low <= name < high and is_segment_name(name)}

    def entries(self, start: int, stop: int) -> Iterator[Entry]:
        return filter(None, map(decode_entry, self.lines(start, stop)))

    def _outline(self, segment: Segment) -> Outline | None:
        """Return what stands in for a segment that is only in the bucket."""
        cold = self.folder.cold_segment(segment) if segment.is_cold else None
        return cold.outline if cold else None

    def _parts(self, start: int, stop: int) -> Iterator[tuple[int, int, Outline | None]]:
        """Cut a span of entries at its segments."""
        for position, segment in enumerate(self.within(start, stop), self._position(start)):
            following = self.firsts[position + 1] if position + 1 < len(self.firsts) else END
            yield max(start, segment.first), min(stop, following), self._outline(segment)

    def deliveries(self, start: int, stop: int) -> Iterator[Seen]:
        for low, high, outline in self._parts(start, stop):
            known = outline.deliveries(low, high) if outline else None
            yield from deliveries_of(self.entries(low, high)) if known is None else known

    def narrowed_to_notices(self, start: int, stop: int, kinds: Collection[str]) -> Iterator[tuple[int, int]]:
        """Yield parts of a span that hold its notices of these kinds. In an outline, each is a part of its own."""
        for low, high, outline in self._parts(start, stop) if self.folder.bucket else ():
            if outline:
                if start < low:
                    yield start, low
                yield from ((at, at + 1) for at, kind in outline.kinds.items() if low <= at < high and kind in kinds)
                start = high
        if start < stop:
            yield start, stop

    def stop_of(self, segment: Segment) -> int:
        """Return the size of the log at the segment's last commit."""
        if (outline := self._outline(segment)) and outline.last_commit:
            return outline.last_commit.size
        with segment.open() as file:
            last, _ = next(commits_backwards(file, file.size), (None, 0))
        return last.size if last else segment.first

    def holes(self, known_stops: Mapping[int, int]) -> Iterator[Range]:
        """Yield the entries that no segment holds. A segment is opened only if the next is not the known one."""
        if self.firsts and self.firsts[0]:
            yield 0, self.firsts[0] - 1
        for first, following in pairwise(self.firsts):
            if known_stops.get(first) != following and (stop := self.stop_of(self.segment_of(first))) < following:
                yield stop, following - 1

    def commit_before(self, index: int | None = None) -> Commit | None:
        """The last sound commit line before the entry `index`, or of all."""
        count = self._position(END if index is None else index) + 1 if self.firsts else 0
        for segment in map(self._at, reversed(range(count))):
            is_known, commit = segment.is_cold and index == segment.first, None
            if not is_known and (outline := self._outline(segment)):
                is_known, commit = outline.commit_before(END if index is None else index)
            if not is_known:
                with segment.open() as file:
                    commit = commit_in(file, index)
            if commit:
                return commit
        return None

    def batches(self, start: int = 0, stop: int = END) -> Iterator[RawBatch]:
        """Those that begin from `stop` on may be left out."""
        first = self.segment_of(start) if self.firsts and stop != END else None
        outline = self._outline(first) if first else None
        if first and outline and (batch := outline.notice_batch(start, stop, stub_name(first.path.name))):
            yield batch
            return
        for segment in self.within(start):
            with segment.open(_READ_BYTES) as file:
                offset = _seek_entry(file, start) if start > segment.first else 0
                yield from batches_in(file, file.path.name, None if offset else 1, start)

    def lines(self, start: int, stop: int) -> Iterator[bytes]:
        """The entry lines from `start` up to `stop`, with their line ends."""
        for segment in self.within(start, stop):
            with segment.open() as file:
                end = _seek_entry(file, stop)
                if file.read_at(len(runs.PREFIX), end) == runs.PREFIX:  # It has the index of its last entry.
                    end = _line_end(file, end, file.size)
                offset = _seek_entry(file, start)
                while offset < end and (chunk := file.read(min(end - offset, _READ_BYTES))):
                    whole = chunk.rfind(b"\n") + 1
                    file.seek(offset + whole)
                    lines = BytesIO(chunk[:whole]).readlines() if whole else [read_line(file)]
                    offset = file.tell()
                    for line in lines:
                        if line.startswith(runs.PREFIX):
                            yield from (each + b"\n" for each in runs.unpack(line[:-1], start, stop))
                        elif not line.startswith(COMMIT_PREFIX):
                            yield line


def batches_in(file: SegmentFile, name: str, number: int | None, start: int) -> Iterator[RawBatch]:
    lines: list[bytes] = []
    size = unpacked = 0
    while line := file.readline(_READ_BYTES):
        if line[-1] != _LF and (line := _completed(file, line))[-1] != _LF:
            lines.append(line)
            break  # A writer may be adding the rest, which must not be read as a line of its own.
        is_commit = False
        if not line.startswith(_NOT_ENTRIES):
            lines.append(line[:-1])
            size += len(line) + 64
        elif line.startswith(COMMIT_PREFIX):
            is_commit = True
        else:
            tombstones = runs.unpack(line[:-1], start)
            lines += tombstones
            size += sum(map(len, tombstones))
            unpacked += len(tombstones) - 1
        if is_commit or size > _MAX_BATCH_BYTES or unpacked > MAX_RANGE_RECORDS:
            yield RawBatch(lines, line[:-1] if is_commit else None, name, None if unpacked else number)
            if number:
                number += len(lines) - unpacked + (1 if is_commit else 0)
            lines, size, unpacked = [], 0, 0
    if lines:
        yield RawBatch(lines, None, name, None if unpacked else number)
