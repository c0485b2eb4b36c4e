"""What the server says about a stream, and the messages that it holds."""

import time
from base64 import b64decode
from typing import Any, NamedTuple

from nats_sinks.common import ranges, subjects
from nats_sinks.common.ranges import Range
from nats_sinks.common.times import parse_time
from nats_sinks.errors import CustodyError, NatsUnavailable
from nats_sinks.jetstream.connection import ApiError, Connection
from nats_sinks.records.envelope import Delivery

STREAM_NOT_FOUND = 10059
MAX_HOLES = 2_000_000
_NO_MESSAGE = 10037


class StreamNotFound(CustodyError):
    pass


class StreamInfo(NamedTuple):
    name: str
    config: dict[str, Any]
    first: int
    """The lowest sequence that it holds; if it is empty, the next."""
    last: int
    first_at_ns: int | None
    last_at_ns: int | None
    messages: int
    created_ns: int | None
    """It can move forward while the stream stays the same, so it proves only that a stream is not new."""
    size_in_bytes: int = 0

    @property
    def has_holes(self) -> bool:
        return self.messages < self.last - self.first + 1

    @property
    def subjects(self) -> list[str] | None:
        """None if its messages can have subjects that its config does not list."""
        indirect = any(self.config.get(key) for key in ("mirror", "sources", "subject_transform"))
        return None if indirect else list(self.config.get("subjects") or [self.name])

    @property
    def skips_sequences(self) -> bool:
        """Whether it has sequences that never were its messages, as a mirror has for those that it filters out."""
        mirror = self.config.get("mirror") or {}
        filters = [mirror.get("filter_subject"), *(each.get("src") for each in mirror.get("subject_transforms") or ())]
        return any(pattern and pattern != ">" for pattern in filters)

    @property
    def keeps_acknowledged(self) -> bool:
        return bool(self.config.get("retention") == "limits")

    @property
    def has_limits(self) -> bool:
        return any(map(self.limit, ("max_msgs", "max_bytes", "max_age", "max_msgs_per_subject")))

    def limit(self, name: str) -> int | None:
        value: int = self.config.get(name) or -1
        return value if value > 0 else None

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
    if "cluster" in info and not info["cluster"].get("leader"):  # Any replica answers then, however far behind.
        raise NatsUnavailable(f"The stream {name} has no leader at the moment. Check the cluster.")
    state = info["state"]
    last, messages = state["last_seq"], state["messages"]
    first, first_at_ns = (state["first_seq"], _time(state["first_ts"])) if messages else (last + 1, None)
    last_at_ns, created_ns = _time(state["last_ts"]), _time(info["created"])
    return StreamInfo(name, info["config"], first, last, first_at_ns, last_at_ns, messages, created_ns, state["bytes"])


async def removed_sequences(connection: Connection, stream: StreamInfo) -> list[Range] | None:
    """Return all that the stream no longer holds, or None if too many lie between its messages to list."""
    if not stream.has_holes:
        return ranges.merge([(1, stream.first - 1)])
    if stream.last - stream.first + 1 - stream.messages > MAX_HOLES:
        return None
    state = (await connection.api(f"STREAM.INFO.{stream.name}", {"deleted_details": True}))["state"]
    before_first = (1, state["first_seq"] - 1 if state["messages"] else state["last_seq"])
    return ranges.within([before_first, *ranges.from_numbers(state.get("deleted") or ())], [(1, stream.last)])


async def next_message(connection: Connection, stream: str, sequence: int, pattern: str = ">") -> Delivery | None:
    """Read the first message from that sequence on whose subject matches. No consumer notices, so it has no reply."""
    try:
        answer = await connection.api(f"STREAM.MSG.GET.{stream}", {"seq": sequence, "next_by_subj": pattern})
    except ApiError as error:
        if error.code == _NO_MESSAGE:
            return None
        raise
    message = answer["message"]
    return Delivery(
        subject=message["subject"].encode(),
        headers=b64decode(message.get("hdrs", "")),
        body=b64decode(message.get("data", "")),
        stream=stream,
        stream_sequence=message["seq"],
        jetstream_at_ns=parse_time(message["time"]),
        consumer=connection.config.consumer,
        consumer_sequence=0,
        received_at_ns=time.time_ns(),
    )
