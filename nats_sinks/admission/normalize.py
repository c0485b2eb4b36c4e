"""Turns a delivery into an envelope. It never raises: a fault is noted on the envelope."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from nats_sinks.admission.context import CONTEXT_HEADERS, read_context
from nats_sinks.admission.headers import HeaderReader
from nats_sinks.admission.lineage import ids_in, single_ids
from nats_sinks.common import subjects
from nats_sinks.common.memo import Memo
from nats_sinks.common.strictjson import decode_objects, encode
from nats_sinks.config.model import Config
from nats_sinks.errors import ConfigError
from nats_sinks.records.envelope import Delivery, NatsEnvelope
from nats_sinks.records.record import NULL

MAX_METADATA_LEVELS = 16
MAX_SECURITY_LABELS_BYTES = 8192

_RARE_HEADERS = CONTEXT_HEADERS | {"security_labels"}
_LF, _CR = b"\n\r"


class _SecurityLabels(msgspec.Struct):
    releasability: list[str] | None = None
    handling_caveats: list[str] | None = None
    owner: str | None = None
    originator: str | None = None
    policy_id: str | None = None
    retention_category: str | None = None


class _Defaults(NamedTuple):
    """What a subject's messages get where they have no header."""

    subject: str
    priority: str | None
    classification: str | None
    labels: str
    mission_metadata: str | None


def _split_labels(text: str) -> tuple[tuple[str, ...], str | None]:
    labels = tuple(dict.fromkeys(filter(None, map(str.strip, text.split(";")))))
    return labels, ";".join(labels) or None


def _json_headers(texts: list[str], max_bytes: int) -> tuple[list[dict[str, Any]], list[bytes]]:
    """The parsed objects, and their text for the record, with numbers untouched. Raises if any is bad."""
    raws = list(map(str.encode, texts))
    if max(map(len, raws), default=0) > max_bytes:
        raise ValueError(f"is larger than {max_bytes} bytes")
    values = decode_objects(raws, levels=MAX_METADATA_LEVELS)
    if _LF in (joined := b"".join(raws)) or _CR in joined:
        raws = [raw.replace(b"\n", b" ").replace(b"\r", b" ") for raw in raws]
    return values, raws


def _security_labels(text: str) -> Raw:
    (value,), (raw,) = _json_headers([text], MAX_SECURITY_LABELS_BYTES)
    try:
        msgspec.convert(value, _SecurityLabels)
    except msgspec.ValidationError as error:  # It names types and a path, never a value.
        raise ValueError(f"has a field of the wrong type: {error}") from None
    return Raw(raw)


class Normalizer:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._max_metadata_bytes = config.mission_metadata.max_bytes
        self._read_headers = HeaderReader(config).read
        self._defaults = Memo(self._defaults_for)
        self._labels = Memo(_split_labels)
        self._security_labels = Memo(_security_labels)
        mission = config.mission_metadata
        choices = [(rule.subject, rule.metadata) for rule in mission.rules] + [(">", mission.default)]
        self._mission_defaults = [(pattern, self._checked(value)) for pattern, value in choices if mission.enabled]

    def _checked(self, metadata: dict[str, Any] | None) -> str | None:
        if metadata is None:
            return None
        try:
            text = encode(metadata).decode()
            _json_headers([text], self._max_metadata_bytes)
        except ValueError as error:
            raise ConfigError(f"mission_metadata: the default or a rule's metadata {error}. Fix it.") from None
        return text

    def _defaults_for(self, raw_subject: bytes) -> _Defaults:
        subject = raw_subject.decode(errors="backslashreplace")
        config = self._config.message_metadata
        rules = [rule for rule in config.rules if subjects.matches(rule.subject, subject)]

        def marking(name: str) -> Any:
            values = (getattr(rule, name) for rule in rules if name in rule.model_fields_set)
            return next(values, getattr(config, name).default) or None

        missions = (text for pattern, text in self._mission_defaults if subjects.matches(pattern, subject))
        labels = ";".join(marking("labels") or ())
        return _Defaults(subject, marking("priority"), marking("classification"), labels, next(missions, None))

    def envelope(self, delivery: Delivery) -> NatsEnvelope:
        return self.envelopes([delivery])[0]

    def envelopes(self, deliveries: Sequence[Delivery]) -> list[NatsEnvelope]:
        envelopes = list(map(self._with_markings, deliveries))
        self._read_metadata([each for each in envelopes if "mission_metadata" in each.known_headers])
        if not _RARE_HEADERS.isdisjoint(set().union(*[each.known_headers for each in envelopes])):
            for envelope in envelopes:
                self._read_rare_headers(envelope)
        return envelopes

    def _with_markings(self, delivery: Delivery) -> NatsEnvelope:
        subject, priority, classification, labels, metadata = self._defaults[delivery.subject]
        text: str | None
        try:
            text = readable = delivery.headers.decode()
        except UnicodeDecodeError:
            text, readable = None, delivery.headers.decode(errors="backslashreplace")
        headers, ambiguous = self._read_headers(readable)
        labels_list, labels_text = self._labels[headers.get("labels", labels)]
        # Positional: keywords cost 0.4 microseconds a message here.
        envelope = NatsEnvelope(
            delivery,
            subject,
            text,
            headers,
            headers.get("message_id"),
            headers.get("priority", priority),
            headers.get("classification", classification),
            labels_list,
            labels_text,
            NULL,
            None,
            NULL,
            None,
            {},
        )
        if ambiguous:
            envelope.ambiguous = ambiguous
            envelope.reject("marking_ambiguous", f"the {ambiguous[0]} header has two different values")
        if metadata:
            headers.setdefault("mission_metadata", metadata)
        return envelope

    def _read_metadata(self, envelopes: list[NatsEnvelope]) -> None:
        texts = [each.known_headers["mission_metadata"] for each in envelopes]
        try:
            values, raws = _json_headers(texts, self._max_metadata_bytes)
        except ValueError as error:
            if len(envelopes) == 1:
                return envelopes[0].reject("mission_metadata_invalid", f"the mission metadata {error}")
            for envelope in envelopes:
                self._read_metadata([envelope])
            return None
        for envelope, metadata, raw in zip(envelopes, values, map(Raw, raws), strict=True):
            envelope.mission_metadata, envelope.mission_metadata_json = metadata, raw
            if (single := single_ids(metadata)) is not None:
                envelope.lineage = single
                continue
            ids = ids_in(metadata)
            envelope.lineage = dict(ids)
            if len(envelope.lineage) < len(ids):  # A field has several values.
                envelope.lineage = {}
                for field, value in ids:
                    envelope.link(field, value)
        return None

    def _read_rare_headers(self, envelope: NatsEnvelope) -> None:
        if text := envelope.known_headers.get("security_labels"):
            try:
                envelope.security_labels_json = self._security_labels[text]
            except ValueError as error:
                envelope.reject("security_labels_invalid", f"the security labels header {error}")
        read_context(envelope)
