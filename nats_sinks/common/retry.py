"""The one place that waits and tries again."""

import asyncio
import gc
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Protocol

import tenacity

from nats_sinks.errors import CustodyError, NatsUnavailable, StoreUnavailable


class Listener(Protocol):
    def holding(self, what: str, error: BaseException) -> None: ...

    def resumed(self, what: str) -> None: ...


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, CustodyError):
        return isinstance(error, StoreUnavailable | NatsUnavailable)
    return isinstance(error, Exception)


class Retrier:
    """Repeats the calls to one destination until they work, with backoff and without limit.

    Calls that have failed take turns, so the destination sees one retry for each pause however many wait, and a call
    that always fails keeps no other from trying. The first retry that works lets all the others go.
    """

    def __init__(self, what: str, listener: Listener, *, first_seconds: float, longest_seconds: float) -> None:
        self._what, self._listener = what, listener
        self._pause = self._first_pause = min(first_seconds, longest_seconds)
        self._longest_pause = longest_seconds
        self._turn = asyncio.Lock()
        self._works = asyncio.Event()
        self._works.set()

    @property
    def holding(self) -> bool:
        return not self._works.is_set()

    async def __call__[T](self, attempt: Callable[[], Awaitable[T]]) -> T:
        try:
            return await attempt()  # Setting tenacity up would add a tenth to a lone message's delay.
        except Exception as error:
            if not _may_pass(error):
                raise
            self._failed(error)
        await self._wait_for_turn()
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(_may_pass),
            before_sleep=lambda state: self._failed(state.outcome.exception() if state.outcome else None),
            sleep=lambda seconds: self._wait_for_turn(),
            reraise=True,
        )
        result: T = await retrying(attempt)
        if self.holding:
            self._works.set()
            self._pause = self._first_pause
            self._listener.resumed(self._what)
            gc.collect()
        return result

    def _failed(self, error: BaseException | None) -> None:
        self._works.clear()
        if error:
            self._listener.holding(self._what, error)

    async def _wait_for_turn(self) -> None:
        async with self._turn:
            if not self.holding:
                return
            # An exception and its frames are a cycle that holds the batch, and automatic collections are rare here.
            gc.collect()
            pause = self._pause + random.uniform(0, self._first_pause / 2)
            self._pause = min(2 * self._pause, self._longest_pause)
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._works.wait()
