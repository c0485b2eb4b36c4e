"""Publishes the letters of rejected messages, apart from all other messages."""

from nats_sinks.common.retry import Retrier
from nats_sinks.daemon.in_flight import InFlight, Reject
from nats_sinks.daemon.letters import letters_for
from nats_sinks.jetstream.dlq import DeadLetterStream, Letter
from nats_sinks.records.batch import Batch
from nats_sinks.records.record import Record

_ROUND_MESSAGES = 1024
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
        letters: list[Letter] = []
        owners: list[Reject] = []
        max_body = self._stream.max_body
        for reject in chosen:
            own = letters_for(reject.whole or Record.parse(reject.line), reject.outcome, reject.reply, max_body)
            letters += own
            owners += [reject] * len(own)
        failures = await self._stream.publish(letters)
        failed = {owners[position].id: owners[position] for position in sorted(failures)}
        for reject in failed.values():  # So that one letter that always fails holds up no other.
            self._in_flight.postpone(reject)
        if len(failed) == len(chosen):
            raise failures[min(failures)]
        return Batch.of_rows([reject.row for reject in chosen if reject.id not in failed])
