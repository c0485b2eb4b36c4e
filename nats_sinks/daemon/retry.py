"""The one place that waits and tries again."""

import asyncio
import gc
from collections.abc import Awaitable, Callable
from typing import TypeVar

import tenacity

from nats_sinks.config.transport import DeliveryConfig
from nats_sinks.daemon.observer import Observer
from nats_sinks.errors import CustodyError, NatsUnavailable, StoreUnavailable

T = TypeVar("T")


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, CustodyError):
        return isinstance(error, StoreUnavailable | NatsUnavailable)
    return isinstance(error, Exception)


class Retrier:
    """Repeats a call until it works, with backoff and without limit."""

    def __init__(self, what: str, config: DeliveryConfig, observer: Observer) -> None:
        self._what, self._observer = what, observer
        first, longest = config.retry_backoff_ms / 1000, config.retry_backoff_max_ms / 1000
        self._first_wait = min(first, longest)
        self._wait = tenacity.wait_exponential(multiplier=2 * first, max=longest) + tenacity.wait_random(0, first / 2)
        self.holding = False

    async def __call__(self, attempt: Callable[[], Awaitable[T]]) -> T:
        try:
            result = await attempt()  # Setting tenacity up would add a tenth to a lone message's delay.
        except Exception as error:
            if not _may_pass(error):
                raise
            self._failed(error)
        else:
            return self._succeeded(result)
        await asyncio.sleep(self._first_wait)
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(_may_pass),
            wait=self._wait,
            before_sleep=lambda state: self._failed(state.outcome.exception() if state.outcome else None),
            reraise=True,
        )
        return self._succeeded(await retrying(attempt))

    def _succeeded(self, result: T) -> T:
        if self.holding:
            self.holding = False
            self._observer.resumed(self._what)
            gc.collect()
        return result

    def _failed(self, error: BaseException | None) -> None:
        self.holding = True
        if error:
            self._observer.holding(self._what, error)
        # An exception and its frames are a cycle that holds the batch, and automatic collections are rare here.
        gc.collect()
