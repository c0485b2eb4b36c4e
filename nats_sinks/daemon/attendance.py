"""Says whether the consumer kept up with its stream between two looks. No I/O.

Under a narrow filter, most of what a stream drops is not ours, and the server does not say which was. But a message
is delivered as it arrives while a pull is open and nothing waits ahead of it. So none of ours was dropped if:

1. a pull was open all the time, on one connection;
2. every delivery came to this worker, and none from before is still out with another;
3. no backlog reached half of what the stream can hold;
4. the server's count of our messages, delivered or pending, never fell.
"""

from nats_sinks.accounting.look import Look
from nats_sinks.jetstream.framing import delivery_counts
from nats_sinks.jetstream.streams import StreamInfo
from nats_sinks.records.envelope import Delivery

_UNLIMITED = 2**63


class Attendance:
    def __init__(self) -> None:
        self._unbroken = False
        self._lapses = -1
        self._delivered = self._ever = 0
        self._backlog_from: int | None = None
        self._longest_backlog = 0
        self._held_before = 0

    def received(self, deliveries: list[Delivery]) -> None:
        first, last = deliveries[0], deliveries[-1]
        _, pending = delivery_counts(last.reply)
        if last.consumer_sequence > self._delivered + len(deliveries):
            self._unbroken = False
        if last.consumer_sequence > self._delivered:
            self._count(last.consumer_sequence, pending)
        start = self._backlog_from or first.stream_sequence
        self._longest_backlog = max(self._longest_backlog, last.stream_sequence - start)
        self._backlog_from = start if pending else None

    def _count(self, delivered: int, pending: int) -> None:
        if delivered + pending < self._ever:
            self._unbroken = False
        self._delivered, self._ever = delivered, delivered + pending

    def kept_up(self, look: Look, *, lapses: int, most_in_hand: int) -> bool:
        """Judge the time since the last look, and begin anew. `lapses` counts the breaks in our pulls."""
        consumer, stream = look.consumer, look.stream
        if consumer.delivered > self._delivered or (consumer.pending and consumer.delivered_through < stream.first):
            self._unbroken = False
        if consumer.delivered >= self._delivered:
            self._count(consumer.delivered, consumer.pending)
        kept_up = self._unbroken and lapses == self._lapses and self._longest_backlog < self._capacity(stream) / 2
        self._unbroken = consumer.unacknowledged <= most_in_hand
        self._lapses, self._longest_backlog, self._held_before = lapses, 0, stream.messages
        if not consumer.pending:
            self._backlog_from = None
        return kept_up

    def _capacity(self, stream: StreamInfo) -> int:
        by_size = max(1, self._held_before, stream.messages) if stream.limit("max_bytes") else None
        return min(filter(None, [stream.limit("max_msgs"), stream.limit("max_msgs_per_subject"), by_size, _UNLIMITED]))
