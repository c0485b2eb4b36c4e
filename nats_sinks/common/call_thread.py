"""Runs every call to one sink or store on a thread of its own, so that the event loop goes on meanwhile."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from nats_sinks.common.retry import Retrier
from nats_sinks.errors import CustodyError, StoreUnavailable

_CLOSE_SECONDS = 3.0

logger = logging.getLogger(__name__)


class CallThread:
    """Starts with its first call. It is no executor: Python waits at exit for those, and a dead disk can block."""

    def __init__(self, name: str, retrier: Retrier) -> None:
        self.retrier = retrier
        self.busy_since: float | None = None
        self._calls: SimpleQueue[tuple[Callable[[], Any], asyncio.Future[Any]] | None] = SimpleQueue()
        self._turn = asyncio.Lock()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)

    async def once[T](self, call: Callable[[], T]) -> T:
        if self._thread.ident is None:
            self._thread.start()
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._calls.put((call, future))
        return await future

    async def until_done[T](self, call: Callable[[], T]) -> T:
        """Repeat the call until it works. Other callers wait meanwhile, so that a store in trouble gets no others."""

        async def attempt() -> T:
            return await self.once(call)

        async with self._turn:
            return await self.retrier(attempt)

    async def close(self, last_call: Callable[[], object]) -> None:
        """Make a last call and end the thread. One that is stuck in a call is left to end by itself."""
        try:
            async with asyncio.timeout(_CLOSE_SECONDS):
                await self.once(last_call)
        except TimeoutError, StoreUnavailable:
            pass
        except CustodyError:
            raise
        except Exception as error:
            logger.warning("%s from the sink as it stopped.", type(error).__name__)
        finally:
            self._calls.put(None)
            if self.busy_since is None:
                self._thread.join(0.1)

    def _serve(self) -> None:
        while item := self._calls.get():
            self._run(*item)
            del item  # It holds a whole batch.

    def _run(self, call: Callable[[], Any], future: asyncio.Future[Any]) -> None:
        self.busy_since = time.monotonic()
        try:
            settle, value = future.set_result, call()
        except BaseException as error:
            settle, value = future.set_exception, _as_fault(error)
        self.busy_since = None
        with suppress(RuntimeError):  # The loop has closed.
            future.get_loop().call_soon_threadsafe(lambda: future.done() or settle(value))


def _as_fault(error: BaseException) -> Exception:
    """Replace what asyncio cannot carry, or would take for an order to cancel a task or to exit."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration | StopAsyncIteration):
        return error
    return StoreUnavailable(f"{type(error).__name__} from the sink.")
