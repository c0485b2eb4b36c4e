"""Moves messages from JetStream to a sink.

The ACK rule is all in `_commit` and `_publish_rejects`:

1. A message is acknowledged only after the sink's write has returned for it.
2. If its verdict is `quarantined` and there is a DLQ, only after the DLQ has confirmed it too.
3. Any other fault holds the message. Nothing here ever terminates or drops one.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial

from nats_sinks.admission.policy import EXCLUDED
from nats_sinks.config.model import Config
from nats_sinks.daemon.admitter import AdmissionPool
from nats_sinks.daemon.artifacts import Fetcher, Manifests
from nats_sinks.daemon.gaps import GapWatch
from nats_sinks.daemon.heads import HeadPublisher, refuse_loop
from nats_sinks.daemon.intake import Intake
from nats_sinks.daemon.observer import Observer, Observers, Pulse
from nats_sinks.daemon.rejects import Reject, Rejects
from nats_sinks.daemon.reporter import Reporter
from nats_sinks.daemon.retry import Retrier
from nats_sinks.daemon.sink_thread import SinkThread
from nats_sinks.daemon.tasks import Tasks
from nats_sinks.errors import ConfigError, NatsUnavailable, StoreUnavailable
from nats_sinks.jetstream.acks import Acker
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.consumer import Consumer
from nats_sinks.jetstream.dlq import DeadLetterStream
from nats_sinks.jetstream.pulls import Puller
from nats_sinks.jetstream.streams import stream_info
from nats_sinks.records.envelope import Delivery
from nats_sinks.records.packed import InFlight, Packed
from nats_sinks.records.record import delivery_id
from nats_sinks.store.contract import Outcome, Sink, Store
from nats_sinks.store.digest_key import digest_key_for_writing, require_digest_key
from nats_sinks.store.plugins import make_sink

_TICK_SECONDS = 0.1
_PULSE_SECONDS = 0.5
_GAP_CHECK_SECONDS = 2.0
_FINISH_SECONDS = 5.0
_CLOSE_SECONDS = 3.0


class Runner:
    """`await Runner(config).run()` stores messages until `stop` is called. It runs once."""

    def __init__(
        self, config: Config, *, sink: Sink | None = None, observers: Sequence[Observer] = (), fork: bool = False
    ) -> None:
        """`fork` starts a helper process for backlogs. It is safe only while the program has no other thread."""
        self._config = config
        self._observer = Observers(Reporter(), *observers)
        self._digest_key = digest_key_for_writing(config)
        self._intake = Intake(config.delivery)
        self._admitter = AdmissionPool(config, self._digest_key, self._intake, with_helper=fork)
        self._sink = sink or make_sink(config)
        self._connection = Connection(config.nats, reads_content=True)
        self._consumer = Consumer(self._connection, config)
        self._acker = Acker(self._connection, self._consumer)
        self._puller = Puller(self._connection, self._consumer, config.delivery, self._take, self._has_room)
        self._rejects: Rejects | None = None
        self._heads: HeadPublisher | None = None
        self._gaps: GapWatch | None = None
        self._stopping = asyncio.Event()
        self._tasks = Tasks()

    async def _commit_batches(self) -> None:
        while True:
            await self._commit(await self._intake.next_batch())
            self._intake.batch_done()
            self._puller.refill()

    async def _commit(self, batch: list[Packed]) -> None:
        started = time.monotonic()
        changed = await self._thread.until_done(partial(self._sink.write_packed, batch))
        outcomes = _all_outcomes(batch, changed)
        self._observer.committed(batch, outcomes, time.monotonic() - started)
        if self._gaps:
            self._gaps.committed(batch)
        rejected = {at: outcome for at, outcome in outcomes.items() if outcome.status == "quarantined"}
        if rejected and self._rejects:
            for at, outcome in rejected.items():
                self._rejects.add(self._reject(batch[at], outcome))
            batch = [message for at, message in enumerate(batch) if at not in rejected]
        elif any(outcome.reason == EXCLUDED for outcome in rejected.values()):
            raise ConfigError("A message that policy excluded earlier still needs its DLQ. Set dead_letter.subject.")
        self._observer.acked(await self._acker.ack(batch))

    async def _publish_rejects(self, rejects: Rejects) -> None:
        while True:
            confirmed = await rejects.next_confirmed()
            self._observer.dead_lettered(len(confirmed))
            self._observer.acked(await self._acker.ack(confirmed))
            rejects.release(confirmed)
            self._puller.refill()

    def _reject(self, message: Packed, outcome: Outcome) -> Reject:
        return Reject(message, outcome, self._admitter.admission.whole(message.excluded) if message.excluded else None)

    def stop(self) -> None:
        """Stop pulling, store what is in hand, and let `run` return."""
        self._stopping.set()

    async def run(self, *, drain: bool = False) -> None:
        """With `drain`, return once what was in the stream at the start is stored. Raises CustodyError."""
        self._thread = SinkThread(Retrier("store", self._config.delivery, self._observer))
        async with AsyncExitStack() as stack:
            stack.callback(self._admitter.close)
            await stack.enter_async_context(self._connection)
            try:
                await self._tasks.until_one_ends(self._stopping.wait(), self._start_and_pull(drain))
                self._observer.stopping()
                await self._puller.stop()
                await self._tasks.until_one_ends(self._hands_empty())
                await self._acker.confirm()
                if self._heads and not self._thread.retrier.holding:
                    await self._tasks.until_one_ends(self._heads.publish(), asyncio.sleep(1))
            finally:
                await self._shut_down()
        self._observer.stopped()

    async def _start_and_pull(self, drain: bool) -> None:
        connection, config = self._connection, self._config
        await self._consumer.bind()
        if subject := config.dead_letter.active_subject:
            stream = await DeadLetterStream.find(connection, subject, self._consumer.info.filters)
            self._rejects = Rejects(stream, Retrier("dlq", config.delivery, self._observer))
            self._tasks.start(self._publish_rejects(self._rejects))
        stream_at_start = await stream_info(connection, config.nats.stream)
        self._tasks.start(self._pulse(), self._look_at_consumer())
        await self._thread.until_done(self._sink.start)
        if config.artifacts:
            await (fetcher := Fetcher(connection, config.artifacts)).start()
            retrier = Retrier("artifacts", config.delivery, self._observer)
            self._admitter.manifests = Manifests(
                fetcher,
                config.artifacts.wait_seconds,
                config.dead_letter.active_subject,
                self._intake,
                self._tasks,
                retrier,
                self._is_recorded,
            )
        if isinstance(self._sink, Store):
            if self._digest_key:
                await self._thread.until_done(partial(require_digest_key, self._sink, self._digest_key))
            self._gaps = GapWatch(connection, self._consumer, self._sink, self._thread, self._observer)
            await self._check_gaps()
            if subject := config.ledger.checkpoint_subject:
                refuse_loop(subject, stream_at_start, self._consumer.info.filters)
                self._heads = HeadPublisher(connection, subject, self._sink, self._thread)
        source = f"{connection.address}, stream {config.nats.stream}, consumer {config.nats.consumer}"
        self._observer.started(source, self._sink.describe())
        self._tasks.start(self._admitter.collect(), self._commit_batches(), self._puller.watch())
        self._tasks.start(self._tick(), self._look_at_stream())
        await (self._drained(stream_at_start.last) if drain else asyncio.Event().wait())

    def _take(self, deliveries: list[Delivery]) -> None:
        self._observer.fetched(len(deliveries))
        self._admitter.take(deliveries)

    async def _is_recorded(self, message: Delivery) -> bool:
        if not isinstance(self._sink, Store):
            return False
        return bool(await self._thread.until_done(partial(self._sink.has_delivery, delivery_id(message))))

    def _has_room(self) -> bool:
        if self._thread.retrier.holding:
            return False
        return self._intake.has_room(self._admitter.count()) and (self._rejects is None or self._rejects.has_room())

    def _held(self) -> list[InFlight]:
        rejected = self._rejects.held() if self._rejects else []
        manifests = self._admitter.manifests.held() if self._admitter.manifests else []
        return [*self._intake.held(), *self._admitter.held(), *rejected, *manifests]

    async def _pulse(self) -> None:
        """Tell the server that we still have what we hold, and the observers that we are alive."""
        told_at = time.monotonic()
        while True:
            info = self._consumer.info
            busy = time.monotonic() - (self._thread.busy_since or time.monotonic())
            self._observer.pulse(Pulse(self._connection.connected, info.pending, info.unacknowledged, busy))
            interval = info.ack_wait_seconds / 4
            await asyncio.sleep(min(_PULSE_SECONDS, interval))
            if time.monotonic() - told_at >= interval * 0.9:
                told_at, before_ns = time.monotonic(), time.time_ns() - int(interval * 1e9)
                self._acker.in_progress([each for each in self._held() if each.received_at_ns < before_ns])

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            await self._thread.until_done(self._sink.tick)

    async def _look_at_stream(self) -> None:
        while True:
            await asyncio.sleep(_GAP_CHECK_SECONDS)
            await self._check_gaps()
            if self._heads:
                await self._heads.publish()

    async def _look_at_consumer(self) -> None:
        """Apart from all that waits for the store, so that the backlog is known in an outage too."""
        while True:
            await asyncio.sleep(_PULSE_SECONDS)
            if not self._consumer.seen_within(1):
                with suppress(NatsUnavailable):
                    await self._consumer.refresh()

    async def _check_gaps(self) -> None:
        if self._gaps:
            with suppress(NatsUnavailable):
                await self._gaps.check(self._held)

    async def _drained(self, last: int) -> None:
        while True:
            await asyncio.sleep(0.02)
            if self._intake.empty:
                with suppress(NatsUnavailable):
                    await self._consumer.refresh()
            info = self._consumer.info
            if info.done_through >= last or not (info.pending or info.unacknowledged):
                return await self._check_gaps()

    async def _hands_empty(self) -> None:
        """Wait for what is in hand, unless it is held up by a fault."""
        deadline = time.monotonic() + _FINISH_SECONDS
        while time.monotonic() < deadline and not self._thread.retrier.holding:
            publishing = self._rejects and self._rejects.held() and not self._rejects.holding
            if self._intake.empty and not self._admitter.count() and not publishing:
                return
            await asyncio.sleep(0.005)

    async def _shut_down(self) -> None:
        await self._tasks.cancel()
        self._acker.give_back(self._held())
        await self._connection.flush()
        with suppress(TimeoutError, StoreUnavailable):
            await asyncio.wait_for(self._thread.once(self._sink.stop), _CLOSE_SECONDS)
        self._thread.close()


def _all_outcomes(batch: list[Packed], changed: Mapping[int, Outcome] | None) -> dict[int, Outcome]:
    """The outcome of every record that was not simply stored."""
    rejected = {at: Outcome("quarantined", *each.rejection) for at, each in enumerate(batch) if each.rejection}
    return rejected | dict(changed or {})
