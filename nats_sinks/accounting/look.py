"""What the server said of the consumer and its stream at one time."""

import time
from typing import NamedTuple

from nats_sinks.common.times import parse_time
from nats_sinks.jetstream.consumer import ConsumerInfo
from nats_sinks.jetstream.streams import StreamInfo

_SAME_CREATION_NS = 250 * 10**6


def same_consumer(created: str, other: str) -> bool:
    """Compare times of creation. After a restart, the server gives the one on its disk, which is a moment later."""
    return bool(created and other) and abs(parse_time(created) - parse_time(other)) < _SAME_CREATION_NS


class Scope(NamedTuple):
    """Which of a stream's messages are ours."""

    complete: bool
    """Whether every sequence is. Only then is an absent one surely a loss."""
    filters: list[str]


class Look(NamedTuple):
    earlier: StreamInfo
    """The stream at some time before the consumer was asked about."""
    consumer: ConsumerInfo
    stream: StreamInfo
    """The stream just after."""
    at_ns: int
    """A time before `stream` was asked for."""

    @classmethod
    def without_consumer(cls, stream: StreamInfo, scope: Scope) -> Look:
        """Stand in for a consumer that was deleted, with the one that the next run would make."""
        nothing = {"consumer_seq": 0, "stream_seq": 0}
        info = {"config": {"filter_subjects": scope.filters, "deliver_policy": "all"}, "created": ""}
        counts = {"num_pending": stream.messages, "num_ack_pending": 0, "num_waiting": 0}
        return cls(stream, ConsumerInfo(info | counts | {"delivered": nothing}), stream, time.time_ns())

    @property
    def skips_superseded(self) -> bool:
        return bool(self.consumer.config["deliver_policy"] == "last_per_subject")

    @property
    def scope(self) -> Scope:
        skips = self.skips_superseded or self.stream.skips_sequences
        return Scope(self.stream.covered_by(self.consumer.filters) and not skips, self.consumer.filters)

    @property
    def acknowledged(self) -> int:
        """How many deliveries the consumer no longer waits to hear about."""
        return self.consumer.delivered - self.consumer.unacknowledged

    @property
    def passed(self) -> int:
        """No message up to this sequence will be delivered any more."""
        passed = max(self.consumer.done_through, self.stream.first - 1)
        if not (self.scope.complete or self.consumer.pending or self.consumer.unacknowledged):
            passed = max(passed, self.earlier.last)
        return min(passed, self.stream.last)  # A consumer can outlive the end of its stream.
