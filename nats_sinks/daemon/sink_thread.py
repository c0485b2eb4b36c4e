"""Runs every call to the sink on one thread, so that the next batch is prepared while this one syncs."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, TypeVar

from nats_sinks.daemon.retry import Retrier

T = TypeVar("T")


class SinkThread:
    """Not an executor, since Python waits at exit for those, and a dead disk can block for ever."""

    def __init__(self, retrier: Retrier) -> None:
        self.retrier = retrier
        self.busy_since: float | None = None
        self._loop = asyncio.get_running_loop()
        self._calls: SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None] = SimpleQueue()
        self._turn = asyncio.Lock()
        threading.Thread(target=self._serve, name="sink", daemon=True).start()

    async def once(self, call: Callable[[], T]) -> T:
        future: asyncio.Future[T] = self._loop.create_future()
        self._calls.put((call, future))
        return await future

    async def until_done(self, call: Callable[[], T]) -> T:
        """Other callers wait meanwhile, so that a store in trouble sees one attempt per backoff."""

        async def attempt() -> T:
            return await self.once(call)

        async with self._turn:
            return await self.retrier(attempt)

    def close(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        while item := self._calls.get():
            self._run(*item)
            del item  # It holds a whole batch.

    def _run(self, call: Callable[[], Any], future: asyncio.Future[Any]) -> None:
        self.busy_since = time.monotonic()
        try:
            settle, value = future.set_result, call()
        except Exception as error:
            settle, value = future.set_exception, error
        self.busy_since = None
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(lambda: future.done() or settle(value))
