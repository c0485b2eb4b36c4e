"""The part of the index by which a time window leaves blocks unread. A block with no sound row is read."""

import sqlite3
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from zlib import crc32

from nats_sinks.records.record import Entry, Notice, Record
from nats_sinks.store.storage import END, Wanted

_CLOCKS = ("created", "jetstream", "stored")
_COLUMNS = [f"{clock}_{end} INTEGER" for clock in _CLOCKS for end in ("from", "to")]
_BLOCKS_IN_A_HINT = 16

SCHEMA = f"CREATE TABLE times (block INTEGER PRIMARY KEY, {', '.join(_COLUMNS)}, checksum INTEGER);"


class Times(NamedTuple):
    """The earliest and latest time of some messages, by each clock."""

    created_from: int
    created_to: int
    jetstream_from: int
    jetstream_to: int
    stored_from: int
    stored_to: int

    @classmethod
    def of_columns(cls, created: Sequence[int | None], jetstream: Sequence[int], stored: Sequence[int]) -> Times:
        """A message with no time of its own has JetStream's."""
        claimed = [at if own is None else own for own, at in zip(created, jetstream, strict=True)]
        return cls(*(max(-END, min(end(times), END)) for times in (claimed, jetstream, stored) for end in (min, max)))

    @classmethod
    def of(cls, entries: Iterable[Entry]) -> Times | None:
        if not (messages := [entry for entry in entries if not isinstance(entry, Notice)]):
            return None
        return cls.of_columns(
            [each.created_at_ns if type(each) is Record else None for each in messages],
            [each.jetstream_at_ns for each in messages],
            [each.stored_at_ns if type(each) is Record else each.jetstream_at_ns for each in messages],
        )

    def joined(self, other: Times | None) -> Times:
        if other is None:
            return self
        return Times(*(end(ours, theirs) for end, ours, theirs in zip((min, max) * 3, self, other, strict=True)))

    def covers(self, other: Times) -> bool:
        return self.joined(other) == self


_ANY_TIME = Times(*(-END, END) * len(_CLOCKS))


def _checksum(values: tuple[object, ...]) -> int:
    return crc32(repr(values).encode())


def _is_sound(row: tuple[object, ...]) -> bool:
    return _checksum(row[:-1]) == row[-1]


class BlockTimes:
    """Any method may raise sqlite3.Error. Writing is part of the index's transaction."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._db = connection
        self._unsaved: dict[int, Times] = {}

    def outside(self, wanted: Wanted, blocks: range) -> set[int]:
        """Return those of the blocks that have no message in the window."""
        self.save()
        clock = _checked(wanted.clock)
        query = f"SELECT * FROM times WHERE block >= ? AND block < ? AND ({clock}_to < ? OR {clock}_from > ?)"
        rows = self._db.execute(query, (blocks.start, blocks.stop, wanted.since_ns, wanted.until_ns))
        return {row[0] for row in rows if _is_sound(row)}

    def within(self, wanted: Wanted) -> list[tuple[int, int]]:
        """Return the earliest and latest time of the blocks that may have a message in the window, some at a time."""
        clock = _checked(wanted.clock)
        query = (
            f"SELECT CAST(min({clock}_from) AS INTEGER), CAST(max({clock}_to) AS INTEGER) FROM times "
            f"WHERE {clock}_to >= ? AND {clock}_from <= ? GROUP BY block / {_BLOCKS_IN_A_HINT}"
        )
        return self._db.execute(query, (wanted.since_ns, wanted.until_ns)).fetchall()

    def of(self, first_block: int, last_block: int) -> dict[int, Times]:
        rows = self._db.execute("SELECT * FROM times WHERE block BETWEEN ? AND ?", (first_block, last_block))
        return {row[0]: Times(*row[1:-1]) for row in rows if _is_sound(row)}

    def go_on_with(self, block: int) -> None:
        """Call it for a block that has records already. If its row is lost, later ones must not stand for all."""
        if not self.of(block, block):
            self.add(block, _ANY_TIME)

    def add(self, block: int, times: Times | None) -> None:
        if times:
            self._unsaved[block] = times.joined(self._unsaved.get(block))

    def replace(self, block: int, times: Times | None) -> None:
        self._db.execute("DELETE FROM times WHERE block = ?", (block,))
        self._unsaved.pop(block, None)
        self.add(block, times)

    def save(self) -> None:
        if self._unsaved:
            saved = self.of(min(self._unsaved), max(self._unsaved))
            rows = [(block, *times.joined(saved.get(block))) for block, times in self._unsaved.items()]
            insert = "INSERT OR REPLACE INTO times VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
            self._db.executemany(insert, [(*row, _checksum(row)) for row in rows])
            self._unsaved.clear()


def _checked(clock: str) -> str:
    assert clock in _CLOCKS
    return clock
