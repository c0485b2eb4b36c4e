"""Holds quarantined messages until the dead-letter stream has confirmed them, apart from all others."""

import asyncio
from itertools import islice
from typing import NamedTuple

from nats_sinks.daemon.intake import size_of
from nats_sinks.daemon.letters import letters_for
from nats_sinks.daemon.retry import Retrier
from nats_sinks.jetstream.dlq import DeadLetterStream
from nats_sinks.records.packed import Packed
from nats_sinks.records.record import DeliveryId, Record, delivery_id
from nats_sinks.store.contract import Outcome

_MAX_HELD_BYTES = 8 * 2**20
_OVERHEAD_BYTES = 1024
_ROUND_MESSAGES = 512
_ROUND_BYTES = 4 * 2**20


class Reject(NamedTuple):
    message: Packed
    outcome: Outcome
    whole: Record | None
    """For an excluded message, whose own record has none of it."""


def _weight(reject: Reject) -> int:
    return size_of(reject.message) + _OVERHEAD_BYTES


class Rejects:
    def __init__(self, stream: DeadLetterStream, retrier: Retrier) -> None:
        self._stream, self._retrier = stream, retrier
        self._held: dict[DeliveryId, Reject] = {}
        self._bytes = 0
        self._arrived = asyncio.Event()

    def add(self, reject: Reject) -> None:
        """In a long outage, those that do not fit are let go without an ACK, and so come again."""
        key = delivery_id(reject.message)
        if key not in self._held and not (self.holding and self._bytes > _MAX_HELD_BYTES):
            self._held[key] = reject
            self._bytes += _weight(reject)
            self._arrived.set()

    @property
    def holding(self) -> bool:
        return self._retrier.holding

    def has_room(self) -> bool:
        """A slow dead-letter stream slows the pulls. A broken one must not stop them."""
        return self.holding or self._bytes < _MAX_HELD_BYTES

    def held(self) -> list[Packed]:
        return [reject.message for reject in self._held.values()]

    async def next_confirmed(self) -> list[Packed]:
        """Publish some, and return those that the stream confirmed. They are held until `release`."""
        while not self._held:
            self._arrived.clear()
            await self._arrived.wait()
        return await self._retrier(self._publish_round)

    def release(self, deliveries: list[Packed]) -> None:
        self._bytes -= sum(_weight(self._held.pop(delivery_id(delivery))) for delivery in deliveries)

    async def _publish_round(self) -> list[Packed]:
        chosen, size = [], 0
        for reject in islice(self._held.values(), _ROUND_MESSAGES):
            chosen.append(reject)
            if (size := size + _weight(reject)) > _ROUND_BYTES:
                break
        results = await asyncio.gather(*map(self._publish, chosen), return_exceptions=True)
        confirmed = []
        for reject, error in zip(chosen, results, strict=True):
            if error is None:
                confirmed.append(reject.message)
            else:  # To the back, so that one letter that always fails holds up no other.
                key = delivery_id(reject.message)
                self._held[key] = self._held.pop(key)
        if not confirmed and results[0]:
            raise results[0]
        return confirmed

    async def _publish(self, reject: Reject) -> None:
        record = reject.whole or reject.message.record()
        for letter in letters_for(record, reject.outcome, reject.message.reply, self._stream.max_body):
            await self._stream.publish(letter)
