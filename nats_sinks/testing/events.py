"""Event files, as `check-event` reads them and `synth --print` writes them."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import msgspec
import orjson
from msgspec import Raw

from nats_sinks.common.strictjson import NOT_JSON, decode
from nats_sinks.errors import ConfigError
from nats_sinks.jetstream.messages import make_message
from nats_sinks.jetstream.publisher import Message
from nats_sinks.records.envelope import header_pairs

_NOT_SPACE = re.compile(r"\S")


class _Written(msgspec.Struct, forbid_unknown_fields=True):
    subject: str | None = None
    headers: dict[str, str | list[str]] = {}
    message_id: str | None = None
    metadata: Raw = Raw()
    body: Raw = Raw()
    body_base64: bytes | None = None


def one_line(text: bytes | Raw) -> str:
    """JSON as a header takes it, with its keys and numbers as they were written. Other text stays as it is."""
    try:
        return msgspec.json.format(bytes(text), indent=-1).decode()
    except NOT_JSON:
        return " ".join(bytes(text).decode().splitlines())


def _text_or_json(value: Raw) -> str:
    return str(decode(value)) if bytes(value)[:1] == b'"' else one_line(value)


class _Pairs(list[tuple[str, Any]]):
    """A JSON object, with any key that is repeated."""


def _no_constant(name: str) -> None:
    raise ValueError(f"JSON has no {name} (write null, or text)")


def _check_syntax(text: str) -> None:
    """Name the line of a syntax error, and refuse a key that would silently replace another."""
    decoder, end = json.JSONDecoder(object_pairs_hook=_Pairs, parse_int=str, parse_constant=_no_constant), 0
    while start := _NOT_SPACE.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        for event in value if type(value) is list else [value]:
            if not isinstance(event, _Pairs):
                continue
            # A repeat inside the metadata or the body is the event's own, and is for admission to judge.
            for pairs in event, dict(event).get("headers"):
                if isinstance(pairs, _Pairs) and len(dict(pairs)) < len(pairs):
                    [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
                    raise ValueError(f"the key `{key}` appears twice (to repeat a header, give it a list)")


def read_events(text: str, name: str, subject: str, metadata_header: str) -> Iterator[Message]:
    """One JSON object, an array of them, or one a line."""
    try:
        _check_syntax(text)
        if text.lstrip().startswith("["):
            events = msgspec.json.decode(text, type=list[_Written])
        else:
            events = msgspec.json.Decoder(_Written).decode_lines(text)
        if not events:
            raise ValueError("it is empty")
        for event in events:
            if bytes(event.body) and event.body_base64 is not None:
                raise ValueError("give only one of body and body_base64")
            values = [(key, [value] if isinstance(value, str) else value) for key, value in event.headers.items()]
            yield make_message(
                event.subject or subject,
                _text_or_json(event.body) if event.body_base64 is None else event.body_base64,
                [(key, value) for key, several in values for value in several],
                metadata=None if bytes(event.metadata) in (b"", b"null") else _text_or_json(event.metadata),
                message_id=event.message_id,
                metadata_header=metadata_header,
            )
    except NOT_JSON as error:
        keys = ", ".join(_Written.__struct_fields__)
        advice = f"An event is a JSON object with any of {keys}. For a bare body or metadata, use --body or --metadata"
        raise ConfigError(f"{name} is not an event file: {error}. {advice}.") from None


def event_line(message: Message) -> bytes:
    headers = dict(header_pairs(message.headers))
    return orjson.dumps({"subject": message.subject.decode(), "headers": headers, "body": message.body.decode()})
