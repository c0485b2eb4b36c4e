"""What the server says about a stream."""

from typing import Any, NamedTuple

from nats_sinks.common import subjects
from nats_sinks.common.times import parse_time
from nats_sinks.errors import CustodyError
from nats_sinks.jetstream.connection import ApiError, Connection

STREAM_NOT_FOUND = 10059


class StreamNotFound(CustodyError):
    pass


class StreamInfo(NamedTuple):
    name: str
    config: dict[str, Any]
    first: int
    """The lowest sequence that it holds; if it is empty, the next."""
    last: int
    first_at_ns: int | None
    messages: int
    created_ns: int | None
    """It can move forward while the stream stays the same, so it proves only that a stream is not new."""

    @property
    def has_holes(self) -> bool:
        return self.messages < self.last - self.first + 1

    @property
    def subjects(self) -> list[str] | None:
        """None if its messages can have subjects that its config does not list."""
        indirect = any(self.config.get(key) for key in ("mirror", "sources", "subject_transform"))
        return None if indirect else list(self.config.get("subjects") or [self.name])

    def may_be_new_since(self, at_ns: int, sequence: int) -> bool:
        """Whether it may have been recreated after that message, with no repeated sequence left to show it."""
        return (self.created_ns is None or self.created_ns > at_ns) and self.first > sequence > 0

    def covered_by(self, filters: list[str]) -> bool:
        """Whether a consumer with these filters gets every message."""
        patterns = self.subjects or [">"]
        return not filters or all(any(subjects.covers(f, pattern) for f in filters) for pattern in patterns)


def _time(text: str) -> int | None:
    try:
        return parse_time(text)
    except ValueError:  # The server can report a zero time, as it does just after it removed messages.
        return None


async def stream_info(connection: Connection, name: str) -> StreamInfo:
    try:
        info = await connection.api(f"STREAM.INFO.{name}")
    except ApiError as error:
        if error.code != STREAM_NOT_FOUND:
            raise
        advice = f"Create it (`nats stream add {name}`), or fix nats.stream"
        raise StreamNotFound(f"The stream {name} does not exist at {connection.address}. {advice}.") from None
    state, created_ns = info["state"], _time(info["created"])
    if not state["messages"]:
        return StreamInfo(name, info["config"], state["last_seq"] + 1, state["last_seq"], None, 0, created_ns)
    first, last, first_at_ns = state["first_seq"], state["last_seq"], _time(state["first_ts"])
    return StreamInfo(name, info["config"], first, last, first_at_ns, state["messages"], created_ns)
