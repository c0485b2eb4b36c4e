"""Finds a message's lineage ids and creation time in its metadata and headers."""

import re
from typing import Any
from urllib.parse import unquote

from nats_sinks.common.times import parse_time
from nats_sinks.records.envelope import NatsEnvelope

ID_FIELDS = ("mission_id", "correlation_id", "causation_id", "tasking_id", "track_id", "event_id", "trace_id")

_ID_FIELDS = frozenset(ID_FIELDS)
_CLOUD_EVENT_IDS = {
    "ce_id": "event_id",
    "ce_correlationid": "correlation_id",
    "ce_causationid": "causation_id",
}
_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-((?!0{32})[0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(-.*)?")

CONTEXT_HEADERS = frozenset({*_CLOUD_EVENT_IDS, "ce_source", "ce_time", "created_at", "traceparent"})


def ids_in(metadata: dict[str, Any]) -> dict[str, str]:
    ids = {}
    for field in metadata:
        if field in _ID_FIELDS:
            value = metadata[field]
            if type(value) is str:
                ids[field] = value
            elif type(value) is int:
                ids[field] = str(value)
    return ids


def read_context(envelope: NatsEnvelope) -> None:
    """Take the creation time, and let CloudEvents and trace headers fill what is still absent."""
    headers, lineage = envelope.known_headers, envelope.lineage
    if created := headers.get("created_at") or unquote(headers.get("ce_time", "")):
        try:
            envelope.created_at_ns = parse_time(created)
        except ValueError:
            envelope.flag("created_at_malformed")
    for header, field in _CLOUD_EVENT_IDS.items():
        if header in headers:
            lineage.setdefault(field, unquote(headers[header], errors="backslashreplace"))
    if envelope.message_id is None and "ce_id" in headers:
        envelope.message_id = unquote(headers["ce_id"], errors="backslashreplace")
    if "traceparent" in headers:
        if trace := _TRACEPARENT.fullmatch(headers["traceparent"].lower()):
            lineage.setdefault("trace_id", trace[1])
        else:
            envelope.flag("traceparent_malformed")
