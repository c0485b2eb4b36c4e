"""Asks the server and the store what `gaps.py` needs to know, and enters its notices in the log."""

from collections.abc import Callable
from functools import partial

from nats_sinks.common.call_thread import CallThread
from nats_sinks.common.ranges import Range
from nats_sinks.daemon import gaps
from nats_sinks.daemon.observer import Observer
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.consumer import Consumer
from nats_sinks.jetstream.streams import stream_info
from nats_sinks.store.log import Log


class GapWatch:
    def __init__(
        self, connection: Connection, consumer: Consumer, log: Log, thread: CallThread, observer: Observer
    ) -> None:
        self._connection, self._consumer, self._log = connection, consumer, log
        self._thread, self._observer = thread, observer
        self._tracking: gaps.Tracking | None = None

    def committed(self, sequences: list[int]) -> None:
        if self._tracking:
            self._tracking.committed(sequences)

    async def check(self, in_flight: Callable[[], list[int]]) -> None:
        # The consumer first: what it had finished cannot have been removed unread later.
        consumer = await self._consumer.refresh()
        look = gaps.Look(self._consumer.name, consumer, await stream_info(self._connection, self._consumer.stream))
        tracking = self._tracking
        if tracking is None or not tracking.is_for(look):
            tracking = self._tracking = await self._thread.until_done(partial(self._begin, look))
        if suspects := tracking.suspects(look, in_flight()):
            gap = await self._thread.until_done(partial(self._enter_gap, tracking, suspects))
            if gap:
                self._observer.gap(tracking.stream, gap, exact=tracking.exact)
        tracking.advance(look)

    # These run on the store's thread. Each reads before it writes, so that a repeat enters nothing twice.

    def _begin(self, look: gaps.Look) -> gaps.Tracking:
        sources = [
            each for _, each in self._log.reader().notices("source") if look.identity.items() <= each.data.items()
        ]
        source = sources[-1] if sources else None
        at_ns, sequence = self._log.latest(look.stream.name) or (0, 0)
        earlier = [each for _, each in self._log.reader().notices("gap")] if gaps.scope_changed(source, look) else []
        tracking, notice = gaps.begin(look, gaps.History(source, at_ns, sequence, earlier), self._tracking)
        if notice:
            self._log.add_notices([notice])
        return tracking

    def _enter_gap(self, tracking: gaps.Tracking, suspects: list[Range]) -> list[Range]:
        (first, _), (_, last) = suspects[0], suspects[-1]
        stored = self._log.sequences(tracking.stream, first, last, tracking.since_ns)
        earlier = [notice for _, notice in self._log.reader().notices("gap")]
        if gap := tracking.gap(suspects, stored, earlier):
            self._log.add_notices(tracking.gap_notices(gap))
        return gap
