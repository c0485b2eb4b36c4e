"""A record on its way to the sink, already encoded.

A record is some twenty objects. Encoding and freeing them a batch later, once they have left the processor's
cache, costs three times what it does right after admission. So only this waits for the commit.
"""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from nats_sinks.common.strictjson import encode
from nats_sinks.records.envelope import Delivery
from nats_sinks.records.record import Record

KEY_SEPARATOR = "\0"

_UNSTAMPED = b'"log_index":0,"stored_at_ns":0,'


class Packed(Struct, array_like=True, gc=False):
    line: bytes
    """With 0 for `log_index` and `stored_at_ns`."""
    lookup_keys: str
    stream: str
    stream_sequence: int
    jetstream_at_ns: int
    received_at_ns: int
    created_at_ns: int | None
    reply: bytes
    claim: tuple[tuple[str, ...], str | None] | None
    """The identities that the record would hold, and its content digest."""
    rejection: tuple[str, str | None] | None = None
    """The reason and the detail."""
    excluded: Delivery | None = None
    """The message, if its record has none of it."""

    def record(self) -> Record:
        return Record.parse(self.line)


def lookup_keys(record: Record) -> str:
    """Every value that the record can be found by, in one string."""
    keys = [record.subject, record.message_id or "", *record.lineage.values()]
    if record.links or record.reason or record.replay_of:
        keys += [value for values in (record.links or {}).values() for value in values]
        keys += [value for _, value in record.marks()]
    return KEY_SEPARATOR.join(keys)


def pack(deliveries: Sequence[Delivery], records: Sequence[Record]) -> list[Packed]:
    packed = []
    for delivery, record in zip(deliveries, records, strict=True):
        each = Packed(
            encode(record),
            lookup_keys(record),
            delivery.stream,
            delivery.stream_sequence,
            delivery.jetstream_at_ns,
            delivery.received_at_ns,
            record.created_at_ns,
            delivery.reply,
            (record.identities, record.content) if record.identities and record.status == "stored" else None,
        )
        if record.reason:
            each.rejection = record.reason, record.detail
            each.excluded = delivery if record.payload_format == "excluded" else None
        packed.append(each)
    return packed


def stamped(batch: Iterable[Packed], first_index: int, stored_at_ns: int) -> list[bytes]:
    """The lines that encoding each record with its index and time would give."""
    stamp = b'"log_index":%%d,"stored_at_ns":%d,' % stored_at_ns
    return [each.line.replace(_UNSTAMPED, stamp % index, 1) for index, each in enumerate(batch, first_index)]


InFlight = Delivery | Packed
"""A message that the server is waiting to hear about."""
