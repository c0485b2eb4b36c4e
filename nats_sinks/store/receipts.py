"""Erasure receipts: the signed entries that make a tombstone legitimate."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec.structs import replace

from nats_sinks.common import ranges
from nats_sinks.common.strictjson import encode
from nats_sinks.records.record import Entry, Notice, RangeTombstone, Ref, Tombstone

KIND = "erasure"
MAX_RANGE_RECORDS = 2**17

_MINUTE_NS = 60 * 10**9
# Tombstones are checked in bulk, so that a receipt is read once however its records are spread.
_MAX_PENDING = 50_000

_Steps = list[Annotated[int, msgspec.Meta(ge=0)]]


class Item(NamedTuple):
    """One record, as its receipt lists it."""

    log_index: int
    leaf_hash: bytes
    stream: str
    stream_sequence: int
    jetstream_at_ns: int
    replayed: bool
    earliest_ns: int | None = None
    """Only for one of a `Group`. Its receipt has no leaf hash."""

    @classmethod
    def of(cls, tombstone: Tombstone) -> Item:
        delivery = tombstone.stream, tombstone.stream_sequence, tombstone.jetstream_at_ns, tombstone.replayed
        if isinstance(tombstone, RangeTombstone):
            return cls(tombstone.log_index, b"", *delivery, tombstone.earliest_ns)
        return cls(tombstone.log_index, tombstone.leaf_hash, *delivery)

    def tombstone(self, receipt: Ref) -> Tombstone:
        delivery = self.stream, self.stream_sequence, self.jetstream_at_ns, self.replayed
        if self.earliest_ns is None:
            return Tombstone(self.log_index, "erased", *delivery, self.leaf_hash, receipt)
        return RangeTombstone(self.log_index, "erased", *delivery, self.leaf_hash, receipt, self.earliest_ns)


class Group(msgspec.Struct, forbid_unknown_fields=True):
    """Messages of one stream, in its order, that were published within one minute."""

    stream: str
    earliest_ns: int
    latest_ns: int
    indexes: _Steps
    sequences: _Steps

    @classmethod
    def of(cls, items: Sequence[Item], earliest_ns: int) -> Group:
        indexes = ranges.to_steps(item.log_index for item in items)
        sequences = ranges.to_steps(item.stream_sequence for item in items)
        return cls(items[0].stream, earliest_ns, items[-1].jetstream_at_ns, indexes, sequences)

    @property
    def count(self) -> int:
        return max(sum(self.indexes[1::2]), sum(self.sequences[1::2]))

    def items(self) -> Iterator[Item]:
        """Raises ValueError if the group is malformed."""
        for index, sequence in zip(ranges.from_steps(self.indexes), ranges.from_steps(self.sequences), strict=True):
            yield Item(index, b"", self.stream, sequence, self.latest_ns, False, self.earliest_ns)


def grouped(items: Iterable[Item], generation_starts: Sequence[int]) -> list[Group]:
    """Describe messages, given in log order, without the time of each. No group crosses one of those indexes."""
    lists: list[list[Item]] = []
    growing: dict[tuple[str, int, int], list[Item]] = {}
    for item in items:
        key = item.stream, item.jetstream_at_ns // _MINUTE_NS, bisect_right(generation_starts, item.log_index)
        last = growing[key][-1] if key in growing else None
        if not (last and last.stream_sequence < item.stream_sequence and last.jetstream_at_ns <= item.jetstream_at_ns):
            lists.append([])
            growing[key] = lists[-1]
        growing[key].append(item)
    return [Group.of(each, each[0].jetstream_at_ns) for each in lists]


def receipt_for(log: str, items: list[Item], **grounds: Any) -> Notice:
    return Notice.of(KIND, version=2, log=log, **grounds, count=len(items), records=[item[:-1] for item in items])


def range_receipt_for(log: str, groups: list[Group], **grounds: Any) -> Notice:
    return Notice.of(KIND, version=3, log=log, **grounds, count=sum(group.count for group in groups), groups=groups)


def without_records(notice: Notice) -> Notice:
    """Return a receipt less its long list, and any other notice as it is."""
    if notice.kind != KIND:
        return notice
    return replace(
        notice, data={name: value for name, value in notice.data.items() if name not in ("records", "groups")}
    )


def items_of(entry: Entry | None, log: str) -> list[Item]:
    """Return what a receipt allows in that log. Any other entry allows nothing."""
    if not (isinstance(entry, Notice) and entry.kind == KIND and entry.data.get("log") == log):
        return []
    try:
        if entry.data.get("version") != 3:
            return msgspec.convert(entry.data.get("records"), list[Item])
        return items_in(msgspec.convert(entry.data.get("groups"), list[Group]))
    except ValueError:
        return []


def items_in(groups: list[Group]) -> list[Item]:
    """Raises ValueError if they are malformed."""
    if sum(group.count for group in groups) > MAX_RANGE_RECORDS:
        raise ValueError("they name too many records")
    return [item for group in groups for item in group.items()]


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
