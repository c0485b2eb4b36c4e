"""For `verify`: every column must be what its signed line says."""

from collections import Counter
from collections.abc import Iterator, Sequence

from nats_sinks.ledger.commit import decode_commit
from nats_sinks.records.record import Entry, Notice, Record
from nats_sinks.store.contract import Batch, CrossCheck
from nats_sinks_sql.reader import RowBatch
from nats_sinks_sql.rows import commit_row, event_row, key_rows
from nats_sinks_sql.schema import Row, Schema, Table


class ColumnCheck(CrossCheck):
    def __init__(self, schema: Schema, log: str) -> None:
        self._schema, self._log = schema, log
        self._entries: list[Entry] = []

    def check(self, batch: Batch, at: int, entries: Sequence[Entry]) -> Iterator[str]:
        self._entries[at:] = entries
        entries = self._entries
        if not isinstance(batch, RowBatch) or len(entries) != len(batch.lines):
            return
        if (commit := decode_commit(batch.commit or b"")) is None:
            return
        # BATCH_BYTES only sizes fetches, and erasure makes it too large.
        expected = commit_row(self._log, commit, batch.lines, entries[-1])
        found = (*batch.commit_row[:3], expected[3], *batch.commit_row[4:])
        yield from _differences(self._schema.commits, expected, found, batch.place(len(batch.lines)))
        for position, (entry, line, row) in enumerate(zip(entries, batch.lines, batch.event_rows, strict=False)):
            expected = () if isinstance(entry, Notice) else event_row(self._log, entry, line)
            yield from _differences(self._schema.events, expected, tuple(row), batch.place(position))
        keys = Counter(row for entry in entries if isinstance(entry, Record) for row in key_rows(self._log, entry))
        keys.subtract(map(tuple, batch.key_rows))
        for index in sorted({int(str(row[1])) for row, count in keys.items() if count}):
            yield f"{self._schema.keys.name} rows LOG_INDEX {index} differ from the signed record"


def _differences(table: Table, expected: Row, found: Row, place: str) -> Iterator[str]:
    if expected != found:
        names = [
            column.name for column, *both in zip(table.columns, expected, found, strict=False) if both[0] != both[1]
        ]
        yield f"{place}: {', '.join(names) or 'the row'} differs from the signed line"
