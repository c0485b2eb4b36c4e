"""The dead-letter stream: checked at start, and published to with a receipt."""

from typing import NamedTuple, Self

from nats_sinks.common import subjects
from nats_sinks.errors import CustodyError, NatsUnavailable
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.consumer import ConsumerInfo
from nats_sinks.jetstream.streams import stream_info

HEADER_ROOM = 2048
"""The server counts headers towards a message's size. Ours stay below this."""
_WINDOW_BYTES = 4 * 2**20


class Letter(NamedTuple):
    id: bytes
    """The same for each attempt, so that the stream can drop repeats."""
    headers: bytes
    """Whole lines."""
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

    async def publish(self, letters: list[Letter]) -> dict[int, NatsUnavailable]:
        """Publish letters. Returns, by position, why the expected stream has not confirmed one."""
        failures: dict[int, NatsUnavailable] = {}
        window: dict[int, tuple[bytes, bytes]] = {}
        stream, max_payload, size = self.stream.encode(), self._connection.max_payload, 0
        for position, (letter_id, headers, body) in enumerate(letters):
            # Servers 2.9 and 2.10 look only at the first place where a header's name appears, even inside a value.
            block = b"NATS/1.0\r\nNats-Msg-Id: %b\r\nNats-Expected-Stream: %b\r\n%b\r\n" % (letter_id, stream, headers)
            if len(block) + len(body) > max_payload:  # The server would drop the connection.
                failures[position] = NatsUnavailable(f"A letter is above the server's max_payload, {max_payload}.")
                continue
            window[position] = block, body
            if (size := size + len(body)) > _WINDOW_BYTES:
                failures |= await self._publish_at_once(window)
                window, size = {}, 0
        return failures | await self._publish_at_once(window) if window else failures

    async def _publish_at_once(self, window: dict[int, tuple[bytes, bytes]]) -> dict[int, NatsUnavailable]:
        receipts, failures = await self._connection.ask_all(self.subject, list(window.values())), {}
        for position, receipt in zip(window, receipts, strict=True):
            if isinstance(receipt, CustodyError):
                failures[position] = receipt if isinstance(receipt, NatsUnavailable) else NatsUnavailable(str(receipt))
            elif receipt.get("stream") != self.stream or not receipt.get("seq"):
                other = f"Something other than the stream {self.stream} answered {self.subject}."
                failures[position] = NatsUnavailable(other)
        return failures


def _takes(filters: list[str], subject: str) -> bool:
    return any(subjects.matches(pattern, subject) for pattern in filters or [">"])
