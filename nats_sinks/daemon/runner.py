"""Moves messages from JetStream to a sink.

The ACK rule is all in `_commit`, `_needing_letters` and `_publish_rejects`:

1. A message is acknowledged only after `append` has returned for it.
2. If there is a DLQ and its verdict is `quarantined`, only after the DLQ has confirmed it too. The same holds for an
   excluded message whose record was erased before it came again, since its letter is its only copy.
3. Any other fault holds the message. Nothing here ever terminates or drops one.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial

from nats_sinks.admission.admit import Admission
from nats_sinks.admission.policy import EXCLUDED
from nats_sinks.common.call_thread import CallThread
from nats_sinks.common.retry import Retrier
from nats_sinks.config.model import Config
from nats_sinks.config.protection import ArtifactsConfig
from nats_sinks.daemon import ownership, recovery
from nats_sinks.daemon.accountant import Accountant
from nats_sinks.daemon.admission_pool import AdmissionPool, worker_count
from nats_sinks.daemon.artifacts import Fetcher, Manifests
from nats_sinks.daemon.blockers import Blockers
from nats_sinks.daemon.books import Books
from nats_sinks.daemon.healing import Healer
from nats_sinks.daemon.in_flight import InFlight, Reject
from nats_sinks.daemon.letters_sent import LettersSent
from nats_sinks.daemon.observer import Observer, Observers, Pulse
from nats_sinks.daemon.rejects import RejectPublisher
from nats_sinks.daemon.reporter import Reporter
from nats_sinks.daemon.tasks import Tasks
from nats_sinks.errors import ConfigError, NatsUnavailable
from nats_sinks.followers import checkpoints
from nats_sinks.followers.follower import Follower
from nats_sinks.jetstream.acks import Acker
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.consumer import Consumer
from nats_sinks.jetstream.dlq import DeadLetterStream
from nats_sinks.jetstream.pulls import Puller
from nats_sinks.jetstream.streams import StreamInfo, stream_info
from nats_sinks.records.batch import Batch
from nats_sinks.records.envelope import Delivery
from nats_sinks.records.record import delivery_id
from nats_sinks.store.contract import Outcome, Sink
from nats_sinks.store.destination import Destination, SinkDestination, Verdict
from nats_sinks.store.digest_key import digest_key_for_writing
from nats_sinks.store.plugins import make_sink
from nats_sinks.store.store import Store

_TICK_SECONDS = 0.1
_PULSE_SECONDS = 0.5
_SPACE_SECONDS = 30.0
_FINISH_SECONDS = 5.0
_LAST_STEP_SECONDS = 2.0


class Runner:
    """`await Runner(config).run()` stores messages until `stop` is called. It runs once."""

    def __init__(
        self, config: Config, *, sink: Sink | None = None, observers: Sequence[Observer] = (), fork: bool = False
    ) -> None:
        """`fork` starts helper processes for backlogs. It is safe only while the program has no other thread."""
        self._config = config
        self._observer = Observers(Reporter(), *observers)
        self._digest_key = digest_key_for_writing(config)
        self._admission = Admission(config, self._digest_key)
        self._sink = sink or make_sink(config)
        self._store = self._sink if isinstance(self._sink, Store) else None
        self._destination: Destination = self._store.log if self._store else SinkDestination(self._sink)
        self._thread = CallThread("sink", self._retrier("store"))
        self._dlq_retrier = self._retrier("dlq")
        self._in_flight = InFlight(config.delivery)
        self._connection = Connection(config.nats, reads_content=True)
        self._consumer = Consumer(self._connection, config)
        self._blockers = Blockers(self._connection, self._consumer, config, self._observer)
        self._acker = Acker(self._connection, self._consumer, self._blockers.permissions, self._observer.acked)
        self._puller = Puller(self._connection, self._consumer, config.delivery, self._take, self._has_room)
        self._accountant: Accountant | None = None
        self._letters_sent: LettersSent | None = None
        self._followers: list[Follower] = []
        self._stopping = asyncio.Event()
        self._tasks = Tasks()
        # Manifests wait in this process for their objects, so there are no workers with artifacts.
        workers = worker_count() if fork and not config.artifacts else 0
        self._pool = AdmissionPool(self._admission, self._destination.derive, self._in_flight, workers)

    # The ACK rule

    async def _commit(self, batch: Batch) -> None:
        started = time.monotonic()
        outcomes = (await self._thread.until_done(partial(self._destination.append, batch))).outcomes
        self._observer.committed(batch, outcomes, time.monotonic() - started)
        if self._accountant:
            self._accountant.committed(batch)
        rejected = self._needing_letters(batch, outcomes)
        if rejected and self._config.dead_letter.active_subject:
            for position, outcome in rejected.items():
                self._hold_for_dlq(batch[position : position + 1], outcome)
            batch = batch.select([position for position in range(len(batch)) if position not in rejected])
        elif any(outcome.reason == EXCLUDED for outcome in rejected.values()):
            raise ConfigError("A message that policy excluded earlier still needs its DLQ. Set dead_letter.subject.")
        await self._acker.ack(batch)

    @staticmethod
    def _needing_letters(batch: Batch, outcomes: Mapping[int, Outcome]) -> dict[int, Outcome]:
        rejected = {}
        for position, outcome in outcomes.items():
            if outcome.status == Verdict.QUARANTINED:
                rejected[position] = outcome
            elif outcome.status == Verdict.ERASED and batch.excluded[position] and (why := batch.rejections[position]):
                rejected[position] = Outcome(Verdict.QUARANTINED, why.reason, why.detail)
        return rejected

    async def _publish_rejects(self, publisher: RejectPublisher) -> None:
        while True:
            confirmed = await publisher.next_confirmed()
            self._observer.dead_lettered(len(confirmed))
            await self._acker.ack(confirmed)
            self._in_flight.rejects_done(confirmed)
            if self._letters_sent:
                self._letters_sent.acknowledged(confirmed.sequences)
            self._puller.refill()

    # Starting and stopping

    def stop(self) -> None:
        """Stop pulling, store what is in hand, and let `run` return."""
        self._stopping.set()

    async def run(self, *, drain: bool = False) -> None:
        """Store messages. With `drain`, return once what the stream had at the start is stored. Raises CustodyError."""
        async with AsyncExitStack() as stack:
            stack.callback(self._pool.close)
            await stack.enter_async_context(self._connection)
            stack.push_async_callback(self._shut_down)
            await self._tasks.until_one_ends(self._stopping.wait(), self._start_and_pull(drain))
            await self._finish()
        self._observer.stopped()

    async def _start_and_pull(self, drain: bool) -> None:
        connection, config = self._connection, self._config
        self._tasks.start(*self._pool.keepers())
        await self._consumer.bind()
        if subject := config.dead_letter.active_subject:
            dlq = await DeadLetterStream.find(connection, subject, self._consumer.info.filters)
            self._tasks.start(self._publish_rejects(RejectPublisher(dlq, self._in_flight, self._dlq_retrier)))
        stream = await stream_info(connection, config.nats.stream)
        self._tasks.start(self._pulse(), self._look_at_consumer(), self._blockers.watch(drain=drain))
        if self._store:
            await self._thread.until_done(partial(ownership.refuse_other_store, self._store, self._consumer.info))
        await self._thread.until_done(self._destination.start)
        if config.artifacts:
            await self._start_artifacts(config.artifacts)
        if self._store:
            await self._start_evidence(self._store, stream)
        source = f"{connection.address}, stream {config.nats.stream}, consumer {config.nats.consumer}"
        self._observer.started(source, await self._thread.until_done(self._sink.describe))
        self._tasks.start(self._commit_batches(), self._puller.watch(), self._tick())
        if self._accountant:
            self._tasks.start(self._accountant.keep_up())
        await (self._drained(stream.last) if drain else asyncio.Event().wait())

    async def _start_artifacts(self, artifacts: ArtifactsConfig) -> None:
        fetcher = Fetcher(self._connection, artifacts)
        await fetcher.start()
        self._pool.manifests = Manifests(
            fetcher,
            wait_seconds=artifacts.wait_seconds,
            dead_letter_subject=self._config.dead_letter.active_subject,
            in_flight=self._in_flight,
            derive=self._destination.derive,
            tasks=self._tasks,
            retrier=self._retrier("artifacts"),
            is_recorded=self._is_recorded,
        )

    async def _start_evidence(self, store: Store, stream: StreamInfo) -> None:
        """Start what only a store has: its account of the stream, notices of letters, and followers."""
        config = self._config
        await self._thread.until_done(partial(recovery.prepare, store, self._digest_key))
        await ownership.name_store(self._consumer, config, await self._thread.until_done(store.log.store_id))
        books = await Books.open(store.log, self._thread, self._observer)
        healer = Healer(self._connection, self._in_flight, self._admit, self._observer)
        accountant = Accountant(self._connection, self._consumer, self._puller, self._in_flight, books, healer)
        await accountant.start()
        self._accountant = accountant
        if subject := config.ledger.checkpoint_subject:
            checkpoints.refuse_loop(subject, stream, self._consumer.info.filters)
            retrier = self._retrier(checkpoints.NAME)
            self._followers.append(checkpoints.CheckpointPublisher(self._connection, subject, config, retrier))
        self._tasks.start(self._measure_space(store), *(follower.follow() for follower in self._followers))
        if config.dead_letter.active_subject:
            self._letters_sent = LettersSent(self._consumer, store.log, self._thread)
            self._tasks.start(self._letters_sent.keep_up())

    def _retrier(self, what: str) -> Retrier:
        first_ms, longest_ms = self._config.delivery.retry_backoff_ms, self._config.delivery.retry_backoff_max_ms
        return Retrier(what, self._observer, first_seconds=first_ms / 1000, longest_seconds=longest_ms / 1000)

    async def _drained(self, last: int) -> None:
        while True:
            await asyncio.sleep(0.02)
            if not self._in_flight.on_main_path:
                with suppress(NatsUnavailable):
                    await self._consumer.refresh()
            info = self._consumer.info
            if info.done_through >= last or not (info.pending or info.unacknowledged):
                break
        if self._accountant:
            await self._accountant.close_books()

    async def _finish(self) -> None:
        """Take the steps of a clean stop. None waits long, or for a store that is down."""
        self._observer.stopping()
        if self._accountant:
            self._accountant.stop()
        await self._puller.stop()
        await self._tasks.until_one_ends(self._hands_empty(), asyncio.sleep(_FINISH_SECONDS))
        await self._acker.confirm()
        if self._thread.retrier.holding or not self._connection.connected:
            return
        if self._accountant:
            await self._tasks.until_one_ends(self._accountant.finish(), asyncio.sleep(_FINISH_SECONDS))
        if self._letters_sent:
            await self._tasks.until_one_ends(self._letters_sent.finish(), asyncio.sleep(_LAST_STEP_SECONDS))
        for follower in self._followers:
            await self._tasks.until_one_ends(follower.catch_up(), asyncio.sleep(_LAST_STEP_SECONDS))

    async def _hands_empty(self) -> None:
        """Wait for what is in hand, unless it is held up by a fault."""
        while not self._thread.retrier.holding:
            publishing = self._in_flight.has_rejects and not self._dlq_retrier.holding
            if not (self._in_flight.on_main_path or publishing):
                return
            await asyncio.sleep(0.005)

    async def _shut_down(self) -> None:
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._thread.close, self._destination.stop)
            for follower in self._followers:
                stack.push_async_callback(follower.close)
            await self._tasks.cancel()
            self._acker.give_back(self._in_flight.replies())
            await self._connection.flush()

    # While it runs

    def _take(self, deliveries: list[Delivery]) -> None:
        if self._accountant:
            self._accountant.attendance.received(deliveries)
        self._admit(deliveries)

    def _admit(self, deliveries: list[Delivery]) -> None:
        self._observer.fetched(len(deliveries))
        self._pool.take(deliveries)

    def _has_room(self) -> bool:
        if self._accountant and not self._accountant.knows_stream:
            return False
        return not self._thread.retrier.holding and self._in_flight.has_room(dlq_is_down=self._dlq_retrier.holding)

    async def _commit_batches(self) -> None:
        while True:
            await self._commit(await self._in_flight.next_batch())
            self._in_flight.batch_done()
            self._puller.refill()

    def _hold_for_dlq(self, message: Batch, outcome: Outcome) -> None:
        message.derived = [None]  # It can be as large as the line, and only `append` needed it.
        whole = self._admission.whole(excluded) if (excluded := message.excluded[0]) else None
        self._in_flight.hold_reject(Reject(message, outcome, whole), dlq_is_down=self._dlq_retrier.holding)

    async def _is_recorded(self, message: Delivery) -> bool:
        if self._store is None:
            return False
        return await self._thread.until_done(partial(self._store.log.has_delivery, delivery_id(message)))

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
                told_at = time.monotonic()
                self._acker.in_progress(self._in_flight.replies(received_before_ns=time.time_ns() - interval * 1e9))

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            await self._thread.until_done(self._destination.tick)

    async def _measure_space(self, store: Store) -> None:
        while space := await self._thread.until_done(store.log.storage.space):
            self._observer.space(*space)
            await asyncio.sleep(_SPACE_SECONDS)

    async def _look_at_consumer(self) -> None:
        """Keep the backlog known. It waits for nothing of the store's, so it goes on in an outage."""
        while True:
            await asyncio.sleep(_PULSE_SECONDS)
            if not self._consumer.seen_within(1):
                with suppress(NatsUnavailable):
                    await self._consumer.refresh()
