"""The tombstones of a partitioned store. They have a table of their own, so that a partition can be dropped.

A row there is one tombstone or a run of them, and counts over any row of the events table at the same place. A run's
event rows wait until the erasure is over. They then go with their partition if it has no others, and else one by one.
"""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from nats_sinks.common import ranges
from nats_sinks.common.strictjson import encode
from nats_sinks.errors import StoreUnavailable
from nats_sinks.ledger.note import Verifier
from nats_sinks.records.record import TOMBSTONE_PREFIX, RangeTombstone, Tombstone, decode_entry, published_between
from nats_sinks.store import runs
from nats_sinks.store.reader import Reader
from nats_sinks.store.storage import END, Span
from nats_sinks_sql import zones
from nats_sinks_sql.dialect import Step
from nats_sinks_sql.rows import fit
from nats_sinks_sql.schema import DAY_NS, INTEGER, LOG_ID
lazy from nats_sinks_sql.storage import SqlStorage

_SEQUENCE_BLOCK = 2**16
"""No run crosses a multiple of this, which bounds a search by sequence."""

logger = logging.getLogger(__name__)


class ErasedRow(NamedTuple):
    log: str
    last_index: int
    first_index: int
    stream: str | None
    first_sequence: int
    last_sequence: int
    earliest_ns: int
    latest_ns: int
    replayed: int
    waiting_since_ns: int | None
    """Set while the events table may still have its rows."""
    line: bytes = b""

    @classmethod
    def of(cls, log: str, tombstones: Sequence[Tombstone], line: bytes) -> ErasedRow:
        first, sequences = tombstones[0], [each.stream_sequence for each in tombstones]
        earliest, latest = zip(*map(published_between, tombstones), strict=True)
        place = log, tombstones[-1].log_index, first.log_index, fit(first.stream), min(sequences), max(sequences)
        return cls(*place, min(earliest), max(latest), int(first.replayed), None, line)

    def lines(self, start: int = 0, stop: int = END) -> list[bytes]:
        """Return its tombstones' lines from `start` up to `stop`."""
        first, after = max(start, self.first_index), min(stop, self.last_index + 1)
        lines = runs.unpack(self.line) if self.line.startswith(runs.PREFIX) else [self.line]
        return lines[first - self.first_index : max(0, after - self.first_index)]

    def tombstones(self) -> list[Tombstone]:
        return [entry for entry in map(decode_entry, self.lines()) if isinstance(entry, Tombstone)]


def _run_key(numbered: tuple[int, Tombstone]) -> tuple[object, ...]:
    position, each = numbered
    if type(each) is not RangeTombstone:
        return (position,)
    blocks = each.log_index // zones.SIZE, each.stream_sequence // _SEQUENCE_BLOCK, each.jetstream_at_ns // DAY_NS
    return each.log_index - position, each.stream, *blocks


def erased_rows(log: str, tombstones: Sequence[Tombstone], batch_starts: set[int]) -> Iterator[ErasedRow]:
    for _, numbered in groupby(enumerate(tombstones), _run_key):
        some = [each for _, each in numbered]
        run = [each for each in some if isinstance(each, RangeTombstone)]
        yield ErasedRow.of(log, some, runs.pack(run, batch_starts) if len(run) > 1 else encode(some[0]))


class Erased:
    """For a store without partitions, it has nothing."""

    def __init__(self, storage: SqlStorage) -> None:
        self._storage, self._sql = storage, storage.sql
        self._erased_days: set[int] = set()
        self._written: set[ErasedRow] = set()

    def _select(self, sql: str, span: Span) -> list[ErasedRow]:
        if not self._storage.is_partitioned:
            return []
        zone_end = -(-span.stop // zones.SIZE) * zones.SIZE
        return [ErasedRow(*row) for row in self._storage.select(sql, span.log, span.start, zone_end, span.stop)]

    def rows(self, span: Span) -> list[ErasedRow]:
        return self._select(self._sql.erased_in, span)

    def summaries(self, span: Span) -> list[ErasedRow]:
        """Return the rows without their lines."""
        return self._select(self._sql.erased_summaries_in, span)

    def indexes(self, span: Span) -> list[ranges.Range]:
        found = [(row.first_index, row.last_index) for row in self.summaries(span)]
        return ranges.within(found, [(span.start, span.stop - 1)])

    @staticmethod
    def lines(rows: Iterable[ErasedRow], span: Span) -> dict[int, bytes]:
        found: dict[int, bytes] = {}
        for row in rows:
            found.update(enumerate(row.lines(span.start, span.stop), max(span.start, row.first_index)))
        return found

    def latest_ns(self) -> int:
        [(latest,)] = self._storage.select(self._sql.latest_erased) if self._storage.is_partitioned else [(None,)]
        return -1 if latest is None else int(latest)

    def with_sequences(self, stream: str, first: int, last: int) -> Iterator[tuple[str, Tombstone]]:
        """Yield logs and tombstones."""
        start = first
        while self._storage.is_partitioned and start <= last:
            [(start,)] = self._storage.select(self._sql.next_erased_sequence, fit(stream), start)
            if start is None:
                return
            end = start | _SEQUENCE_BLOCK - 1
            for values in self._storage.select(self._sql.erased_by_sequence, fit(stream), start, end, last):
                row = ErasedRow(*values)
                yield from ((row.log, each) for each in row.tombstones() if first <= each.stream_sequence <= last)
            start = end + 1

    # Writing

    def steps(self, log: str, tombstones: Sequence[Tombstone]) -> list[Step]:
        """Return the statements that erase those records, which lie in one zone."""
        span = Span(log, tombstones[0].log_index, tombstones[-1].log_index + 1)
        done = {index for first, last in self.indexes(span) for index in range(first, last + 1)}
        starts = {index for (index,) in self._storage.select(self._sql.batch_starts, *span)}
        rows, now = (
            list(erased_rows(log, [each for each in tombstones if each.log_index not in done], starts)),
            time.time_ns(),
        )
        self._erased_days.update(row.latest_ns // DAY_NS for row in rows)
        alone = [row for row in rows if row.first_index == row.last_index]
        waiting = [row._replace(waiting_since_ns=now) for row in rows if row.first_index < row.last_index]
        self._written.update(row._replace(line=b"") for row in waiting)
        table = self._storage.dialect.schema.erased
        return [(self._sql.insert_erased, table.columns, [*alone, *waiting]), self._deleting(alone)]

    def _deleting(self, rows: list[ErasedRow]) -> Step:
        places = [(row.log, row.first_index, row.last_index, row.earliest_ns, row.latest_ns) for row in rows]
        return self._sql.delete_events, (LOG_ID, *[INTEGER] * 4), places

    def purge(self, trusted: Sequence[Verifier]) -> int:
        """Take the rows of erased records out of the events table. Returns how many partitions were dropped."""
        storage = self._storage
        waiting = [ErasedRow(*row) for row in storage.select(self._sql.waiting)] if storage.is_partitioned else []
        for row in waiting:
            if row not in self._written:
                self._require_receipts(row, trusted)
        days, self._erased_days = self._erased_days | {row.latest_ns // DAY_NS for row in waiting}, set()
        dropped = 0
        if days and (width := storage.partitions.width_ns(storage.session)):
            for start in sorted({day * DAY_NS // width * width for day in days}):
                dropped += self._drop_if_erased(start, start + width, waiting)
        for row in waiting:
            done = self._sql.end_waiting, (LOG_ID, INTEGER), [(row.log, row.last_index)]
            storage.session.modify(self._deleting([row]), done)
        return dropped

    def _require_receipts(self, row: ErasedRow, trusted: Sequence[Verifier]) -> None:
        """Any writer can insert such a row, and must not get records deleted by that."""
        with Reader(self._storage, trusted) as reader:
            parts = reader.scan(row.log, row.first_index, row.last_index + 1) if row.log in reader.heads else ()
            count = sum(line.startswith(TOMBSTONE_PREFIX) for lines in parts for line in lines)
            if count != row.last_index - row.first_index + 1:
                reader.report(row.log, f"Entries {row.first_index}-{row.last_index} of log {row.log} are not erased")

    def _drop_if_erased(self, start: int, end: int, waiting: list[ErasedRow]) -> bool:
        storage = self._storage
        if not storage.partitions.may_drop(end):
            return False
        # First, since the database drops the partition only if this is unchanged: any new row raises it.
        [(extent,)] = storage.select(self._sql.partition_extent, start, end)
        for log in storage.logs():
            erased = ranges.merge((row.first_index, row.last_index) for row in waiting if row.log == log)
            for first, last in ranges.holes(0, 2**62, erased):
                [(found,)] = storage.select(self._sql.first_in_partition, log, first, last, start, end)
                if found is not None:
                    return False
        before = storage.partitions.count(storage.session)
        try:
            storage.partitions.drop(storage.session, start, int(extent))
        except StoreUnavailable as error:
            logger.warning("Deleting a partition's rows, as it cannot be dropped. %s", error)
            return False
        return storage.partitions.count(storage.session) < before
