"""The command line."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import click
import orjson

from benchmarks import (
    BenchmarkError,
    cliffs,
    compression,
    drain,
    followers,
    latency,
    report,
    scale,
    sources,
    store,
    survey,
)
from benchmarks.contenders import CONTENDERS, US
from benchmarks.features import ALL_SHAPES
from benchmarks.shapes import SHAPES, Shape
from nats_sinks import CustodyError

Benchmark = Callable[[Sequence[str], Shape, int, int, Path], Iterator[tuple[str, report.Figures]]]

_BACKLOG_MESSAGES = 300_000
_BACKLOG_BYTES = 512 << 20


def _contender_names(_context: click.Context, _option: click.Parameter, values: Sequence[str]) -> list[str]:
    names = [US if name == "us" else name for value in values for name in value.split(",")]
    if unknown := set(names) - set(CONTENDERS):
        raise click.BadParameter(f"{', '.join(sorted(unknown))}: choose from us, {', '.join(CONTENDERS)}")
    return list(dict.fromkeys(names))


def _shape_names(_context: click.Context, _option: click.Parameter, values: Sequence[str]) -> list[str]:
    names = [name for value in values for name in value.split(",")]
    if unknown := set(names) - set(ALL_SHAPES):
        raise click.BadParameter(f"{', '.join(sorted(unknown))}: choose from {', '.join(ALL_SHAPES)}")
    return list(dict.fromkeys(names))


def _scratch_option() -> click.Parameter:
    return click.Option(
        ["--scratch"],
        type=click.Path(exists=True, file_okay=False, resolve_path=True),
        # Not /tmp, which is often a tmpfs, where fsync costs nothing.
        default="/var/tmp",
        help="A directory on the disk to measure.",
    )


def _shared_options() -> list[click.Parameter]:
    return [
        click.Option(["--size"], type=click.IntRange(1, 1 << 20), default=780, help="Bytes of headers plus body."),
        click.Option(["--shape"], type=click.Choice(list(ALL_SHAPES)), default="default", help="What messages hold."),
        click.Option(["--rounds"], type=click.IntRange(1), default=3, help="Turns for each contender."),
        click.Option(
            ["--only"],
            multiple=True,
            callback=_contender_names,
            help=f"Contenders, comma-separated: {', '.join(CONTENDERS)}. `us` is {US}.",
        ),
        _scratch_option(),
        click.Option(
            ["--json", "json_path"],
            type=click.Path(dir_okay=False, allow_dash=True),
            help="Also write every round's figures to this file; `-` prints them in place of the table.",
        ),
    ]


@click.group(context_settings={"show_default": True})
def main() -> None:
    """Measure nats-custody beside its peers, on a private loopback nats-server."""


@main.command("drain", params=_shared_options())
@click.option("--messages", type=click.IntRange(1), help="Backlog length.  [default: 300,000, or 512 MiB if less]")
def drain_command(messages: int | None, size: int, only: list[str], **options: Any) -> None:
    """Drain one backlog with each contender."""
    messages = messages or min(_BACKLOG_MESSAGES, _BACKLOG_BYTES // size)
    _compare(drain.run, "messages_per_second", only or list(CONTENDERS), messages=messages, size=size, **options)


@main.command("latency", params=_shared_options())
@click.option("--messages", type=click.IntRange(2), default=300, help="Messages in each round.")
def latency_command(only: list[str], **options: Any) -> None:
    """Time publish to ACK, one message at a time."""
    _compare(latency.run, "median_ms", only or [US, "nats-sinks"], **options)


@main.command("shapes", params=[_scratch_option()])
@click.option("--messages", type=click.IntRange(2), default=60_000, help="Backlog length.")
@click.option("--rounds", type=click.IntRange(1), default=3, help="Turns for each shape.")
@click.option("--only", multiple=True, callback=_shape_names, help=f"Comma-separated: {', '.join(ALL_SHAPES)}.")
def shapes_command(messages: int, rounds: int, only: list[str], scratch: str) -> None:
    """Drain each shape and feature, in turns with the default shape."""
    with _workspace(scratch) as directory:
        medians = survey.run(only or list(ALL_SHAPES), messages, rounds, directory)
    _print(f"Medians of {rounds} round(s)", report.table(medians, "Shape"))


@main.command("store", params=[_scratch_option()])
@click.option("--records", type=click.IntRange(1), default=1_000_000, help="The store's size, at 1.7 kB each.")
@click.option("--factor", type=click.IntRange(1), default=10, help="Then grow it this many times; 1 skips that.")
@click.option("--messages", type=click.IntRange(1), default=200_000, help="Backlog length for the ingest rate.")
@click.option("--rounds", type=click.IntRange(1), default=3, help="Runs of each command.")
@click.option("--only", multiple=True, type=click.Choice(store.OPTIONAL), help="Of these commands, only this one.")
def store_command(records: int, factor: int, messages: int, rounds: int, only: Sequence[str], scratch: str) -> None:
    """Time whole commands on a large file store, then lookups, restart and ingest on a larger one."""
    with _workspace(scratch) as directory:
        for size, medians in store.run(records, factor, messages, rounds, only or store.OPTIONAL, directory):
            _print(f"{size:,} records, medians of {rounds} round(s)", report.table(medians, "Work"))


@main.command("compression", params=[_scratch_option()])
@click.option("--messages", type=click.IntRange(1), default=500_000, help="Backlog length in each round.")
@click.option("--rounds", type=click.IntRange(1), default=3, help="Turns with and without compression.")
def compression_command(messages: int, rounds: int, scratch: str) -> None:
    """Drain into a file store with and without compression, then compare sizes and lookups."""
    with _workspace(scratch) as directory:
        _print(f"Medians of {rounds} round(s)", report.table(compression.run(messages, rounds, directory), "Store"))


@main.command("followers", params=[_scratch_option()])
@click.option("--messages", type=click.IntRange(1), default=300_000, help="Backlog length in each round.")
@click.option("--rounds", type=click.IntRange(1), default=3, help="Turns for each follower.")
@click.option("--only", multiple=True, type=click.Choice(followers.KINDS), help="Beside none, only this follower.")
def followers_command(messages: int, rounds: int, only: Sequence[str], scratch: str) -> None:
    """Drain with no follower, with one that is down, and with one that is up."""
    with _workspace(scratch) as directory:
        medians = followers.run(only or followers.KINDS, messages, rounds, directory)
    _print(f"Medians of {rounds} round(s)", report.table(medians, "Follower"))


@main.command("scale", params=[_scratch_option()])
@click.option("--records", type=click.IntRange(0), default=3_000_000, help="In the smaller store; 0 skips this pair.")
@click.option("--segments", type=click.IntRange(0), default=1_000, help="In the smaller store; 0 skips this pair.")
@click.option("--rounds", type=click.IntRange(1), default=7, help="Runs of each command on each store.")
@click.option(
    "--keep",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Keep the stores in this directory, and use those that it has.",
)
def scale_command(records: int, segments: int, rounds: int, keep: Path | None, scratch: str) -> None:
    """Time everyday commands on a compressed store, and on one of ten times the records, or the segments."""
    with _workspace(scratch) as directory:
        for title, medians in scale.run(records, segments, rounds, keep or directory):
            _print(f"{title}, medians of {rounds} round(s)", report.table(medians, "Work"))


@main.command("cliffs", params=[_scratch_option()])
@click.option("--scale", "times", type=click.FloatRange(0, min_open=True), default=1.0, help="Multiplies each size.")
@click.option("--only", multiple=True, type=click.Choice(list(cliffs.AXES)), help="Let only this grow.")
def cliffs_command(times: float, only: Sequence[str], scratch: str) -> None:
    """Time commands at ten times the records, segments, replays, holds, receipts, logs and producers."""
    with _workspace(scratch) as directory:
        for title, figures in cliffs.run(list(dict.fromkeys(only or cliffs.AXES)), times, directory):
            _print(title, report.table(figures, "Work"))


@main.command("postgres", params=[_scratch_option()])
@click.option("--dsn", required=True, help="A database in which to make tables. They are dropped afterwards.")
@click.option("--messages", type=click.IntRange(1), default=100_000, help="Backlog length in each round.")
@click.option("--rounds", type=click.IntRange(0), default=3, help="Turns for each contender; 0 skips the rates.")
@click.option("--rows", type=click.IntRange(0), default=1_000_000, help="Table size for lineage; 0 skips it.")
def postgres_command(dsn: str, messages: int, rounds: int, rows: int, scratch: str) -> None:
    """Drain into PostgreSQL beside a bare COPY, then look lineage up in a large table."""
    from benchmarks import postgres  # The driver is an extra.

    with _workspace(scratch, postgres.Error) as directory:
        if rounds:
            medians = report.summarize(postgres.rates(dsn, messages, rounds, directory), "messages_per_second")
            _print(f"Medians of {rounds} round(s)", report.table(medians))
        if rows:
            _print(f"Lineage at {rows:,} rows", postgres.lineage(dsn, rows, directory))


@main.command("partitions", params=[_scratch_option()])
@click.option("--dsn", required=True, help="A database in which to make tables. They are dropped afterwards.")
@click.option("--messages", type=click.IntRange(0), default=200_000, help="Backlog length; 0 skips ingest and erasure.")
@click.option("--rows", type=click.IntRange(0), default=500_000, help="The smaller table's size; 0 skips the commands.")
@click.option("--rounds", type=click.IntRange(1), default=3, help="Turns for each layout and command.")
def partitions_command(dsn: str, messages: int, rows: int, rounds: int, scratch: str) -> None:
    """Drain and erase on PostgreSQL with and without partitions, then time commands at ten times the rows."""
    from benchmarks import partitions  # The driver is an extra.

    with _workspace(scratch, partitions.Error) as directory:
        if messages:
            medians = partitions.ingest_and_erase(dsn, messages, rounds, directory)
            _print(f"Medians of {rounds} round(s)", report.table(medians, "Layout"))
        if rows:
            _print(
                f"{rows:,} rows and ten times that",
                report.table(partitions.growth(dsn, rows, rounds, directory), "Work"),
            )


@main.command("sources", params=[_scratch_option()])
@click.option("--messages", type=click.IntRange(30_000), default=1_000_000, help="Backlog length, over all sources.")
@click.option("--rounds", type=click.IntRange(1), default=3, help="Turns for each layout.")
def sources_command(messages: int, rounds: int, scratch: str) -> None:
    """Drain three sources into two stores, beside one into one. Then measure fairness and a rate budget."""
    with _workspace(scratch) as directory:
        _print(f"Medians of {rounds} round(s)", report.table(sources.run(messages, rounds, directory), "Work"))


@main.command("oracle", params=[_scratch_option()])
@click.option("--dsn", required=True, help="host:port/service, without TLS. Tables are made, and dropped afterwards.")
@click.option("--user", required=True)
@click.option("--password", required=True, envvar="ORACLE_PASSWORD", show_envvar=True)
@click.option("--batches", type=click.IntRange(1), default=20, help="Batches of 100 messages to count.")
def oracle_command(dsn: str, user: str, password: str, batches: int, scratch: str) -> None:
    """Count round trips and bytes to Oracle, for us and for nats-sinks."""
    from benchmarks import oracle  # The driver is an extra.

    for shape, size in ("no-headers", 256), ("default", 780):
        with _workspace(scratch, oracle.Error) as directory:
            results = oracle.traffic(oracle.Login(dsn, user, password), SHAPES[shape], size, batches, directory)
        _print(f"Shape {shape}, {size} bytes", report.table(report.summarize(results, "bytes_sent")))


def _print(title: str, body: str) -> None:
    click.echo(f"\n{title} (load average {report.machine()['load']:.1f})\n\n{body}")


@contextmanager
def _workspace(scratch: str, *failures: type[Exception]) -> Iterator[Path]:
    expected: tuple[type[Exception], ...] = (BenchmarkError, CustodyError, OSError, *failures)
    try:
        with TemporaryDirectory(prefix="nats-custody-benchmark-", dir=scratch) as directory:
            yield Path(directory)
    except expected as error:
        raise click.ClickException(str(error)) from error


def _compare(
    benchmark: Benchmark,
    headline: str,
    names: list[str],
    *,
    messages: int,
    size: int,
    shape: str,
    rounds: int,
    scratch: str,
    json_path: str | None,
) -> None:
    # Interleaved, and each round starts with another contender, so that a machine's drift hits all alike.
    turns = [names[(start + step) % len(names)] for start in range(rounds) for step in range(len(names))]
    results: dict[str, list[report.Figures]] = {name: [] for name in names}
    with _workspace(scratch) as directory:
        for name, figures in benchmark(turns, ALL_SHAPES[shape], messages, size, directory):
            results[name].append(figures)
            click.echo(f"{name}, round {len(results[name])}: {report.describe(figures)}", err=True)

    medians = report.summarize(results, headline)
    if json_path != "-":
        click.echo(f"\nShape {shape}, {size:,} bytes, medians of {rounds} round(s)\n\n{report.table(medians)}")
    if json_path:
        document = {
            "shape": shape,
            "size": size,
            "machine": report.machine(),
            "medians": medians,
            "rounds": results,
        }
        with click.open_file(json_path, "wb") as file:
            file.write(orjson.dumps(document, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))


if __name__ == "__main__":
    main()
