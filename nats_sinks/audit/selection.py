"""Which records a command is about, and reading them with one effective status each."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import Literal

from nats_sinks.common import subjects
from nats_sinks.errors import CustodyError, IntegrityError
from nats_sinks.records.record import ANY_REPLAY, Record, Ref, Tombstone, decode_entry
from nats_sinks.store.contract import Store

Clock = Literal["created", "jetstream", "stored"]


def created_at_ns(record: Record) -> int:
    """The publisher's time, or else JetStream's."""
    return record.jetstream_at_ns if record.created_at_ns is None else record.created_at_ns


@dataclass(frozen=True)
class Selection:
    statuses: tuple[str, ...] = ()
    subject: str | None = None
    since_ns: int | None = None
    until_ns: int | None = None
    """Exclusive."""
    clock: Clock = "created"

    def takes(self, entry: Record | Tombstone) -> bool:
        if self.statuses and entry.status not in self.statuses:
            return False
        if self.subject and not (isinstance(entry, Record) and subjects.matches(self.subject, entry.subject)):
            return False
        if self.since_ns is None and self.until_ns is None:
            return True
        at = entry.jetstream_at_ns
        if isinstance(entry, Record) and self.clock != "jetstream":
            at = entry.stored_at_ns if self.clock == "stored" else created_at_ns(entry)
        return (self.since_ns is None or self.since_ns <= at) and (self.until_ns is None or at < self.until_ns)


def require_logs(store: Store) -> list[str]:
    """An empty answer from the wrong place would look like a true one."""
    if logs := store.logs():
        return logs
    raise CustodyError(f"{store.describe()} holds no log. Check the config's `sink`, or run the daemon first.")


DAMAGED_CONTENT = (ValueError, TypeError, AttributeError, LookupError, RecursionError)
"""What reading a record's body or metadata raises if its line was edited, and still decodes."""


def damaged_record(record: Record | Tombstone) -> IntegrityError:
    return IntegrityError(f"Entry {record.log_index} is damaged. `nats-sink verify CONFIG` says where it is.")


def is_superseded(store: Store, ref: Ref, record: Record) -> bool:
    return record.status == "quarantined" and any(store.find("replay_of", str(ref)))


Row = tuple[str, bytes, Record | Tombstone]


def scan(
    store: Store,
    selection: Selection,
    progress: Callable[[int], None] = lambda count: None,
    *,
    interleaved: bool = False,
) -> Iterator[Row]:
    """The log, line and entry of each message, as of the moment of the call.

    In log order, or with several workers' logs `interleaved` by time. A damaged or missing line is passed over,
    and raises IntegrityError at the end.
    """
    sizes = {log: head.size for log in require_logs(store) if (head := store.head(log))}
    replays = store.find("replay_of", ANY_REPLAY)
    superseded = {record.replay_of for ref, record in replays if ref.index < sizes.get(ref.log, 0)}
    counts = Counter[str]()

    def batches(log: str) -> Iterator[tuple[int, list[Row]]]:
        stored_at_ns = 0
        for lines in (part for batch in store.batches(log) if batch.commit is not None for _, part in batch.parts()):
            entries = list(map(decode_entry, lines))
            counts.update(lines=len(lines), damaged=sum([entry is None for entry in entries]))
            progress(len(lines))
            # An erased replay and its erased source are one message.
            rows: list[Row] = [
                (log, line, entry)
                for line, entry in zip(lines, entries, strict=True)
                if type(entry) is Record or (type(entry) is Tombstone and not entry.replayed)
            ]
            if selection != Selection():
                rows = [row for row in rows if selection.takes(row[2])]
            if superseded:
                rows = [row for row in rows if Ref(log, row[2].log_index) not in superseded]
            last = entries[-1] if entries else None
            yield (stored_at_ns := getattr(last, "stored_at_ns", stored_at_ns)), rows
            if last and last.log_index >= sizes[log] - 1:
                return

    def all_rows() -> Iterator[Row]:
        logs = list(map(batches, sizes))
        for _, rows in heapq.merge(*logs, key=itemgetter(0)) if interleaved else chain(*logs):
            yield from rows
        advice = "`nats-sink verify CONFIG` says where"
        if counts["damaged"]:
            raise IntegrityError(f"{counts['damaged']} damaged lines were left out. {advice}.")
        if counts["lines"] != (signed := sum(sizes.values())):
            raise IntegrityError(f"Found {counts['lines']} entries where {signed} were signed. {advice}.")

    return all_rows()
