"""A message on its way in: as JetStream delivered it, then as its headers read."""

from typing import Any

from msgspec import Raw, Struct

from nats_sinks.errors import Rejection


def header_pairs(block: bytes) -> list[tuple[str, str]]:
    lines = block.decode(errors="backslashreplace").split("\r\n")[1:]
    return [(name, value.strip()) for name, _, value in (line.partition(":") for line in lines if line)]


class Delivery(Struct, array_like=True, gc=False):
    """The exact wire bytes. `headers` is the whole block from `NATS/1.0`, or empty."""

    subject: bytes
    headers: bytes
    body: bytes
    stream: str
    stream_sequence: int
    jetstream_at_ns: int
    consumer: str
    consumer_sequence: int
    received_at_ns: int
    reply: bytes = b""


class NatsEnvelope(Struct, gc=False):
    """One message, normalized, with defaults applied and with its wire bytes in `delivery`."""

    delivery: Delivery
    subject: str
    header_text: str | None
    """The header block, or None if it is not UTF-8."""
    known_headers: dict[str, str]
    """The trimmed value of each header that we read, by the names in `admission.headers`."""
    message_id: str | None
    priority: str | None
    classification: str | None
    labels: tuple[str, ...]
    labels_text: str | None
    security_labels_json: Raw
    mission_metadata: dict[str, Any] | None
    mission_metadata_json: Raw
    created_at_ns: int | None
    lineage: dict[str, str]
    links: dict[str, list[str]] | None = None
    """Lineage fields that have several values."""
    flags: tuple[str, ...] = ()
    ambiguous: tuple[str, ...] = ()
    """Markings that came with two different values."""
    rejection: Rejection | None = None
    event_source: str | None = None
    """If the message id is a CloudEvent's: the source within which it is unique."""

    @property
    def body(self) -> bytes:
        return self.delivery.body

    @property
    def headers(self) -> list[tuple[str, str]]:
        """Every header in order, repeats included."""
        return header_pairs(self.delivery.headers)

    def reject(self, reason: str, detail: str) -> None:
        """The first fault found is the one that is reported."""
        self.rejection = self.rejection or Rejection(reason, detail)

    def flag(self, name: str) -> None:
        if name not in self.flags:
            self.flags += (name,)

    def link(self, field: str, value: str) -> None:
        """Make the message findable by `field` = `value`."""
        if self.lineage.setdefault(field, value) != value:
            self.links = self.links or {}
            self.links.setdefault(field, []).append(value)
