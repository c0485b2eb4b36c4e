"""Lets a daemon with several stores start while one of them is down.

Before its first pull, a daemon must know that each stream is still the one that the logs know, and that takes every
store. So a clean stop notes where the streams stood. If they go on from there, under the same stores and routes, the
next start is no different from a run in which that store failed, and only the accounts wait for it.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256

import msgspec

from nats_sinks.accounting.generations import Message
from nats_sinks.accounting.look import same_consumer
from nats_sinks.accounting.sources import still_has
from nats_sinks.common.durable import sync_directory
from nats_sinks.common.strictjson import NOT_JSON, encode
from nats_sinks.config.model import Config
from nats_sinks.daemon.health import source_id
from nats_sinks.daemon.outlet import Outlet
from nats_sinks.daemon.placement import digest_of_routes
from nats_sinks.daemon.source import Source
from nats_sinks.errors import NatsUnavailable
from nats_sinks.jetstream.streams import StreamNotFound, stream_info
from nats_sinks.store.state import State


class _Position(msgspec.Struct):
    created: str
    delivered: int
    stream_last: Message


class _Stop(msgspec.Struct, tag_field="schema", tag="nats_sinks.stop.v1"):
    digest: str
    routes_changed_at_ns: int
    sources: list[_Position]


class HeadStart:
    def __init__(self, config: Config, outlets: Sequence[Outlet], sources: Sequence[Source]) -> None:
        self._state, self._name, self._sources = State(config.ledger), f"stops/{source_id(config)}.json", sources
        places = {outlet.name: outlet.store.describe() for outlet in outlets if outlet.store}
        read = [(source.config.source_name, source.config.filters) for source in sources]
        self._digest = sha256(encode([places, read, digest_of_routes(config, places)])).hexdigest()

    async def take(self) -> int | None:
        """Use the note up. If it allows a head start, return when the routes last changed."""
        path = self._state.directory / self._name
        with suppress(OSError, NatsUnavailable, *NOT_JSON):
            text = path.read_bytes()
            path.unlink()  # It says nothing of what this run will store.
            sync_directory(path.parent)
            stop = msgspec.json.decode(text, type=_Stop)
            if stop.digest == self._digest and all(
                await asyncio.gather(*map(_goes_on, self._sources, stop.sources, strict=True))
            ):
                return stop.routes_changed_at_ns
        return None

    async def leave(self, routes_changed_at_ns: int) -> None:
        """Call it once the pulls have stopped."""
        with suppress(NatsUnavailable, StreamNotFound, OSError):
            positions = [await _position(source) for source in self._sources]
            if all(source.is_alone_on_known_stream for source in self._sources):
                self._state.save_file(self._name, encode(_Stop(self._digest, routes_changed_at_ns, positions)) + b"\n")


async def _position(source: Source) -> _Position:
    consumer, stream = await source.consumer.refresh(), await stream_info(source.connection, source.consumer.stream)
    return _Position(consumer.created, consumer.delivered, Message(stream.last, stream.last_at_ns or 0))


async def _goes_on(source: Source, before: _Position) -> bool:
    consumer, stream, last = source.consumer.info, source.stream, before.stream_last
    if not same_consumer(consumer.created, before.created) or consumer.delivered < before.delivered:
        return False
    if stream.last < last.sequence:
        return False
    return not last.at_ns or await still_has(source.connection, stream, last) is not False
