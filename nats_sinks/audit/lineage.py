"""Lists the records of a selection, without their content."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

from nats_sinks.audit.erased import any_erased_within
from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.ordering import Order, Position, ordered_page
from nats_sinks.audit.search import DAMAGED_CONTENT, After, Search, damaged_record, records_of
from nats_sinks.audit.selection import Selection, checked_field, created_at_ns
from nats_sinks.common.strictjson import decode
from nats_sinks.errors import ConfigError
from nats_sinks.records.record import Record, Ref
from nats_sinks.store.reader import Reader
from nats_sinks.store.store import Store
from nats_sinks.store.union import UnionReader

MAX_LIMIT = 1000


def parse_after(text: str) -> After | Position:
    """Read a record's name, or the `next` of a page. Raises ValueError."""
    if "@" in text:
        return Position.parse(text)
    if "=" not in text:
        return Ref.parse(text)
    places = [part.partition("=") for part in text.strip().split(",")]
    if len({name for name, _, _ in places}) < len(places):
        raise ValueError("names a store twice")
    return {name: Ref.parse(ref) for name, _, ref in places}


def require_known_stores(store: Store, after: After | Position) -> None:
    if isinstance(after, Mapping) and (unknown := after.keys() - store.config.whole.store_names):
        raise ConfigError(f"--after names {min(unknown)}, which is no store of the config. Start from the first page.")


def _next(reader: Reader, after: After, records: list[dict[str, Any]]) -> str:
    if not isinstance(reader, UnionReader) or isinstance(after, Ref):
        return str(records[-1]["record"])
    places = {**(after or {}), **{record["store"]: record["record"] for record in records}}
    return ",".join(f"{name}={ref}" for name, ref in places.items())


def store_of(reader: Reader, log: str) -> dict[str, str]:
    """Return the key that names a log's store, if the config has several."""
    return {"store": reader.store_names[log]} if log in reader.store_names else {}


def redacted(reader: Reader, ref: Ref, record: Record) -> dict[str, Any]:
    """Describe a record with no body, header or metadata value: only the names of the metadata's keys."""
    try:
        keys = sorted(decode(record.mission_metadata) or ())
    except DAMAGED_CONTENT:
        raise damaged_record(record) from None
    return {
        "record": str(ref),
        **store_of(reader, ref.log),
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


def _describe(search: Search, found: Iterable[tuple[Ref, Record]], include_payload: bool) -> list[dict[str, Any]]:
    records = []
    for ref, record in found:
        records.append(redacted(search.reader, ref, record))
        if include_payload:
            records[-1]["payload_json"] = search.keys.readable(record).payload.copy()
    return records


def page_of(
    search: Search,
    selection: Selection,
    *,
    limit: int = 50,
    after: After | Position = None,
    order: Order | None = None,
    include_payload: bool = False,
    use_index: bool = True,
) -> dict[str, Any]:
    """Return one page, by the selection's clock or else in the order of storing. Pass its `next` as `after`."""
    if order:
        ordered, end = ordered_page(search, selection, order, after, limit, use_index=use_index)
        records, following = _describe(search, ordered, include_payload), str(end) if end else None
    elif isinstance(after, Position):
        raise ConfigError(f"--after is from a query with --order {after.order}. Add that, or start anew.")
    else:
        found = records_of(search.select(selection, after, use_index=use_index))
        records = _describe(search, islice(found, limit), include_payload)
        following = _next(search.reader, after, records) if next(found, None) else None
    page = {
        "field": next(iter(selection.where), None),
        "limit": limit,
        "record_count": len(records),
        "payload_included": include_payload,
        "has_more": following is not None,
        "next": following,
        "records": records,
    }
    if not (records or after) and any_erased_within(search.reader, selection):
        page["erased_in_window"] = True
    return page


def query_lineage(
    store: Store,
    field: str,
    value: str,
    *,
    limit: int = 50,
    after: Ref | str | None = None,
    include_payload: bool = False,
) -> dict[str, Any]:
    """Return one page of the records that have this value in a lineage field, or at a path such as `metadata.a.b`."""
    keys = ReaderKeys(store.config)
    try:
        selection = Selection({checked_field(field, lambda: keys.rules.fields): (value,)})
        cursor = parse_after(after) if isinstance(after, str) else after
    except ValueError as error:
        raise ConfigError(f"The field or the cursor {error}.") from None
    require_known_stores(store, cursor)
    with store.reader() as reader:
        search = Search(reader, keys)
        page = page_of(search, selection, limit=limit, after=cursor, include_payload=include_payload)
    search.require_complete()
    return page
