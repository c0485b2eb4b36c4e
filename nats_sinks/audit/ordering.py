"""Pages of records in the order of a clock. Equal times go by the record's name, so every record has one place."""

import heapq
import re
from typing import Literal, NamedTuple

from msgspec.structs import replace

from nats_sinks.audit.search import Search, records_of
from nats_sinks.audit.selection import Selection
from nats_sinks.errors import ConfigError
from nats_sinks.records.record import Record, Ref, decode_entry

Order = Literal["oldest", "newest"]

_POSITION = re.compile(r"(oldest|newest)\.(created|jetstream|stored)\.(-?[0-9]{1,19})@(.+)")


class Position(NamedTuple):
    """Where a page ended. It has the record's time, so it holds also once that record is erased."""

    order: str
    clock: str
    at_ns: int
    ref: Ref

    def __str__(self) -> str:
        return f"{self.order}.{self.clock}.{self.at_ns}@{self.ref}"

    @classmethod
    def parse(cls, text: str) -> "Position":
        if not (parts := _POSITION.fullmatch(text.strip())):
            raise ValueError("must be the `next` of a page")
        return cls(parts[1], parts[2], int(parts[3]), Ref.parse(parts[4]))


def _checked_position(search: Search, selection: Selection, order: Order, after: object) -> Position:
    """A record's name stands for its position, as long as the record is there."""
    ref = after.ref if isinstance(after, Position) else after
    if isinstance(ref, Ref) and not ref.index < search.reader.sizes.get(ref.log, 0):
        raise ConfigError(f"--after {after} is no record of this store. Start from the first page.")
    if isinstance(after, Ref) and isinstance(record := decode_entry(search.reader.line(after)), Record):
        return Position(order, selection.clock, selection.time_of(record), after)
    if not (isinstance(after, Position) and (after.order, after.clock) == (order, selection.clock)):
        raise ConfigError("--after has no place under this --order and --time. Start from the first page.")
    return after


def _from(selection: Selection, start: Position) -> Selection:
    """Narrow the window, so that a store can leave the earlier pages unread."""
    if start.order == "oldest":
        since_ns = start.at_ns if selection.since_ns is None else max(start.at_ns, selection.since_ns)
        return replace(selection, since_ns=since_ns)
    until_ns = start.at_ns + 1 if selection.until_ns is None else min(start.at_ns + 1, selection.until_ns)
    return replace(selection, until_ns=until_ns)


def ordered_page(
    search: Search, selection: Selection, order: Order, after: object, limit: int, *, use_index: bool
) -> tuple[list[tuple[Ref, Record]], Position | None]:
    """Return a page, and its end if more follow. It reads every match, and keeps only a page of their names."""
    start = _checked_position(search, selection, order, after) if after else None
    found = records_of(search.select(_from(selection, start) if start else selection, use_index=use_index))
    keys = ((selection.time_of(record), ref.log, ref.index) for ref, record in found)
    if start:
        last = start.at_ns, start.ref.log, start.ref.index
        keys = (key for key in keys if (key > last if order == "oldest" else key < last))
    first = heapq.nsmallest(limit + 1, keys) if order == "oldest" else heapq.nlargest(limit + 1, keys)
    page = [Position(order, selection.clock, at_ns, Ref(log, index)) for at_ns, log, index in first[:limit]]
    entries = ((each.ref, decode_entry(search.reader.line(each.ref))) for each in page)
    return [(ref, entry) for ref, entry in entries if isinstance(entry, Record)], page[-1] if first[limit:] else None
