"""Under which keys a second message counts as the same event, and what the two must then share."""

from collections.abc import Callable
from hashlib import sha256
from typing import Any

import msgspec

from nats_sinks.admission.encryption import blind
from nats_sinks.admission.findings import Findings, as_id
from nats_sinks.config.model import IdempotencyConfig
from nats_sinks.records.envelope import NatsEnvelope
from nats_sinks.records.fieldpath import FieldPath

Identity = tuple[list[Any], bool]
"""Its parts, and whether any came from the body."""
Strategy = Callable[[NatsEnvelope, str, Findings | None], Identity | None]
"""Given the body's digest. None for a message without the key, which is then merged with no other."""

_canonical = msgspec.json.Encoder(order="sorted").encode


def _by_message_id(envelope: NatsEnvelope, digest: str, findings: Findings | None) -> Identity | None:
    if envelope.message_id is None:
        return None
    return ["message_id", envelope.message_id, envelope.event_source], False


def strategy_for(config: IdempotencyConfig) -> Strategy | None:
    if config.strategy != "fingerprint":
        return _by_message_id if config.strategy == "message_id" else None
    paths = list(map(FieldPath, sorted(config.fields or ["subject", "metadata", "body"])))
    in_body = any(path.in_body for path in paths)
    parses_body = any(path.in_body and path.text != "body" for path in paths)
    with_time = any(path.text == "created_at" for path in paths)

    def by_fingerprint(envelope: NatsEnvelope, digest: str, findings: Findings | None) -> Identity | None:
        metadata = envelope.mission_metadata or {}
        fields = (findings or Findings(envelope)).fields(metadata, with_body=parses_body, with_time=with_time)
        parts = [[digest] if path.text == "body" else path.all(fields) for path in paths]
        return (["fingerprint", [path.text for path in paths], *parts], in_body) if all(parts) else None

    return by_fingerprint


def _digest(data: bytes, key: bytes | None) -> str:
    return blind(key, data) if key else sha256(data).hexdigest()[:32]


def _as_ids(values: list[Any]) -> list[Any]:
    if len(values) == 1 and type(values[0]) is str:
        return values
    return [as_id(value) or value for value in values]


def identity_digest(identity: Identity, key: bytes | None) -> str:
    """`key` is the digest key if the body is encrypted. The id 7 is the same as the id "7"."""
    parts, in_body = identity
    same = [_as_ids(part) if type(part) is list else part for part in parts]
    return _digest(_canonical(same), key if in_body else None)


def content_digest(envelope: NatsEnvelope, body_digest: str, key: bytes | None) -> str:
    markings = envelope.priority, envelope.classification, envelope.labels, envelope.security_labels_json
    return _digest(_canonical((body_digest, markings, envelope.mission_metadata_json)), key)
