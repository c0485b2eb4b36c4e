"""Finds a message's lineage ids and creation time in its metadata and headers."""

import re
from typing import Any
from urllib.parse import unquote

from nats_sinks.common.times import parse_time
from nats_sinks.records.envelope import NatsEnvelope

ID_FIELDS = ("mission_id", "correlation_id", "causation_id", "tasking_id", "track_id", "event_id", "trace_id")
BUILT_IN_FIELDS = (*ID_FIELDS, "source_system", "tenant", "region")
"""Drawn from the metadata under any profile, or none."""
ARTIFACT_FIELD = "artifact_sha256"
FIXED_FIELDS = ("message_id", "subject", ARTIFACT_FIELD)
"""Every record has these as it was stored, whatever the profiles say later."""
MAX_LINEAGE_VALUES = 10_000

_BUILT_IN_FIELDS = frozenset(BUILT_IN_FIELDS)
_CLOUD_EVENT_IDS = {
    "ce_id": "event_id",
    "ce_correlationid": "correlation_id",
    "ce_causationid": "causation_id",
}
_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-((?!0{32})[0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(-.*)?")

CONTEXT_HEADERS = frozenset({*_CLOUD_EVENT_IDS, "ce_source", "ce_time", "created_at", "traceparent"})


def as_ids(values: list[Any]) -> list[str]:
    """Return the distinct strings and integers among these values and in their lists, as text."""
    items = (item for value in values for item in (value if type(value) is list else [value]))
    return list(dict.fromkeys(str(item) for item in items if type(item) in (str, int)))


def ids_in(metadata: dict[str, Any]) -> list[tuple[str, str]]:
    """Return each built-in field and value: at the top of the metadata, under `correlation`, or under `source`."""
    ids = _ids_at(metadata)
    if type(correlation := metadata.get("correlation")) is dict:
        ids += _ids_at(correlation)
    if type(source := metadata.get("source")) is dict:
        ids += [pair for pair in _ids_at(source) if pair[0] == "source_system"]
    return ids


def single_ids(metadata: dict[str, Any]) -> dict[str, str] | None:
    """Return what `ids_in` does, in a third of the time, for the usual metadata: one string a field. Else None."""
    if "correlation" in metadata:
        return None
    ids = {}
    for field in metadata:
        if field in _BUILT_IN_FIELDS:
            if type(value := metadata[field]) is not str:
                return None
            ids[field] = value
    if type(source := metadata.get("source")) is dict and "source_system" in source:
        if type(value := source["source_system"]) is not str or "source_system" in ids:
            return None
        ids["source_system"] = value
    return ids


def _ids_at(fields: dict[str, Any]) -> list[tuple[str, str]]:
    ids = []
    for field in fields:
        if field in _BUILT_IN_FIELDS:
            if type(value := fields[field]) is str:
                ids.append((field, value))
            else:
                ids += [(field, each) for each in as_ids([value])[:MAX_LINEAGE_VALUES]]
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
