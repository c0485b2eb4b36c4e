from typing import Any

import click

from nats_sinks.audit.coverage import coverage
from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.series import has_findings
from nats_sinks.cli.options import (
    with_decrypt,
    with_format,
    with_store_to_read,
)
from nats_sinks.cli.output import plural, print_json, print_table, progress_bar, say
from nats_sinks.common import ranges
from nats_sinks.common.times import format_time
from nats_sinks.store.store import Store

_ALWAYS = ("stored", "duplicate", "quarantined", "erased", "pending", "missing")
_IF_ANY = ("unknown", "passed_over", "filtered_out")
_MAX_PRODUCERS = 50


@click.command()
@with_store_to_read
@click.option("--offline", is_flag=True, help="Do not ask the server. `missing` is then a lower bound.")
@click.option("--show-values", is_flag=True, help="Name producers, boots and unknown profiles.")
@with_decrypt
@with_format
def command(store: Store, offline: bool, show_values: bool, keys: ReaderKeys, as_json: bool) -> None:
    """Account for every message: what is missing, late, flagged or rejected.

    Exits 1 if any message left the stream without reaching custody.

    \b
    Examples:
      nats-sink coverage nats-sink.toml
      nats-sink coverage nats-sink.toml --format json | jq .missing
    """
    with progress_bar("Counting", store) as progress:
        result = coverage(store.config, store, keys=keys, offline=offline, show_values=show_values, progress=progress)
    (print_json if as_json else _print)(result)
    raise SystemExit(1 if result["missing"] else 0)


def _some(spans: list[ranges.Range], total: int, shown: int) -> str:
    """`spans` may be only the first of `total`."""
    more = f" and {plural(total - shown, 'more range')}" if total > shown else ""
    return ranges.describe(spans[:shown], shown) + more


def _producer_row(each: dict[str, Any]) -> list[object]:
    at = each["watermark_ns"] and format_time(each["watermark_ns"], "seconds")
    return [
        *(each[name] for name in ("producer", "boot", "records")),
        _some(each["gaps"], each["gap_count"], 3),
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
    if len(producers) > _MAX_PRODUCERS:
        say(f"NOTE  {len(producers) - _MAX_PRODUCERS:,} more producers are in --format json.")
    for note in result["notes"]:
        say(f"NOTE  {note}")
    for stream in result["streams"]:
        if stream["missing"]:
            lost = f"{plural(stream['missing'], 'message')} of {stream['stream']} never reached custody"
            which = _some(stream["missing_ranges"], stream["missing_range_count"], 5)
            bound = "" if result["missing_is_exact"] else "at least "
            say(f"MISSING: {bound}{lost}: {which}.", color="red")
    if not result["missing"]:
        say(
            "OK: nothing is missing." if result["missing_is_exact"] else "Nothing is known to be missing.",
            color="green",
        )
