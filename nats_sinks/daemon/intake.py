"""Holds admitted messages until the store is free."""

import asyncio
from bisect import bisect_right
from itertools import accumulate

from nats_sinks.config.transport import DeliveryConfig
from nats_sinks.records.packed import Packed

_BATCHES_HELD = 2


def size_of(message: Packed) -> int:
    return len(message.line) + (len(message.excluded.body) + len(message.excluded.headers) if message.excluded else 0)


class Intake:
    def __init__(self, config: DeliveryConfig) -> None:
        self._config = config
        self._waiting: list[Packed] = []
        self._committing: list[Packed] = []
        self._sizes: list[int] = []
        """Of those that are being committed, then of those that wait."""
        self._bytes = 0
        self._arrived = asyncio.Event()

    def add(self, messages: list[Packed]) -> None:
        self._waiting += messages
        self._sizes += (sizes := list(map(size_of, messages)))
        self._bytes += sum(sizes)
        self._arrived.set()

    def has_room(self, coming: int) -> bool:
        config, count = self._config, len(self._sizes) + coming
        return count < _BATCHES_HELD * config.batch_size and self._bytes < _BATCHES_HELD * config.batch_bytes

    def held(self) -> list[Packed]:
        return self._committing + self._waiting

    @property
    def empty(self) -> bool:
        return not self._sizes

    async def next_batch(self) -> list[Packed]:
        """Whatever arrived during the last commit. No timer delays a lone message."""
        while not self._waiting:
            self._arrived.clear()
            await self._arrived.wait()
        count = bisect_right(list(accumulate(self._sizes[: self._config.batch_size])), self._config.batch_bytes) or 1
        self._committing, self._waiting = self._waiting[:count], self._waiting[count:]
        return self._committing

    def batch_done(self) -> None:
        self._bytes -= sum(self._sizes[: len(self._committing)])
        del self._sizes[: len(self._committing)]
        self._committing = []
