"""Throughput: the time from a backlog's first delivery to its last ACK."""

import os
import time
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import click

from benchmarks import backlog, outcome
from benchmarks.contenders import CONTENDERS, US, Job
from benchmarks.process import Process, cpu_seconds
from benchmarks.report import Figures
from benchmarks.shapes import Shape
from benchmarks.watch import STALL_SECONDS, Stalled, watch
from benchmarks.wire import Connection
from nats_sinks.testing.server import NatsServer

_WARM_UP_BYTES = 2 << 30


def run(turns: Sequence[str], shape: Shape, messages: int, size: int, scratch: Path) -> Iterator[tuple[str, Figures]]:
    for name in turns:
        count = min(messages, CONTENDERS[name].max_messages)
        yield name, _turn(name, prepare(scratch, shape, count, size), shape, count, size)


def prepare(scratch: Path, shape: Shape, messages: int, size: int, after: int = 0) -> Path:
    """A server's directory that holds the backlog. It is made once for each length."""
    store = scratch / f"backlog-{after}-{messages}"
    if not store.exists():
        store.mkdir()
        with NatsServer(store) as server, Connection(server.port) as connection:
            backlog.create_stream(connection, after)
            backlog.publish(connection, shape, messages, size, after)
    return store


def _turn(name: str, store: Path, shape: Shape, messages: int, size: int, repeats: int = 4) -> Figures:
    try:
        # A new server process each turn, so that no contender inherits a cache that another has warmed.
        with NatsServer(store) as server, TemporaryDirectory(dir=store.parent) as directory:
            job = Job(server.port, Path(directory), shape, size, drain=True)
            with outcome.checked(job, messages) if name == US else nullcontext():
                return measure(name, job, messages, server.process.pid)
    except Stalled:
        if not (CONTENDERS[name].repeat_stalled_turns and repeats):
            raise
    click.echo(f"{name} stalled; repeating its turn", err=True)
    return _turn(name, store, shape, messages, size, repeats - 1)


def measure(name: str, job: Job, messages: int, server_pid: int) -> Figures:
    """Time one drain. For a database, or a stream with earlier messages, the caller counts the records."""
    contender = CONTENDERS[name]
    command = contender.command(job)
    os.sync()  # or this contender's first fsync would pay for earlier writes
    _warm_up(job.directory, min(2 * messages * job.size, _WARM_UP_BYTES))
    with Connection(job.port) as connection:
        if previous := backlog.consumer_info(connection):
            connection.api(f"CONSUMER.DELETE.{backlog.STREAM}.{previous['name']}")
    patience = 3 if contender.repeat_stalled_turns else STALL_SECONDS
    with Connection(job.port) as connection, Process(name, command, job.directory) as process:
        started, cpu_before, server_cpu_before = _first_delivery(connection, process, server_pid)
        finished = _last_ack(connection, process, job.earlier + messages, patience)
        server_cpu = cpu_seconds(server_pid) - server_cpu_before
        if contender.exits_when_drained and job.drain:
            process.wait_for_success()
    # The peers were killed, not asked to stop: whatever they ACKed must be in their files already.
    is_opaque = name != US and job.shape.peer_has_features  # It encrypts whole batches.
    count_written = None if job.database or job.earlier or is_opaque else contender.count_written
    if count_written and (written := count_written(job.output)) != messages:
        raise process.failure(f"ACKed {messages:,} messages but wrote {written:,}")
    return {
        "messages": messages,
        "seconds": finished - started,
        "messages_per_second": messages / (finished - started),
        "cpu_us_per_message": (process.cpu_seconds - cpu_before) / messages * 1e6,
        "first_process_share": (process.own_cpu_seconds - cpu_before) / (process.cpu_seconds - cpu_before or 1),
        "server_cpu_us_per_message": server_cpu / messages * 1e6,
        "peak_rss_mb": process.peak_rss / 1e6,
        "peak_pss_mb": process.peak_pss / 1e6,
    }


def _warm_up(directory: Path, size: int) -> None:
    # On a virtual machine, memory and disk blocks that have lain unused are slow on first touch. That
    # halved the rate of whichever contender met them, so each turn first touches what it will need.
    block = bytes(1 << 20)
    with TemporaryFile(dir=directory, buffering=0) as file:
        for _ in range(0, size, len(block)):
            file.write(block)
        os.fsync(file.fileno())


def _first_delivery(connection: Connection, process: Process, server_pid: int) -> tuple[float, float, float]:
    """The clock, the contender's CPU time and the server's, when last nothing had been delivered."""
    before = time.time(), 0.0, cpu_seconds(server_pid)
    for info in watch(connection, process, interval=0.001):
        if info and info["delivered"]["consumer_seq"]:
            break
        process.sample()
        before = time.time(), process.cpu_seconds, cpu_seconds(server_pid)
    return before


def _last_ack(connection: Connection, process: Process, last_sequence: int, patience: float) -> float:
    """When the last ACK arrived."""
    # The server stamps the last ACK itself, so polling can be too slow to disturb the run.
    for info in watch(connection, process, interval=0.05, patience=patience):
        process.sample()
        process.sample_pss()
        if info and info["delivered"]["stream_seq"] >= last_sequence and not info["num_ack_pending"]:
            config = info["config"]
            if config["ack_policy"] != "explicit" or not config.get("durable_name"):
                raise process.failure("did not use a durable consumer with explicit ACKs")
            return datetime.fromisoformat(info["ack_floor"]["last_active"]).timestamp()
    raise AssertionError("watch() ends only by raising")
