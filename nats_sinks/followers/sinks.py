"""Writes records to any installed sink, in the order of calls that its contract gives."""

import asyncio
from functools import partial

from nats_sinks.common.retry import Retrier
from nats_sinks.config.model import Config
from nats_sinks.followers.chunks import Chunk, RecordFollower
from nats_sinks.records.record import Record
from nats_sinks.store.destination import SinkDestination, Verdict
from nats_sinks.store.plugins import make_sink

_TICK_SECONDS = 0.25


class SinkFollower(RecordFollower):
    def __init__(self, name: str, config: Config, retrier: Retrier) -> None:
        super().__init__(name, config, retrier)
        self._config = config.for_store(name)
        self._sink: SinkDestination | None = None
        self._is_started = False

    async def follow(self) -> None:
        await asyncio.gather(super().follow(), self._tick())

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            if self._sink and self._is_started and not self.retrier.holding:
                await self._in_thread(self._sink.tick)

    async def send(self, chunk: Chunk) -> dict[int, str]:
        return await self._thread.once(partial(self._write, chunk.lines))

    def _write(self, lines: list[bytes]) -> dict[int, str]:
        self._sink = self._sink or SinkDestination(make_sink(self._config))
        if not self._is_started:
            self._sink.start()
            self._is_started = True
        records = list(map(Record.parse, lines))
        accepted = {position for position, record in enumerate(records) if record.status != "quarantined"}
        # The sink's own reason could quote the record, and the list of refusals outlives an erasure.
        return {
            position: "the sink has it as quarantined"
            for position, outcome in sorted(self._sink.write(records).items())
            if outcome.status == Verdict.QUARANTINED and position in accepted
        }

    def _release(self) -> None:
        super()._release()
        if self._sink:
            self._sink.stop()
