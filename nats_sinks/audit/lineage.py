"""Finds the records that carry an id, and shows them without their content."""

import heapq
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.selection import (
    DAMAGED_CONTENT,
    Selection,
    created_at_ns,
    damaged_record,
    is_superseded,
    require_logs,
)
from nats_sinks.common.strictjson import decode
from nats_sinks.records.record import Record, Ref
from nats_sinks.store.contract import Store

MAX_LIMIT = 1000


def order_of(found: tuple[Ref, Record]) -> tuple[int, str, int]:
    return found[1].stored_at_ns, found[0].log, found[0].index


def matching(
    store: Store, field: str, values: Sequence[str], selection: Selection, after: Ref | None = None
) -> Iterator[tuple[Ref, Record]]:
    """The records that have any of the values, oldest first."""
    for ref, record in heapq.merge(*(store.find(field, value, after) for value in values), key=order_of):
        if selection.takes(record) and not is_superseded(store, ref, record):
            yield ref, record


def redacted(ref: Ref, record: Record) -> dict[str, Any]:
    """No body, header or metadata value: only the names of the metadata's keys."""
    try:
        keys = sorted(decode(record.mission_metadata) or ())
    except DAMAGED_CONTENT:
        raise damaged_record(record) from None
    return {
        "record": str(ref),
        "status": record.status,
        "reason": record.reason,
        "detail": record.detail,
        "stream_name": record.stream,
        "stream_sequence": record.stream_sequence,
        "subject": record.subject,
        "message_id": record.message_id,
        "priority": record.priority,
        "classification": record.classification,
        "labels": record.labels_list,
        "flags": record.flags,
        "message_created_at_epoch_ns": created_at_ns(record),
        "message_created_at_source": "jetstream" if record.created_at_ns is None else "publisher",
        "jetstream_timestamp_epoch_ns": record.jetstream_at_ns,
        "received_at_epoch_ns": record.received_at_ns,
        "stored_at_epoch_ns": record.stored_at_ns,
        "mission_metadata_keys": keys,
        "encrypted": record.payload_format == "encrypted",
        "signature_key_id": record.signature and record.signature.key_id,
        "original": record.original and str(record.original),
        "replay_of": record.replay_of and str(record.replay_of),
    }


def query_lineage(
    store: Store,
    field: str,
    value: str,
    *,
    limit: int = 50,
    selection: Selection = Selection(),  # noqa: B008
    after: Ref | None = None,
    include_payload: bool = False,
    keys: ReaderKeys | None = None,
) -> dict[str, Any]:
    """One page, oldest first. Pass its `next` as `after` for the following one."""
    require_logs(store)
    found = matching(store, field, keys.spellings(value) if keys else [value], selection, after)
    records = [
        redacted(ref, record)
        | ({"payload_json": (keys.readable(record) if keys else record).payload.copy()} if include_payload else {})
        for ref, record in islice(found, limit)
    ]
    has_more = next(found, None) is not None
    return {
        "field": field,
        "limit": limit,
        "record_count": len(records),
        "payload_included": include_payload,
        "has_more": has_more,
        "next": records[-1]["record"] if has_more else None,
        "records": records,
    }
