"""PostgreSQL with partitions: what they cost in ingest, what dropping one saves, and commands at ten times the rows."""

import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import click
import psycopg

from benchmarks import BenchmarkError, commands, drain, report
from benchmarks.contenders import US, Job, our_config
from benchmarks.fill import fill
from benchmarks.report import Figures
from benchmarks.shapes import SHAPES, mission_metadata
from nats_sinks import load_config, open_store
from nats_sinks.audit.retention.erasure import apply
from nats_sinks.common.times import format_time
from nats_sinks.testing.server import NatsServer
from nats_sinks_sql.schema import DAY_NS, Schema

Error = psycopg.Error

_SIZE = 780
_LAYOUTS = {"one table": {}, "partitions": {"partition_days": 1}}
_EXPIRED = {"retention": {"rules": [{"subject": ">", "keep": "0s"}]}}


@contextmanager
def _job(dsn: str, layout: str, scratch: Path, port: int = 1) -> Iterator[Job]:
    table = f"BENCH_{secrets.token_hex(4).upper()}"
    sink = {"type": "postgres", "dsn": dsn, "table": table, "auto_create": True} | _LAYOUTS[layout]
    with TemporaryDirectory(dir=scratch) as directory:
        try:
            yield Job(port, Path(directory), SHAPES["default"], _SIZE, drain=True, database=sink)
        finally:
            tables = ", ".join(each.name for each in Schema.named(table).tables(partitioned=True))
            _sql(dsn, f"DROP TABLE IF EXISTS {tables}")
            _sql(dsn, f"DROP FUNCTION IF EXISTS {table}_ADD, {table}_DROP, {table}_WIDTH")


def _sql(dsn: str, statement: str) -> int:
    with psycopg.connect(dsn, autocommit=True) as db:
        cursor = db.execute(statement.encode())
        return int(row[0]) if cursor.description and (row := cursor.fetchone()) else 0


def _megabytes(job: Job) -> float:
    ours = f"relname ILIKE '{job.database['table']}%' AND relkind = 'r'"
    return _sql(job.database["dsn"], f"SELECT sum(pg_total_relation_size(oid)) FROM pg_class WHERE {ours}") / 1e6


def ingest_and_erase(dsn: str, messages: int, rounds: int, scratch: Path) -> dict[str, Figures]:
    runs: dict[str, list[Figures]] = {layout: [] for layout in _LAYOUTS}
    for number in range(rounds):
        for layout in sorted(runs, reverse=number % 2 == 1):
            with (
                NatsServer(drain.prepare(scratch, SHAPES["default"], messages, _SIZE)) as server,
                _job(dsn, layout, scratch, server.port) as job,
            ):
                rate = drain.measure(US, job, messages, server.process.pid)["messages_per_second"]
                erasing = runs[layout][0] if number else _erase(job)  # It takes long, so it is done once.
            runs[layout].append(erasing | {"messages_per_second": rate})
            click.echo(f"{layout}: {report.describe(runs[layout][-1])}", err=True)
    return {layout: report.median(each) for layout, each in runs.items()}


def _erase(job: Job) -> Figures:
    """Time a whole retention run, and within it the two steps that change the tables."""
    before, spent = _megabytes(job), {"erase_ms": 0.0, "drop_ms": 0.0}
    config = load_config(our_config(replace(job, shape=replace(job.shape, config=_EXPIRED))))

    def timed(name: str, step: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: object) -> None:
            started = time.perf_counter()
            step(*arguments)
            spent[name] += 1000 * (time.perf_counter() - started)

        return call

    with open_store(config) as store:
        log = store.log
        vars(log).update(erase=timed("erase_ms", log.erase), free_erased=timed("drop_ms", log.free_erased))
        started = time.perf_counter()
        if not apply(store).ok:
            raise BenchmarkError("retention left records that had expired")
        seconds = time.perf_counter() - started
    return spent | {"command_ms": 1000 * seconds, "space_left": _megabytes(job) / before}


def growth(dsn: str, rows: int, rounds: int, scratch: Path) -> dict[str, Figures]:
    """A day has `rows` messages. Times commands after one day, and after ten."""
    start_ns = (time.time_ns() // DAY_NS - 10) * DAY_NS

    def published_ns(number: int) -> int:
        return start_ns + number * DAY_NS // rows

    times: list[dict[str, float]] = []
    with _job(dsn, "partitions", scratch) as job:
        for total in rows, 10 * rows:
            click.echo(f"Filling the tables to {total:,} rows", err=True)
            fill(job, total, published_ns=published_ns)
            job = replace(job, earlier=total)
            _sql(dsn, f"ANALYZE {job.database['table']}, {job.database['table']}_KEYS")  # As autovacuum soon would.
            with NatsServer(drain.prepare(scratch, job.shape, 0, _SIZE, total)) as server:
                our_config(replace(job, port=server.port))
                times.append(_time_commands(job, format_time(published_ns(total - rows // 2)), rounds))
    return {
        name: {"smaller_ms": ms, "larger_ms": times[1][name], "to_smaller": times[1][name] / ms}
        for name, ms in times[0].items()
    }


def _time_commands(job: Job, since: str, rounds: int) -> dict[str, float]:
    window = ["--time", "jetstream", "--since", since, "--limit", "25", "--format", "json"]
    common = f"mission_id={mission_metadata(0)['mission_id']}"
    work = {
        "status": commands.ours(job, "status", prints=f"{job.earlier:,} stored"),
        "lookup": commands.lineage(job, "message_id", commands.sought(job)["message_id"]),
        "windowed lookup": commands.ours(job, "query-lineage", "--where", common, *window, prints="stream_sequence"),
    }
    return {
        name: report.median([commands.run(name, command, job.directory) for _ in range(rounds)])["command_ms"]
        for name, command in work.items()
    }
