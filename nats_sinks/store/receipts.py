"""Erasure receipts: the signed entries that make a tombstone legitimate."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import msgspec

from nats_sinks.common.strictjson import encode
from nats_sinks.records.record import Entry, Notice, Ref, Tombstone

KIND = "erasure"

# Tombstones are checked in bulk, so that a receipt is read once however its records are spread.
_MAX_PENDING = 50_000


class Item(NamedTuple):
    """One record, as its receipt lists it."""

    log_index: int
    leaf_hash: bytes
    stream: str
    stream_sequence: int
    jetstream_at_ns: int
    replayed: bool

    @classmethod
    def of(cls, tombstone: Tombstone) -> "Item":
        return cls(
            tombstone.log_index,
            tombstone.leaf_hash,
            tombstone.stream,
            tombstone.stream_sequence,
            tombstone.jetstream_at_ns,
            tombstone.replayed,
        )

    def tombstone(self, receipt: Ref) -> Tombstone:
        return Tombstone(status="erased", receipt=receipt, **self._asdict())


def receipt_for(log: str, items: list[Item], **grounds: Any) -> Notice:
    return Notice.of(KIND, version=2, log=log, **grounds, count=len(items), records=items)


def items_of(entry: Entry | None, log: str) -> list[Item]:
    """Return what a receipt allows in that log. Any other entry allows nothing."""
    if not (isinstance(entry, Notice) and entry.kind == KIND and entry.data.get("log") == log):
        return []
    try:
        return msgspec.convert(entry.data.get("records"), list[Item])
    except msgspec.ValidationError:
        return []


class TombstoneCheck:
    """Finds the tombstones that no receipt covers."""

    def __init__(self, read_receipt: Callable[[Ref], Entry | None]) -> None:
        """`read_receipt` gives None for an entry that is not verified."""
        self._read_receipt = read_receipt
        self._pending: defaultdict[tuple[Ref, str], list[Item]] = defaultdict(list)
        self._pending_count = 0
        self._uncovered: list[Ref] = []
        self.covered: Counter[Ref] = Counter()
        """How many tombstones each receipt was found to cover."""

    def add(self, log: str, tombstones: Iterable[tuple[Tombstone, bytes]]) -> None:
        for tombstone, line in tombstones:
            if encode(tombstone) == line:
                self._pending[tombstone.receipt, log].append(Item.of(tombstone))
                self._pending_count += 1
            else:  # The line is not hashed, so nothing may be added to it.
                self._uncovered.append(Ref(log, tombstone.log_index))
        if self._pending_count > _MAX_PENDING:
            self._check_pending()

    def uncovered(self) -> list[Ref]:
        """Return the faults among all that was added since the last call."""
        self._check_pending()
        found, self._uncovered = self._uncovered, []
        return sorted(found, key=lambda ref: (ref.log, ref.index))

    def _check_pending(self) -> None:
        for (receipt, log), items in self._pending.items():
            lacking = set(items).difference(items_of(self._read_receipt(receipt), log))
            self._uncovered += (Ref(log, item.log_index) for item in lacking)
            self.covered[receipt] += len(items) - len(lacking)
        self._pending.clear()
        self._pending_count = 0
