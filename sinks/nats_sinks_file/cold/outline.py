"""What stays on disk of a segment that is only in the bucket: its notices, and which deliveries it has.

With it a daemon starts, and knows a redelivery, while the bucket is out of reach. It holds no part of a message.
Like the index it is a cache: readers check the notices against their commits, and `verify` checks the rest.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from functools import cached_property
from operator import attrgetter

import msgspec
import zstandard

from nats_sinks.common.strictjson import NOT_JSON, encode
from nats_sinks.ledger.commit import Commit, decode_commit
from nats_sinks.records.record import NOTICE_PREFIX, Entry, Notice, decode_entry, is_replay, published_between
from nats_sinks.store.contract import Outcome
from nats_sinks.store.storage import RawBatch
from nats_sinks.store.verdicts import outcome_of

_MAX_NOTICE_BYTES = 2**16
"""Only receipts are larger."""
_MAX_BYTES = 2**30


class Seen(msgspec.Struct, array_like=True, gc=False):
    """A delivery that a log has. An erased one may have only bounds for its time."""

    log_index: int
    stream: str
    sequence: int
    earliest_ns: int
    latest_ns: int
    is_replay: bool
    outcome: Outcome


def deliveries_of(entries: Iterable[Entry]) -> Iterator[Seen]:
    for each in entries:
        if not isinstance(each, Notice):
            times = published_between(each)
            yield Seen(each.log_index, each.stream, each.stream_sequence, *times, is_replay(each), outcome_of(each))


class _NoticeBatch(msgspec.Struct, array_like=True):
    first: int
    before: str | None
    """The commit line before it, unless it begins the segment."""
    lines: list[str]
    commit: str


class _Stored(msgspec.Struct):
    kinds: dict[int, str]
    batches: list[_NoticeBatch]
    last_commit: str | None
    deliveries: msgspec.Raw
    """Each number is the difference from the delivery before, which compresses well."""


def _shift(seen: Seen, by: Seen, sign: int) -> Seen:
    return Seen(
        seen.log_index + sign * by.log_index,
        seen.stream,
        seen.sequence + sign * by.sequence,
        seen.earliest_ns + sign * by.earliest_ns,
        seen.latest_ns + sign * by.latest_ns,
        seen.is_replay,
        seen.outcome,
    )


class Outliner:
    """Takes a segment's batches in order."""

    def __init__(self) -> None:
        self.newest_ns = 0
        """When its last entry was stored."""
        self.last_commit: Commit | None = None
        self._stored = _Stored({}, [], None, msgspec.Raw())
        self._rows: list[bytes] = []
        self._previous: Seen | None = None

    def take(self, batch: RawBatch) -> list[Entry]:
        entries, stored = list(filter(None, map(decode_entry, batch.lines))), self._stored
        notices = {entry.log_index: entry.kind for entry in entries if isinstance(entry, Notice)}
        stored.kinds |= notices
        for seen in deliveries_of(entries):
            self._rows.append(encode(_shift(seen, self._previous, -1) if self._previous else seen))
            self._previous = seen
        self.newest_ns = max([self.newest_ns, *(getattr(entry, "stored_at_ns", 0) for entry in entries)])
        if batch.commit and (commit := decode_commit(batch.commit)):
            is_kept = notices and len(notices) == len(batch.lines) and sum(map(len, batch.lines)) < _MAX_NOTICE_BYTES
            if is_kept and all(line.startswith(NOTICE_PREFIX) for line in batch.lines):
                lines = [line.decode(errors="replace") for line in batch.lines]
                stored.batches.append(_NoticeBatch(commit.first, stored.last_commit, lines, batch.commit.decode()))
            self.last_commit, stored.last_commit = commit, batch.commit.decode()
        return entries

    def finish(self) -> bytes:
        self._stored.deliveries = msgspec.Raw(b"[%b]" % b",".join(self._rows))
        return zstandard.ZstdCompressor(write_checksum=True).compress(encode(self._stored))


class Outline:
    def __init__(self, stored: _Stored) -> None:
        self._stored = stored
        self.kinds = stored.kinds
        """Of each notice, by its index."""
        self.last_commit = decode_commit((stored.last_commit or "").encode())

    @classmethod
    def parse(cls, data: bytes) -> Outline | None:
        """None if it is absent or damaged. The segment is then read from the bucket."""
        try:
            if 0 < zstandard.frame_content_size(data) < _MAX_BYTES:
                return cls(msgspec.json.decode(zstandard.decompress(data), type=_Stored))
        except (zstandard.ZstdError, *NOT_JSON):
            pass
        return None

    @cached_property
    def _deliveries(self) -> list[Seen] | None:
        try:
            rows = msgspec.json.decode(self._stored.deliveries, type=list[Seen])
        except NOT_JSON:
            return None
        for at in range(1, len(rows)):
            rows[at] = _shift(rows[at], rows[at - 1], 1)
        return rows

    def deliveries(self, start: int, stop: int) -> list[Seen] | None:
        if (rows := self._deliveries) is None:
            return None
        low, high = (bisect_left(rows, index, key=attrgetter("log_index")) for index in (start, stop))
        return rows[low:high]

    def _batch_of(self, index: int) -> _NoticeBatch | None:
        batches = self._stored.batches
        at = bisect_left(batches, index + 1, key=attrgetter("first")) - 1
        return batches[at] if at >= 0 and index < batches[at].first + len(batches[at].lines) else None

    def notice_batch(self, start: int, stop: int, source: str) -> RawBatch | None:
        """Return the batch that begins at `start`, if it has only notices and reaches `stop`."""
        batch = self._batch_of(start)
        if batch and batch.first == start and stop <= start + len(batch.lines):
            return RawBatch([line.encode() for line in batch.lines], batch.commit.encode(), source)
        return None

    def commit_before(self, index: int) -> tuple[bool, Commit | None]:
        """Say whether it knows the segment's last commit before that entry, and which that is, if any."""
        if self.last_commit and self.last_commit.size <= index:
            return True, self.last_commit
        if batch := self._batch_of(index):
            return True, decode_commit((batch.before or "").encode())
        if batch := self._batch_of(index - 1):
            return True, decode_commit(batch.commit.encode())
        return False, None
