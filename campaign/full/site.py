"""A server, a bucket and a database, and one daemon with four sources, four stores and their followers."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks import BenchmarkError
from benchmarks.wire import Connection, frame
from campaign.daemons import Daemon
from campaign.disks import Disk
from campaign.full.checker import Period
from campaign.full.marked import BULK_STORE, MARKED_STORES, ROUTE_SETS, RULES, STORES, STREAMS, MarkedMessages
from campaign.full.receiver import Receiver
from campaign.leg import ACK_WAIT_SECONDS, refusing
from campaign.publisher import Publisher
from campaign.stored import Segments, Tables
from campaign.waiting import until
from nats_sinks.testing.server import NatsServer
from tests.support import databases
from tests.support.minio import ENVIRONMENT, Minio
from tests.support.proxy import Proxy

DEAD_LETTERS, RECEIPTS, RECEIPTS_OF = "REJECTS", "KEPT", "tenant"
LOCK_SECONDS = 2
_SOURCES: list[dict[str, Any]] = [
    {"stream": "ALPHA", "consumer": "first", "subject": "alpha.s0.*"},
    {"stream": "ALPHA", "consumer": "second", "subject": "alpha.s1.*"},
    {"stream": "ALPHA", "consumer": "third", "subject": "alpha.s2.*"},
    {"stream": "BRAVO", "consumer": "whole"},
]
_PATIENCE_SECONDS = 180
_BULK_REPLICA_EVERY = 4
"""In every leg, it would add a fifth to the time."""


class Site:
    database: Any = None

    def __init__(self, stack: ExitStack, seed: int, mutation: str, *, alpha_share: float, with_database: bool) -> None:
        self.seed, self._alpha_share = seed, alpha_share
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nats-custody-campaign-")))
        self.directory = scratch / f"seed-{seed}"
        self.server = stack.enter_context(NatsServer(self.directory))
        for stream in *STREAMS, DEAD_LETTERS, RECEIPTS:
            self.api(f"STREAM.CREATE.{stream}", {"name": stream, "subjects": [f"{stream.lower()}.>"]})
        self.receiver = Receiver(stack)
        self._start_bucket(stack)
        ports = {"nats": self.server.port, "bucket": self.minio.port, "http": self.receiver.port}
        if with_database:
            self.database = stack.enter_context(databases.postgres())
            ports |= {"database": self.database.port, "replica": self.database.port}
        self.links = {name: stack.enter_context(Proxy(port)) for name, port in ports.items()}
        self._disk = Disk(stack, self.directory / "default", tmpfs=False)
        self.stores: dict[str, Segments | Tables] = {}
        self.replicas: dict[str, Segments | Tables] = {}
        self._sinks: dict[str, Any] = {}
        self._followers: dict[str, Any] = {}
        self._add_stores()
        self.config, self.log = self.directory / "config.json", self.directory / "daemon.log"
        self.periods: list[Period] = []
        self.configure(0)
        self.program = [sys.executable, "-m", "nats_sinks"]
        if mutation != "none":
            self.program = [sys.executable, "-m", "campaign.launcher", str(self.directory), mutation]
        self.daemon = Daemon([*self.program, "run", str(self.config)], self.log)
        self.daemon.start()
        stack.callback(self.daemon.stop)
        self.publishers = {each: Publisher([self.server.port], seed, each, MarkedMessages) for each in STREAMS}
        for publisher in self.publishers.values():
            publisher.start()
            stack.callback(publisher.stop)

    def _start_bucket(self, stack: ExitStack) -> None:
        # Without bytecode, each of hundreds of starts would compile the product.
        unwanted = "AWS_", "PYTHONDONTWRITEBYTECODE"
        outer = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
        stack.enter_context(patch.dict(os.environ, outer | ENVIRONMENT, clear=True))
        (home := self.directory / "minio").mkdir()
        self.minio: Any = Minio(home)
        stack.callback(self.minio.kill)
        self.bucket = self.minio.new_bucket()

    def _add_stores(self) -> None:
        for name in STORES:
            place, copy = self.directory / name / "store", self.directory / f"replica-of-{name}"
            cold = {
                "url": f"s3://{self.bucket.name}/{name}",
                "endpoint_url": f"http://127.0.0.1:{self.links['bucket'].port}",
                "local_for": "10s" if name == "tenant" else "0s",
                "lock_for": f"{LOCK_SECONDS}s",
            }
            files = {"type": "file", "compression": "zstd", "segment_bytes": 2**24 if name == BULK_STORE else 2**20}
            sink, replica = files | {"directory": str(place), "cold": cold}, files | {"directory": str(copy)}
            self.stores[name], self.replicas[name] = Segments(place, partial(self._fetch, name)), Segments(copy)
            if self.database and name == "secret":
                self.stores[name], sink = self._tables("database", is_partitioned=self.seed % 2 == 1)
            if self.database and name == "tenant":
                self.replicas[name], replica = self._tables("replica", is_partitioned=self.seed % 2 == 0)
            self._sinks[name], self._followers[f"of-{name}"] = sink, replica | {"store": name}
        if self.seed % _BULK_REPLICA_EVERY != 1:
            del self.replicas[BULK_STORE], self._followers[f"of-{BULK_STORE}"]
        for name in MARKED_STORES:
            url = f"http://127.0.0.1:{self.links['http'].port}/{name}"
            self._followers[f"web-{name}"] = {"type": "http", "store": name, "url": url, "timeout_seconds": 5}
        self._followers["receipts"] = {"type": "receipts", "store": RECEIPTS_OF, "subject": RECEIPTS.lower()}

    def _tables(self, link: str, *, is_partitioned: bool) -> tuple[Tables, dict[str, Any]]:
        options = {"type": "postgres", "table": f"via_{link}", "auto_create": True, "timeout_seconds": 10}
        options |= {"partition_days": 1} if is_partitioned else {}
        login = self.database.login(self.links[link].port)
        return Tables(self.database.server.conninfo, f"via_{link}"), options | login

    def _fetch(self, store: str, name: str, version: str) -> bytes:
        return bytes(self.bucket.read({"Key": f"{store}/{name}", "VersionId": version}))

    def configure(self, route_set: int) -> None:
        """The earlier routes stay allowed until `end_earlier_routes`."""
        self.periods.append(Period(route_set, time.time_ns()))
        config = {
            "nats": {"url": f"nats://127.0.0.1:{self.links['nats'].port}", **_SOURCES[0]},
            "sources": _SOURCES[1:],
            "sink": self._sinks["default"],
            "stores": {name: self._sinks[name] for name in STORES[1:]},
            "routes": ROUTE_SETS[route_set],
            "followers": self._followers,
            "retention": {"rules": RULES},
            "ledger": {"state_directory": str(self.directory / "state")},
            "dead_letter": {"subject": f"{DEAD_LETTERS.lower()}.all"},
            "consumer_management": {"ack_wait_seconds": ACK_WAIT_SECONDS},
            "delivery": {"retry_backoff_ms": 50, "retry_backoff_max_ms": 500},
        }
        (draft := self.config.with_suffix(".new")).write_text(json.dumps(config))
        draft.replace(self.config)

    def end_earlier_routes(self) -> None:
        for period in self.periods[:-1]:
            period.end_ns = min(period.end_ns, time.time_ns())

    def api(self, endpoint: str, request: object = None) -> dict[str, Any]:
        with Connection(self.server.port) as connection:
            return connection.api(endpoint, request)

    def read_stream(self, stream: str) -> Iterator[bytes]:
        """The bodies of its messages."""
        config = {"ack_policy": "none"}
        with Connection(self.server.port) as connection:
            made = connection.api(f"CONSUMER.CREATE.{stream}", {"stream_name": stream, "config": config})
            subject = f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{made['name']}".encode()
            for left in range(made["num_pending"], 0, -1000):
                connection.send(frame(subject, b"", b"%d" % min(left, 1000), connection.inbox))
                yield from [connection.receive()[1] for _ in range(min(left, 1000))]

    def publish(self, count: int) -> None:
        alpha, bravo = self.publishers.values()
        of_alpha = round((alpha.target + bravo.target + count) * self._alpha_share) - alpha.target
        alpha.target += of_alpha
        bravo.target += count - of_alpha

    def backlog(self, *, with_unacknowledged: bool) -> float:
        """Infinite while the server does not answer."""
        with suppress(OSError, BenchmarkError), Connection(self.server.port) as connection:
            count = sum(max(0, each.target - each.confirmed) for each in self.publishers.values())
            for source in _SOURCES:
                info = connection.api(f"CONSUMER.INFO.{source['stream']}.{source['consumer']}")
                count += info["num_pending"] + (info["num_ack_pending"] if with_unacknowledged else 0)
            return count
        return float("inf")

    def catch_up(self, behind: int = 0) -> bool:
        """Unless `behind` is 0, what has no ACK yet does not count, so that a fault can meet its redelivery."""

        def is_near() -> bool:
            return self.daemon.ready and self.backlog(with_unacknowledged=not behind) <= behind

        return until(lambda: self.daemon.given_up or is_near(), _PATIENCE_SECONDS, 0.1) and not self.daemon.given_up

    @contextmanager
    def store_outage(self, *, of_database: bool) -> Iterator[None]:
        is_database = of_database and self.database
        with refusing([self.links["database"]]) if is_database else self._disk.full(self.daemon.process.pid):
            yield
