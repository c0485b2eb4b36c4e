"""Turns a delivery into an envelope. It never raises: a fault is noted on the envelope."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import compress, repeat
from operator import attrgetter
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
_SUBJECT, _HEADERS = attrgetter("subject"), attrgetter("headers")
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


class _Metadata(NamedTuple):
    """Of each message of a group."""

    values: Sequence[dict[str, Any] | None]
    raws: list[Raw]
    faults: dict[int, str]


def _header_texts(blocks: list[bytes]) -> tuple[Sequence[str | None], list[str]]:
    """Return each block as text, or None if it is not UTF-8; and as text that can be read either way."""
    try:
        texts = list(map(bytes.decode, blocks))
    except UnicodeDecodeError:
        readable = [block.decode(errors="backslashreplace") for block in blocks]
        return [
            text if text.encode() == block else None for text, block in zip(readable, blocks, strict=True)
        ], readable
    return texts, texts


def _link_all_ids(envelope: NatsEnvelope) -> None:
    envelope.lineage = {}
    for field, value in ids_in(envelope.mission_metadata or {}):
        envelope.link(field, value)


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
        self._read_headers = HeaderReader(config).read_all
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
        """Each step works on a column of all the messages, since a loop in C costs a third of one in Python."""
        if not deliveries:
            return []
        defaults = map(self._defaults.__getitem__, map(_SUBJECT, deliveries))
        subject_texts, priorities, classifications, labels, metadata_texts = zip(*defaults, strict=True)
        texts, readable = _header_texts(list(map(_HEADERS, deliveries)))
        headers, ambiguous = self._read_headers(readable)

        def given(name: str, otherwise: Iterable[Any]) -> Iterator[Any]:
            return map(dict.get, headers, repeat(name), otherwise)

        labels_lists, labels_texts = zip(*map(self._labels.__getitem__, given("labels", labels)), strict=True)
        metadata = self._metadata(list(given("mission_metadata", metadata_texts)))
        single = list(map(single_ids, metadata.values))
        columns = (
            *(deliveries, subject_texts, texts, headers, given("message_id", repeat(None))),
            *(given("priority", priorities), given("classification", classifications), labels_lists, labels_texts),
            *(repeat(NULL), metadata.values, metadata.raws, repeat(None), single),
        )
        envelopes = list(map(NatsEnvelope, *columns, strict=False))
        for at, markings in ambiguous.items():
            envelopes[at].ambiguous = markings
            envelopes[at].reject("marking_ambiguous", f"the {markings[0]} header has two different values")
        for at, fault in metadata.faults.items():
            envelopes[at].reject("mission_metadata_invalid", f"the mission metadata {fault}")
        if None in single:
            for envelope in compress(envelopes, (ids is None for ids in single)):
                _link_all_ids(envelope)
        if not _RARE_HEADERS.isdisjoint(set().union(*headers)):
            for envelope in envelopes:
                self._read_rare_headers(envelope)
        return envelopes

    def _metadata(self, texts: list[str | None]) -> _Metadata:
        present = list(filter(None, texts))
        try:
            values, raws = _json_headers(present, self._max_metadata_bytes)
        except ValueError as error:
            if len(texts) == 1:
                return _Metadata([None], [NULL], {0: str(error)})
            alone = [self._metadata([text]) for text in texts]
            faults = {at: each.faults[0] for at, each in enumerate(alone) if each.faults}
            return _Metadata([each.values[0] for each in alone], [each.raws[0] for each in alone], faults)
        if len(present) == len(texts):
            return _Metadata(values, list(map(Raw, raws)), {})
        parsed, unparsed = iter(values), map(Raw, raws)
        return _Metadata(
            [next(parsed) if text else None for text in texts], [next(unparsed) if text else NULL for text in texts], {}
        )

    def _read_rare_headers(self, envelope: NatsEnvelope) -> None:
        if text := envelope.known_headers.get("security_labels"):
            try:
                envelope.security_labels_json = self._security_labels[text]
            except ValueError as error:
                envelope.reject("security_labels_invalid", f"the security labels header {error}")
        read_context(envelope)
