"""How commands, restart and ingest fare as a file store grows."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benchmarks import commands, drain, report
from benchmarks.commands import Command
from benchmarks.contenders import US, Job, our_config
from benchmarks.fill import fill
from benchmarks.outcome import require_statuses
from benchmarks.report import Figures
from benchmarks.shapes import SHAPES
from nats_sinks.testing.server import NatsServer

Table = dict[str, Figures]

OPTIONAL = [*commands.SCANS, "read_records", "trace", "prove"]

_SIZE = 780
_NO_SERVER = 1  # a loopback port, for the config of commands that never connect
# Everything is soon due, so that `retention plan` can skip nothing.
_RETENTION = {"retention": {"rules": [{"subject": ">", "keep": "1s"}]}}
_EMPTY_INGEST = "ingest, empty store"


def run(
    records: int, factor: int, messages: int, rounds: int, only: Sequence[str], scratch: Path
) -> Iterator[tuple[int, Table]]:
    """A table for each size of the store. `job.earlier` is that size throughout."""
    job = _grow(_empty(scratch / "site"), records)
    smaller = _lookups(job, rounds, with_grep=True)
    ingest = _ingest(job, messages, rounds, scratch, into_store=False)
    audits = _audits(job, rounds, only, ingest[_EMPTY_INGEST]["messages_per_second"])
    yield records, ingest | audits | smaller | _restarts(job, rounds, scratch)
    if factor > 1:
        job = _grow(job, records * factor)
        larger = _lookups(job, rounds, with_grep=False)
        for name, figures in larger.items():
            figures["to_smaller"] = figures["command_ms"] / smaller[name]["command_ms"]
        larger |= _restarts(job, rounds, scratch)
        yield job.earlier, larger | _ingest(job, messages, rounds, scratch, into_store=True)


def _empty(directory: Path) -> Job:
    directory.mkdir()
    return Job(_NO_SERVER, directory, SHAPES["default"], _SIZE, drain=True)


def _grow(job: Job, total: int) -> Job:
    click.echo(f"Filling the store to {total:,} records", err=True)
    fill(job, total)
    os.sync()
    return replace(job, earlier=total)


def _time(work: Mapping[str, Command], rounds: int, scratch: Path) -> Table:
    runs: dict[str, list[Figures]] = {name: [] for name in work}
    for _ in range(rounds):
        for name, command in work.items():
            runs[name].append(commands.run(name, command, scratch))
            click.echo(f"{name}: {report.describe(runs[name][-1])}", err=True)
    return {name: report.median(each) for name, each in runs.items()}


def _lookups(job: Job, rounds: int, *, with_grep: bool) -> Table:
    table: Table = {}
    for field, value in commands.sought(job).items():
        ours, grep = f"query-lineage {field}", f"grep -F {field}"
        work = {ours: commands.lineage(job, field, value)} | ({grep: commands.grep(job, value)} if with_grep else {})
        table |= _time(work, rounds, job.directory)
        if with_grep:
            table[ours]["to_grep"] = table[ours]["command_ms"] / table[grep]["command_ms"]
    return table


def _audits(job: Job, rounds: int, only: Sequence[str], ingest_rate: float) -> Table:
    our_config(replace(job, shape=replace(job.shape, config=_RETENTION)))
    scans, message_id = commands.scans(job), commands.sought(job)["message_id"]
    work = scans | {name: commands.ours(job, name, "--message-id", message_id) for name in ("trace", "prove")}
    table = _time({name: work[name] for name in only}, rounds, job.directory)
    for name in table.keys() & scans.keys():
        rate = 1000 * job.earlier / table[name]["command_ms"]
        table[name] |= {"messages_per_second": rate, "to_ingest": rate / ingest_rate}
        if name.startswith("export-") and "export-jsonl" in table:
            table[name]["to_export"] = table["export-jsonl"]["command_ms"] / table[name]["command_ms"]
    return table


def _restarts(job: Job, rounds: int, scratch: Path) -> Table:
    with TemporaryDirectory(dir=scratch) as directory, ExitStack() as stack:
        work = {}
        for name, each in ("restart, empty store", _empty(Path(directory) / "empty")), ("restart", job):
            # A server each, since a consumer belongs to one store.
            streams = Path(stack.enter_context(TemporaryDirectory(dir=scratch)))
            server = stack.enter_context(NatsServer(drain.prepare(streams, job.shape, 0, _SIZE, job.earlier)))
            our_config(replace(each, port=server.port))
            work[name] = commands.ours(each, "run", "--drain")
            commands.run(name, work[name], scratch)  # a first start, which makes the consumer, is no restart
        table = _time(work, rounds, scratch)
    table["restart"]["to_empty"] = table["restart"]["command_ms"] / table["restart, empty store"]["command_ms"]
    return table


def _ingest(job: Job, messages: int, rounds: int, scratch: Path, *, into_store: bool) -> Table:
    runs: dict[str, list[Figures]] = {}
    for _ in range(rounds):
        # New messages each round: the store would add nothing for ones that it has.
        with TemporaryDirectory(dir=scratch) as directory:
            stream = drain.prepare(Path(directory), job.shape, messages, _SIZE, job.earlier)
            turns = [(_EMPTY_INGEST, _empty(Path(directory) / "empty")), *([("ingest", job)] if into_store else [])]
            for name, each in turns:
                with NatsServer(stream) as server:
                    turn = replace(each, port=server.port, earlier=job.earlier)
                    figures = drain.measure(US, turn, messages, server.process.pid)
                require_statuses(each, stored=each.earlier + messages)
                runs.setdefault(name, []).append({key: figures[key] for key in ("messages_per_second", "peak_rss_mb")})
                click.echo(f"{name}: {report.describe(figures)}", err=True)
        if into_store:
            job = replace(job, earlier=job.earlier + messages)
    table = {name: report.median(each) for name, each in runs.items()}
    if into_store:
        rates = {name: figures["messages_per_second"] for name, figures in table.items()}
        table["ingest"]["to_empty"] = rates[_EMPTY_INGEST] / rates["ingest"]
    return table
