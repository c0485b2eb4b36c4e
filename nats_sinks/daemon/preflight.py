"""The checks behind `validate` and `test-sink`. They change nothing."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NamedTuple

from nats_sinks.admission.admit import Admission
from nats_sinks.config.model import Config
from nats_sinks.daemon.ownership import refuse_other_store
from nats_sinks.errors import CustodyError, StoreUnavailable
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.consumer import Consumer
from nats_sinks.jetstream.dlq import DeadLetterStream
from nats_sinks.jetstream.login import login_options
from nats_sinks.jetstream.objects import Bucket
from nats_sinks.jetstream.streams import stream_info
from nats_sinks.store.digest_key import read_digest_key, refuse_other_key
from nats_sinks.store.plugins import make_sink
from nats_sinks.store.reader import OnDamage
from nats_sinks.store.store import Store


class Check(NamedTuple):
    name: str
    ok: bool
    detail: str


def check_offline(config: Config) -> None:
    """Raises ConfigError for all that can be found without a server."""
    config.check_secrets()
    login_options(config.nats)
    Admission(config)
    make_sink(config)


async def check_live(config: Config) -> list[Check]:
    checks: list[Check] = []

    async def check(name: str, probe: Callable[[], Awaitable[str]]) -> bool:
        try:
            checks.append(Check(name, True, await probe()))
        except (CustodyError, OSError) as error:
            checks.append(Check(name, False, str(error)))
        return checks[-1].ok

    connection, sink, filters = Connection(config.nats), make_sink(config), config.filters

    async def server() -> str:
        await connection.__aenter__()
        return f"{connection.address}, nats-server {'.'.join(map(str, connection.server_version))}"

    async def stream() -> str:
        info = await stream_info(connection, config.nats.stream)
        return f"{info.name} holds {info.messages} messages"

    async def consumer() -> str:
        nonlocal filters
        if (info := await Consumer(connection, config).bind(dry_run=True)) is None:
            return f"{config.nats.consumer} will be set up on the next run"
        filters = info.filters
        if isinstance(sink, Store):
            with suppress(StoreUnavailable):  # The check of the store says so.
                refuse_other_store(sink, info)
        return f"{config.nats.consumer} has {info.pending + info.unacknowledged} messages to go"

    async def dead_letters() -> str:
        if not (subject := config.dead_letter.active_subject):
            return "none is set; rejected messages go to quarantine only"
        return f"{subject} is kept by {(await DeadLetterStream.find(connection, subject, filters)).stream}"

    async def artifacts() -> str:
        assert config.artifacts
        await Bucket(connection, config.artifacts.bucket).require()
        return f"the object store {config.artifacts.bucket} is there"

    async def keys() -> str:
        assert isinstance(sink, Store)
        signer = sink.state.signer()
        if config.encryption.enabled and sink.storage.exists() and sink.storage.logs():
            refuse_other_key(sink.reader(OnDamage.SKIP), sink.state, read_digest_key(config))
        return f"signing as {signer.verifier.label}" if signer else f"{sink.state.key_file} is made for a new store"

    async def store() -> str:
        try:
            return sink.probe()
        finally:
            sink.stop()

    if await check("server", server):
        if await check("stream", stream):
            await check("consumer", consumer)
        await check("dlq", dead_letters)
        if config.artifacts:
            await check("artifacts", artifacts)
        await connection.__aexit__()
    if isinstance(sink, Store):
        await check("keys", keys)
    await check("store", store)
    return checks
