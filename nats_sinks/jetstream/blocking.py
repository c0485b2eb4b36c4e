"""A connection for a command that also reads a store, which can keep it busy for minutes."""

import asyncio
from collections.abc import Coroutine
from threading import Thread
from typing import Any, Self

from nats_sinks.jetstream.connection import Connection


class BlockingConnection:
    """The connection lives in a thread of its own, where it goes on answering the server's pings."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._thread = Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        try:
            self.run(self.connection.__aenter__())
        except BaseException:
            self._end()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self.run(self.connection.__aexit__())
        finally:
            self._end()

    def _end(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def run[T](self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C.
