"""The stream that every contender drains."""

from typing import Any

from benchmarks import BenchmarkError
from benchmarks.shapes import SUBJECT_ROOT, Shape
from benchmarks.wire import Connection, frame

STREAM = "BENCH"
CONSUMER = "bench"
SUBJECTS = f"{SUBJECT_ROOT}.>"

# Newer servers drop publishes once 10,000 are queued for a stream; two chunks in flight stay below that.
_CHUNK_MESSAGES = 2_000
_CHUNK_BYTES = 4 << 20


def create_stream(connection: Connection, after: int = 0) -> None:
    """Create the stream. Its sequences start beyond `after`, as if earlier messages had aged out."""
    # A short window, or the server would spend some contender's time on expiring message ids.
    config = {"name": STREAM, "subjects": [SUBJECTS], "storage": "file", "duplicate_window": 10**9}
    connection.api(f"STREAM.CREATE.{STREAM}", config)
    if after:  # Not the config's `first_seq`, with which some servers empty the stream at every start.
        connection.api(f"STREAM.PURGE.{STREAM}", {"seq": after + 1})


def publish(connection: Connection, shape: Shape, messages: int, size: int, after: int = 0) -> None:
    """Asks for one receipt per chunk, and builds the next chunk while the server stores this one."""
    step = max(1, min(_CHUNK_MESSAGES, _CHUNK_BYTES // size))
    for first in range(after, after + messages, step):
        last = min(first + step, after + messages) - 1
        frames = [frame(*shape.message(number, size)) for number in range(first, last)]
        frames.append(frame(*shape.message(last, size), reply=connection.inbox))
        connection.send(b"".join(frames))
        if first > after:
            connection.reply()
    if messages:
        connection.reply()
    if (stored := stream_length(connection)) != messages:
        raise BenchmarkError(f"published {messages:,} messages, but the stream holds {stored:,}")


def stream_length(connection: Connection, stream: str = STREAM) -> int:
    return int(connection.api(f"STREAM.INFO.{stream}")["state"]["messages"])


def consumer_info(connection: Connection) -> dict[str, Any] | None:
    """The stream's only consumer, if it has one yet. Listed, because mq-bridge chooses its own name."""
    consumers = connection.api(f"CONSUMER.LIST.{STREAM}")["consumers"]
    return consumers[0] if consumers else None
