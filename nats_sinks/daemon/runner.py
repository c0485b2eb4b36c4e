"""Starts and stops a daemon's sources and stores. The ACK rule is in `source.py`."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, ExitStack, closing
from functools import partial
from typing import Any

from nats_sinks.admission.routes import Router
from nats_sinks.config.model import Config
from nats_sinks.daemon import ownership, placement, recovery
from nats_sinks.daemon.admission_pool import AdmissionPool, worker_count
from nats_sinks.daemon.following import Followers
from nats_sinks.daemon.head_start import HeadStart
from nats_sinks.daemon.observer import Observer, Observers, Pulse
from nats_sinks.daemon.outlet import JointJournal, Journal, Outlet, retrier_for
from nats_sinks.daemon.reporter import Reporter
from nats_sinks.daemon.source import Shared, Source
from nats_sinks.daemon.tasks import Tasks, all_of
from nats_sinks.daemon.uploads import Uploads
from nats_sinks.errors import CustodyError, LeftBehind, StoreUnavailable
from nats_sinks.followers import checkpoints
from nats_sinks.store.contract import Sink
from nats_sinks.store.digest_key import digest_key_for_writing
from nats_sinks.store.plugins import make_sink, open_stores
from nats_sinks.store.state import State
from nats_sinks.store.store import Store

_PULSE_SECONDS = 0.5
_OPENING_SECONDS = 0.01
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
        self._observer = observer = Observers(Reporter(), *observers)
        self._digest_key = digest_key_for_writing(config)
        router = Router(config, self._digest_key)
        if sink and config.stores:
            raise ValueError("a config with `stores` names its own sinks")
        sinks: Sequence[Sink] = open_stores(config) if config.stores else [sink or make_sink(config)]
        named = zip(config.store_names, sinks, strict=True)
        self._followers = Followers(config, observer)
        self._outlets = [Outlet(config.for_store(name), each, observer, self._followers.wake) for name, each in named]
        self._stores = {outlet: outlet.store for outlet in self._outlets if outlet.store}
        self._journal: Journal | None = None
        self._uploads = Uploads(self._outlets, observer)
        self._stopping = asyncio.Event()
        self._tasks = Tasks()
        self._locks = ExitStack()
        self._left_behind: list[str] = []
        # Manifests wait in this process for their objects, so there are no workers with artifacts.
        workers = worker_count() if fork and not config.artifacts else 0
        self._pool = AdmissionPool(router, [outlet.destination.derive for outlet in self._outlets], workers)
        shared = Shared(
            outlets=self._outlets,
            admission=router.admissions[0],
            pool=self._pool,
            observer=observer,
            tasks=self._tasks,
            dlq_retrier=retrier_for("dlq", config, observer),
            artifact_retrier=retrier_for("artifacts", config, observer),
            tables=[],
        )
        self._sources = [Source(each, shared) for each in config.by_source()]
        self._head_start = HeadStart(config, self._outlets, self._sources)
        self._routes_changed_at_ns = 0

    def stop(self) -> None:
        """Stop pulling, store what is in hand, and let `run` return."""
        self._stopping.set()

    async def run(self, *, drain: bool = False) -> None:
        """Store messages. With `drain`, return once what was there at the start is stored. Raises CustodyError."""
        async with AsyncExitStack() as stack:
            stack.callback(self._pool.close)
            stack.enter_context(self._locks)
            for source in self._sources:
                await stack.enter_async_context(source.connection)
            stack.push_async_callback(self._shut_down)
            await self._tasks.until_one_ends(self._stopping.wait(), self._start_and_pull(drain))
            await self._finish()
            if drain:
                await self._end_drain(self._tasks, self._followers.drain)
        if drain:
            await self._end_drain(Tasks(), self._uploads.archive)
        if self._left_behind:
            raise CustodyError("\n".join(self._left_behind))
        self._observer.stopped()

    # Starting

    async def _start_and_pull(self, drain: bool) -> None:
        self._tasks.start(*self._pool.keepers())
        for source in self._sources:
            await source.bind(drain=drain)
        self._tasks.start(self._pulse())
        if subject := self._stores and self._config.ledger.checkpoint_subject:
            for source in self._sources:
                checkpoints.refuse_loop(subject, source.stream, source.consumer.info.filters)
        changed_at_ns = await self._head_start.take()
        if changed_at_ns is None or drain:
            await self._require_same_stores()
            were_used = any([await self._open(outlet) for outlet in self._outlets])
        else:
            were_used = True
            await self._open_all_that_answer(changed_at_ns)
        is_early = not all(outlet.opened.is_set() for outlet in self._outlets)
        for source in self._sources:
            await source.start_artifacts()
        if is_early:
            await self._start_pulling()
            for outlet in self._outlets:
                await outlet.opened.wait()
        if self._stores:
            await self._start_evidence(were_used)
        if not is_early:
            await self._start_pulling()
        for source in self._sources:
            source.start_accounting()
        await (self._each_source(Source.drained) if drain else asyncio.Event().wait())

    async def _require_same_stores(self) -> None:
        """Before any is opened, or a mistyped place would become a new store."""
        if self._config.stores:
            ids = [await outlet.thread.until_done(partial(_known_id, store)) for outlet, store in self._stores.items()]
            if ids[0]:
                placement.require_same_stores(State(self._config.ledger), ids[0], lambda: ids)

    async def _open(self, outlet: Outlet) -> bool:
        """Returns whether it is one of several stores, and had a log."""
        store, call = outlet.store, outlet.thread.until_done
        if store and outlet is self._outlets[0]:
            for source in self._sources:
                await call(partial(ownership.refuse_other_store, store, source.consumer.info))
        was_used = bool(store and len(self._outlets) > 1 and await call(partial(_is_used, store)))
        await call(outlet.destination.start)
        if store:
            self._locks.enter_context(store.log.state.running(await call(store.log.store_id)))
            await call(partial(recovery.prepare, store, self._digest_key))
        outlet.opened.set()
        return was_used

    async def _open_all_that_answer(self, routes_changed_at_ns: int) -> None:
        """Return once some store is open, and each other one is open or down. Those are tried on."""

        async def reopen(outlet: Outlet, store: Store) -> None:
            await outlet.thread.until_done(partial(_require_used, store))
            await self._open(outlet)

        self._tasks.start(*(reopen(*each) for each in self._stores.items()))
        while True:
            closed = [outlet for outlet in self._outlets if not outlet.opened.is_set()]
            if len(closed) < len(self._outlets) and all(outlet.is_down for outlet in closed):
                break
            await asyncio.sleep(_OPENING_SECONDS)
        self._routes_changed_at_ns = routes_changed_at_ns
        for source in self._sources:
            source.trust_stream(routes_changed_at_ns)

    async def _start_evidence(self, were_used: bool) -> None:
        config, first = self._config, self._outlets[0]
        ids = [await outlet.thread.until_done(store.log.store_id) for outlet, store in self._stores.items()]
        newest_ns = max(source.stream.last_at_ns or 0 for source in self._sources)
        self._routes_changed_at_ns = placement.adopt_routes(config, ids, were_used=were_used, newest_ns=newest_ns)
        if config.stores:
            retrier = retrier_for("accounting", config, self._observer)
            self._journal = JointJournal(list(self._stores.values()), first.thread, retrier)
        else:
            self._journal = Journal(self._stores[first].log, first.thread)
        for source in self._sources:
            await source.start_evidence(self._journal, ids[0], self._routes_changed_at_ns)
        self._tasks.start(self._measure_space())

    async def _start_pulling(self) -> None:
        if self._stores:
            self._followers.start(self._tasks, self._sources[0].connection, self._outlets)
            self._tasks.start(self._uploads.keep_up())
        places = [
            outlet.store.describe() if outlet.store else await outlet.thread.until_done(outlet.sink.describe)
            for outlet in self._outlets
        ]
        consumers = [f"stream {each.consumer.stream}, consumer {each.consumer.name}" for each in self._sources]
        self._observer.started(f"{self._sources[0].connection.address}, {'; '.join(consumers)}", "; ".join(places))
        self._tasks.start(*(outlet.keep_ticking() for outlet in self._outlets))
        for source in self._sources:
            source.start_pulling()

    # Stopping

    async def _each_source(self, step: Callable[[Source], Coroutine[Any, Any, None]]) -> None:
        await all_of(*map(step, self._sources))

    async def _finish(self) -> None:
        """Take the steps of a clean stop. None waits long, or for a store that is down."""
        self._observer.stopping()
        await self._each_source(Source.stop_pulling)
        await self._tasks.until_one_ends(self._each_source(Source.hands_empty), asyncio.sleep(_FINISH_SECONDS))
        await self._each_source(Source.confirm_acks)
        if self._config.stores:
            leaving = self._head_start.leave(self._routes_changed_at_ns)
            await self._tasks.until_one_ends(leaving, asyncio.sleep(_LAST_STEP_SECONDS))
        if any(outlet.thread.retrier.holding for outlet in self._outlets):
            return
        if not all(source.connection.connected for source in self._sources):
            return
        await self._tasks.until_one_ends(self._each_source(Source.finish_accounts), asyncio.sleep(_FINISH_SECONDS))
        await self._tasks.until_one_ends(self._each_source(Source.finish_letters), asyncio.sleep(_LAST_STEP_SECONDS))
        await self._tasks.until_one_ends(self._followers.finish(), asyncio.sleep(_LAST_STEP_SECONDS))

    async def _end_drain(self, tasks: Tasks, step: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """A step that fails is reported at the end, and does not keep the next from running."""
        try:
            if not self._stopping.is_set():
                await tasks.until_one_ends(self._stopping.wait(), step())
        except LeftBehind as error:
            self._left_behind.append(str(error))

    async def _shut_down(self) -> None:
        async with AsyncExitStack() as stack:
            for outlet in self._outlets:
                stack.push_async_callback(outlet.close)
            if self._journal:
                stack.push_async_callback(self._journal.close)
            stack.push_async_callback(self._followers.close)
            stack.push_async_callback(self._uploads.close)
            await self._tasks.cancel()
            await self._each_source(Source.give_back)

    # While it runs

    async def _pulse(self) -> None:
        """Tell the observers that we are alive."""
        while True:
            consumers = [source.consumer.info for source in self._sources]
            pulse = Pulse(
                connected=all(source.connection.connected for source in self._sources),
                pending=sum(info.pending for info in consumers),
                unacknowledged=sum(info.unacknowledged for info in consumers),
                busy_seconds=max(outlet.busy_seconds for outlet in self._outlets),
            )
            self._observer.pulse(pulse)
            await asyncio.sleep(_PULSE_SECONDS)

    async def _measure_space(self) -> None:
        """Report what all file stores take, and the least that any has left."""
        while True:
            spaces = [await outlet.thread.until_done(store.log.storage.space) for outlet, store in self._stores.items()]
            if not (known := list(filter(None, spaces))):
                return
            self._observer.space(sum(each.used_bytes for each in known), min(each.free_bytes for each in known))
            await asyncio.sleep(_SPACE_SECONDS)


def _known_id(store: Store) -> str | None:
    with closing(store.storage):
        return store.known_id()


def _is_used(store: Store) -> bool:
    return store.log.storage.exists() and bool(store.log.storage.logs())


def _require_used(store: Store) -> None:
    if not _is_used(store):
        advice = f"If it is gone for good, run `nats-sink recover CONFIG --accept --store {store.config.store_name}`"
        raise StoreUnavailable(f"The store {store.describe()} is gone. Mount it or move it back. {advice}.")
