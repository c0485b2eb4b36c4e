"""Reads a database's logs, through one session."""

import heapq
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import batched, groupby
from operator import itemgetter
from typing import Any, NamedTuple

from nats_sinks.common import ranges
from nats_sinks.common.ranges import Range
from nats_sinks.common.strictjson import encode
from nats_sinks.errors import CustodyError, StoreUnavailable
from nats_sinks.ledger.commit import Commit, decode_commit
from nats_sinks.records.record import Ref, Tombstone
from nats_sinks.store.chain import LOG_ID_PATTERN
from nats_sinks.store.storage import END, EVERYTHING, Arrival, CrossCheck, RawBatch, Span, Storage, Subtrees, Wanted
from nats_sinks_sql import zones
from nats_sinks_sql.dialect import Dialect, NoPartition, Session, Step
from nats_sinks_sql.erased import Erased
from nats_sinks_sql.rows import CommitRow, fit, line_of, subtrees_key
from nats_sinks_sql.schema import INTEGER, LOG_ID, LOOKUP_FIELDS, MOVED, REPLICA, SUBTREE_HEIGHT, Rows, Table
from nats_sinks_sql.statements import COMMITS_PAGE, PAGE, Statements
lazy from nats_sinks_sql.crosscheck import ColumnCheck

_SEQUENCES_AT_ONCE = 50_000
_ERASE_ROWS = 2000
_FETCH_BYTES = 4 * 2**20
_COUNTED_AT_EACH_END = 2**16
"""Counting so many rows takes milliseconds. Counting all would take as long as the log is."""
_MAX_JOINED = 4096


class _Position(NamedTuple):
    """A place in the order of storing."""

    stored_at_ns: int
    log: str
    log_index: int


_START = _Position(-1, "0", -1)


def is_log_id(text: str) -> bool:
    return re.fullmatch(LOG_ID_PATTERN, text) is not None


class SqlStorage(Storage):
    subtree_height = SUBTREE_HEIGHT
    finds_strays_quickly = True

    def __init__(self, dialect: Dialect, *, writing: bool = False) -> None:
        self.dialect, self.sql, self._writing = dialect, Statements(dialect), writing
        self._session: Session | None = None
        self._locations: tuple[str, ...] = ()
        self._is_partitioned: bool | None = None
        self._sparse_indexes: set[str] | None = None
        self.partitions, self.erased, self.zones = dialect.partitions, Erased(self), zones.Zones(self)

    @property
    def session(self) -> Session:
        self._session = self._session or self.dialect.connect(writing=self._writing)
        return self._session

    @contextmanager
    def _faults(self) -> Iterator[None]:
        """Drop a session that failed, so that the next call connects again."""
        try:
            yield
        except StoreUnavailable:
            self.close()
            raise

    def select(self, sql: str, *binds: object) -> list[Any]:
        with self._faults():
            return self.session.select(sql, *binds)

    def close(self) -> None:
        session, self._session, self._locations = self._session, None, ()
        self._is_partitioned = self._sparse_indexes = None
        if session:
            session.close()

    @property
    def is_partitioned(self) -> bool:
        """The tables say so, whatever the config does. Ask only once they exist."""
        if self._is_partitioned is None:
            with self._faults():
                self._is_partitioned = self.session.shape(self.dialect.schema.erased) is not None
        return self._is_partitioned

    # Where it is

    def describe(self) -> str:
        return f"{self.dialect.describe()}, table {self.dialect.options.table}"

    def locations(self) -> tuple[str, ...]:
        with self._faults():
            self._locations = self._locations or self.session.locations()
        return self._locations

    def names(self) -> set[str]:
        """Return the rows of the logs table: logs, locks and marks."""
        return {name for (name,) in self.select(self.sql.leases)}

    def is_replica(self) -> bool:
        names = self.names() if self.exists() else set()
        return any(name.startswith(REPLICA) and MOVED + name.removeprefix(REPLICA) not in names for name in names)

    # The logs

    def exists(self) -> bool:
        with self._faults():
            return self.session.shape(self.dialect.schema.logs) is not None

    def logs(self) -> list[str]:
        return sorted(log for (log,) in self.select(self.sql.logs) if is_log_id(log))

    def head(self, log: str) -> Commit | None:
        return self.commit_before(log, END)

    def commit_before(self, log: str, index: int) -> Commit | None:
        below = index
        while rows := self.select(self.sql.commits_back, log, below):
            for below, line in rows:  # noqa: B007
                if (commit := decode_commit(line)) and commit.size <= index:
                    return commit
        return None

    def commit_groups(self, log: str, start: int = 0, stop: int = END) -> Iterator[tuple[list[CommitRow], Span]]:
        """Yield commits whose rows are worth one fetch, with the span of those rows."""
        first = position = start
        while commits := [CommitRow(*row) for row in self.select(self.sql.commits_in, log, first, stop)]:
            for group in _fetch_groups(commits):
                # Rows go with the next commit, so that those whose own commit was deleted are still seen.
                span = Span(log, position, max(position, group[-1].tree_size))
                yield group, span
                position = span.stop
            first = commits[-1].first_index + 1
            if not commits[-1].ends_batch:  # Read on to its commit, twice as far each time.
                stop = max(stop, min(END, first + 2 * len(commits)))
            elif len(commits) < COMMITS_PAGE:
                return

    def batches(self, log: str, start: int = 0, stop: int = END) -> Iterator[RawBatch]:
        lines: list[bytes] = []
        for group, span in self.commit_groups(log, start, stop):
            records = self._record_lines(span) if any(row.notice is None for row in group) else []
            for row in group:
                lines += [line for _, line in take_before(records, row.tree_size, key=itemgetter(0))]
                if row.notice is not None:
                    lines.append(row.notice)
                if row.ends_batch:
                    yield RawBatch(lines, row.commit, f"the table {self.dialect.options.table}")
                    lines = []

    def _record_lines(self, span: Span) -> list[tuple[int, bytes]]:
        lines = [
            (index, line_of(offset=offset, payload=payload, record=record))
            for index, offset, payload, record in self.select(self.sql.lines_in, *span)
        ]
        # These last: a record's row goes only once its tombstone is there.
        if erased := self.erased.lines(self.erased.rows(span), span):
            return sorted((dict(lines) | erased).items())
        return lines

    def lines(self, span: Span) -> list[bytes]:
        numbered = self._record_lines(span)
        if len(numbered) < span.stop - span.start:
            numbered = sorted(numbered + self.select(self.sql.notices_in, *span), key=itemgetter(0))
        return [line for _, line in numbered]

    def absent(self, log: str) -> list[str]:
        """Count the rows near both ends, where a DELETE by age or a TRUNCATE shows. In a short log, that is all."""
        [(first,)] = self.select(self.sql.first_commit, log)
        parts = [f"its entries 0-{first - 1}"] if first else []
        first, size = first or 0, head.size if (head := self.head(log)) else 0
        ends = [(first, first + _COUNTED_AT_EACH_END - 1), (size - _COUNTED_AT_EACH_END, size - 1)]
        for start, last in ranges.within(ends, [(first, size - 1)]):
            span = Span(log, start, last + 1)
            [(rows,)], [(notices,)] = (
                self.select(self.sql.count_rows, *span),
                self.select(self.sql.count_notices, *span),
            )
            # The tombstones last: a record's row goes only once its tombstone is there.
            if (lacking := span.stop - start - rows - notices - ranges.count(self.erased.indexes(span))) > 0:
                parts.append(f"rows among its entries {start}-{last}, at least {lacking:,}. Put them back")
        return parts

    # Writing, for the Log and the Replica

    def insert(self, times: Iterable[int], *loads: tuple[Table, Rows]) -> None:
        """Commit rows, among them events with these JetStream times."""
        if self.is_partitioned and self.partitions.needs_fence(min(times := list(times), default=END)):
            self.session.fence()
        try:
            self.session.insert(*loads)
        except NoPartition:
            self.partitions.make(self.session, times)
            self.session.insert(*loads)

    def erase(self, log: str, tombstones: Sequence[Tombstone], before_each: Callable[[], None]) -> None:
        """Put tombstones, given in order, in place of records. `before_each` begins each transaction."""
        at_once = zones.SIZE if self.is_partitioned else _ERASE_ROWS
        for zone, in_zone in groupby(tombstones, lambda each: each.log_index // zones.SIZE):
            for some in batched(in_zone, at_once, strict=False):
                places = [(log, *each) for each in ranges.from_numbers(each.log_index for each in some)]
                steps = self.erased.steps(log, some) if self.is_partitioned else [self._updating(log, some)]
                steps.append((self.sql.erase_keys, (LOG_ID, INTEGER, INTEGER), places))
                steps.append((self.sql.delete_tally, (LOG_ID, INTEGER), [(log, zones.span_of(log, zone).stop - 1)]))
                before_each()
                self.session.modify(*steps)
            self.zones.save_if_full(log, zone)

    def _updating(self, log: str, tombstones: Sequence[Tombstone]) -> Step:
        rows = [(each.jetstream_at_ns, encode(each), log, each.log_index) for each in tombstones]
        return self.sql.erase_event, (INTEGER, self.dialect.schema.events.columns[-1], LOG_ID, INTEGER), rows

    # What is derived from them

    def _lookups(self, field: str, values: Sequence[str]) -> list[tuple[str, tuple[object, ...]]]:
        """Return the first column of each index to search, with the values for that index."""
        lookups: list[tuple[str, tuple[object, ...]]] = []
        for value in values:
            lookups.append(("FIELD_VALUE", (fit(value), fit(field))))
            if field in LOOKUP_FIELDS:
                lookups.append((field.upper(), (fit(value),)))
        return lookups

    def candidates(self, field: str, values: Sequence[str], after: Ref | None) -> Iterator[Span]:
        start = self._position(after) if after else _START
        return _spans([self._pages(column, binds, start) for column, binds in self._lookups(field, values)])

    def wanted_candidates(self, field: str, values: Sequence[str], after: Ref | None, wanted: Wanted) -> Iterator[Span]:
        if not (wanted.has_window and (stored := self.zones.stored_between(wanted))):
            return self.candidates(field, values, after)
        start = max(self._position(after) if after else _START, _START._replace(stored_at_ns=stored[0]))
        lookups = self._lookups(field, values)
        return _spans([self._pages(column, binds, start, wanted, stored[1]) for column, binds in lookups])

    def narrowed(self, span: Span, wanted: Wanted) -> Iterable[Span]:
        return self.zones.narrowed(span, wanted) if wanted.has_window or wanted.metadata_texts else [span]

    def times(self, wanted: Wanted) -> list[tuple[int, int]]:
        return [each for log in self.logs() for each in self.zones.times(log, wanted)]

    def stored_before(self, log: str, time_ns: int, among: Sequence[Range] = EVERYTHING) -> list[Span]:
        return self.zones.stored_before(log, time_ns)

    def notice_candidates(self, kinds: Sequence[str], within: Span | None = None) -> Iterator[Span]:
        if within is None:
            return _each_alone([self._pages("NOTICE_KIND", (kind,), _START) for kind in kinds])
        found = (index for index, kind in self.select(self.sql.notices_within, *within) if kind in kinds)
        return (Span(within.log, index, index + 1) for index in sorted(found))

    def notice_candidates_backwards(self, kinds: Sequence[str]) -> Iterator[Span]:
        sql = self.sql.last_notices(self._sparse())
        last = sorted((_Position(*row) for kind in kinds for row in self.select(sql, kind)), reverse=True)[:PAGE]
        yield from (Span(log, index, index + 1) for _, log, index in last)
        if len(last) == PAGE:  # All of those were damaged.
            yield from super().notice_candidates_backwards(kinds)

    def arrivals(self, stream: str, first: int, last: int) -> Iterator[Arrival]:
        yield from self._arrivals_in_events(stream, first, last)
        for log, each in self.erased.with_sequences(stream, first, last):
            if not each.replayed:
                yield Arrival(log, each.log_index, each.stream_sequence, each.jetstream_at_ns)

    def _arrivals_in_events(self, stream: str, first: int, last: int) -> Iterator[Arrival]:
        while first <= last:
            [(start,)] = self.select(self.sql.next_sequence, fit(stream), first)
            if start is None:
                return
            end = min(last, start + _SEQUENCES_AT_ONCE - 1)
            yield from map(Arrival._make, self.select(self.sql.arrivals, fit(stream), start, end))
            first = end + 1

    def _position(self, after: Ref) -> _Position:
        for (stored_at_ns,) in self.select(self.sql.record_time, after.log, after.index):
            if stored_at_ns is not None:
                return _Position(stored_at_ns, after.log, after.index)
        raise CustodyError(f"The record {after} is not in the store, or is erased. Start from the first page.")

    def _sparse(self) -> set[str]:
        if self._sparse_indexes is None:
            with self._faults():
                self._sparse_indexes = self.session.sparse_indexes()
        return self._sparse_indexes

    def _pages(
        self, column: str, binds: tuple[object, ...], after: _Position, wanted: Wanted | None = None, last_ns: int = END
    ) -> Iterator[_Position]:
        sql, more = self.sql.lookup(column, self._sparse(), wanted)
        narrowing = [last_ns, *more] if wanted else []
        while True:
            at, log, index = after
            page = [_Position(*row) for row in self.select(sql, *binds, at, at, log, log, index, *narrowing)]
            yield from page
            if len(page) < PAGE:
                return
            after = page[-1]

    def subtrees(self, log: str, index: int) -> Subtrees | None:
        for start, stop in self.select(self.sql.batch_of, log, index):
            digests = [digest for (digest,) in self.select(self.sql.subtree_roots, subtrees_key(log, start))]
            if digests and all(re.fullmatch("[0-9a-f]{64}", digest or "") for digest in digests):
                return Subtrees(start, stop, list(map(bytes.fromhex, digests)))
        return None

    def explain(self, field: str) -> str:
        """Without connecting, so for the indexes that `ddl` prints today."""
        schema = self.dialect.schema
        sparse = {schema.index_name(index) for table in schema for index in table.indexes}
        queries = [self.sql.lookup(column, sparse)[0] for column, _ in reversed(self._lookups(field, ["-"]))]
        return "\n".join(f"{self.dialect.with_binds(sql)};" for sql in queries)

    def counts(self) -> Counter[str]:
        return self.zones.counts()

    def cross_check(self, span: Span) -> CrossCheck:
        return ColumnCheck(self, span)

    def seams(self, span: Span, step: int) -> list[int]:
        if not self.dialect.survives_fork:
            return []
        commits = (self.commit_before(span.log, index) for index in range(span.start + step, span.stop, step))
        return sorted({commit.size for commit in commits if commit and commit.size > span.start})

    def strays(self) -> list[str]:
        found = []
        for table in (each.name for each in self.dialect.schema.tables(partitioned=self.is_partitioned)[:-1]):
            sql = self.sql.extents[table]
            [(log,)] = self.select(sql.first_log)
            while log is not None:
                [(lowest,)], [(highest,)] = self.select(sql.lowest, log), self.select(sql.highest, log)
                # The size last: it only grows, so a batch that commits meanwhile looks like no fault.
                if not (is_log_id(log) and (sizes := self.select(self.sql.size, log))):
                    found.append(f"{table} rows with LOG_ID {log}")
                elif highest is not None and (lowest < 0 or highest >= sizes[0][0]):
                    found.append(f"{table} row LOG_ID {log}, index {lowest if lowest < 0 else highest}")
                [(log,)] = self.select(sql.next_log, log)
        return found


def _spans(searches: list[Iterator[_Position]]) -> Iterator[Span]:
    """Join neighbours: few at first, since a page may need no more."""
    joined, most = None, PAGE // 2
    for span in _each_alone(searches):
        if joined and (joined.log, joined.stop) == (span.log, span.start) and joined.stop - joined.start < most:
            joined = Span(span.log, joined.start, span.stop)
            continue
        if joined:
            yield joined
            most = min(_MAX_JOINED, max(most, 2 * (joined.stop - joined.start)))
        joined = span
    if joined:
        yield joined


def _each_alone(searches: list[Iterator[_Position]]) -> Iterator[Span]:
    for position, _ in groupby(heapq.merge(*searches)):
        yield Span(position.log, position.log_index, position.log_index + 1)


def _fetch_groups(commits: list[CommitRow]) -> Iterator[list[CommitRow]]:
    """Join small batches, since a trickle makes a commit for each message."""
    group, size = list[CommitRow](), 0
    for row in commits:
        if group and size + row.batch_bytes > _FETCH_BYTES:
            yield group
            group, size = [], 0
        group.append(row)
        size += row.batch_bytes
    yield group


def take_before(rows: list[Any], index: int, *, key: Any) -> list[Any]:
    """Remove and return the leading rows whose `key` is below this index."""
    count = bisect_left(rows, index, key=key)
    taken, rows[:count] = rows[:count], []
    return taken
