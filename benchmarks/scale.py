"""Whether everyday commands take longer on a compressed store of ten times the records, or of the segments."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import click

from benchmarks import BenchmarkError, commands, drain, report
from benchmarks.commands import Command
from benchmarks.contenders import Job, our_config
from benchmarks.fill import fill
from benchmarks.report import Figures
from benchmarks.shapes import SHAPES
from nats_sinks import load_config, open_store
from nats_sinks.testing.server import NatsServer

FACTOR = 10

_SIZE = 780
_STEP = 1_000_000  # Compression catches up after each, which bounds the disk that a fill needs.
_SEGMENT_RECORDS = 100
_COMPRESSED = {"sink": {"compression": "zstd"}}
_SMALL_SEGMENTS: dict[str, Mapping[str, object]] = {
    "sink": {"compression": "zstd", "segment_bytes": 1},
    "delivery": {"batch_size": _SEGMENT_RECORDS},
}
_YEAR = {"subject": ">", "keep": "1y"}
# The short rule takes no record, but makes every one old enough to be looked at.
_MIXED = [_YEAR, {"subject": "unused.>", "keep": "1s"}]


def run(records: int, segments: int, rounds: int, directory: Path) -> Iterator[tuple[str, dict[str, Figures]]]:
    """A table for the records and one for the segments. Stores that `directory` has are used again."""
    if records:
        jobs = [_filled(directory / f"records-{count}", count) for count in (records, FACTOR * records)]
        yield f"{records:,} records against {FACTOR * records:,}", _compare(jobs, rounds)
    if segments:
        counts = segments, FACTOR * segments
        jobs = [_filled(directory / f"segments-{count}", count * _SEGMENT_RECORDS, _SMALL_SEGMENTS) for count in counts]
        yield f"{segments:,} segments against {FACTOR * segments:,}", _compare(jobs, rounds)


def _with(job: Job, **sections: Mapping[str, object]) -> Job:
    return replace(job, shape=replace(job.shape, config={**job.shape.config, **sections}))


def _filled(directory: Path, total: int, fill_with: Mapping[str, Mapping[str, object]] = _COMPRESSED) -> Job:
    directory.mkdir(parents=True, exist_ok=True)
    job = _with(Job(1, directory, SHAPES["default"], _SIZE, drain=True), **_COMPRESSED)
    with open_store(load_config(our_config(job))) as store:
        stored = store.storage.counts().get("stored", 0)
    if stored > total:
        raise BenchmarkError(f"{directory} has {stored:,} records, not {total:,}. Delete it.")
    for earlier in range(stored, total, _STEP):
        click.echo(f"Filling {directory.name}: {earlier:,} of {total:,} records", err=True)
        fill(replace(_with(job, **fill_with), earlier=earlier), min(total, earlier + _STEP))
        commands.run("archive", commands.ours(job, "archive"), directory)
    return replace(job, earlier=total)


def _work(job: Job) -> dict[str, Command]:
    mixed = _with(job, retention={"rules": _MIXED})
    mixed_path = Path(our_config(mixed)).rename(job.directory / "mixed.json")
    our_config(_with(job, retention={"rules": [_YEAR]}))
    sought, nothing = commands.sought(job), "Erased 0 records"
    retention = commands.ours(job, "retention", "apply", "--yes", prints=nothing)
    return {
        "start": commands.ours(job, "run", "--drain"),
        "status": commands.ours(job, "status", prints=f"{job.earlier:,} stored"),
        "lookup": commands.lineage(job, "message_id", sought["message_id"]),
        "proof": commands.ours(job, "prove", "--message-id", sought["message_id"], prints="tlog-proof"),
        # So long a period keeps the rotating share at its least.
        "verify --incremental": commands.ours(job, "verify", "--incremental", "--period", "100y", prints="OK"),
        "retention, all too young": retention,
        "retention, all kept by a longer rule": Command([*retention.words[:-1], str(mixed_path)], nothing),
    }


def _compare(jobs: list[Job], rounds: int) -> dict[str, Figures]:
    with ExitStack() as stack:
        works = []
        for job in jobs:
            server = stack.enter_context(NatsServer(drain.prepare(job.directory, job.shape, 0, _SIZE, job.earlier)))
            works.append(_work(replace(job, port=server.port)))
        os.sync()
        table = {}
        for name in works[0]:
            # The first pair does not count. It makes the consumer, or reads what later runs remember.
            pairs = [[commands.run(name, work[name], jobs[0].directory) for work in works] for _ in range(1 + rounds)]
            first, *later = (_figures(smaller, larger) for smaller, larger in pairs)
            table[name] = report.median(later)
            click.echo(f"{name}, first: {report.describe(first)}; then: {report.describe(table[name])}", err=True)
    return table


def _figures(smaller: Figures, larger: Figures) -> Figures:
    return {
        "smaller_ms": smaller["command_ms"],
        "larger_ms": larger["command_ms"],
        "to_smaller": larger["command_ms"] / smaller["command_ms"],
        "cpu_to_smaller": larger["cpu_seconds"] / smaller["cpu_seconds"],
    }
