"""A run of range tombstones as one line of subtree hashes, and that line as tombstones again.

A subtree begins with each batch, so every checkpoint that was ever given out can still be compared with the log.
"""

from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

import msgspec

from nats_sinks.common.strictjson import NOT_JSON, encode
from nats_sinks.ledger.tree import node_hash
from nats_sinks.records.record import RangeTombstone, Ref
from nats_sinks.store.receipts import Group, Item, items_in
from nats_sinks.store.storage import END

PREFIX = b'{"schema":"nats_sinks.erased_run.'

_MAX_SUBTREE = 256  # A lookup checks subtrees of up to this size.
_MAX_NAME_BYTES = 600  # Each tombstone repeats them. A stream's name has up to 255 bytes, which JSON can double.


class _Part(msgspec.Struct):
    receipt: Ref
    group: Group


class _Run(msgspec.Struct, tag_field="schema", tag="nats_sinks.erased_run.v1"):
    log_index: int
    """Of its last entry, so that a search for any of them ends at this line."""
    parts: list[_Part]
    sizes: list[int]
    hashes: list[bytes]
    """With `sizes`: its subtrees, in order."""


_decode = msgspec.json.Decoder(_Run).decode


def unpack(line: bytes, start: int = 0, stop: int = END) -> list[bytes]:
    """Return the tombstones from `start` up to `stop`. A damaged line comes back as it is, and no check passes it."""
    try:
        first, lines = _unpack_all(line)
    except NOT_JSON:
        return [line]
    return lines[max(0, start - first) : max(0, stop - first)]


@lru_cache(1)
def _unpack_all(line: bytes) -> tuple[int, list[bytes]]:
    run = _decode(line)
    if any(len(encode([part.receipt.log, part.group.stream])) > _MAX_NAME_BYTES for part in run.parts):
        raise ValueError("a name is too long")
    items = items_in([part.group for part in run.parts])
    receipts = (part.receipt for part in run.parts for _ in range(part.group.count))
    listed = sorted(zip(items, receipts, strict=True), key=lambda pair: pair[0].log_index)
    first = run.log_index + 1 - len(listed)
    is_whole = [item.log_index for item, _ in listed] == list(range(first, run.log_index + 1))
    if not (is_whole and encode(run) == line and sum(run.sizes) == len(listed) and min(run.sizes, default=0) > 0):
        raise ValueError("it is not as we write it")
    roots = dict(zip(accumulate(run.sizes[:-1], initial=first), run.hashes, strict=True))
    lines = []
    for item, receipt in listed:
        tombstone = item.tombstone(receipt)
        assert isinstance(tombstone, RangeTombstone)
        tombstone.subtree_hash = roots.get(item.log_index, b"")
        lines.append(encode(tombstone))
    return first, lines


@dataclass
class _Subtree:
    first: int
    size: int
    root: bytes


def _subtrees(tombstones: list[RangeTombstone], batch_starts: set[int]) -> list[_Subtree]:
    subtrees: list[_Subtree] = []
    settled = 0  # So many may not be joined to later ones.
    for tombstone in tombstones:
        if tombstone.log_index in batch_starts:
            settled = len(subtrees)
        if tombstone.leaf_hash:
            subtrees.append(_Subtree(tombstone.log_index, 1, tombstone.leaf_hash))
            while len(subtrees) >= settled + 2 and _are_siblings(*subtrees[-2:]):
                right, left = subtrees.pop(), subtrees[-1]
                left.size, left.root = 2 * left.size, node_hash(left.root, right.root)
            continue
        # This one shrank in another store. Its commits are gone, so its subtrees must stay as they are.
        if tombstone.subtree_hash or not subtrees:
            subtrees.append(_Subtree(tombstone.log_index, 1, tombstone.subtree_hash))
        else:
            subtrees[-1].size += 1
        settled = len(subtrees)
    return subtrees


def _are_siblings(left: _Subtree, right: _Subtree) -> bool:
    return left.size == right.size < _MAX_SUBTREE and left.first % (2 * left.size) == 0


def pack(tombstones: list[RangeTombstone], batch_starts: set[int]) -> bytes:
    """Return the line for consecutive tombstones."""
    by_group: dict[tuple[Ref, int, int, str], list[list[Item]]] = {}
    for each in tombstones:
        lists = by_group.setdefault((each.receipt, each.earliest_ns, each.jetstream_at_ns, each.stream), [])
        if not lists or each.stream_sequence <= lists[-1][-1].stream_sequence:  # Two groups can have the same times.
            lists.append([])
        lists[-1].append(Item.of(each))
    parts = [
        _Part(receipt, Group.of(items, earliest_ns))
        for (receipt, earliest_ns, _, _), lists in by_group.items()
        for items in lists
    ]
    subtrees = _subtrees(tombstones, batch_starts)
    sizes, hashes = [each.size for each in subtrees], [each.root for each in subtrees]
    return encode(_Run(tombstones[-1].log_index, parts, sizes, hashes))
