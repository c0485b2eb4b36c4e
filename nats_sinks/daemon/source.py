"""Moves the messages of one consumer to their stores.

The ACK rule is all in `_commit`, `_not_elsewhere`, `_needing_letters` and `_publish_rejects`:

1. A message is acknowledged only after `append` has returned for it, or another store was seen to have it.
2. If its store has the DLQ and its verdict is `quarantined`, only after the DLQ has confirmed it too. The same holds
   for an excluded message whose record was erased before it came again, since its letter is its only copy.
3. Any other fault holds the message. Nothing here ever terminates or drops one.
"""

import asyncio
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from nats_sinks.admission.admit import Admission
from nats_sinks.admission.policy import EXCLUDED
from nats_sinks.common.retry import Retrier
from nats_sinks.config.model import Config
from nats_sinks.daemon import ownership
from nats_sinks.daemon.accountant import Accountant
from nats_sinks.daemon.admission_pool import AdmissionPool, Intake
from nats_sinks.daemon.artifacts import Fetcher, Manifests
from nats_sinks.daemon.blockers import Blockers
from nats_sinks.daemon.books import Books
from nats_sinks.daemon.healing import Healer
from nats_sinks.daemon.in_flight import InFlight, rejects_of
from nats_sinks.daemon.lag import Lag
from nats_sinks.daemon.letters_sent import LettersSent
from nats_sinks.daemon.observer import Observer
from nats_sinks.daemon.outlet import Journal, Outlet
from nats_sinks.daemon.placement import find_elsewhere
from nats_sinks.daemon.rejects import RejectPublisher
from nats_sinks.daemon.tasks import Tasks
from nats_sinks.errors import ConfigError, NatsUnavailable
from nats_sinks.jetstream.acks import Acker
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.consumer import Consumer
from nats_sinks.jetstream.dlq import DeadLetterStream
from nats_sinks.jetstream.pulls import Puller
from nats_sinks.jetstream.streams import StreamInfo, StreamNotFound, stream_info
from nats_sinks.records.batch import Batch
from nats_sinks.records.envelope import Delivery
from nats_sinks.store.contract import Outcome
from nats_sinks.store.destination import Verdict

_LOOK_SECONDS = 0.5
_LAG_SECONDS = 2.0
_REDELIVERED = Outcome(Verdict.STORED, redelivered=True)


class Shared(NamedTuple):
    """What all sources of a daemon use."""

    outlets: Sequence[Outlet]
    admission: Admission
    pool: AdmissionPool
    observer: Observer
    tasks: Tasks
    dlq_retrier: Retrier
    artifact_retrier: Retrier
    tables: list[InFlight]
    """Each source adds its own."""


class Source:
    stream: StreamInfo
    """As it was at the start."""

    def __init__(self, config: Config, shared: Shared) -> None:
        self.config, self._shared = config, shared
        self._outlets, self._observer, self._tasks = shared.outlets, shared.observer, shared.tasks
        self._in_flight = InFlight(config.delivery, [partial(_is_down, outlet) for outlet in shared.outlets])
        shared.tables.append(self._in_flight)
        self._intake = Intake(self._in_flight, [])
        self.connection = Connection(config.nats, reads_content=True)
        self.consumer = Consumer(self.connection, config)
        self._blockers = Blockers(self.connection, self.consumer, config, self._observer)
        self._acker = Acker(self.connection, self.consumer, self._blockers.permissions, self._observer.acked)
        self._puller = Puller(
            self.connection, self.consumer, config.delivery, self._take, self._has_room, self._busy_sources
        )
        self._accountant: Accountant | None = None
        self._letters_sent: LettersSent | None = None
        self._lag = Lag()
        self._routes_changed_at_ns = 0
        self._bound_in_epoch = -1
        self._early_epoch: int | None = None
        """During a head start, the one connection on which it may pull."""

    # The ACK rule

    async def _commit(self, batch: Batch, outlet: Outlet) -> None:
        await outlet.opened.wait()
        started = time.monotonic()
        if len(self._outlets) > 1 and not (batch := await self._not_elsewhere(batch, outlet)):
            return
        outcomes = (await outlet.thread.until_done(partial(outlet.destination.append, batch))).outcomes
        self._committed(batch, outcomes, time.monotonic() - started)
        outlet.committed()
        rejected = self._needing_letters(batch, outcomes)
        if rejected and outlet.config.dead_letter.active_subject:
            self._hold_for_dlq(batch.select(list(rejected)), rejected.values())
            batch = batch.select([position for position in range(len(batch)) if position not in rejected])
        elif any(outcome.reason == EXCLUDED for outcome in rejected.values()):
            raise ConfigError("A message that policy excluded earlier still needs its DLQ. Set dead_letter.subject.")
        await self._acker.ack(batch)

    async def _not_elsewhere(self, batch: Batch, outlet: Outlet) -> Batch:
        """Settle what another store has. What one may have is let go, and comes again."""
        others = [each for each in self._outlets if each is not outlet]
        elsewhere, unknown, rejected = await find_elsewhere(batch, others, self._routes_changed_at_ns)
        if elsewhere:
            stored = batch.select(sorted(elsewhere))
            self._committed(stored, dict.fromkeys(range(len(stored)), _REDELIVERED), 0)
            if rejected:
                self._hold_for_dlq(batch.select(list(rejected)), rejected.values())
            await self._acker.ack(batch.select(sorted(elsewhere - rejected.keys())))
        skipped = elsewhere | unknown
        return batch.select([at for at in range(len(batch)) if at not in skipped]) if skipped else batch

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

    # Starting, in this order

    async def bind(self, *, drain: bool) -> None:
        self._bound_in_epoch = self.connection.epoch
        await self.consumer.bind()
        if subject := self.config.dead_letter.active_subject:
            dlq = await DeadLetterStream.find(self.connection, subject, self.consumer.info.filters)
            self._tasks.start(self._publish_rejects(RejectPublisher(dlq, self._in_flight, self._shared.dlq_retrier)))
        self.stream = await stream_info(self.connection, self.config.nats.stream)
        self._tasks.start(self._say_in_progress(), self._look_at_consumer(), self._blockers.watch(drain=drain))

    async def start_artifacts(self) -> None:
        for number, outlet in enumerate(self._outlets):
            if artifacts := outlet.config.artifacts:
                fetcher = Fetcher(self.connection, artifacts)
                await fetcher.start()
                manifests = Manifests(
                    fetcher,
                    wait_seconds=artifacts.wait_seconds,
                    dead_letter_subject=outlet.config.dead_letter.active_subject,
                    in_flight=self._in_flight,
                    store=number,
                    derive=outlet.destination.derive,
                    tasks=self._tasks,
                    retrier=self._shared.artifact_retrier,
                    is_recorded=outlet.has_record_of,
                )
                self._intake.manifests.append(manifests)

    def trust_stream(self, routes_changed_at_ns: int) -> None:
        """Allow pulls before `start_evidence`: the stream, as `bind` saw it, is the one that the logs know."""
        self._routes_changed_at_ns, self._early_epoch = routes_changed_at_ns, self._bound_in_epoch

    @property
    def is_alone_on_known_stream(self) -> bool:
        if self._accountant:
            return self._accountant.knows_stream and not self._accountant.has_peers
        return self._early_epoch == self.connection.epoch

    async def start_evidence(self, journal: Journal, store_id: str, routes_changed_at_ns: int) -> None:
        """Start what only a store has: its account of the stream, and notices of letters."""
        first = self._outlets[0]
        assert first.store
        self._routes_changed_at_ns = routes_changed_at_ns
        await ownership.name_store(self.consumer, self.config, store_id)
        books = await Books.open(journal, self._observer)
        healer = Healer(self.connection, self._in_flight, self._admit, self._observer)
        accountant = Accountant(self.connection, self.consumer, self._puller, self._in_flight, books, healer)
        await accountant.start()
        self._accountant, self._early_epoch = accountant, None
        if self.config.dead_letter.active_subject:
            self._letters_sent = LettersSent(self.consumer, first.store.log, first.thread)
            self._tasks.start(self._letters_sent.keep_up())

    def start_pulling(self) -> None:
        self._tasks.start(
            *map(self._commit_batches, range(len(self._outlets))), self._puller.watch(), self._watch_lag()
        )

    def start_accounting(self) -> None:
        if self._accountant:
            self._tasks.start(self._accountant.keep_up())
            if len(self._outlets) > 1:
                self._tasks.start(self._accountant.ride_out_outages(lambda: any(map(_is_down, self._outlets))))

    # Stopping, in this order

    async def drained(self) -> None:
        while True:
            await asyncio.sleep(0.02)
            if not self._in_flight.on_main_path:
                with suppress(NatsUnavailable):
                    await self.consumer.refresh()
            info = self.consumer.info
            if info.done_through >= self.stream.last or not (info.pending or info.unacknowledged):
                break
        if self._accountant:
            await self._accountant.close_books()

    async def stop_pulling(self) -> None:
        if self._accountant:
            self._accountant.stop()
        await self._puller.stop()

    async def hands_empty(self) -> None:
        """Wait for what is in hand, unless it is held up by a fault."""
        while not all(outlet.thread.retrier.holding for outlet in self._outlets):
            publishing = self._in_flight.has_rejects and not self._shared.dlq_retrier.holding
            holding = [outlet.thread.retrier.holding for outlet in self._outlets]
            if not (self._in_flight.on_main_path > self._in_flight.waiting_for(holding) or publishing):
                return
            await asyncio.sleep(0.005)

    async def confirm_acks(self) -> None:
        await self._acker.confirm()

    async def finish_accounts(self) -> None:
        if self._accountant:
            await self._accountant.finish()

    async def finish_letters(self) -> None:
        if self._letters_sent:
            await self._letters_sent.finish()

    async def give_back(self) -> None:
        self._acker.give_back(self._in_flight.replies())
        await self.connection.flush()

    # While it runs

    def _take(self, deliveries: list[Delivery]) -> None:
        if self._accountant:
            self._accountant.attendance.received(deliveries)
        self._admit(deliveries)

    def _admit(self, deliveries: list[Delivery]) -> None:
        self._observer.fetched(len(deliveries))
        self._shared.pool.take(deliveries, self._intake)

    def _has_room(self) -> bool:
        if self._early_epoch is not None:
            # Once all stores work, pulls pause so that the accounts can start.
            is_outage = any(outlet.is_down or not outlet.opened.is_set() for outlet in self._outlets)
            if not (is_outage and self._early_epoch == self.connection.epoch):
                return False
        if self._accountant and not self._accountant.may_pull:
            return False
        if all(outlet.thread.retrier.holding for outlet in self._outlets):
            return False
        return self._in_flight.has_room(dlq_is_down=self._shared.dlq_retrier.holding, busy_sources=self._busy_sources())

    def _busy_sources(self) -> int:
        """Count this one, and the others that have messages on their way to a store."""
        return 1 + sum(table is not self._in_flight and table.on_main_path > 0 for table in self._shared.tables)

    async def _commit_batches(self, store: int) -> None:
        while True:
            await self._commit(await self._in_flight.next_batch(store), self._outlets[store])
            self._in_flight.batch_done(store)
            self._puller.refill()

    def _committed(self, batch: Batch, outcomes: Mapping[int, Outcome], seconds: float) -> None:
        self._observer.committed(batch, outcomes, seconds)
        self._lag.committed(batch, outcomes)
        if self._accountant:
            self._accountant.committed(batch)

    def _hold_for_dlq(self, batch: Batch, outcomes: Iterable[Outcome]) -> None:
        batch.derived = [None] * len(batch)  # It can be as large as the lines, and only `append` needed it.
        wholes = (self._shared.admission.whole(each) if each else None for each in batch.excluded)
        self._in_flight.hold_rejects(rejects_of(batch, outcomes, wholes), dlq_is_down=self._shared.dlq_retrier.holding)

    async def _say_in_progress(self) -> None:
        """Tell the server that we still have what we hold."""
        told_at = time.monotonic()
        while True:
            interval = self.consumer.info.ack_wait_seconds / 4
            await asyncio.sleep(min(_LOOK_SECONDS, interval))
            if time.monotonic() - told_at >= interval * 0.9:
                told_at = time.monotonic()
                self._acker.in_progress(self._in_flight.replies(received_before_ns=time.time_ns() - interval * 1e9))

    async def _look_at_consumer(self) -> None:
        """Keep the backlog known. It waits for nothing of the store's, so it goes on in an outage."""
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            if not self.consumer.seen_within(1):
                with suppress(NatsUnavailable):
                    await self.consumer.refresh()

    async def _watch_lag(self) -> None:
        while True:
            with suppress(NatsUnavailable, StreamNotFound):  # The consumer's watchers say so.
                stream = await stream_info(self.connection, self.config.nats.stream)
                self._observer.source(self.config.source_name, self._lag.state(self.consumer.info, stream))
            await asyncio.sleep(_LAG_SECONDS)


def _is_down(outlet: Outlet) -> bool:
    return outlet.is_down
