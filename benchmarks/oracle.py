"""Oracle: round trips and bytes, which depend on the client and so mean something on an emulator too."""

import secrets
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import click
import oracledb

from benchmarks import BenchmarkError, drain, report
from benchmarks.contenders import US, Job
from benchmarks.peers import peer_bin
from benchmarks.proxy import counting_proxy
from benchmarks.report import Figures
from benchmarks.shapes import Shape
from nats_sinks.testing.server import NatsServer
from nats_sinks_sql.schema import Schema

Error = oracledb.Error

_BATCH = 100
_WARM_UP = 2 * _BATCH


class Login(NamedTuple):
    dsn: str
    user: str
    password: str


def traffic(login: Login, shape: Shape, size: int, batches: int, scratch: Path) -> dict[str, list[Figures]]:
    """A long run less a short one, which leaves out logins, DDL and first parses."""
    peer_bin("nats-sinks", "0.4.3", f"oracledb=={oracledb.__version__}")  # the same driver for both
    shape = replace(shape, config={**shape.config, "delivery": {"batch_size": _BATCH}})
    messages, results = batches * _BATCH, {}
    for name in US, "nats-sinks":
        short, long = (_run(name, login, shape, size, count, scratch) for count in (_WARM_UP, _WARM_UP + messages))
        extra = long - short
        if extra["bytes_sent"] < messages * size:
            raise BenchmarkError(f"{name}'s rows did not pass the proxy. Does the listener redirect connections?")
        figures: Figures = {
            "messages": messages,
            "round_trips_per_100": extra["round_trips"] / messages * 100,
            "bytes_sent": extra["bytes_sent"] / messages,
            "bytes_received": extra["bytes_received"] / messages,
        }
        if extra["batches"]:
            figures["round_trips_per_batch"] = extra["round_trips"] / extra["batches"]
        click.echo(f"{name}: {report.describe(figures)}", err=True)
        results[name] = [figures]
    return results


def _run(name: str, login: Login, shape: Shape, size: int, messages: int, scratch: Path) -> Counter[str]:
    target, table = oracledb.ConnectParams(), f"BENCH_{secrets.token_hex(4).upper()}"
    target.parse_connect_string(login.dsn)
    if not (isinstance(target.host, str) and isinstance(target.port, int) and target.protocol == "tcp"):
        raise BenchmarkError("--dsn must be one host:port/service, without TLS")
    with oracledb.connect(login.dsn, user=login.user, password=login.password) as db, db.cursor() as cursor:
        try:
            with (
                counting_proxy(target.host, target.port) as (port, counts),
                NatsServer(drain.prepare(scratch, shape, messages, size)) as server,
                TemporaryDirectory(dir=scratch) as directory,
            ):
                proxied = login._replace(dsn=f"127.0.0.1:{port}/{target.service_name}")
                sink = {"type": "oracle", **proxied._asdict(), "table": table, "auto_create": True}
                if name != US:
                    sink["mode"] = "insert"  # The emulator cannot run its default MERGE.
                job = Job(server.port, Path(directory), shape, size, drain=True, database=sink)
                drain.measure(name, job, messages, server.process.pid)
                log = (job.directory / "log.txt").read_text(errors="replace")
            if error := next((line for line in log.splitlines() if "ORA-" in line or "DPY-" in line), None):
                raise BenchmarkError(f"{name} had to try again, which spoils the counts: {error[:400]}")
            if (rows := _count(cursor, table)) != messages:
                raise BenchmarkError(f"{name} ACKed {messages:,} messages but wrote {rows:,}")
            if name == US:
                counts["batches"] = _count(cursor, f"{table}_COMMITS")
            return counts
        finally:
            for each in Schema.named(table):
                with suppress(oracledb.DatabaseError):  # nats-sinks makes only the first
                    cursor.execute(f"DROP TABLE {each.name} PURGE")


def _count(cursor: oracledb.Cursor, table: str) -> int:
    cursor.execute(f"SELECT COUNT(*) FROM {table}")
    return int(cursor.fetchall()[0][0])
