"""Several sources and stores in one daemon: the rate and memory, fairness, and a rate budget."""

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import orjson

from benchmarks import backlog, report
from benchmarks.contenders import OUR_PROGRAM
from benchmarks.process import Process
from benchmarks.report import Figures
from benchmarks.shapes import SHAPES
from benchmarks.wire import Connection, frame
from nats_sinks.testing.server import NatsServer

_SIZE = 780
_CHUNK = 2000
_BUDGET, _BUDGET_SECONDS = 2000, 10


def _add_stream(connection: Connection, name: str, messages: int) -> None:
    """Every other message has a subject that a route takes."""
    connection.api(f"STREAM.CREATE.{name}", {"name": name, "subjects": [f"{name}.>"], "duplicate_window": 10**9})
    for first in range(0, messages, _CHUNK):
        numbers = range(first, min(first + _CHUNK, messages))
        replies = [*[b""] * (len(numbers) - 1), connection.inbox]
        connection.send(b"".join(map(_message, [name] * len(numbers), numbers, replies, strict=True)))
        connection.reply()


def _message(stream: str, number: int, reply: bytes = b"") -> bytes:
    _, headers, body = SHAPES["default"].message(number, _SIZE)
    return frame(f"{stream}.{number % 2}".encode(), headers, body, reply)


@contextmanager
def _daemon(
    streams: Path, names: list[str], *, routed: bool = False, **first: Any
) -> Iterator[tuple[Process, Connection]]:
    with (
        NatsServer(streams) as server,
        TemporaryDirectory(dir=streams.parent) as scratch,
        Connection(server.port) as link,
    ):
        for name in names:
            for consumer in link.api(f"CONSUMER.NAMES.{name}")["consumers"] or ():
                link.api(f"CONSUMER.DELETE.{name}.{consumer}")
        config = {
            "nats": {"url": server.url, "stream": names[0], "consumer": backlog.CONSUMER, **first},
            "sources": [{"stream": name, "consumer": backlog.CONSUMER} for name in names[1:]],
            "sink": {"type": "file", "directory": "one"},
            "ledger": {"state_directory": "state"},
            "logging": {"level": "DEBUG"},  # It has each commit's time.
        }
        if routed:
            config["stores"] = {"two": {"type": "file", "directory": "two"}}
            config["routes"] = [{"store": "two", "subject": "*.1"}]
        (path := Path(scratch) / "config.json").write_bytes(orjson.dumps(config))
        with Process("nats-custody", [OUR_PROGRAM, "run", str(path)], Path(scratch)) as process:
            deadline = time.monotonic() + 60
            while "Connected to" not in process.output():
                if time.monotonic() > deadline:
                    raise process.failure("did not start")
                time.sleep(0.002)
            yield process, link


def _consumer(link: Connection, stream: str) -> dict[str, Any]:
    return link.api(f"CONSUMER.INFO.{stream}.{backlog.CONSUMER}")


def _is_done(info: dict[str, Any]) -> bool:
    return not (info["num_pending"] or info["num_ack_pending"])


def _drain(streams: Path, names: list[str], messages: int, *, routed: bool) -> Figures:
    with _daemon(streams, names, routed=routed) as (process, link):
        process.sample()
        started, cpu_before = time.time(), process.cpu_seconds
        while not all(map(_is_done, infos := [_consumer(link, name) for name in names])):
            process.sample()
            process.sample_pss()
            time.sleep(0.05)
        ended = max(datetime.fromisoformat(info["ack_floor"]["last_active"]).timestamp() for info in infos)
    memory = {"peak_rss_mb": process.peak_rss / 1e6, "peak_pss_mb": process.peak_pss / 1e6}
    cpu_us = (process.cpu_seconds - cpu_before) / messages * 1e6
    return {"messages_per_second": messages / (ended - started), "cpu_us_per_message": cpu_us, **memory}


def _fairness(streams: Path) -> Figures:
    """Publish to ACK on a quiet source, while another drains its backlog into the same store."""
    delays: list[float] = []
    with _daemon(streams, ["ALL", "QUIET"]) as (process, link), Connection(link.socket.getpeername()[1]) as quiet:
        quiet.send(b"SUB $JS.ACK.QUIET.> 2\r\n")
        while not _is_done(_consumer(link, "ALL")):
            started = time.perf_counter()
            quiet.send(_message("QUIET", len(delays)))
            while quiet.receive()[1] not in (b"", b"+ACK"):
                pass
            delays.append(1000 * (time.perf_counter() - started))
        lines = [line.split() for line in process.output().splitlines() if " Committed " in line]
    commit_ms = statistics.median(float(words[-2]) for words in lines if words[-5] != "1")
    p99_ms = statistics.quantiles(delays, n=100, method="inclusive")[98]
    return {"messages": len(delays), "p99_ms": p99_ms, "commit_ms": commit_ms, "to_commit": p99_ms / commit_ms}


def _budget(streams: Path) -> Figures:
    with _daemon(streams, ["ALL"], max_messages_per_second=_BUDGET) as (_, link):
        started = time.monotonic()
        time.sleep(_BUDGET_SECONDS)
        rate = _consumer(link, "ALL")["delivered"]["consumer_seq"] / (time.monotonic() - started)
    return {"messages_per_second": rate, "to_budget": rate / _BUDGET}


def run(messages: int, rounds: int, scratch: Path) -> dict[str, Figures]:
    (streams := scratch / "streams").mkdir()
    with NatsServer(streams) as server, Connection(server.port) as connection:
        for name, count in {"ALL": messages, "QUIET": 0, **dict.fromkeys("ABC", messages // 3)}.items():
            _add_stream(connection, name, count)
    layouts = {"one source and store": ["ALL"], "three sources, two stores": list("ABC")}
    runs: dict[str, list[Figures]] = {name: [] for name in layouts}
    for number in range(rounds):
        for name in sorted(layouts, reverse=number % 2 == 1):
            runs[name].append(_drain(streams, layouts[name], messages, routed=len(layouts[name]) > 1))
            click.echo(f"{name}: {report.describe(runs[name][-1])}", err=True)
    table = {name: report.median(each) for name, each in runs.items()}
    single, several = table.values()
    several["to_default"] = several["messages_per_second"] / single["messages_per_second"]
    return table | {"a quiet source beside a backlog": _fairness(streams), "a rate budget": _budget(streams)}
