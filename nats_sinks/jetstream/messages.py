"""Builds a message from its parts, to publish or to admit offline."""

import json
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import orjson

from nats_sinks.jetstream.publisher import Message, header_block
from nats_sinks.records.envelope import Delivery

METADATA_HEADER = "Nats-Sinks-Mission-Metadata"
Headers = Mapping[str, str] | Iterable[tuple[str, str]]


def json_text(value: object) -> str:
    """Write a caller's value as compact JSON, without changing it."""
    with suppress(orjson.JSONEncodeError):
        text = orjson.dumps(value)
        if orjson.loads(text) == value:
            return text.decode()
    # orjson refuses integers above 64 bits, and writes NaN as null, which would hide that fault from a test.
    return json.dumps(value, separators=(",", ":"))


def make_message(
    subject: str,
    body: object = b"",
    headers: Headers = (),
    *,
    metadata: Mapping[str, Any] | str | None = None,
    message_id: str | None = None,
    metadata_header: str = METADATA_HEADER,
) -> Message:
    """A body that is neither bytes nor text is sent as JSON."""
    pairs = [("Nats-Msg-Id", message_id)] if message_id else []
    pairs += headers.items() if isinstance(headers, Mapping) else headers
    if metadata is not None:
        pairs.append((metadata_header, metadata if isinstance(metadata, str) else json_text(metadata)))
    if not re.fullmatch(r"\S+", subject):
        raise ValueError("a subject cannot be empty or hold white space")
    # Tests compare, hash and sign a body's exact bytes, and orjson cannot space them as json.dumps does.
    data = body if isinstance(body, bytes) else (body if isinstance(body, str) else json.dumps(body)).encode()
    return Message(subject.encode(), header_block(pairs), data)


def as_delivered(message: Message) -> Delivery:
    return Delivery(*message, "offline", 0, time.time_ns(), "offline", 0, time.time_ns())
