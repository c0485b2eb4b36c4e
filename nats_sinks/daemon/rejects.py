"""Publishes the letters of rejected messages, apart from all other messages."""

import asyncio

from nats_sinks.common.retry import Retrier
from nats_sinks.daemon.in_flight import InFlight, Reject
from nats_sinks.daemon.letters import letters_for
from nats_sinks.jetstream.dlq import DeadLetterStream
from nats_sinks.records.batch import Batch

_ROUND_MESSAGES = 512
_ROUND_BYTES = 4 * 2**20


class RejectPublisher:
    def __init__(self, stream: DeadLetterStream, in_flight: InFlight, retrier: Retrier) -> None:
        self._stream, self._in_flight, self._retrier = stream, in_flight, retrier

    async def next_confirmed(self) -> Batch:
        """Publish some letters, and return the messages whose letters the stream confirmed."""
        return await self._retrier(self._publish_round)

    async def _publish_round(self) -> Batch:
        chosen, size = [], 0
        for reject in await self._in_flight.next_rejects(_ROUND_MESSAGES):
            chosen.append(reject)
            if (size := size + reject.size) > _ROUND_BYTES:
                break
        errors = await asyncio.gather(*map(self._publish, chosen), return_exceptions=True)
        confirmed = Batch()
        for reject, error in zip(chosen, errors, strict=True):
            if error is None:
                confirmed.extend(reject.message)
            else:  # So that one letter that always fails holds up no other.
                self._in_flight.postpone(reject)
        if not confirmed and errors[0]:
            raise errors[0]
        return confirmed

    async def _publish(self, reject: Reject) -> None:
        record = reject.whole or reject.message.record(0)
        for letter in letters_for(record, reject.outcome, reject.message.replies[0], self._stream.max_body):
            await self._stream.publish(letter)
