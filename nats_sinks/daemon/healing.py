"""Fetches messages that the consumer has passed, that no log has, and that the stream still holds."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from itertools import islice

from nats_sinks.common import ranges
from nats_sinks.common.ranges import Range
from nats_sinks.daemon.in_flight import InFlight
from nats_sinks.daemon.observer import Observer
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.streams import next_message
from nats_sinks.records.envelope import Delivery

_REQUESTS_AT_ONCE = 64
_BYTES_AT_ONCE = 2**25
_POLL_SECONDS = 0.01


class Healer:
    """Healed messages take the path of any other, but have no reply subject, and so get no ACK."""

    def __init__(
        self, connection: Connection, in_flight: InFlight, admit: Callable[[list[Delivery]], None], observer: Observer
    ) -> None:
        self._connection, self._in_flight, self._admit, self._observer = connection, in_flight, admit, observer
        self.stopping = False

    async def heal(
        self, wanted: list[Range], filters: list[str], announce: Callable[[list[Range]], Awaitable[None]]
    ) -> list[Range] | None:
        """Store those of these that the stream has, and return them. None if we were interrupted. Raises Denied.

        `announce` is called before the first is stored, with all that may follow.
        """
        connection, epoch = self._connection, self._connection.epoch
        fetched: list[Range] = []
        async for messages in _fetch(connection, wanted, filters):
            if not fetched:
                await announce(ranges.without(wanted, [(1, messages[0].stream_sequence - 1)]))
            while not (self._in_flight.has_room(dlq_is_down=False) or self.stopping):
                await asyncio.sleep(_POLL_SECONDS)
            if epoch != connection.epoch or self.stopping:
                return None
            self._admit(messages)
            fetched += ranges.from_numbers(each.stream_sequence for each in messages)
        fetched = ranges.merge(fetched)
        while ranges.within(fetched, ranges.from_numbers(self._in_flight.unsettled())):
            await asyncio.sleep(_POLL_SECONDS)
        if fetched:
            self._observer.healed(connection.config.stream, fetched)
        return fetched


async def _fetch(connection: Connection, wanted: list[Range], filters: list[str]) -> AsyncIterator[list[Delivery]]:
    """Yield, in order and a few at a time, the messages among `wanted` that match a filter. Raises Denied."""
    stream, patterns = connection.config.stream, filters or [">"]
    at_once = max(1, min(_REQUESTS_AT_ONCE, _BYTES_AT_ONCE // connection.max_payload) // len(patterns))
    searched_through = 0

    def unsearched() -> Iterator[int]:
        for first, last in wanted:
            while (first := max(first, searched_through + 1)) <= last:
                yield first
                first += 1

    async def next_of_ours(sequence: int) -> Delivery | None:
        found = await asyncio.gather(*(next_message(connection, stream, sequence, each) for each in patterns))
        return min(filter(None, found), key=lambda message: message.stream_sequence, default=None)

    sequences, step = unsearched(), 1  # One first: a refusal need not be repeated.
    while asked := list(islice(sequences, step)):
        found = await asyncio.gather(*map(next_of_ours, asked))
        # Each request finds the next match, so only the one that asks for a message's own sequence keeps it.
        hits = [each for sequence, each in zip(asked, found, strict=True) if each and each.stream_sequence == sequence]
        if hits:
            yield hits
        if (beyond := found[-1]) is None:
            return
        searched_through = beyond.stream_sequence - 1
        step = min(at_once, 2 * step) if hits else max(1, step // 2)
