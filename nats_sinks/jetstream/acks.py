"""Sends acknowledgements, a batch in one write. The runner decides which and when."""

from collections.abc import Sequence
from contextlib import suppress

from nats_sinks.errors import NatsUnavailable
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.consumer import Consumer
from nats_sinks.records.packed import InFlight

_RECHECK_SECONDS = 0.25


class Acker:
    def __init__(self, connection: Connection, consumer: Consumer) -> None:
        self._connection, self._consumer = connection, consumer
        self._last: InFlight | None = None

    async def ack(self, deliveries: Sequence[InFlight]) -> Sequence[InFlight]:
        """Returns those that were sent. The others come again, and the store then knows them."""
        deliveries = await self._still_ours(deliveries)
        if not (deliveries and self._send(deliveries, b"")):
            return []
        self._last = deliveries[-1]
        return deliveries

    async def _still_ours(self, deliveries: Sequence[InFlight]) -> Sequence[InFlight]:
        """An ACK names only a sequence. After the stream is recreated, it would acknowledge another message."""
        if deliveries and not self._consumer.seen_within(_RECHECK_SECONDS):
            try:
                await self._consumer.refresh()
            except NatsUnavailable:
                return []
        since = self._consumer.same_since_ns
        return [each for each in deliveries if each.received_at_ns > since] if since else deliveries

    async def confirm(self) -> None:
        """The server takes ACKs in order, so an answer to the last confirms them all."""
        for last in await self._still_ours([self._last] if self._last else []):
            with suppress(NatsUnavailable):
                await self._connection.request(last.reply.decode(), b"+ACK")

    def in_progress(self, deliveries: Sequence[InFlight]) -> None:
        self._send(deliveries, b"+WPI")

    def give_back(self, deliveries: Sequence[InFlight]) -> None:
        self._send(deliveries, b"-NAK")

    def _send(self, deliveries: Sequence[InFlight], word: bytes) -> bool:
        ending = b" %d\r\n%b\r\n" % (len(word), word)
        replies = [delivery.reply for delivery in deliveries]
        return bool(replies) and self._connection.send(b"PUB " + (ending + b"PUB ").join(replies) + ending)
