from typing import Any

import click

from nats_sinks.audit.coverage import coverage
from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.series import has_findings
from nats_sinks.cli.losses import print_losses, some_ranges
from nats_sinks.cli.options import (
    TIME,
    with_decrypt,
    with_format,
    with_store_to_read,
)
from nats_sinks.cli.output import plural, print_json, print_table, progress_bar, say
from nats_sinks.common.times import format_time
from nats_sinks.store.store import Store

_ALWAYS = ("stored", "duplicate", "quarantined", "erased", "pending", "missing")
_IF_ANY = ("unknown", "passed_over", "filtered_out")
_MAX_PRODUCERS = 50


@click.command()
@with_store_to_read
@click.option("--since", "since_ns", type=TIME, help="Only messages published at or after this time, or this long ago.")
@click.option("--until", "until_ns", type=TIME, help="Only messages published before this time.")
@click.option("--offline", is_flag=True, help="Do not ask the server. Only recorded losses are then known.")
@click.option("--show-values", is_flag=True, help="Name producers, boots and unknown profiles.")
@with_decrypt
@with_format
def command(
    store: Store,
    since_ns: int | None,
    until_ns: int | None,
    offline: bool,
    show_values: bool,
    keys: ReaderKeys,
    as_json: bool,
) -> None:
    """Account for every message: what is missing, late, flagged or rejected.

    Exits 1 if a message is or may be lost and nobody has accepted that, or if it cannot tell.

    \b
    Examples:
      nats-sink coverage nats-sink.toml
      nats-sink coverage nats-sink.toml --since 2d --until 1d
      nats-sink coverage nats-sink.toml --format json | jq .losses
    """
    if since_ns is not None and until_ns is not None and since_ns > until_ns:
        raise click.UsageError("--since is after --until. Swap them.")
    with progress_bar("Counting", store) as progress:
        result = coverage(
            store.config,
            store,
            keys=keys,
            offline=offline,
            since_ns=since_ns,
            until_ns=until_ns,
            show_values=show_values,
            progress=progress,
        )
    (print_json if as_json else _print)(result)
    raise SystemExit(0 if result["ok"] else 1)


def _producer_row(each: dict[str, Any]) -> list[object]:
    at = each["watermark_ns"] and format_time(each["watermark_ns"], "seconds")
    return [
        *(each[name] for name in ("producer", "boot", "records")),
        some_ranges(each["gaps"], each["gap_count"], 3),
        *(each[name] for name in ("overlaps", "late_arrivals", "missed_intervals")),
        " ".join(str(part) for part in (each["watermark_sequence"], at) if part is not None),
    ]


def _print(result: dict[str, Any]) -> None:
    columns = [*_ALWAYS, *(name for name in _IF_ANY if result[name])]
    rows = [[stream["stream"], *(f"{stream[name]:,}" for name in columns)] for stream in result["streams"]]
    print_table(["stream", *(name.replace("_", " ") for name in columns)], rows)
    producers = sorted(result["producers"], key=lambda each: not has_findings(each))
    tables: dict[tuple[str, ...], list[Any]] = {
        ("producer", "boot", "records", "gaps", "overlaps", "late", "missed intervals", "complete through"): [
            _producer_row(each) for each in producers[:_MAX_PRODUCERS]
        ],
        ("quality flag", "count"): list(result["flags"].items()),
        ("quarantine reason", "count"): list(result["reasons"].items()),
        ("unknown profile", "version", "count"): [list(each.values()) for each in result["unknown_profiles"]],
    }
    for headings, table in tables.items():
        if table:
            say()
            print_table(headings, table)
    say()
    if (more := result["producer_count"] - _MAX_PRODUCERS) > 0:
        where = "They are" if len(producers) == result["producer_count"] else f"The first {len(producers):,} are"
        say(f"NOTE  There are {more:,} more producers. {where} in --format json.")
    for note in result["notes"]:
        say(f"NOTE  {note}")
    print_losses(result["losses"], result["loss_count"])
    if result["passed_over"]:
        say(f"NOT STORED: {plural(result['passed_over'], 'message')} that the consumer has passed.", color="red")
    if result["unchecked"]:
        say("NOT CHECKED: more may be missing.", color="red")
    if result["ok"]:
        say(_good_news(result), color="green")


def _good_news(result: dict[str, Any]) -> str:
    period = " in this period" if result["since_ns"] is not None or result["until_ns"] is not None else ""
    if result["losses"]:
        return f"No loss is known{period} but those that were accepted."
    return (
        f"OK: nothing is missing{period}." if result["missing_is_exact"] else f"Nothing is known to be missing{period}."
    )
