"""Turns the figures of each round into medians and ratios, as data and as a table."""

import os
import platform
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from benchmarks.contenders import US

Figures = dict[str, float]

# Heading and number format of each figure that the table shows.
_COLUMNS = {
    "messages": ("Messages", ",.0f"),
    "messages_per_second": ("Messages/s", ",.0f"),
    "command_ms": ("Command ms", ",.0f"),
    "cpu_us_per_message": ("CPU µs/msg", ",.1f"),
    "first_process_share": ("Of that, in its first process", ".0%"),
    "server_cpu_us_per_message": ("Server CPU µs/msg", ",.1f"),
    "peak_rss_mb": ("Peak RSS MB", ",.0f"),
    "peak_pss_mb": ("Peak PSS MB", ",.0f"),
    "median_ms": ("Median ms", ",.2f"),
    "p99_ms": ("p99 ms", ",.2f"),
    "round_trips_per_100": ("Round trips/100 msgs", ",.2f"),
    "round_trips_per_batch": ("Round trips/batch", ",.2f"),
    "bytes_sent": ("Bytes sent/msg", ",.0f"),
    "bytes_received": ("Bytes received/msg", ",.1f"),
    "erase_ms": ("Tombstones, ms", ",.0f"),
    "drop_ms": ("Drop, ms", ",.0f"),
    "space_left": ("Space left", ".1%"),
    "commit_ms": ("Commit ms", ",.1f"),
    "to_commit": ("p99 / commit", ".2f"),
    "to_budget": ("Rate / budget", ".2f"),
    "ratio": ("Ours / theirs", ",.2f"),
    "to_default": ("Rate / default", ",.2f"),
    "to_none": ("Rate / none", ",.2f"),
    "followed": ("Passed on by the last ACK", ".0%"),
    "to_ingest": ("Rate / ingest", ",.2f"),
    "to_export": ("Rate / export", ",.2f"),
    "to_wire": ("Disk / wire", ".2f"),
    "left_of_compressed": ("Left / compressed", ".2%"),
    "plain_segments": ("Plain segments at the end", ".0f"),
    "track_id_ms": ("By track, ms", ",.0f"),
    "message_id_ms": ("By id, ms", ",.0f"),
    "to_grep": ("Time / grep", ",.2f"),
    "smaller_ms": ("Smaller store, ms", ",.0f"),
    "larger_ms": ("Larger store, ms", ",.0f"),
    "to_smaller": ("Time / smaller store", ",.2f"),
    "cpu_to_smaller": ("CPU / smaller store", ",.2f"),
    "larger_cpu_seconds": ("Larger store, CPU s", ",.2f"),
    "rss_to_smaller": ("RSS / smaller store", ",.2f"),
    "to_empty": ("Time / empty store", ",.2f"),
}


def machine() -> dict[str, Any]:
    return {
        "cores": len(os.sched_getaffinity(0)),
        "load": os.getloadavg()[0],
        "platform": platform.platform(),
        "python": platform.python_version(),
    }


def median(runs: Sequence[Figures]) -> Figures:
    return {key: statistics.median(figures[key] for figures in runs) for key in runs[0]}


def summarize(rounds: Mapping[str, Sequence[Figures]], headline: str) -> dict[str, Figures]:
    """Each contender's medians and, if we took part, our `headline` figure divided by theirs."""
    medians = {name: median(runs) for name, runs in rounds.items()}
    if US in medians:
        for figures in medians.values():
            figures["ratio"] = medians[US][headline] / figures[headline]
    return medians


def describe(figures: Figures) -> str:
    shown = [(heading, figures[key], spec) for key, (heading, spec) in _COLUMNS.items() if key in figures]
    return ", ".join(f"{heading} {value:{spec}}" for heading, value, spec in shown)


def table(medians: Mapping[str, Figures], heading: str = "Contender") -> str:
    """Markdown that also lines up on a terminal."""
    keys = [key for key in _COLUMNS if any(key in figures for figures in medians.values())]
    rows = [[heading, *(_COLUMNS[key][0] for key in keys)]]
    rows += [
        [name, *(format(row[key], _COLUMNS[key][1]) if key in row else "" for key in keys)]
        for name, row in medians.items()
    ]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    rows.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    lines = (" | ".join([name.ljust(first), *map(str.rjust, cells, widths, strict=True)]) for name, *cells in rows)
    return "\n".join(f"| {line} |" for line in lines)
