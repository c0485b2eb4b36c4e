"""What a follower costs in ingest, while it is down and while it keeps up."""

import socket
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any

import click

from benchmarks import BenchmarkError, drain, report
from benchmarks.contenders import US, Job
from benchmarks.outcome import require_statuses
from benchmarks.report import Figures
from benchmarks.shapes import SHAPES
from nats_sinks import load_config, open_store
from nats_sinks.audit.followers import lags
from nats_sinks.testing.server import NatsServer

KINDS = ("http-down", "replica-down", "http", "replica", "receipts")

_NONE = "none"
_RATE = "messages_per_second"
_SIZE = 780


class _Discarding(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response_only(204)
        self.end_headers()


@contextmanager
def _followers(directory: Path) -> Iterator[dict[str, dict[str, Any]]]:
    (blocked := directory / "no-directory").touch()
    with HTTPServer(("127.0.0.1", 0), _Discarding) as server, socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield {
                "http-down": {"type": "http", "url": f"http://127.0.0.1:{deaf.getsockname()[1]}"},
                "replica-down": {"type": "file", "directory": str(blocked / "replica")},
                "http": {"type": "http", "url": f"http://127.0.0.1:{server.server_port}"},
                "replica": {"type": "file", "directory": str(directory / "replica")},
                "receipts": {"type": "receipts", "subject": "receipts"},
            }
        finally:
            server.shutdown()


def _turn(kind: str, stream: Path, messages: int) -> Figures:
    """Time the ingest up to the last ACK. The daemon is then killed, as a drain would wait for the follower."""
    with (
        NatsServer(stream) as server,
        TemporaryDirectory(dir=stream.parent) as directory,
        _followers(Path(directory)) as followers,
    ):
        shape = replace(SHAPES["default"], config={} if kind == _NONE else {"followers": {kind: followers[kind]}})
        job = Job(server.port, Path(directory), shape, _SIZE, drain=False)
        measured = drain.measure(US, job, messages, server.process.pid)
        require_statuses(job, stored=messages)
        figures = {key: measured[key] for key in (_RATE, "cpu_us_per_message", "peak_pss_mb")}
        with open_store(load_config(job.config_path)) as store:
            for lag in lags(store):
                figures["followed"] = max(0, 1 - lag.lag_entries / messages)
                if kind.endswith("-down") and figures["followed"]:
                    raise BenchmarkError(f"the follower {kind} should have been down")
    return figures


def run(kinds: Sequence[str], messages: int, rounds: int, scratch: Path) -> dict[str, Figures]:
    stream = drain.prepare(scratch, SHAPES["default"], messages, _SIZE)
    names = [_NONE, *kinds]
    runs: dict[str, list[Figures]] = {name: [] for name in names}
    for number in range(rounds):
        for name in reversed(names) if number % 2 else names:
            runs[name].append(_turn(name, stream, messages))
            click.echo(f"{name}: {report.describe(runs[name][-1])}", err=True)
    table = {name: report.median(each) for name, each in runs.items()}
    for name, figures in table.items():
        pairs = zip(runs[name], runs[_NONE], strict=True)
        figures["to_none"] = statistics.median(ours[_RATE] / plain[_RATE] for ours, plain in pairs)
    return table
