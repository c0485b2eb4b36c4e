"""Erasure receipts: the signed entries that make a tombstone legitimate."""

from collections.abc import Sequence
from typing import Any

from nats_sinks.common.strictjson import encode
from nats_sinks.ledger.note import base64_text
from nats_sinks.records.record import Entry, Notice, Tombstone

KIND = "erasure"

Covered = frozenset[tuple[Any, ...]]


def _item(tombstone: Tombstone) -> tuple[Any, ...]:
    return (
        tombstone.log_index,
        base64_text(tombstone.leaf_hash),
        tombstone.stream,
        tombstone.stream_sequence,
        tombstone.jetstream_at_ns,
        tombstone.replayed,
    )


def receipt_for(log: str, tombstones: Sequence[Tombstone], rules: list[str]) -> Notice:
    return Notice.of(KIND, log=log, rules=rules, count=len(tombstones), records=list(map(_item, tombstones)))


def covered_by(entry: Entry | None) -> Covered:
    """What a receipt allows. Anything else allows nothing."""
    if not (isinstance(entry, Notice) and entry.kind == KIND):
        return frozenset()
    try:
        return frozenset((entry.data["log"], *item) for item in entry.data["records"])
    except (KeyError, TypeError):
        return frozenset()


def is_covered(covered: Covered, log: str, tombstone: Tombstone, line: bytes) -> bool:
    """The line is not hashed, so it must be just what we write: nothing can be added to it."""
    return (log, *_item(tombstone)) in covered and encode(tombstone) == line
