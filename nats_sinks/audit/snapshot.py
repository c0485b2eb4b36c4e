"""Asks the server what `coverage` needs to know. It changes nothing there."""

from nats_sinks.audit.accounting import StreamSnapshot
from nats_sinks.common import ranges
from nats_sinks.config.model import Config
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.consumer import Consumer
from nats_sinks.jetstream.streams import StreamNotFound, stream_info

MAX_DELETED = 2_000_000


async def look_at_stream(config: Config) -> tuple[StreamSnapshot, list[str]]:
    """Also returns notes on what could not be learned."""
    name = config.nats.stream
    async with Connection(config.nats) as connection:
        consumer = await Consumer(connection, config).lookup()
        try:
            stream = await stream_info(connection, name)
        except StreamNotFound:
            return StreamSnapshot(), [
                f"The stream {name} no longer exists. What it held beyond our last record is not known."
            ]
        deleted, notes = [], []
        if stream.last - stream.first + 1 - stream.messages > MAX_DELETED:
            notes.append(f"{name} has too many deleted messages to list, so `missing` is a lower bound.")
        elif stream.has_holes:
            state = (await connection.api(f"STREAM.INFO.{name}", {"deleted_details": True}))["state"]
            deleted = ranges.merge([*ranges.from_numbers(state.get("deleted") or ()), (1, state["first_seq"] - 1)])
    done, backlog = (consumer.done_through, consumer.pending + consumer.unacknowledged) if consumer else (0, 2**63)
    narrower = consumer is not None and not stream.covered_by(consumer.filters)
    origins = consumer.created if consumer else None, stream.may_be_new_since
    return StreamSnapshot(
        stream.first, stream.last, stream.first_at_ns, deleted, done, backlog, narrower, *origins
    ), notes
