"""Pages of records in the order of a clock. Equal times go by the record's name, so every record has one place."""

import heapq
import re
from bisect import bisect_left
from collections.abc import Iterator
from itertools import pairwise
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
    def parse(cls, text: str) -> Position:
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


def _cuts(times: list[tuple[int, int]], start: int | None) -> list[int]:
    """Choose times at which to cut a window into ever larger ones, given the times of the store's parts."""
    firsts = sorted(first if start is None else max(first, start) for first, _ in times)
    if not firsts:
        return []
    length = min(last for _, last in times) + 1 - firsts[0]
    within_first = [firsts[0] + length // share for share in (256, 64, 16, 4, 1)]
    later = [firsts[4**power] for power in range(32) if 4**power < len(firsts)]
    # Where times are mixed up, a narrow window reads much of the store too, and the next would read it again.
    cuts = {cut for cut in [*within_first, *later] if bisect_left(firsts, cut) <= max(1, len(firsts) // 4)}
    return sorted(cut for cut in cuts if cut > firsts[0])


def _windows(selection: Selection, order: Order, times: list[tuple[int, int]]) -> Iterator[Selection]:
    """Cut the selection's window into parts, in that order."""
    since_ns, until_ns = selection.since_ns, selection.until_ns
    if order == "oldest":
        cuts = _cuts(times, since_ns)
    else:  # Mirrored: the time t becomes -t - 1, and a cut c becomes -c.
        mirrored = [(-last - 1, -first - 1) for first, last in times]
        cuts = [-cut for cut in reversed(_cuts(mirrored, None if until_ns is None else -until_ns))]
    inside = [cut for cut in cuts if (since_ns is None or since_ns < cut) and (until_ns is None or cut < until_ns)]
    bounds = list(pairwise([since_ns, *inside, until_ns]))
    for since_ns, until_ns in bounds if order == "oldest" else reversed(bounds):
        yield replace(selection, since_ns=since_ns, until_ns=until_ns)


def ordered_page(
    search: Search, selection: Selection, order: Order, after: object, limit: int, *, use_index: bool
) -> tuple[list[tuple[Ref, Record]], Position | None]:
    """Return a page, and its end if more follow. It reads ever larger windows of time, until the page is full."""
    start = _checked_position(search, selection, order, after) if after else None
    rest = _from(selection, start) if start else selection
    first: list[tuple[int, str, int]] = []
    for window in _windows(rest, order, search.times(rest) if use_index else []):
        found = records_of(search.select(window, use_index=use_index))
        keys = ((selection.time_of(record), ref.log, ref.index) for ref, record in found)
        if start:
            last = start.at_ns, start.ref.log, start.ref.index
            keys = (key for key in keys if (key > last if order == "oldest" else key < last))
        first += heapq.nsmallest(limit + 1, keys) if order == "oldest" else heapq.nlargest(limit + 1, keys)
        if len(first) > limit:
            break
    page = [Position(order, selection.clock, at_ns, Ref(log, index)) for at_ns, log, index in first[:limit]]
    entries = ((each.ref, decode_entry(search.reader.line(each.ref))) for each in page)
    return [(ref, entry) for ref, entry in entries if isinstance(entry, Record)], page[-1] if first[limit:] else None
