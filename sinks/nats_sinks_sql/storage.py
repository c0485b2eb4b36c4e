"""Reads a database's logs, through one session."""

import heapq
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from nats_sinks.common.strictjson import encode
from nats_sinks.errors import CustodyError, StoreUnavailable
from nats_sinks.ledger.commit import Commit, decode_commit
from nats_sinks.records.record import Ref, Tombstone
from nats_sinks.store.chain import LOG_ID_PATTERN
from nats_sinks.store.storage import END, Arrival, CrossCheck, RawBatch, Span, Storage, Subtrees
from nats_sinks_sql.dialect import Dialect, Session
from nats_sinks_sql.rows import CommitRow, fit, line_of, subtrees_key
from nats_sinks_sql.schema import LOOKUP_FIELDS, MOVED, REPLICA, SUBTREE_HEIGHT
from nats_sinks_sql.statements import COMMITS_PAGE, PAGE, Statements

_SEQUENCES_AT_ONCE = 50_000
_FETCH_BYTES = 4 * 2**20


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
        if session:
            session.close()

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
        return [
            (index, line_of(offset=offset, payload=payload, record=record))
            for index, offset, payload, record in self.select(self.sql.lines_in, *span)
        ]

    def lines(self, span: Span) -> list[bytes]:
        numbered = self._record_lines(span)
        if len(numbered) < span.stop - span.start:
            numbered = sorted(numbered + self.select(self.sql.notices_in, *span), key=itemgetter(0))
        return [line for _, line in numbered]

    def absent(self, log: str) -> list[str]:
        """Look at both ends, where a DELETE by age or a TRUNCATE shows. A hole between them takes a full read."""
        [(first,)] = self.select(self.sql.first_commit, log)
        parts = [f"its entries 0-{first - 1}"] if first else []
        for start, stop in sorted({tuple(row) for sql in self.sql.outer_batches for row in self.select(sql, log)}):
            [(count,)] = self.select(self.sql.count_rows, log, start, stop)
            if count < stop - start:
                parts.append(f"rows among its entries {start}-{stop - 1}, and perhaps more. Put them back")
        return parts

    def replace_with(self, log: str, tombstones: Sequence[Tombstone]) -> None:
        """Erase rows, in one transaction."""
        columns = {column.name: column for column in self.dialect.schema.events.columns}
        place = columns["LOG_ID"], columns["LOG_INDEX"]
        changed = columns["JETSTREAM_TIMESTAMP_EPOCH_NS"], columns["RECORD_JSON"]
        self.session.modify(
            (self.sql.erase_keys, place, [(log, each.log_index) for each in tombstones]),
            (
                self.sql.erase_event,
                (*changed, *place),
                [(each.jetstream_at_ns, encode(each), log, each.log_index) for each in tombstones],
            ),
        )

    # What is derived from them

    def candidates(self, field: str, values: Sequence[str], after: Ref | None) -> Iterator[Span]:
        start = self._position(after) if after else _START
        searches = [self._pages(self.sql.find_by_key, (fit(value), fit(field)), start) for value in values]
        if field in LOOKUP_FIELDS:
            searches += [self._pages(self.sql.find_by_column(field), (fit(value),), start) for value in values]
        return _spans(searches)

    def notice_candidates(self, kinds: Sequence[str], within: Span | None = None) -> Iterator[Span]:
        if within is None:
            return _spans([self._pages(self.sql.notices, (kind,), _START) for kind in kinds])
        found = (index for index, kind in self.select(self.sql.notices_within, *within) if kind in kinds)
        return (Span(within.log, index, index + 1) for index in sorted(found))

    def arrivals(self, stream: str, first: int, last: int) -> Iterator[Arrival]:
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

    def _pages(self, sql: str, binds: tuple[object, ...], after: _Position) -> Iterator[_Position]:
        while True:
            at, log, index = after
            page = [_Position(*row) for row in self.select(sql, *binds, at, at, log, log, index)]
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
        by_column = [self.sql.find_by_column(field)] if field in LOOKUP_FIELDS else []
        return "\n".join(f"{self.dialect.with_binds(sql)};" for sql in [*by_column, self.sql.find_by_key])

    def counts(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for status, replayed, count in self.select(self.sql.counts):
            counts[status] += count
            if replayed:  # It is one message with the record that it supersedes.
                counts["erased" if status == "erased" else "quarantined"] -= count
        return counts

    def cross_check(self, span: Span) -> CrossCheck:
        from nats_sinks_sql.crosscheck import ColumnCheck

        return ColumnCheck(self, span)

    def strays(self) -> list[str]:
        found = []
        for table, sql in self.sql.extents.items():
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
