"""One server with two streams, and one daemon with four sources, three stores and their followers."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from benchmarks import BenchmarkError
from benchmarks.wire import Connection
from campaign.daemons import Daemon
from campaign.disks import Disk
from campaign.leg import ACK_WAIT_SECONDS, refusing
from campaign.publisher import Publisher
from campaign.routes.marked import ROUTE_SETS, STORES, MarkedMessages
from campaign.routes.receiver import Receiver
from campaign.stored import Segments, Tables
from campaign.waiting import until
from nats_sinks.testing.server import NatsServer
from tests.support import databases
from tests.support.proxy import Proxy

STREAMS = "ALPHA", "BRAVO"
DEAD_LETTERS = "REJECTS"
_SOURCES: list[dict[str, Any]] = [
    {"stream": "ALPHA", "consumer": "first", "subject": "alpha.s0"},
    {"stream": "ALPHA", "consumer": "second", "subject": "alpha.s1"},
    {"stream": "ALPHA", "consumer": "third", "subject": "alpha.s2"},
    {"stream": "BRAVO", "consumer": "whole"},
]
_COMMAND = [sys.executable, "-m", "nats_sinks"]


class Site:
    def __init__(self, stack: ExitStack, seed: int, *, with_database: bool) -> None:
        self.seed = seed
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nats-custody-campaign-")))
        self.directory = scratch / "routes"
        self.server = stack.enter_context(NatsServer(self.directory))
        for stream in *STREAMS, DEAD_LETTERS:
            self.api(f"STREAM.CREATE.{stream}", {"name": stream, "subjects": [f"{stream.lower()}.>"]})
        self.proxy, self.receiver = stack.enter_context(Proxy(self.server.port)), Receiver(stack)
        self._disk = Disk(stack, self.directory / "default", tmpfs=False)
        places = {name: self.directory / name / "store" for name in STORES}
        self.stores: dict[str, Segments | Tables] = {name: Segments(place) for name, place in places.items()}
        self._sinks: dict[str, Any] = {name: {"type": "file", "directory": str(places[name])} for name in STORES}
        self.replicas = {name: Segments(self.directory / f"replica-of-{name}") for name in STORES}
        self._database_proxy = self._add_database(stack) if with_database else None
        self.config, self.log = self.directory / "config.json", self.directory / "daemon.log"
        self.route_set, self.route_sets_used = 0, {0}
        self.configure(0)
        self.daemon = Daemon([*_COMMAND, "run", str(self.config)], self.log)
        self.daemon.start()
        stack.callback(self.daemon.stop)
        self.publishers = {each: Publisher([self.server.port], seed, each, MarkedMessages) for each in STREAMS}
        for publisher in self.publishers.values():
            publisher.start()
            stack.callback(publisher.stop)

    def _add_database(self, stack: ExitStack) -> Proxy:
        database = stack.enter_context(databases.postgres())
        proxy: Proxy = stack.enter_context(Proxy(database.port))
        self.stores["secret"] = Tables(database.server.conninfo, "SECRET")
        options = {"type": "postgres", "table": "SECRET", "auto_create": True, "timeout_seconds": 5}
        self._sinks["secret"] = options | database.login(proxy.port)
        return proxy

    def configure(self, route_set: int) -> None:
        self.route_set = route_set
        self.route_sets_used.add(route_set)
        followers = {
            f"of-{name}": {"type": "file", "store": name, "directory": str(replica.directory)}
            for name, replica in self.replicas.items()
        }
        config = {
            "nats": {"url": f"nats://127.0.0.1:{self.proxy.port}", **_SOURCES[0]},
            "sources": _SOURCES[1:],
            "sink": self._sinks["default"],
            "stores": {name: self._sinks[name] for name in STORES[1:]},
            "routes": ROUTE_SETS[route_set],
            "followers": followers | {"web": {"type": "http", "store": "tenant", "url": self.receiver.url}},
            "ledger": {"state_directory": str(self.directory / "state")},
            "dead_letter": {"subject": f"{DEAD_LETTERS.lower()}.all"},
            "consumer_management": {"ack_wait_seconds": ACK_WAIT_SECONDS},
            "delivery": {"batch_size": 256, "retry_backoff_ms": 50, "retry_backoff_max_ms": 500},
        }
        (draft := self.config.with_suffix(".new")).write_text(json.dumps(config))
        draft.replace(self.config)

    def api(self, endpoint: str, request: object = None) -> dict[str, Any]:
        with Connection(self.server.port) as connection:
            return connection.api(endpoint, request)

    def command(self, name: str, *options: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run([*_COMMAND, name, self.config, *options], capture_output=True, text=True, timeout=300)

    def publish(self, count: int) -> None:
        for publisher in self.publishers.values():
            publisher.target += count // len(STREAMS)

    def consumers(self) -> list[dict[str, Any]]:
        """Empty while the server does not answer."""
        with suppress(OSError, BenchmarkError):
            return [self.api(f"CONSUMER.INFO.{each['stream']}.{each['consumer']}") for each in _SOURCES]
        return []

    def deliveries(self) -> int:
        return sum(each["delivered"]["consumer_seq"] for each in self.consumers())

    def catch_up(self, behind: int = 0) -> bool:
        def is_near() -> bool:
            is_published = all(each.confirmed >= each.target for each in self.publishers.values())
            backlogs = [each["num_pending"] + each["num_ack_pending"] for each in self.consumers()]
            return is_published and bool(backlogs) and sum(backlogs) <= behind and self.daemon.ready

        return until(lambda: self.daemon.given_up or is_near(), 120, 0.1) and not self.daemon.given_up

    @contextmanager
    def store_outage(self, *, of_database: bool) -> Iterator[None]:
        database = self._database_proxy if of_database else None
        with refusing([database]) if database else self._disk.full(self.daemon.process.pid):
            yield
