"""Publishes signed heads, so that a copy of the evidence lives outside the store and its state directory."""

from nats_sinks.audit.checkpoints import signed_heads
from nats_sinks.common import subjects
from nats_sinks.daemon.sink_thread import SinkThread
from nats_sinks.errors import CustodyError
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.streams import StreamInfo
from nats_sinks.store.contract import Store


def refuse_loop(subject: str, stream: StreamInfo, filters: list[str]) -> None:
    """Each checkpoint would be stored, which would make another."""
    if all(
        any(subjects.matches(each, subject) for each in patterns)
        for patterns in (stream.subjects or (), filters or [">"])
    ):
        raise CustodyError(f"ledger.checkpoint_subject {subject} is inside the consumer's own filter. Choose another.")


class HeadPublisher:
    def __init__(self, connection: Connection, subject: str, store: Store, thread: SinkThread) -> None:
        self._connection, self._subject, self._store, self._thread = connection, subject.encode(), store, thread
        self._published: dict[str, tuple[int, int]] = {}

    async def publish(self) -> None:
        """Each head that has changed, or that the last connection may have dropped. The body is the signed note."""
        for log, head in (await self._thread.until_done(lambda: signed_heads(self._store))).items():
            note, mark = head.checkpoint.encode(), (head.size, self._connection.epoch)
            command = b"PUB %b %d\r\n%b\r\n" % (self._subject, len(note), note)
            if self._published.get(log) != mark and self._connection.send(command):
                self._published[log] = mark
