"""The dead-letter stream: checked at start, and published to with a receipt."""

from typing import NamedTuple, Self

from nats_sinks.common import subjects
from nats_sinks.errors import CustodyError, NatsUnavailable
from nats_sinks.jetstream.connection import ApiError, Connection
from nats_sinks.jetstream.consumer import ConsumerInfo
from nats_sinks.jetstream.streams import stream_info

HEADER_ROOM = 2048
"""The server counts headers towards a message's size. Ours stay below this."""


class Letter(NamedTuple):
    id: str
    """The same for each attempt, so that the stream can drop repeats."""
    headers: dict[str, str]
    body: bytes


class DeadLetterStream:
    def __init__(self, connection: Connection, subject: str, stream: str, max_message: int) -> None:
        self._connection, self.subject, self.stream, self._max_message = connection, subject, stream, max_message

    @classmethod
    async def find(cls, connection: Connection, subject: str, our_filters: list[str]) -> Self:
        """Find the subject's stream. Refuses one that would loop back to us, or where a letter would vanish."""
        names = (await connection.api("STREAM.NAMES", {"subject": subject})).get("streams")
        if not names:
            raise CustodyError(f"No stream keeps dead_letter.subject {subject}. Create one that does.")
        stream = await stream_info(connection, names[0])
        if stream.name == connection.config.stream and _takes(our_filters, subject):
            raise CustodyError(f"dead_letter.subject {subject} is inside the consumer's own filter. Choose another.")
        if stream.config.get("retention") == "interest":
            consumers = (await connection.api(f"CONSUMER.LIST.{stream.name}")).get("consumers") or []
            if not any(_takes(ConsumerInfo(info).filters, subject) for info in consumers):
                raise CustodyError(
                    f"dead_letter.subject {subject} is on the interest stream {stream.name}, which has no "
                    "consumer for it and would drop each message. Add one, or use limits retention."
                )
        return cls(connection, subject, stream.name, stream.config.get("max_msg_size", -1))

    @property
    def max_body(self) -> int:
        limits = (self._connection.max_payload, self._max_message)
        return min(limit for limit in limits if limit > 0) - HEADER_ROOM

    async def publish(self, letter: Letter) -> None:
        """Publish a letter. Raises NatsUnavailable unless the expected stream confirms."""
        # Servers 2.9 and 2.10 look only at the first place where a header's name appears, even inside a value.
        headers = {"Nats-Msg-Id": letter.id, "Nats-Expected-Stream": self.stream, **letter.headers}
        try:
            receipt = await self._connection.ask(self.subject, letter.body, headers)
        except ApiError as error:
            raise NatsUnavailable(str(error)) from None
        if receipt.get("stream") != self.stream or not receipt.get("seq"):
            raise NatsUnavailable(f"Something other than the stream {self.stream} answered {self.subject}.")


def _takes(filters: list[str], subject: str) -> bool:
    return any(subjects.matches(pattern, subject) for pattern in filters or [">"])
