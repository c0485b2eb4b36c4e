"""Entries to rows and back. `verify` derives each row again, so no column can be edited unnoticed."""

from hashlib import sha256
from typing import Any

from nats_sinks.admission.lineage import ID_FIELDS
from nats_sinks.common.strictjson import encode
from nats_sinks.common.text import printable
from nats_sinks.ledger.commit import Commit
from nats_sinks.records.record import NULL, Notice, Record, Tombstone
from nats_sinks_sql.schema import EVENT_WIDTH, TEXT_BYTES, Row

REFUSED = "store_refused"
"""The reason on a record whose row the database refused. Its optional columns are NULL."""

_ID_FIELDS = frozenset(ID_FIELDS)
_PAYLOAD_KEY = b',"payload":'
# PostgreSQL's JSON operators fail on this escape, and one such row would break a DBA's whole query.
_NUL_ESCAPE = b"\\u0000"
_NULLS = (None,) * EVENT_WIDTH


def fit(text: str | None) -> str | None:
    """Text that a column cannot hold becomes its start and its digest, which can still be looked up."""
    if text is None or (
        text and "\0" not in text and (len(text) * 4 <= TEXT_BYTES or len(text.encode()) <= TEXT_BYTES)
    ):
        return text
    start = printable(text[:200]).encode()[:400].decode(errors="ignore")
    return f"{start}...sha256:{sha256(text.encode()).hexdigest()}"


def event_row(log: str, entry: Record | Tombstone, line: bytes) -> Row:
    known = (log, entry.log_index, entry.status, fit(entry.stream), entry.stream_sequence, entry.jetstream_at_ns)
    if isinstance(entry, Tombstone):
        return (*known, int(entry.replayed), *_NULLS[len(known) + 2 :], line)
    always = (
        *known,
        int(entry.replay_of is not None),
        fit(entry.reason),
        fit(entry.detail),
        entry.received_at_ns,
        entry.stored_at_ns,
    )
    if entry.reason == REFUSED:
        return (*always, *_NULLS[len(always) + 1 :], line)
    texts = (entry.priority, entry.classification, entry.labels, entry.subject or None, entry.message_id)
    has_nul = _NUL_ESCAPE in line
    metadata = None if entry.mission_metadata == NULL else bytes(entry.mission_metadata)
    payload = bytes(entry.payload) if entry.payload_format == "json" else None
    if has_nul:
        metadata, payload = (None if part and _NUL_ESCAPE in part else part for part in (metadata, payload))
    offset = None
    if payload:  # The body is kept once, in the column that a DBA can query.
        offset = line.index(_PAYLOAD_KEY + payload) + len(_PAYLOAD_KEY)
        line = b"%bnull%b" % (line[:offset], line[offset + len(payload) :])
    return (
        *always,
        entry.created_at_ns,
        *map(fit, texts),
        *map(fit, map(entry.lineage.get, ID_FIELDS)),
        offset,
        metadata,
        payload,
        line,
    )


def line_of(offset: Any, payload: Any, record: Any) -> bytes:
    """Join PAYLOAD_OFFSET, PAYLOAD_JSON and RECORD_JSON into the exact line."""
    line: bytes = record or b""
    return line if offset is None or payload is None else line[: int(offset)] + payload + line[int(offset) + 4 :]


def key_rows(log: str, record: Record) -> list[Row]:
    """Lookups that no column of the record's own row serves, and the identities that it holds."""
    refused = record.reason == REFUSED
    plain = not (record.reason or record.links or record.identities or record.replay_of)
    if plain and _ID_FIELDS.issuperset(record.lineage):
        return []
    pairs = {(field, value) for field, values in (record.links or {}).items() for value in values}
    pairs |= {(field, value) for field, value in record.lineage.items() if refused or field not in _ID_FIELDS}
    pairs.update(record.marks())
    for field in ("subject", "message_id") if refused else ():
        pairs |= {(field, value) for value in record.values(field)}
    place = (log, record.log_index, record.stored_at_ns)
    claims = set(record.identities) if record.status == "stored" else ()
    return [
        *((*place, fit(field), fit(value), None, None) for field, value in pairs),
        *((*place, None, None, identity, record.content) for identity in claims),
    ]


def commit_row(log: str, commit: Commit, lines: list[bytes], last: Record | Tombstone | Notice) -> Row:
    """A notice is a batch of its own and lives in this row, so that the events table has only messages."""
    notice = (last.stored_at_ns, last.kind, lines[0]) if isinstance(last, Notice) else (None, None, None)
    return log, commit.first, commit.size, sum(map(len, lines)), *notice, encode(commit)
