"""The lines of a log. Every store keeps these same bytes, and each line is a leaf of the Merkle tree.

The `schema` of a line is its format version. docs/formats.md describes every field.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal, Protocol

import msgspec
from msgspec import Raw, Struct

from nats_sinks.common.strictjson import NOT_JSON, encode
from nats_sinks.records.envelope import Delivery, NatsEnvelope
from nats_sinks.records.payload import Format, Layout, decode_body

NULL = Raw(b"null")
ANY_REPLAY = "any replay"
"""Finds every replay, as a value of the field `replay_of`."""
ANY_QUARANTINE = "any quarantine"
"""Finds every quarantine record, as the value of the field `quarantine`."""
MARK_FIELDS = ("replay_of", "quarantine")
NOTICE_PREFIX = b'{"schema":"nats_sinks.notice.'
TOMBSTONE_PREFIX = b'{"schema":"nats_sinks.erased.'

Status = Literal["stored", "duplicate", "quarantined"]
DeliveryId = tuple[str, int, int]
"""Stream, sequence and JetStream time. Sequences alone repeat after a stream is recreated."""


class Ref(Struct, frozen=True, gc=False):
    """Names one line of one log."""

    log: str
    index: int

    def __str__(self) -> str:
        return f"{self.log}:{self.index}"

    @classmethod
    def parse(cls, text: str) -> Ref:
        log, _, index = text.strip().partition(":")
        if not (index.isascii() and index.isdigit() and len(index) < 19):
            raise ValueError("must be a record as other commands print it, such as 0001-9f3a1c2b7d4e:42")
        return cls(log, int(index))


class Verified(Struct, frozen=True, gc=False):
    """The publisher's signature that was checked."""

    algorithm: str
    key_id: str
    signed_fields: tuple[str, ...]


class Series(Struct, frozen=True, gc=False):
    """A message's place in what its producer sends, as its profile declares it."""

    profile: str
    producer: tuple[str, ...]
    boot: str | None
    first: int | None
    last: int | None
    at_ns: int | None
    interval_ns: int | None


class Artifact(Struct, frozen=True, gc=False):
    name: str
    sha256: str
    size: int | None


class Record(Struct, tag_field="schema", tag="nats_sinks.file.message.v1", omit_defaults=True, gc=False):
    """One message and its verdict. A store sets `log_index` and `stored_at_ns` as it writes."""

    log_index: int
    stored_at_ns: int
    status: Status
    subject: str
    stream: str
    stream_sequence: int
    consumer: str
    consumer_sequence: int
    message_id: str | None
    priority: str | None
    classification: str | None
    labels: str | None
    labels_list: tuple[str, ...]
    mission_metadata: Raw
    lineage: dict[str, str]
    created_at_ns: int | None
    jetstream_at_ns: int
    received_at_ns: int
    salt: bytes
    """Random, so that the leaf hash of an erased record cannot confirm a guess."""
    headers: str | None
    payload_size: int
    payload_sha256: str | None
    payload_format: Format
    payload: Raw
    payload_layout: Layout | None = None
    security_labels: Raw = NULL
    links: dict[str, list[str]] | None = None
    flags: tuple[str, ...] = ()
    subject_base64: bytes | None = None
    headers_base64: bytes | None = None
    reason: str | None = None
    detail: str | None = None
    dead_letter_subject: str | None = None
    identities: tuple[str, ...] = ()
    """Digests of the keys under which a second message is a duplicate or a collision."""
    content: str | None = None
    """A digest of what two messages with one identity must share to be duplicates."""
    original: Ref | None = None
    """For a duplicate or a collision: the record that holds the identity."""
    replay_of: Ref | None = None
    """The quarantine record that this one supersedes."""

    signature: Verified | None = None
    encryption_key_id: str | None = None
    series: Series | None = None
    artifact: Artifact | None = None
    """The object that this manifest names. It was durable before this record was."""

    def quarantine(self, reason: str, detail: str, dead_letter_subject: str | None = None) -> None:
        self.status, self.reason, self.detail = "quarantined", reason, detail
        self.dead_letter_subject = dead_letter_subject

    def marks(self) -> list[tuple[str, str]]:
        """Fields and values by which our own commands find the record."""
        marks = []
        if self.replay_of:
            marks += [("replay_of", str(self.replay_of)), ("replay_of", ANY_REPLAY)]
        if self.status == "quarantined":
            marks.append(("quarantine", ANY_QUARANTINE))
        return marks

    def values(self, field: str) -> list[str]:
        """Return the values of a field that were indexed when the record was stored."""
        if field == "subject":
            return [self.subject]
        if field in MARK_FIELDS:
            return [value for name, value in self.marks() if name == field]
        first = self.message_id if field == "message_id" else self.lineage.get(field)
        return [] if first is None else [first, *(self.links or {}).get(field, ())]

    def envelope(self) -> NatsEnvelope:
        """The message as admission read it."""
        return NatsEnvelope(
            delivery=self.delivery(),
            subject=self.subject,
            header_text=self.headers,
            known_headers={},
            message_id=self.message_id,
            priority=self.priority,
            classification=self.classification,
            labels=self.labels_list,
            labels_text=self.labels,
            security_labels_json=self.security_labels,
            mission_metadata=msgspec.json.decode(self.mission_metadata),
            mission_metadata_json=self.mission_metadata,
            created_at_ns=self.created_at_ns,
            lineage=self.lineage,
            links=self.links,
            flags=self.flags,
        )

    def line(self) -> bytes:
        """The record as one line of JSON, which `Record.parse` reads back."""
        return encode(self)

    @classmethod
    def parse(cls, line: bytes | str) -> Record:
        record: Record = _decode_record(line)
        return record

    def delivery(self) -> Delivery:
        """Rebuild the wire bytes. The body of an encrypted record is its ciphertext."""
        return Delivery(
            self.subject_base64 or self.subject.encode(),
            self.headers_base64 or (self.headers or "").encode(),
            decode_body(self.payload_format, self.payload, self.payload_layout),
            self.stream,
            self.stream_sequence,
            self.jetstream_at_ns,
            self.consumer,
            self.consumer_sequence,
            self.received_at_ns,
        )


class Tombstone(Struct, tag_field="schema", tag="nats_sinks.erased.v1", gc=False):
    """Stands where an erased record stood. It counts only if its `receipt` names it."""

    log_index: int
    status: Literal["erased"]
    stream: str
    stream_sequence: int
    jetstream_at_ns: int
    replayed: bool
    """The record was a replay, so the delivery has an earlier line too."""
    leaf_hash: bytes
    receipt: Ref


class RangeTombstone(Tombstone, tag="nats_sinks.erased.v2", gc=False):
    """One of many that were erased together. It keeps so little of its own that a run of them can shrink.

    Its message was published between `earliest_ns` and `jetstream_at_ns`. Once it has shrunk, `leaf_hash` is empty.
    """

    earliest_ns: int
    subtree_hash: bytes = b""
    """Once it has shrunk: the root of a subtree of erased records, if it is the first of them."""


class Notice(Struct, tag_field="schema", tag="nats_sinks.notice.v1", gc=False):
    """An entry that is no message: a gap, a key change, a hold, an erasure receipt."""

    log_index: int
    kind: str
    stored_at_ns: int
    data: dict[str, Any]

    @classmethod
    def of(cls, kind: str, **data: Any) -> Notice:
        return cls(0, kind, 0, data)


Entry = Record | Tombstone | Notice


def is_replay(message: Record | Tombstone) -> bool:
    return message.replayed if isinstance(message, Tombstone) else message.replay_of is not None


def published_between(message: Record | Tombstone) -> tuple[int, int]:
    """Return the earliest and the latest JetStream time that the message can have."""
    earliest_ns = message.earliest_ns if type(message) is RangeTombstone else message.jetstream_at_ns
    return earliest_ns, message.jetstream_at_ns


_decode_record = msgspec.json.Decoder(Record).decode
_decode = msgspec.json.Decoder(Entry | RangeTombstone).decode


def decode_entry(line: bytes) -> Entry | None:
    """None if the line is damaged, which is for `verify` to report."""
    try:
        entry: Entry = _decode(line)
    except NOT_JSON:
        return None
    return entry


class Delivered(Protocol):
    stream: str
    stream_sequence: int
    jetstream_at_ns: int


def delivery_id(message: Delivered) -> DeliveryId:
    return message.stream, message.stream_sequence, message.jetstream_at_ns


def count_statuses(entries: Iterable[Entry]) -> Counter[str]:
    """Counts that can be added up over a store. A replay and the record that it supersedes are one message."""
    counts: Counter[str] = Counter()
    for entry in entries:
        if type(entry) is Record:
            counts[entry.status] += 1
            if entry.replay_of:
                counts["quarantined"] -= 1
        elif isinstance(entry, Tombstone) and not entry.replayed:
            counts["erased"] += 1
    return counts
