"""A message's metadata and body, read as far as its bytes allow, whatever its verdict."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import msgspec
from msgspec import Raw

from nats_sinks.admission.context import is_structured
from nats_sinks.common.strictjson import NOT_JSON
from nats_sinks.config.metadata import MissionMetadataConfig
from nats_sinks.records.envelope import NatsEnvelope, header_pairs
from nats_sinks.records.payload import MAX_JSON_BYTES
from nats_sinks.records.record import NULL, Record


class NumberText(str):
    """A JSON number with a fraction or an exponent, as it was written."""


_decode = msgspec.json.Decoder(float_hook=NumberText).decode


def _parsed(text: bytes | str | Raw) -> Any:
    try:
        return _decode(text) if len(text) <= MAX_JSON_BYTES else None
    except NOT_JSON:
        return None


class Contents:
    """Parses each part when it is first asked for."""

    def __init__(
        self,
        message: Record | NatsEnvelope,
        config: MissionMetadataConfig,
        *,
        metadata_json: Raw,
        header_block: bytes,
        is_rejected: bool,
        read_body: Callable[[], bytes],
    ) -> None:
        self.subject, self.message_id = message.subject, message.message_id
        self.header_block = header_block
        self._config, self._metadata_json = config, metadata_json
        self._is_rejected, self._read_body = is_rejected, read_body

    @classmethod
    def of_envelope(cls, envelope: NatsEnvelope, config: MissionMetadataConfig) -> Contents:
        return cls(
            envelope,
            config,
            metadata_json=envelope.mission_metadata_json,
            header_block=envelope.delivery.headers,
            is_rejected=envelope.rejection is not None,
            read_body=lambda: envelope.body,
        )

    @classmethod
    def of_record(cls, record: Record, config: MissionMetadataConfig, read_body: Callable[[], bytes]) -> Contents:
        return cls(
            record,
            config,
            metadata_json=record.mission_metadata,
            header_block=record.headers_base64 or (record.headers or "").encode(),
            is_rejected=record.reason is not None,
            read_body=read_body,
        )

    def header(self, name: str) -> list[str]:
        """Return every value of a header, whose name matches in any letter case."""
        return [value for each, value in self._headers if each == name.lower()]

    @cached_property
    def _headers(self) -> list[tuple[str, str]]:
        return [(name.strip().lower(), value) for name, value in header_pairs(self.header_block)]

    @cached_property
    def metadata(self) -> list[dict[str, Any]]:
        """Each object that the message offers as its metadata. A rejected one can have two, or a large one."""
        texts: list[Raw | str] = [] if self._metadata_json == NULL else [self._metadata_json]
        if self._config.enabled and (not texts or (self._is_rejected and not self._has_only_own_metadata())):
            texts += self.header(self._config.header)
        return [value for value in map(_parsed, texts) if type(value) is dict]

    def _has_only_own_metadata(self) -> bool:
        """Say whether the header comes once, with the very text that the record has. That spares parsing the block."""
        block, name = self.header_block, self._config.header.lower().encode()
        if not block.isascii() or (lowered := block.lower()).count(name) != 1:
            return False
        return block.startswith(b": %b\r\n" % bytes(self._metadata_json), lowered.index(name) + len(name))

    @cached_property
    def is_cloud_event(self) -> bool:
        """Whether the body is a CloudEvent in structured mode."""
        return b"cloudevents" in self.header_block.lower() and any(map(is_structured, self.header("Content-Type")[:1]))

    @property
    def has_unparsed_metadata(self) -> bool:
        """Whether it has the metadata header, and no object could be read from that."""
        return not self.metadata and bool(self.header(self._config.header))

    @cached_property
    def body_bytes(self) -> bytes:
        return self._read_body()

    @cached_property
    def body(self) -> Any:
        """None unless it is JSON."""
        return _parsed(self.body_bytes)

    def fields(self, metadata: Any, *, with_body: bool) -> dict[str, Any]:
        """Return what a FieldPath starts from."""
        body = self.body if with_body else None
        return {"metadata": metadata, "body": body, "subject": self.subject, "message_id": self.message_id}
