"""Reads a message's creation time, its CloudEvents attributes in either mode, and its W3C trace context."""

import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

import msgspec

from nats_sinks.common.strictjson import NOT_JSON
from nats_sinks.common.times import parse_time
from nats_sinks.records.envelope import NatsEnvelope

EVENT_IDS = {"id": "event_id", "correlationid": "correlation_id", "causationid": "causation_id"}
"""The lineage field that each attribute fills."""
ANY_HIDDEN_ID = "hmac:"
"""Finds every record whose message id is a digest, for a reader who lacks the key to make one."""
ATTRIBUTES = (*EVENT_IDS, "source", "time", "traceparent")
_EVENT_HEADERS = frozenset(f"ce_{name}" for name in ATTRIBUTES)
CONTEXT_HEADERS = _EVENT_HEADERS | {"created_at", "traceparent"}

_TRACEPARENT = re.compile(r"(?!ff)([0-9a-f]{2})-((?!0{32})[0-9a-f]{32})-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(-.*)?")
_QUOTED = re.compile(r'"((?:[^"\\]|\\.)*)"')
_decode_event = msgspec.json.Decoder(msgspec.defstruct("Event", [(name, Any, None) for name in ATTRIBUTES])).decode


def is_structured(content_type: str) -> bool:
    """Say whether a body of that type is one CloudEvent in JSON."""
    return content_type.partition(";")[0].strip().lower() == "application/cloudevents+json"


def header_value(text: str) -> str:
    """Decode an attribute as the NATS binding says: undo its quotes, and then one round of percent-encoding."""
    if quoted := _QUOTED.fullmatch(text):
        text = re.sub(r"\\(.)", r"\1", quoted[1])
    return unquote(text, errors="backslashreplace")


def read_context(envelope: NatsEnvelope) -> None:
    """Read the headers. CloudEvents and trace context fill only what is still absent."""
    headers = envelope.known_headers
    event: dict[str, str] = {}
    if not _EVENT_HEADERS.isdisjoint(headers):
        event = {name: header_value(headers[f"ce_{name}"]) for name in ATTRIBUTES if f"ce_{name}" in headers}
    if created := _creation_time(headers, event):
        _set_time(envelope, created)
    if not event and "traceparent" not in headers:
        return
    for name, field in EVENT_IDS.items():
        if name in event:
            envelope.lineage.setdefault(field, event[name])
    if envelope.message_id is None and event.get("id"):
        envelope.message_id, envelope.event_source = event["id"], event.get("source")
    # The event's own trace began with its producer, and the header's only with the last hop.
    if trace_id := _trace_id(envelope, event.get("traceparent") or headers.get("traceparent")):
        envelope.lineage.setdefault("trace_id", trace_id)
    if "traceparent" in event and (hop := _trace_id(envelope, headers.get("traceparent"))):
        envelope.link("trace_id", hop)


def read_structured(envelope: NatsEnvelope, hide: Callable[[str], str] | None) -> None:
    """Read the attributes in the body. If that is to be encrypted, `hide` gives what stands for each of them."""
    try:
        found = msgspec.structs.asdict(_decode_event(envelope.delivery.body))
    except NOT_JSON:
        found = {}
    event = {name: str(value) for name, value in found.items() if type(value) in (str, int) and value != ""}
    if "id" not in event:
        envelope.flag("cloudevent_malformed")
    if "time" in event and _creation_time(envelope.known_headers, event) == event["time"]:
        if hide:
            envelope.flag("created_at_encrypted")
        else:
            _set_time(envelope, event["time"])
    shown = hide or str
    for name, field in EVENT_IDS.items():
        if name in event:
            envelope.link(field, shown(event[name]))
    if envelope.message_id is None and "id" in event:
        envelope.message_id = shown(event["id"])
        envelope.event_source = shown(event["source"]) if "source" in event else None
        if hide:
            envelope.links = {**(envelope.links or {}), "message_id": [ANY_HIDDEN_ID]}
    if trace_id := _trace_id(envelope, event.get("traceparent")):
        envelope.link("trace_id", shown(trace_id))


def _creation_time(headers: Mapping[str, str], event: Mapping[str, str]) -> str | None:
    """A stream that republishes a message adds a Nats-Time-Stamp of its own, beside Nats-Sequence."""
    if "republished" in headers:
        return event.get("time") or headers.get("created_at")
    return headers.get("created_at") or event.get("time")


def _set_time(envelope: NatsEnvelope, text: str) -> None:
    try:
        envelope.created_at_ns = parse_time(text)
    except ValueError:
        envelope.flag("created_at_malformed")


def _trace_id(envelope: NatsEnvelope, traceparent: str | None) -> str | None:
    if traceparent is None:
        return None
    parts = _TRACEPARENT.fullmatch(traceparent.lower())
    if parts and not (parts[1] == "00" and parts[3]):  # Only later versions may have more fields.
        return parts[2]
    envelope.flag("traceparent_malformed")
    return None
