"""Records on their way to a log, already encoded, as one list for each property.

A record is some twenty objects. Encoding and freeing them a batch later, once they have left the processor's
cache, costs three times what it does right after admission. So only these columns wait for the commit.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

from nats_sinks.common.strictjson import encode
from nats_sinks.records.envelope import Delivery
from nats_sinks.records.record import DeliveryId, Record

Derive = Callable[[Sequence[Record], Sequence[bytes]], list[Any]]
"""Given records and their lines, returns what a destination needs of each besides its line."""

_UNSTAMPED = b'"log_index":0,"stored_at_ns":0,'


class Claim(Struct, array_like=True, frozen=True, gc=False):
    """The identities that a record would hold, and the digest that a duplicate of it must share."""

    identities: tuple[str, ...]
    content: str | None


class Rejected(Struct, array_like=True, frozen=True, gc=False):
    reason: str
    detail: str | None


class Batch(Struct, array_like=True):
    """Every column has one item for each message, in the order of arrival."""

    lines: list[bytes] = []
    """With 0 for `log_index` and `stored_at_ns`."""
    derived: list[Any] = []
    """From the destination's `derive`, so that it need not parse the lines."""
    streams: list[str] = []
    sequences: list[int] = []
    jetstream_times: list[int] = []
    received_times: list[int] = []
    created_times: list[int | None] = []
    replies: list[bytes] = []
    claims: list[Claim | None] = []
    rejections: list[Rejected | None] = []
    excluded: list[Delivery | None] = []
    """The message, where its record has none of it."""
    replays: list[bool] = []
    """True where the record supersedes a quarantine record."""

    @classmethod
    def of(cls, records: Sequence[Record], derive: Derive, deliveries: Sequence[Delivery] | None = None) -> Batch:
        """Encode records whose `log_index` and `stored_at_ns` are 0. Only with `deliveries` can they be ACKed."""
        lines, count = list(map(encode, records)), len(records)
        batch = cls(
            lines=lines,
            derived=derive(records, lines),
            streams=[record.stream for record in records],
            sequences=[record.stream_sequence for record in records],
            jetstream_times=[record.jetstream_at_ns for record in records],
            received_times=[record.received_at_ns for record in records],
            created_times=[record.created_at_ns for record in records],
            replies=[b""] * count if deliveries is None else [delivery.reply for delivery in deliveries],
            claims=[None] * count,
            rejections=[None] * count,
            excluded=[None] * count,
            replays=[False] * count,
        )
        # One pass for the four columns that a plain message leaves empty.
        for position, record in enumerate(records):
            if record.identities and record.status == "stored":
                batch.claims[position] = Claim(record.identities, record.content)
            if record.reason:
                batch.rejections[position] = Rejected(record.reason, record.detail)
                if deliveries is not None and record.payload_format == "excluded":
                    batch.excluded[position] = deliveries[position]
            if record.replay_of is not None:
                batch.replays[position] = True
        return batch

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, part: slice) -> Batch:
        return Batch(*(column[part] for column in astuple(self)))

    def select(self, positions: Sequence[int]) -> Batch:
        return Batch(*([column[position] for position in positions] for column in astuple(self)))

    def rows(self) -> Iterable[tuple[Any, ...]]:
        """Return each message's items. For one message, that costs a tenth of a batch of its own."""
        return zip(*astuple(self), strict=True)

    @classmethod
    def of_rows(cls, rows: Iterable[tuple[Any, ...]]) -> Batch:
        columns: Iterable[list[Any]] = map(list, zip(*rows, strict=True))
        return cls(*columns)

    def extend(self, other: Batch) -> None:
        for column, more in zip(astuple(self), astuple(other), strict=True):
            column += more

    def replace(self, position: int, record: Record, derive: Derive) -> None:
        """Put another record in a message's place."""
        for column, (value,) in zip(astuple(self), astuple(Batch.of([record], derive)), strict=True):
            column[position] = value

    def delivery_ids(self) -> Iterable[DeliveryId]:
        return zip(self.streams, self.sequences, self.jetstream_times, strict=True)

    def record(self, position: int) -> Record:
        """Parse one line. Call it only for a message that needs more than its columns."""
        return Record.parse(self.lines[position])


def stamped(lines: Iterable[bytes], first_index: int, stored_at_ns: int) -> list[bytes]:
    """Return the lines that encoding each record with its index and time would give."""
    stamp = b'"log_index":%%d,"stored_at_ns":%d,' % stored_at_ns
    return [line.replace(_UNSTAMPED, stamp % index, 1) for index, line in enumerate(lines, first_index)]
