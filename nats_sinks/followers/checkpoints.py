"""Publishes signed heads, so that a copy of the evidence lives outside the store and its state directory."""

from nats_sinks.common import subjects
from nats_sinks.common.retry import Retrier
from nats_sinks.config.followers import CHECKPOINTS
from nats_sinks.config.model import Config
from nats_sinks.errors import CustodyError
from nats_sinks.followers.follower import Follower
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.streams import StreamInfo
from nats_sinks.ledger.commit import Commit


def refuse_loop(subject: str, stream: StreamInfo, filters: list[str]) -> None:
    """Raise if we would receive our own checkpoints. Each would be stored, which would make another."""
    if all(
        any(subjects.matches(each, subject) for each in patterns)
        for patterns in (stream.subjects or (), filters or [">"])
    ):
        raise CustodyError(f"ledger.checkpoint_subject {subject} is inside the consumer's own filter. Choose another.")


class CheckpointPublisher(Follower):
    poll_seconds = 2.0
    stops_daemon = True  # Its only such faults are heads that the daemon would refuse at a start.

    def __init__(self, connection: Connection, subject: str, config: Config, retrier: Retrier) -> None:
        super().__init__(CHECKPOINTS, subject, config, retrier)
        self._connection, self._subject = connection, subject

    async def deliver(self, log: str, start: int, head: Commit) -> None:
        """Publish the head's signed note, which vouches for all entries before it."""
        await self._connection.publish(self._subject, head.checkpoint.encode())
