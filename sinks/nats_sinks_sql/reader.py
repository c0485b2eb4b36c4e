"""Reads logs, and looks records up, through one session."""

import heapq
import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from nats_sinks.common import ranges
from nats_sinks.errors import CustodyError
from nats_sinks.ledger.commit import Commit, decode_commit
from nats_sinks.records.record import DeliveryId, Notice, Record, Ref, decode_entry
from nats_sinks.store.chain import LOG_ID_PATTERN
from nats_sinks.store.contract import Batch, Outcome
from nats_sinks.store.verdicts import Claim
from nats_sinks_sql.dialect import Dialect, Session
from nats_sinks_sql.rows import fit, line_of
from nats_sinks_sql.schema import LOOKUP_FIELDS, Row
from nats_sinks_sql.statements import COMMITS_PAGE, IN_LIST, PAGE, Statements

_END = 2**63 - 1
_FETCH_BYTES = 4 * 2**20


@dataclass
class RowBatch(Batch):
    """With the rows that it was read from, for the cross-check."""

    commit_row: Row = ()
    event_rows: list[Any] = field(default_factory=list)
    key_rows: list[Any] = field(default_factory=list)

    def place(self, position: int) -> str:
        if position < len(self.event_rows):
            return f"{self.source} row LOG_ID {self.commit_row[0]}, LOG_INDEX {self.event_rows[position][1]}"
        return f"{self.source}_COMMITS row LOG_ID {self.commit_row[0]}, FIRST_INDEX {self.commit_row[1]}"


def is_log_id(text: str) -> bool:
    return re.fullmatch(LOG_ID_PATTERN, text) is not None


class Reader:
    def __init__(self, dialect: Dialect, sql: Statements, session: Session) -> None:
        self._table, self._sql, self._select = dialect.schema.events.name, sql, session.select

    def logs(self) -> list[str]:
        return sorted(log for (log,) in self._select(self._sql.logs) if is_log_id(log))

    def commit_before(self, log: str, index: int = _END) -> Commit | None:
        below = index
        while rows := self._select(self._sql.commits_back, log, below):
            for below, line in rows:  # noqa: B007
                if (commit := decode_commit(line)) and commit.size <= index:
                    return commit
        return None

    def batches(self, log: str, start: int) -> Iterator[RowBatch]:
        before = self.commit_before(log, start) if start else None
        first, position = before.size if before else 0, start
        while commits := self._select(self._sql.commits_on, log, first):
            for group in _fetch_groups(commits):
                # Rows go with the next commit, so that those whose own commit was deleted are still seen.
                span = log, position, max(position, group[-1][2])
                # Keys first, and those of erased rows again, so that an erasure in between looks like no fault.
                keys, events = self._select(self._sql.keys_in, *span), self._select(self._sql.events_in, *span)
                if keys and (erased := {event[1] for event in events if event[2] == "erased"}):
                    again = [key for key in self._select(self._sql.keys_in, *span) if key[1] in erased]
                    keys = sorted([key for key in keys if key[1] not in erased] + again, key=lambda key: key[1])
                for row in group:
                    mine, their_keys = _take_before(events, row[2]), _take_before(keys, row[2])
                    lines = [line_of(event[-4], event[-2], event[-1]) for event in mine]
                    lines += [row[-2]] if row[-2] is not None else []
                    yield RowBatch(lines, row[-1], self._table, None, row, mine, their_keys)
                position = span[2]
            if len(commits) < COMMITS_PAGE:
                return
            first = commits[-1][1] + 1

    def counts(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for status, replayed, count in self._select(self._sql.counts):
            counts[status] += count
            counts["erased" if status == "erased" else "quarantined"] -= count * replayed
        return counts

    def strays(self) -> Iterator[str]:
        for table, sql in self._sql.extents.items():
            for log, lowest, highest, size in self._select(sql):
                if size is None or not is_log_id(log):
                    yield f"{table} rows with LOG_ID {log}"
                elif lowest < 0 or highest >= size:
                    yield f"{table} row LOG_ID {log}, index {lowest if lowest < 0 else highest}"

    def find(self, name: str, value: str, after: Ref | None) -> Iterator[tuple[Ref, Record]]:
        start = self._position(self._sql.record_time, after)
        sources = [self._pages(self._sql.find_by_key, (fit(value), fit(name)), start)]
        if name in LOOKUP_FIELDS:
            sources.append(self._pages(self._sql.find_by_column(name), (fit(value),), start))
        for (_, log, index), rows in groupby(heapq.merge(*sources, key=lambda row: row[:3]), lambda row: row[:3]):
            record = decode_entry(line_of(*next(rows)[3:]))
            if isinstance(record, Record) and value in record.values(name):
                yield Ref(log, index), record

    def notices(self, kind: str, after: Ref | None) -> Iterator[tuple[Ref, Notice]]:
        for _, log, index, line in self._pages(
            self._sql.notices, (kind,), self._position(self._sql.notice_time, after)
        ):
            if isinstance(notice := decode_entry(line or b""), Notice) and notice.kind == kind:
                yield Ref(log, index), notice

    def _position(self, sql: str, after: Ref | None) -> tuple[Any, ...]:
        if after is None:
            return -1, "0", -1
        rows = self._select(sql, after.log, after.index) if is_log_id(after.log) else []
        if not rows or rows[0][0] is None:
            raise CustodyError(f"The record {after} is not in the store, or is erased. Start from the first page.")
        return rows[0][0], after.log, after.index

    def _pages(self, sql: str, binds: tuple[object, ...], position: Sequence[Any]) -> Iterator[Any]:
        while True:
            at, log, index = position[:3]
            rows = self._select(sql, *binds, at, at, log, log, index)
            yield from rows
            if len(rows) < PAGE:
                return
            position = rows[-1]

    def _select_in(self, sql: str, values: Sequence[object], *binds: object) -> Iterator[Any]:
        for start in range(0, len(values), IN_LIST):
            some = list(values[start : start + IN_LIST])
            yield from self._select(sql, *binds, *some, *[some[0]] * (IN_LIST - len(some)))

    def earlier(self, records: Sequence[Record]) -> dict[DeliveryId, Outcome]:
        found = {}
        for stream in {record.stream for record in records}:
            sequences = sorted({record.stream_sequence for record in records if record.stream == stream})
            for sequence, at_ns, *verdict in self._select_in(self._sql.deliveries, sequences, fit(stream)):
                found[stream, sequence, at_ns] = Outcome(*verdict)
        return found

    def claims(self, records: Sequence[Record]) -> dict[str, Claim]:
        rows = self._select_in(self._sql.claims, sorted({each for record in records for each in record.identities}))
        return {identity: Claim(Ref(log, index), content) for identity, log, index, content in rows}

    def latest(self, stream: str) -> tuple[int, int] | None:
        recent = (tuple(row) for log in self.logs() for row in self._select(self._sql.recent, log, fit(stream)))
        return max(recent, default=None)

    def sequences(self, stream: str, first: int, last: int, since_ns: int) -> list[ranges.Range]:
        return ranges.merge(self._select(self._sql.sequence_runs, fit(stream), first, last, since_ns))


def _fetch_groups(commits: list[Any]) -> Iterator[list[Any]]:
    """Small batches are fetched together, since a trickle makes a commit for each message."""
    group, size = list[Any](), 0
    for row in commits:
        if group and size + row[3] > _FETCH_BYTES:
            yield group
            group, size = [], 0
        group.append(row)
        size += row[3]
    yield group


def _take_before(rows: list[Any], index: int) -> list[Any]:
    count = bisect_left(rows, index, key=lambda row: row[1])
    taken, rows[:count] = rows[:count], []
    return taken
