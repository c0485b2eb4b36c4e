"""What compression saves on disk, and what it costs in ingest and in lookups."""

from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click

from benchmarks import commands, drain, report
from benchmarks.contenders import US, Job
from benchmarks.fill import fill
from benchmarks.outcome import require_statuses
from benchmarks.report import Figures
from benchmarks.shapes import SHAPES, Shape
from nats_sinks.testing.server import NatsServer

_SIZE = 780
_TRICKLE_MESSAGES = 10_000
_EXPIRED_MESSAGES = 120_000  # Three segments.
_PLAIN, _ZSTD = "plain", "zstd"


def _shape(name: str, **sections: dict[str, Any]) -> Shape:
    return replace(SHAPES["default"], config={"sink": {"compression": "none" if name == _PLAIN else name}, **sections})


def _share_of_wire(job: Job, messages: int, name: str) -> float:
    """Everything in the store's directory, once the last segment is compressed too."""
    if name == _ZSTD:
        commands.run("archive", commands.ours(job, "archive"), job.directory)
    return sum(path.stat().st_size for path in job.output.iterdir()) / (messages * _SIZE)


def _backlog(name: str, stream: Path, messages: int) -> Figures:
    with NatsServer(stream) as server, TemporaryDirectory(dir=stream.parent) as directory:
        job = Job(server.port, Path(directory), _shape(name), _SIZE, drain=True)
        rate = drain.measure(US, job, messages, server.process.pid)["messages_per_second"]
        figures = {"messages_per_second": rate, "plain_segments": len(list(job.output.glob("*.jsonl")))}
        figures["to_wire"] = _share_of_wire(job, messages, name)
        job = replace(job, earlier=messages)
        for field, value in commands.sought(job).items():
            lookup = commands.lineage(job, field, value)
            figures[f"{field}_ms"] = report.median([commands.run(name, lookup, job.directory) for _ in range(3)])[
                "command_ms"
            ]
    return figures


def _trickle(name: str, scratch: Path) -> Figures:
    with TemporaryDirectory(dir=scratch) as directory:
        job = Job(1, Path(directory), _shape(name, delivery={"batch_size": 1}), _SIZE, drain=True)
        fill(job, _TRICKLE_MESSAGES, bodies=_TRICKLE_MESSAGES)
        return {"to_wire": _share_of_wire(job, _TRICKLE_MESSAGES, name)}


def _expired(messages: int, scratch: Path) -> Figures:
    """All that stays in the directory's segments, receipts included, once every record has expired."""
    with TemporaryDirectory(dir=scratch) as directory:
        shape = _shape(_ZSTD, retention={"rules": [{"keep": "0s"}]})
        job = Job(1, Path(directory), shape, _SIZE, drain=True)
        fill(job, messages, bodies=messages)
        before = _segment_bytes(job)
        commands.run("retention", commands.ours(job, "retention", "apply", "--yes"), job.directory)
        require_statuses(job, erased=messages)
        return {"left_of_compressed": _segment_bytes(job) / before}


def _segment_bytes(job: Job) -> int:
    commands.run("archive", commands.ours(job, "archive"), job.directory)
    return sum(path.stat().st_size for path in job.output.glob("*.jsonl*"))


def run(messages: int, rounds: int, scratch: Path) -> dict[str, Figures]:
    stream = drain.prepare(scratch, SHAPES["default"], messages, _SIZE)
    runs: dict[str, list[Figures]] = {_PLAIN: [], _ZSTD: []}
    for number in range(rounds):
        for name in sorted(runs, reverse=number % 2 == 1):
            runs[name].append(_backlog(name, stream, messages))
            click.echo(f"{name}: {report.describe(runs[name][-1])}", err=True)
    table = {f"backlog, {name}": report.median(each) for name, each in runs.items()}
    table |= {f"trickle, {name}": _trickle(name, scratch) for name in runs}
    return table | {f"expired, {_ZSTD}": _expired(min(messages, _EXPIRED_MESSAGES), scratch)}
