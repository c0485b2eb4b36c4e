"""The index's catalogue: which entries each sealed segment holds, its size, and when each block was stored.

Like the rest of the index it is a cache. A segment that it lacks is opened, and `verify` checks what it has.
"""

import sqlite3
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from nats_sinks.common import ranges
from nats_sinks.records.record import Entry, Record
from nats_sinks_file.segments import LogFiles

SCHEMA = """
CREATE TABLE segments (name TEXT PRIMARY KEY, first INTEGER, stop INTEGER, bytes INTEGER) WITHOUT ROWID;
CREATE TABLE periods (block INTEGER PRIMARY KEY, first INTEGER, last INTEGER, oldest_ns INTEGER, newest_ns INTEGER);
CREATE INDEX periods_by_age ON periods (oldest_ns);
"""

_WIDEN_PERIOD = (
    "INSERT INTO periods VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET last = excluded.last, "
    "oldest_ns = min(oldest_ns, excluded.oldest_ns), newest_ns = max(newest_ns, excluded.newest_ns)"
)


class Period(NamedTuple):
    """The first and last record of a block that are not erased, and between which times those were stored."""

    first: int
    last: int
    oldest_ns: int
    newest_ns: int

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> Period | None:
        if not (records := [entry for entry in entries if type(entry) is Record]):
            return None
        times = [record.stored_at_ns for record in records]
        return cls(records[0].log_index, records[-1].log_index, min(times), max(times))

    def followed_by(self, later: Period) -> Period:
        return Period(
            self.first, later.last, min(self.oldest_ns, later.oldest_ns), max(self.newest_ns, later.newest_ns)
        )

    def covers(self, other: Period) -> bool:
        has_entries = self.first <= other.first and other.last <= self.last
        return has_entries and self.oldest_ns <= other.oldest_ns and other.newest_ns <= self.newest_ns


class Catalogue:
    """Any method may raise sqlite3.Error. Writing is part of the index's transaction."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._db = connection
        self._unsaved: dict[int, Period] = {}

    # Segments

    def stops(self) -> dict[int, int]:
        """Return, by each segment's first entry, the size of the log at its end."""
        return dict(self._db.execute("SELECT first, stop FROM segments"))

    def sizes(self) -> dict[str, int]:
        return dict(self._db.execute("SELECT name, bytes FROM segments WHERE typeof(bytes) = 'integer'"))

    def update_segments(self, files: LogFiles) -> None:
        """Open only the segments that are new to it."""
        names, known = files.sealed_names(), {name for (name,) in self._db.execute("SELECT name FROM segments")}
        if names == known:
            return
        stops, rows = self.stops(), []
        for name in names - known:
            segment = files.segment_of(int(name.split(".")[1]))
            with suppress(OSError):  # Its readers will say so.
                stop = stops.get(segment.first) or files.stop_of(segment)
                rows.append((name, segment.first, stop, segment.path.with_name(name).stat().st_size))
        if not self._db.in_transaction:
            self._db.execute("BEGIN")
        self._db.executemany("DELETE FROM segments WHERE name = ?", [(name,) for name in known - names])
        self._db.executemany("INSERT OR REPLACE INTO segments VALUES (?, ?, ?, ?)", rows)

    def forget_segments(self, firsts: Iterable[int]) -> None:
        self._db.executemany("DELETE FROM segments WHERE first = ?", [(first,) for first in firsts])

    # Times

    def stored_before(self, time_ns: int, blocks: list[ranges.Range]) -> list[ranges.Range]:
        """Go through the old blocks or through these, whichever are fewer."""
        self.save_periods()
        query = "SELECT CAST(first AS INTEGER), CAST(last AS INTEGER) FROM periods {} WHERE oldest_ns <= ?"
        most = ranges.count(blocks)
        rows = self._db.execute(f"{query.format('')} LIMIT ?", (time_ns, most + 1)).fetchall()
        if len(rows) > most:
            by_block = f"{query.format('NOT INDEXED')} AND block BETWEEN ? AND ?"
            rows = [row for each in blocks for row in self._db.execute(by_block, (time_ns, *each))]
        return ranges.merge((first or 0, last or 0) for first, last in rows)

    def periods(self, first_block: int, last_block: int) -> dict[int, Period]:
        rows = self._db.execute("SELECT * FROM periods WHERE block BETWEEN ? AND ?", (first_block, last_block))
        return {row[0]: Period(*row[1:]) for row in rows if all(type(value) is int for value in row)}

    def add_period(self, block: int, period: Period | None) -> None:
        if period:
            earlier = self._unsaved.get(block)
            self._unsaved[block] = earlier.followed_by(period) if earlier else period

    def replace_period(self, block: int, period: Period | None) -> None:
        self._db.execute("DELETE FROM periods WHERE block = ?", (block,))
        self._unsaved.pop(block, None)
        self.add_period(block, period)

    def save_periods(self) -> None:
        if self._unsaved:
            self._db.executemany(_WIDEN_PERIOD, [(block, *period) for block, period in self._unsaved.items()])
            self._unsaved.clear()
