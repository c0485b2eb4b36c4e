"""Publishes synthetic events at a chosen rate."""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import Any

from nats_sinks.common import subjects
from nats_sinks.config.model import Config
from nats_sinks.errors import CustodyError
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.objects import Bucket, small_object
from nats_sinks.jetstream.publisher import publish
from nats_sinks.jetstream.streams import StreamInfo, stream_info
from nats_sinks.testing.synthetic import SUBJECT_ROOT, Event

_ROUND_BYTES = 8 * 2**20
_ROUND_EVENTS = 2048


async def _stream_for(connection: Connection, config: Config, subject: str) -> StreamInfo:
    names = list(dict.fromkeys(source.nats.stream for source in config.by_source()))
    for name in names:
        stream = await stream_info(connection, name)
        if any(subjects.matches(pattern, subject) for pattern in stream.subjects or [">"]):
            return stream
    cause = f"The stream {names[0]} does not keep" if len(names) == 1 else f"None of {', '.join(names)} keeps"
    raise CustodyError(f"{cause} {subject}. Add {SUBJECT_ROOT}.> to its subjects.")


async def send(config: Config, subject: str, events: Iterator[Event], rate: float | None, size: int) -> dict[str, Any]:
    faults: Counter[str | None] = Counter()
    async with Connection(config.nats) as connection:
        stream = await _stream_for(connection, config, subject)
        if config.artifacts:
            await Bucket(connection, config.artifacts.bucket).require()
        started, highest, dropped = time.monotonic(), stream.last, 0
        most = min(_ROUND_EVENTS, 1 + _ROUND_BYTES // (size + 1024))
        while True:
            due = 1 + int((time.monotonic() - started) * rate) - faults.total() if rate else most
            if not (some := list(islice(events, max(1, min(due, most))))):
                return {
                    **({"stream": stream.name} if config.sources else {}),
                    "published": faults.total(),
                    "dropped_by_stream": dropped,
                    "faults": {k: n for k, n in faults.items() if k},
                }
            if rate:
                await asyncio.sleep(started + faults.total() / rate - time.monotonic())
            if config.artifacts:
                objects = (event.artifact for event in some if event.artifact)
                await publish(
                    connection, (part for each in objects for part in small_object(config.artifacts.bucket, *each))
                )
            for sequence in await publish(connection, (event.message for event in some)):
                dropped, highest = dropped + (sequence <= highest), max(highest, sequence)
            faults.update(event.fault for event in some)
