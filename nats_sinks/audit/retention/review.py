"""Checks past erasures against the log: whether each respected the holds, and whether its records are gone."""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from nats_sinks.audit.retention.book import Book, Receipt
from nats_sinks.audit.retention.holds import Hold
from nats_sinks.ledger.tree import leaf_hashes
from nats_sinks.records.record import Notice, Record, Ref
from nats_sinks.store.reader import Reader
from nats_sinks.store.receipts import Item, items_of


class Leftover(NamedTuple):
    """A record that a receipt names, and that is in the store."""

    log: str
    record: Record
    item: Item
    receipt: Ref
    was_put_back: bool
    """Otherwise its erasure is under way, or was interrupted."""


def holds_left_out(book: Book) -> Iterator[tuple[Ref, list[str]]]:
    """Yield each receipt that does not name every hold that was in force, with those that it lacks."""
    holds = book.holds
    for ref, receipt in book.receipts.items():
        if receipt.seen is not None:
            unnamed = (hold for hold in holds if hold.id not in receipt.holds)
            if lacking := [hold.id for hold in unnamed if _was_in_force(hold, ref, receipt, receipt.seen)]:
                yield ref, lacking


def _was_in_force(hold: Hold, ref: Ref, receipt: Receipt, seen: dict[str, int]) -> bool:
    # Both are entered under one lock, so whichever came second has seen the other.
    came_later = hold.data.get("seen", {}).get(ref.log, 0) > ref.index
    released = hold.release_ref is not None and hold.release_ref.index < seen.get(hold.release_ref.log, 0)
    expired = hold.expires_at_ns is not None and hold.expires_at_ns <= receipt.stored_at_ns
    return not (came_later or released or expired)


def leftovers(reader: Reader, book: Book, covered: Counter[Ref]) -> Iterator[Leftover]:
    """Read again the records of each receipt that `covered` has too few tombstones for, and yield those still there."""
    for ref, receipt in book.receipts.items():
        if covered[ref] >= receipt.size or not isinstance(notice := reader.receipt(ref), Notice):
            continue
        log, is_closed = notice.data["log"], receipt.seen is None or str(ref) in book.ended
        items = {item.log_index: item for item in items_of(notice, log)}
        for lines in reader.scan(log, min(items), max(items) + 1) if items and log in reader.heads else ():
            for line, entry in reader.decode(log, lines):
                item = items.get(entry.log_index)
                if item and type(entry) is Record and f"{ref} {entry.log_index}" not in book.spared:
                    item = item._replace(leaf_hash=item.leaf_hash or leaf_hashes([line])[0])
                    yield Leftover(log, entry, item, ref, was_put_back=is_closed)
