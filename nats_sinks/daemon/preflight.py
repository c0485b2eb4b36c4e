"""The checks behind `validate` and `test-sink`. They change nothing."""

import asyncio
import errno
import http.client
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

from nats_sinks.admission.routes import Router
from nats_sinks.audit.witnessing import remote
from nats_sinks.common import subjects
from nats_sinks.common.call_thread import CallThread
from nats_sinks.common.strictjson import decode
from nats_sinks.common.writable import require_writable_directory
from nats_sinks.config.base import check_all
from nats_sinks.config.model import Config, MetricsConfig
from nats_sinks.config.routing import DEFAULT_STORE
from nats_sinks.daemon.health import source_id
from nats_sinks.daemon.observer import Observer
from nats_sinks.daemon.outlet import retrier_for
from nats_sinks.daemon.ownership import refuse_other_store
from nats_sinks.daemon.placement import require_same_stores
from nats_sinks.daemon.recovery import refuse_artifacts_under_old_name
from nats_sinks.daemon.reload import RELOADING
from nats_sinks.daemon.reporter import describe_error
from nats_sinks.errors import CustodyError, Denied, StoreUnavailable
from nats_sinks.followers import kinds
from nats_sinks.followers.checkpoints import refuse_loop
from nats_sinks.jetstream import permissions
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.consumer import Consumer, ConsumerInfo
from nats_sinks.jetstream.dlq import DeadLetterStream
from nats_sinks.jetstream.login import login_options
from nats_sinks.jetstream.objects import Bucket
from nats_sinks.jetstream.permissions import Permission
from nats_sinks.jetstream.streams import stream_info
from nats_sinks.store.artifact_files import ArtifactFiles
from nats_sinks.store.digest_key import read_digest_key, refuse_other_key
from nats_sinks.store.plugins import make_sink, open_store, open_stores
from nats_sinks.store.reader import OnDamage
from nats_sinks.store.state import State
from nats_sinks.store.store import Store

_FOLLOWER_SECONDS = 15


class Check(NamedTuple):
    name: str
    ok: bool
    detail: str


def check_offline(config: Config) -> None:
    """Raises ConfigError for all that can be found without a server."""
    make_sinks = open_stores if config.stores else make_sink
    steps = (partial(login_options, config.nats), partial(Router, config), partial(make_sinks, config))
    check_all(config.check_secrets, *steps)
    kinds.check_offline(config)


async def check_live(config: Config) -> list[Check]:
    """Try each step of the daemon's start, and each thing that it does later, without doing any."""
    first, *other_sources = config.for_store(DEFAULT_STORE).by_source()
    checks = await _Preflight(first).run()
    for source in other_sources:
        more = await _Preflight(source).check_source()
        checks += (check._replace(name=f"{check.name} {source.source_name}") for check in more)
    for name in config.stores:
        more = await _Preflight(config.for_store(name)).check_store()
        checks += (check._replace(name=f"{check.name} {name}") for check in more)
    followers = [_check_follower(name, config) for name in config.followers]
    return checks + await asyncio.gather(*followers, *starmap(_check_witness, config.ledger.attesters.items()))


async def _check_witness(by: str, url: str) -> Check:
    try:
        return Check(f"witness {by}", True, await asyncio.to_thread(remote.probe, url))
    except StoreUnavailable as error:
        return Check(f"witness {by}", False, str(error))


async def _check_follower(name: str, config: Config) -> Check:
    """Each has a thread, so that those which hang delay the answer only once, and not for long."""
    check = f"follower {name}"
    thread = CallThread(check, retrier_for(check, config, Observer()))
    try:
        async with asyncio.timeout(_FOLLOWER_SECONDS):
            return Check(check, True, await thread.once(lambda: asyncio.run(kinds.check_live(name, config))))
    except TimeoutError:
        return Check(check, False, f"followers.{name}: did not answer in time. Check its server and the link to it.")
    except Exception as error:
        return Check(check, False, f"followers.{name}: {describe_error(error).removeprefix(f'followers.{name}.')}")
    finally:
        if thread.busy_since is None:
            await thread.close(lambda: None)


class _Preflight:
    """Each check returns what it found, or raises why `run` would fail or wait for ever."""

    def __init__(self, config: Config) -> None:
        self._config, self._sink = config, make_sink(config)
        self._store = self._sink if isinstance(self._sink, Store) else None
        self._connection = Connection(config.nats, reads_content=True)
        self._filters = config.filters
        self._checks: list[Check] = []

    async def run(self) -> list[Check]:
        config = self._config
        await self.check_source()
        if self._store or (config.encryption.enabled and not config.encryption.digest_key()):
            await self._check("state", self._state)
        await self.check_store()
        if config.metrics.enabled:
            await self._check("metrics", self._metrics)
        return self._checks

    async def check_source(self) -> list[Check]:
        if await self._check("server", self._server):
            try:
                await self._check_nats()
            finally:
                await self._connection.__aexit__()
        return self._checks

    async def check_store(self) -> list[Check]:
        if self._store:
            await self._check("keys", self._keys)
        await self._check("store", self._destination)
        return self._checks

    async def _check_nats(self) -> None:
        if await self._check("stream", self._stream):
            await self._check("consumer", self._consumer)
            await self._check("permissions", self._permissions)
            if self._store and self._config.ledger.checkpoint_subject:
                await self._check("checkpoints", self._checkpoints)
        await self._check("dlq", self._dead_letters)
        if self._config.artifacts:
            await self._check("artifacts", self._artifacts)

    async def _check(self, name: str, probe: Callable[[], Awaitable[str]]) -> bool:
        try:
            self._checks.append(Check(name, True, await probe()))
        except (CustodyError, OSError) as error:
            self._checks.append(Check(name, False, str(error)))
        return self._checks[-1].ok

    async def _server(self) -> str:
        connection = await self._connection.__aenter__()
        return f"{connection.address}, nats-server {'.'.join(map(str, connection.server_version))}"

    async def _stream(self) -> str:
        info = await stream_info(self._connection, self._config.nats.stream)
        return f"{info.name} holds {info.messages} messages"

    async def _consumer(self) -> str:
        consumer = Consumer(self._connection, self._config)
        as_it_stays = await consumer.bind(dry_run=True)
        info = as_it_stays or await consumer.lookup()
        if info and (pause := info.describe_pause()):
            raise CustodyError(pause)
        if info and self._store:
            with suppress(StoreUnavailable):  # The check of the store says so.
                refuse_other_store(self._store, info)
        if as_it_stays is None:
            to_create = permissions.on_consumer(self._connection, "CREATE", "to set up the consumer")
            await permissions.require(self._connection, to_create)
            await self._require_place_on_stream(is_new=info is None)
            return f"{consumer.name} will be set up on the next run"
        self._filters = as_it_stays.filters
        found = f"{consumer.name} has {as_it_stays.pending + as_it_stays.unacknowledged} messages to go"
        if self._filters != self._config.filters:
            found += f", under its own filter {', '.join(self._filters)}"
        if threshold := as_it_stays.config.get("inactive_threshold"):
            found += f"; the server deletes it after {threshold / 1e9:g} s without a daemon"
        return found

    async def _require_place_on_stream(self, *, is_new: bool) -> None:
        """Raise if the server would refuse to set up the consumer."""
        stream, name = self._config.nats.stream, self._config.nats.consumer
        info = await self._connection.api(f"STREAM.INFO.{stream}")
        if is_new and 0 < (most := info["config"].get("max_consumers", -1)) <= info["state"]["consumer_count"]:
            raise CustodyError(f"The stream {stream} has reached its max_consumers of {most}. Raise it.")
        for position, pattern in enumerate(self._filters):
            if any(
                subjects.covers(other, pattern) or subjects.covers(pattern, other) for other in self._filters[:position]
            ):
                raise CustodyError(f"consumer_management.filter_subjects: {pattern} overlaps another. Remove one.")
        if info["config"].get("retention") != "workqueue":
            return
        if is_new and self._config.consumer_management.deliver_policy != "all":
            raise CustodyError(f"The work queue {stream} needs consumer_management.deliver_policy `all`. Set that.")
        with suppress(Denied):  # The daemon does not need this permission.
            for other in (await self._connection.api(f"CONSUMER.LIST.{stream}")).get("consumers") or []:
                if other["name"] != name and _overlap(ConsumerInfo(other).filters, self._filters):
                    raise CustodyError(
                        f"The consumer {other['name']} takes some of our subjects, and the work queue {stream} "
                        "allows only one consumer for each. Change nats.subject, or delete that consumer."
                    )

    async def _permissions(self) -> str:
        connection = self._connection
        await permissions.require(
            connection,
            permissions.to_pull(connection),
            permissions.to_receive(connection),
            permissions.to_ack(connection),
        )
        to_heal = permissions.to_get_messages(connection, self._config.nats.stream, "to heal")
        if self._store and not await permissions.is_granted(connection, to_heal):
            return (
                f"may pull and acknowledge, but not {to_heal}, which is needed to fetch messages again after a restore"
            )
        return "may pull and acknowledge"

    async def _checkpoints(self) -> str:
        subject = self._config.ledger.checkpoint_subject
        assert subject
        refuse_loop(subject, await stream_info(self._connection, self._config.nats.stream), self._filters)
        await permissions.require(self._connection, Permission(subject, "for checkpoints"))
        return f"may publish to {subject}"

    async def _dead_letters(self) -> str:
        if not (subject := self._config.dead_letter.active_subject):
            return "none is set; rejected messages go to quarantine only"
        dlq = await DeadLetterStream.find(self._connection, subject, self._filters)
        await permissions.require(self._connection, Permission(subject, "for dead letters"))
        return f"{subject} is kept by {dlq.stream}"

    async def _artifacts(self) -> str:
        artifacts, connection = self._config.artifacts, self._connection
        assert artifacts
        await Bucket(connection, artifacts.bucket).require()
        to_fetch = permissions.to_get_messages(connection, f"OBJ_{artifacts.bucket}", "for artifacts")
        await permissions.require(connection, to_fetch)
        files = ArtifactFiles(artifacts.directory)
        for directory in files.root, files.users, *files.root.glob("??/"):
            require_writable_directory(directory, "artifacts.directory")
        return f"the object store {artifacts.bucket} is there, and {artifacts.directory} can be written"

    async def _state(self) -> str:
        state = State(self._config.ledger)
        state.require_writable()
        return f"{state.directory} can be written"

    async def _keys(self) -> str:
        store = self._store
        assert store
        signer = store.state.signer()
        if self._config.encryption.enabled:
            key = read_digest_key(self._config)
            if store.storage.exists() and store.storage.logs():
                refuse_other_key(store.reader(OnDamage.SKIP), store.state, key)
        return f"signing as {signer.verifier.label}" if signer else f"{store.state.key_file} is made for a new store"

    async def _destination(self) -> str:
        try:
            found = self._sink.probe()
            if self._store and (store_id := self._store.known_id()):
                refuse_artifacts_under_old_name(self._store, store_id)
                if self._config.store_name == DEFAULT_STORE:
                    require_same_stores(self._store.state, store_id, self._store_ids)
            return found
        finally:
            self._sink.stop()

    def _store_ids(self) -> list[str | None]:
        with open_store(self._config.whole) as stores:
            return [store.known_id() for store in stores.members]

    async def _metrics(self) -> str:
        metrics, ours = self._config.metrics, source_id(self._config)
        if os.environ.get(RELOADING) == metrics.listen:
            return f"the daemon that is to reload is at {metrics.listen}"
        try:
            with socket.socket(socket.AF_INET6 if ":" in metrics.address[0] else socket.AF_INET) as listener:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                listener.bind(metrics.address)
        except OSError as error:
            report = _daemon_report(metrics) if error.errno == errno.EADDRINUSE else None
            if report and report.get("source_id", ours) == ours:  # Earlier releases give none.
                return f"this consumer's daemon is running at {metrics.listen}"
            advice = "Give each daemon its own metrics.listen, or set NATS_SINKS_METRICS_LISTEN"
            raise CustodyError(f"Cannot listen on {metrics.listen}: {error.strerror}. {advice}.") from None
        return f"{metrics.listen} is free"


def _overlap(filters: list[str], others: list[str]) -> bool:
    return any(subjects.overlap(one, other) for one in filters or [">"] for other in others or [">"])


def _daemon_report(metrics: MetricsConfig) -> dict[str, Any] | None:
    """Return what /readyz says at this address, if a daemon of ours answers."""
    host, port = metrics.address
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    with (
        suppress(OSError, http.client.HTTPException, ValueError),
        closing(http.client.HTTPConnection(host, port, timeout=2)) as connection,
    ):
        connection.request("GET", "/readyz")
        report = decode(connection.getresponse().read(2**16))
        if isinstance(report, dict) and {"state", "backlog", "holding"} <= report.keys():
            return report
    return None
