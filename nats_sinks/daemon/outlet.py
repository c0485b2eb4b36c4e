"""A store or sink as the daemon has it open, with the one thread that calls it."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial

from nats_sinks.common.call_thread import CallThread
from nats_sinks.common.retry import Retrier
from nats_sinks.config.model import Config
from nats_sinks.config.routing import DEFAULT_STORE
from nats_sinks.daemon.observer import Observer
from nats_sinks.records.envelope import Delivery
from nats_sinks.records.record import Notice, Ref, delivery_id
from nats_sinks.store.contract import Sink
from nats_sinks.store.destination import Destination, SinkDestination
from nats_sinks.store.log import Log
from nats_sinks.store.reader import OnDamage, Reader
from nats_sinks.store.store import Store
from nats_sinks.store.union import UnionStorage

_TICK_SECONDS = 0.1
_SILENT_SECONDS = 2.0


def retrier_for(what: str, config: Config, observer: Observer) -> Retrier:
    first_ms, longest_ms = config.delivery.retry_backoff_ms, config.delivery.retry_backoff_max_ms
    return Retrier(what, observer, first_seconds=first_ms / 1000, longest_seconds=longest_ms / 1000)


class Outlet:
    def __init__(self, config: Config, sink: Sink, observer: Observer, on_commit: Callable[[str], None]) -> None:
        self.committed = partial(on_commit, config.store_name)
        self.config, self.sink, self.name = config, sink, config.store_name
        self.store = sink if isinstance(sink, Store) else None
        self.destination: Destination = self.store.log if self.store else SinkDestination(sink)
        what = "store" if self.name == DEFAULT_STORE else f"store {self.name}"
        self.thread = CallThread("sink", retrier_for(what, config, observer))
        self.opened = asyncio.Event()
        """It has passed the checks of a start, and may be written."""

    @property
    def busy_seconds(self) -> float:
        return time.monotonic() - (self.thread.busy_since or time.monotonic())

    @property
    def is_down(self) -> bool:
        """Whether it fails, or is so slow to answer that other stores should not wait for it."""
        return self.thread.retrier.holding or self.busy_seconds > _SILENT_SECONDS

    async def keep_ticking(self) -> None:
        await self.opened.wait()
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            await self.thread.until_done(self.destination.tick)

    async def has_record_of(self, message: Delivery) -> bool:
        if self.store is None:
            return False
        await self.opened.wait()
        return await self.thread.until_done(partial(self.store.log.has_delivery, delivery_id(message)))

    async def close(self) -> None:
        await self.thread.close(self.destination.stop)


class Journal:
    """Where accounting reads and enters its notices: with one store, that store's log, on its thread."""

    def __init__(self, log: Log, thread: CallThread) -> None:
        self._log, self.thread, self.is_shared = log, thread, log.is_shared

    def reader(self) -> Reader:
        return self._log.reader()

    def add_notices(self, notices: Sequence[Notice]) -> list[Ref]:
        return self._log.add_notices(notices)

    def is_of_a_worker(self, log: str) -> bool:
        """Say whether workers enter their notices in that log's store."""
        return True

    async def close(self) -> None:
        pass


class JointJournal(Journal):
    """Reads all stores, and writes to the first. It has its own thread, so that one's outage holds up no other."""

    def __init__(self, stores: Sequence[Store], first_thread: CallThread, retrier: Retrier) -> None:
        super().__init__(stores[0].log, CallThread("accounting", retrier))
        self._first_thread, self._loop = first_thread, asyncio.get_running_loop()
        self._storages = [store.make_storage() for store in stores]
        self._storage = UnionStorage(self._storages, all_are_used=True)
        self._own_logs: list[str] = []

    def reader(self) -> Reader:
        reader = Reader(self._storage, self._log.state.trusted_keys(), OnDamage.SKIP)
        reader.check_heads()
        self._own_logs = [log for log in reader.heads if self._storage.part_with(log) is self._storages[0]]
        return reader

    def add_notices(self, notices: Sequence[Notice]) -> list[Ref]:
        adding = self._first_thread.once(partial(self._log.add_notices, notices))
        return asyncio.run_coroutine_threadsafe(adding, self._loop).result()

    def is_of_a_worker(self, log: str) -> bool:
        return log in self._own_logs

    async def close(self) -> None:
        await self.thread.close(self._storage.close)
