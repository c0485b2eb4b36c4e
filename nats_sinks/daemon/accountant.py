"""Watches the stream while the daemon runs, and has what the consumer passed settled.

At the start, and after each new connection, pulls wait until the stream is known to be the one that the logs know.
"""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from nats_sinks.accounting.look import Look, same_consumer
from nats_sinks.accounting.start import Start, find_start
from nats_sinks.accounting.tail import Tail, holes_may_be_losses
from nats_sinks.common.ranges import Range
from nats_sinks.daemon.attendance import Attendance
from nats_sinks.daemon.books import Books
from nats_sinks.daemon.healing import Healer
from nats_sinks.daemon.in_flight import InFlight
from nats_sinks.daemon.settlement import Settlement
from nats_sinks.errors import Denied, NatsUnavailable
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.consumer import Consumer
from nats_sinks.jetstream.pulls import Puller
from nats_sinks.jetstream.streams import StreamInfo, StreamNotFound, removed_sequences, stream_info
from nats_sinks.records.batch import Batch

_LOOK_SECONDS = 0.5
_POLL_SECONDS = 0.05
_PEERS_AT_END_SECONDS = 3.0


def _goes_on_from(tail: Tail, look: Look) -> bool:
    before, consumer = tail.look.consumer, look.consumer
    highest = max(tail.look.stream.last, tail.latest.sequence if tail.latest else 0)
    return (
        same_consumer(consumer.created, before.created)
        and consumer.delivered >= before.delivered
        and look.stream.last >= highest
    )


class Accountant:
    def __init__(
        self,
        connection: Connection,
        consumer: Consumer,
        puller: Puller,
        in_flight: InFlight,
        books: Books,
        healer: Healer,
    ) -> None:
        self._connection, self._consumer, self._puller, self._in_flight = connection, consumer, puller, in_flight
        self._books, self._healer = books, healer
        self.attendance = Attendance()
        self._settlement: Settlement | None = None
        self._epoch = self._epoch_on_trust = -1
        self._turn = asyncio.Lock()
        self._listing_seconds = 0.0

    @property
    def knows_stream(self) -> bool:
        return self._epoch == self._connection.epoch

    @property
    def has_peers(self) -> bool:
        return self._books.has_peers

    @property
    def may_pull(self) -> bool:
        return self._connection.epoch in (self._epoch, self._epoch_on_trust)

    async def ride_out_outages(self, a_store_is_down: Callable[[], bool]) -> None:
        """Let the other stores go on after a new connection, while the comparison waits for one that is down.

        That takes the same consumer, on a server that has not gone back.
        """
        while self._settlement:
            await asyncio.sleep(_LOOK_SECONDS)
            if not a_store_is_down():
                self._epoch_on_trust = -1
            elif not self.may_pull:
                with suppress(NatsUnavailable):
                    epoch, tail = self._connection.epoch, self._settlement.tail
                    if _goes_on_from(tail, await self._look(tail.look.stream)):
                        self._epoch_on_trust = epoch

    def committed(self, batch: Batch) -> None:
        if self._settlement:
            self._settlement.tail.committed(batch.sequences, batch.jetstream_times)

    async def start(self) -> None:
        while not self.knows_stream:
            try:
                await self._find_start()
            except Denied:
                raise
            except NatsUnavailable:
                await self._connection.heal()
                await asyncio.sleep(_LOOK_SECONDS)

    async def keep_up(self) -> None:
        while True:
            with suppress(NatsUnavailable):
                await self._step(is_last=False)
            # Millions of holes are slow to list. A new connection must not wait, though.
            resume_at, epoch = time.monotonic() + _LOOK_SECONDS + 4 * self._listing_seconds, self._connection.epoch
            self._listing_seconds = 0
            while time.monotonic() < resume_at and epoch == self._connection.epoch:
                await asyncio.sleep(2 * _POLL_SECONDS)

    async def close_books(self) -> None:
        """Account for all that the consumer has passed. What another worker may hold is left after a short wait."""
        attempts = _PEERS_AT_END_SECONDS / (4 * _POLL_SECONDS)
        while attempts > 0:
            with suppress(NatsUnavailable):
                if await self._step(is_last=True):
                    return
                attempts -= 1
            await asyncio.sleep(_POLL_SECONDS)

    def stop(self) -> None:
        self._healer.stopping = True

    async def finish(self) -> None:
        """Take the last steps of a clean stop. Nothing may be committed after them."""
        await self.close_books()
        if self._settlement:
            await self._settlement.say_farewell()

    async def _step(self, *, is_last: bool) -> bool:
        """Look once, and settle what is due. Returns whether nothing was left for later."""
        async with self._turn:
            settlement = self._settlement if self.knows_stream and self._settlement else await self._find_start()
            tail, in_hand = settlement.tail, len(self._in_flight)
            highest = max(tail.passed, tail.latest.sequence if tail.latest else 0)
            look = await self._look(await self._stream() if is_last else tail.look.stream)
            is_same = (look.consumer.created, look.scope) == (tail.look.consumer.created, tail.look.scope)
            if not (is_same and self.knows_stream) or look.stream.last < highest or tail.generation.successor:
                await self._find_start()
                return False
            await self._see(tail, look, in_hand)
            return await settlement.settle(is_last=is_last)

    async def _find_start(self) -> Settlement:
        self._epoch = -1
        while self._in_flight.on_main_path:  # They are from the stream as it was.
            await asyncio.sleep(_POLL_SECONDS)
        epoch = self._connection.epoch
        look, start = await self._compare()
        if start.is_fork:  # A cluster's new leader can be behind for a moment.
            await asyncio.sleep(_LOOK_SECONDS)
            look, start = await self._compare()
        if epoch != self._connection.epoch:
            raise NatsUnavailable("The connection changed meanwhile.")
        if start.notice:
            await self._books.enter_source(start.notice)
        generation, settlement = self._books.history.named(start.generation.id), self._settlement
        if settlement is None or start.notice or generation is not settlement.tail.generation:
            tail = Tail(generation, look, start.latest)
            settlement = Settlement(self._connection, self._in_flight, self._books, self._healer, tail)
            await settlement.begin()
        self._settlement, self.attendance = settlement, Attendance()
        await self._see(settlement.tail, look, 0)
        self._epoch = epoch
        return settlement

    async def _compare(self) -> tuple[Look, Start]:
        reader = await self._books.read_news()
        look = await self._look(await self._stream())
        return look, await find_start(self._connection, look, reader, self._books.history, self._books.on_store)

    async def _stream(self) -> StreamInfo:
        try:
            return await stream_info(self._connection, self._consumer.stream)
        except StreamNotFound as error:
            await self._consumer.refresh()  # It raises if they are really gone: a cluster that is starting can err.
            raise NatsUnavailable(str(error)) from None

    async def _look(self, earlier: StreamInfo) -> Look:
        consumer = await self._consumer.refresh()
        at_ns = time.time_ns()
        return Look(earlier, consumer, await self._stream(), at_ns)

    async def _see(self, tail: Tail, look: Look, in_hand_before: int) -> None:
        in_hand = max(in_hand_before, len(self._in_flight))
        kept_up = self.attendance.kept_up(look, lapses=self._puller.lapses, most_in_hand=in_hand)
        removed: list[Range] | None = None
        if not (kept_up or tail.scope.complete) and holes_may_be_losses(look.stream):
            started = time.monotonic()
            with suppress(NatsUnavailable):
                removed = await removed_sequences(self._connection, look.stream)
                self._listing_seconds = time.monotonic() - started
        tail.see(look, removed, kept_up=kept_up)
