"""Sends acknowledgements, a batch in one write. The runner decides which and when."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from nats_sinks.errors import NatsUnavailable
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.consumer import Consumer
from nats_sinks.jetstream.permissions import PermissionWatch
from nats_sinks.records.batch import Batch

_RECHECK_SECONDS = 0.25


class Acker:
    def __init__(
        self,
        connection: Connection,
        consumer: Consumer,
        permissions: PermissionWatch,
        on_acked: Callable[[Batch], None],
    ) -> None:
        """`on_acked` gets the messages whose ACKs the server has read and has not denied."""
        self._connection, self._consumer = connection, consumer
        self._permissions, self._on_acked = permissions, on_acked
        self._last_reply = b""
        self._last_received_ns = 0

    async def ack(self, batch: Batch) -> Batch:
        """Return the messages whose ACKs were sent. The others come again, and the store then knows them.

        A message with no reply subject did not come from the consumer, and is left out.
        """
        if not all(batch.replies):
            batch = batch.select([at for at, reply in enumerate(batch.replies) if reply])
        if not batch or (since_ns := await self._ours_since_ns()) is None:
            return Batch()
        if since_ns and min(batch.received_times) <= since_ns:
            batch = batch.select([at for at, received_ns in enumerate(batch.received_times) if received_ns > since_ns])
        if not self._send(batch.replies, b""):
            return Batch()
        self._last_reply, self._last_received_ns = batch.replies[-1], batch.received_times[-1]
        self._connection.once_read(partial(self._count, batch, self._permissions.ack_denials))
        return batch

    def _count(self, batch: Batch, denials_before: int) -> None:
        if self._permissions.ack_denials == denials_before:
            self._on_acked(batch)

    async def _ours_since_ns(self) -> int | None:
        """Return the time after which messages came from the present consumer, or None if we cannot tell.

        An ACK names only a sequence. After the stream is recreated, it would acknowledge another message.
        """
        if not self._consumer.seen_within(_RECHECK_SECONDS):
            try:
                await self._consumer.refresh()
            except NatsUnavailable:
                return None
        return self._consumer.same_since_ns

    async def confirm(self) -> None:
        """Wait until the server has taken our ACKs. It takes them in order, so an answer to the last confirms all."""
        if self._last_reply and (since_ns := await self._ours_since_ns()) is not None:
            with suppress(NatsUnavailable):
                if self._last_received_ns > since_ns:
                    await self._connection.request(self._last_reply.decode(), b"+ACK")

    def in_progress(self, replies: list[bytes]) -> None:
        self._send(list(filter(None, replies)), b"+WPI")

    def give_back(self, replies: list[bytes]) -> None:
        self._send(list(filter(None, replies)), b"-NAK")

    def _send(self, replies: list[bytes], word: bytes) -> bool:
        if not replies or self._permissions.acks_denied:  # The server would log an error for each.
            return False
        self._permissions.last_ack = replies[-1]
        ending = b" %d\r\n%b\r\n" % (len(word), word)
        return self._connection.send(b"PUB " + (ending + b"PUB ").join(replies) + ending)
