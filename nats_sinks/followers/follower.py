"""What all followers share: reading the logs from a durable cursor, and delivering at least once."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import ClassVar

from nats_sinks.common.call_thread import CallThread
from nats_sinks.common.retry import Retrier
from nats_sinks.config.model import Config
from nats_sinks.errors import CustodyError, IntegrityError, StoreUnavailable
from nats_sinks.followers.tail import Tail
from nats_sinks.ledger.commit import Commit
from nats_sinks.store.checks import contradiction
from nats_sinks.store.cursors import Cursors
from nats_sinks.store.plugins import open_store

# Commits that come within this time are passed on together, since each pass syncs a cursor.
_PAUSE_SECONDS = 0.02

logger = logging.getLogger(__name__)


class LogHeld(StoreUnavailable):
    """One log cannot be delivered for now. The others are still tried."""


class FollowerLoop(ABC):
    """Follows every log of a store, whichever worker holds it, if any does.

    It has its own thread, opened store and retrier, so it never delays an ACK.
    """

    poll_seconds: ClassVar[float] = 1.0
    """It looks this often unless it is woken, for what other workers and commands have written."""
    stops_daemon: ClassVar[bool] = False
    """Whether a CustodyError that cannot pass is raised. Otherwise it is retried like any other fault."""

    def __init__(self, name: str, target: str, config: Config, retrier: Retrier) -> None:
        """`config` has one store. `target` has no secret in it, and a follower with a new one starts over."""
        self.name, self.store_name, self.retrier = name, config.store_name, retrier
        self.fault: Exception | None = None
        """The last one."""
        self.progress_at = time.monotonic()
        self._cursors, self._tail = Cursors(config, name, target), Tail(open_store(config))
        self._thread = CallThread(name, retrier)
        self._woken, self._delivering = asyncio.Event(), asyncio.Lock()

    @abstractmethod
    async def _deliver_all(self) -> dict[str, int]:
        """Pass on what the logs have now, and return their sizes."""

    def wake(self) -> None:
        self._woken.set()

    async def follow(self) -> None:
        while True:
            self._woken.clear()
            await self.catch_up()
            await asyncio.sleep(_PAUSE_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(self.poll_seconds):
                    await self._woken.wait()

    async def catch_up(self) -> dict[str, int]:
        """Deliver all that the logs have now, however many attempts that takes. Returns their sizes."""
        async with self._delivering:
            return await self._deliver_all()

    async def drain(self) -> None:
        """Do as `catch_up`, and also wait for what another worker is delivering. `follow` must be running."""
        sizes, before = await self.catch_up(), None

        def count_left() -> int:
            return sum(max(0, size - self._cursors.size(log)) for log, size in sizes.items())

        while left := await self._in_thread(count_left):
            if left != before:
                before, self.progress_at = left, time.monotonic()
            await asyncio.sleep(0.1)

    async def close(self) -> None:
        with suppress(CustodyError):
            await self._thread.close(self._release)

    def _release(self) -> None:
        """Make the thread's last call."""
        self._tail.store.stop()

    async def _retry[T](self, attempt: Callable[[], Awaitable[T]]) -> T:
        async def guarded() -> T:
            try:
                return await attempt()
            except Exception as error:
                self.fault = error
                if isinstance(error, CustodyError) and not self.stops_daemon:
                    raise StoreUnavailable(str(error)) from None
                raise

        return await self.retrier(guarded)

    async def _in_thread[T](self, call: Callable[[], T]) -> T:
        """Repeat the call until it works."""
        return await self._retry(partial(self._thread.once, call))

    def _move_cursor(self, log: str, size: int, checkpoint: str | None = None) -> None:
        self._cursors.move(log, size, checkpoint)
        self.progress_at = time.monotonic()


class Follower(FollowerLoop):
    """Delivers a log at a time. Its cursor moves to the head once `deliver` has returned."""

    def __init__(self, name: str, target: str, config: Config, retrier: Retrier) -> None:
        super().__init__(name, target, config, retrier)
        self._compared: set[str] = set()
        """The logs that were seen to have grown from their cursor's checkpoint."""

    @abstractmethod
    async def deliver(self, log: str, start: int, head: Commit) -> None:
        """Deliver a log from the entry `start` up to `head`, or raise. It may be asked for the same again."""

    async def _deliver_all(self) -> dict[str, int]:
        return await self._retry(self._deliver_each_log)

    async def _deliver_each_log(self) -> dict[str, int]:
        heads, damage = await self._thread.once(self._heads), None
        for log, head in heads.items():
            try:
                await self._deliver_log(log, head)
            except (IntegrityError, LogHeld) as error:  # It must not hold the other logs up.
                damage = damage or error
        if damage:
            raise damage
        return {log: head.size for log, head in heads.items()}

    async def _deliver_log(self, log: str, head: Commit) -> None:
        if (start := await self._thread.once(partial(self._start_of, log))) < head.size:
            await self.deliver(log, start, head)
            await self._thread.once(partial(self._move_cursor, log, head.size, head.checkpoint))

    def _start_of(self, log: str) -> int:
        cursor, store = self._cursors.read(log), self._tail.store
        if log not in self._compared:
            why = cursor.checkpoint and contradiction(store.storage, log, cursor.checkpoint)
            if why and log not in store.closed_logs():
                logger.warning("The follower %s starts log %s over, since it was restored: %s.", self.name, log, why)
                self._cursors.move(log, 0, also_back=True)
                return 0
            self._compared.add(log)
        return cursor.size

    def _heads(self) -> dict[str, Commit]:
        return self._tail.reader().signed_heads()
