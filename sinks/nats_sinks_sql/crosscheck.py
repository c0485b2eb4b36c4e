"""For `verify`: every column must be what its signed line says."""

import time
from collections import Counter, namedtuple
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from nats_sinks.common import ranges
from nats_sinks.ledger.commit import decode_commit
from nats_sinks.records.record import Entry, Notice, Record, Tombstone, decode_entry
from nats_sinks.store.storage import CrossCheck, RawBatch, Span
from nats_sinks_sql.erased import ErasedRow
from nats_sinks_sql.rows import CommitRow, KeyRow, commit_row, derive, line_of, notice_rows, record_rows, tombstone_row
from nats_sinks_sql.schema import DAY_NS, EVENT_WIDTH, SUBTREE_FIELD, TALLY_FIELD, Row, Table
from nats_sinks_sql.storage import SqlStorage, take_before

_BY_INDEX = attrgetter("log_index")


@dataclass(kw_only=True)
class _RowBatch(RawBatch):
    """With the rows that it was read from."""

    commit_row: CommitRow
    earlier_rows: list[CommitRow] = field(default_factory=list)
    """Of the notices before the last, in a batch of several."""
    event_rows: list[Any] = field(default_factory=list)
    key_rows: list[KeyRow] = field(default_factory=list)

    def place(self, position: int) -> str:
        log = self.commit_row.log
        if position < len(self.event_rows):
            return f"{self.source} row LOG_ID {log}, LOG_INDEX {self.event_rows[position].log_index}"
        return f"{self.source}_COMMITS row LOG_ID {log}, FIRST_INDEX {self.commit_row.first_index}"


class ColumnCheck(CrossCheck):
    def __init__(self, storage: SqlStorage, span: Span) -> None:
        self._storage, self._schema, self._log, self._span = storage, storage.dialect.schema, span.log, span
        names = [column.name.lower() for column in self._schema.events.columns]
        self._event_row: Any = namedtuple("EventRow", names)  # type: ignore[misc]
        self._entries: list[Entry] = []
        self._faults: list[str] = []

    def batches(self) -> Iterator[RawBatch]:
        source = self._schema.events.name
        batch: _RowBatch | None = None
        for group, span in self._storage.commit_groups(*self._span):
            # Keys first, and those of erased rows again, so that an erasure in between looks like no fault.
            keys = self._keys(span)
            events = list(map(self._event_row._make, self._storage.select(self._storage.sql.events_in, *span)))
            events = self._with_erased(events, span)
            if keys and (erased := {event.log_index for event in events if event.status == "erased"}):
                again = [key for key in self._keys(span) if key.log_index in erased]
                keys = sorted([key for key in keys if key.log_index not in erased] + again, key=_BY_INDEX)
            for row in group:
                its_events = take_before(events, row.tree_size, key=_BY_INDEX)
                lines = [
                    line_of(offset=event.payload_offset, payload=event.payload_json, record=event.record_json)
                    for event in its_events
                ]
                if row.notice is not None:
                    lines.append(row.notice)
                if batch is None:
                    batch = _RowBatch([], None, source, commit_row=row)
                else:
                    batch.earlier_rows.append(batch.commit_row)
                    batch.commit_row = row
                batch.lines += lines
                batch.event_rows += its_events
                batch.key_rows += take_before(keys, row.tree_size, key=_BY_INDEX)
                if row.ends_batch:
                    batch.commit = row.commit
                    yield batch
                    batch = None
        if batch:
            yield batch

    def _with_erased(self, events: list[Any], span: Span) -> list[Any]:
        """Give a partitioned store's tombstones as the rows that they would be without partitions."""
        erased = self._storage.erased
        if not (rows := erased.rows(span)):
            return events
        by_index = {event.log_index: event for event in events}
        for row in rows:
            if row.first_index >= span.start:
                self._faults += self._faults_of(row)
        for index, line in erased.lines(rows, span).items():
            entry = decode_entry(line)
            values = tombstone_row(self._log, entry, line) if isinstance(entry, Tombstone) else None
            by_index[index] = self._event_row._make(values or (self._log, index, *[None] * (EVENT_WIDTH - 3), line))
        return [by_index[index] for index in sorted(by_index)]

    def _faults_of(self, row: ErasedRow) -> Iterator[str]:
        place = f"{self._schema.erased.name} row LOG_ID {row.log}, LAST_INDEX {row.last_index}"
        if tombstones := row.tombstones():
            expected = ErasedRow.of(row.log, tombstones, row.line)._replace(waiting_since_ns=row.waiting_since_ns)
            yield from _differences(self._schema.erased, expected, row, place)
        if (row.waiting_since_ns or 0) < time.time_ns() - DAY_NS:  # Else its erasure may still be running.
            [(count,)] = self._storage.select(
                self._storage.sql.count_rows, row.log, row.first_index, row.last_index + 1
            )
            if count:
                advice = "`nats-sink recover CONFIG` finishes that" if row.waiting_since_ns else "Delete them"
                entries = ranges.describe([(row.first_index, row.last_index)])
                yield f"{self._schema.events.name} has {count} rows of the erased entries {entries}. {advice}"

    def finish(self) -> Iterator[str]:
        yield from self._faults
        yield from self._storage.zones.faults(self._span)

    def _keys(self, span: Span) -> list[KeyRow]:
        """Read the keys table, less the tallies and the subtrees' roots. A wrong root only slows a lookup."""
        rows = map(KeyRow._make, self._storage.select(self._storage.sql.keys_in, *span))
        return [
            row
            for row in rows
            if row.field_name not in (SUBTREE_FIELD, TALLY_FIELD) or row.claimed_identity is not None
        ]

    def check(self, batch: RawBatch, at: int, entries: Sequence[Entry]) -> Iterator[str]:
        self._entries[at:] = entries
        entries = self._entries
        commit = decode_commit(batch.commit or b"")
        if not isinstance(batch, _RowBatch) or len(entries) != len(batch.lines) or commit is None:
            return
        notices = [entry for entry in entries if isinstance(entry, Notice)]
        if len(notices) == len(entries):
            commit_rows = notice_rows(self._log, commit, batch.lines, notices)
        else:
            commit_rows = [commit_row(self._log, commit, batch.lines, None)]
        for expected, found in zip(commit_rows, [*batch.earlier_rows, batch.commit_row], strict=False):
            # BATCH_BYTES only sizes fetches, and erasure makes it too large.
            found = found._replace(batch_bytes=expected.batch_bytes)
            yield from _differences(self._schema.commits, expected, found, batch.place(len(batch.lines)))
        keys: Counter[Row] = Counter()
        for position, (entry, line, row) in enumerate(zip(entries, batch.lines, batch.event_rows, strict=False)):
            event, its_keys = self._rows_of(entry, line)
            keys.update(its_keys)
            yield from _differences(self._schema.events, event, row, batch.place(position))
        keys.subtract(batch.key_rows)
        for index in sorted({KeyRow._make(row).log_index for row, count in keys.items() if count}):
            yield f"{self._schema.keys.name} rows LOG_INDEX {index} differ from the signed record"

    def _rows_of(self, entry: Entry, line: bytes) -> tuple[Row, list[Row]]:
        if isinstance(entry, Record):
            [event], keys = record_rows(self._log, entry.log_index, entry.stored_at_ns, [derive(entry, line)], [line])
            return event, keys
        return tombstone_row(self._log, entry, line) if isinstance(entry, Tombstone) else (), []


def _differences(table: Table, expected: Row, found: Row, place: str) -> Iterator[str]:
    if expected != found:
        columns = zip(table.columns, expected, found, strict=False)
        names = [column.name for column, ours, theirs in columns if ours != theirs]
        yield f"{place}: {', '.join(names) or 'the row'} differs from the signed line"
