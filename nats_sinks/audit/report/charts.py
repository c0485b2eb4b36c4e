"""Where the marks of each chart go. The template draws them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import count
from math import ceil, log
from typing import Any, NamedTuple

from nats_sinks.audit.report.history import History
from nats_sinks.audit.report.wording import length, moment

LEFT, RIGHT, TOP, BOTTOM = 96, 840, 12, 172
STATUSES = ("stored", "duplicate", "quarantined", "erased")
_ROUND_TIMES = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, *(3600 * n for n in (1, 2, 3, 6, 12, 24, 48)))
_DELAY_TICKS = (0.001, 0.01, 0.1, 1, 10, 60, 600, 3600, 86_400, 30 * 86_400, 364 * 86_400, 600 * 364 * 86_400)


class Mark(NamedTuple):
    kind: str
    title: str
    x: float
    y: float
    width: float = 0
    height: float = 0


@dataclass
class Chart:
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    bars: list[Mark] = field(default_factory=list)
    dots: list[Mark] = field(default_factory=list)
    lines: dict[str, str] = field(default_factory=dict)
    """SVG path data, by kind."""


def _y(share: float) -> float:
    return BOTTOM - share * (BOTTOM - TOP)


def _time_axis(history: History) -> tuple[float, list[tuple[float, str]]]:
    """The width of a period, and the labels."""
    starts = [start for start, _ in history.in_order()]
    slot = (RIGHT - LEFT) / max(len(starts), 6)
    least = ceil(len(starts) / 7) * history.width
    step = next((each for each in _ROUND_TIMES if each >= least and each % history.width == 0), least)
    form = "%H:%M:%S" if step < 60 else "%d %b %H:%M" if step < 86_400 else "%d %b %Y"
    labelled = [(at, datetime.fromtimestamp(start, UTC)) for at, start in enumerate(starts) if start % step == 0]
    return slot, [(LEFT + (at + 0.5) * slot, time.strftime(form)) for at, time in labelled]


def _loss_band(loss: dict[str, Any], history: History, slot: float) -> Mark:
    """Cover the periods in which the lost messages can have been published."""
    start = min(history.periods)
    first, last = ((loss[end] // 10**9 - start) // history.width for end in ("after_ns", "before_ns"))
    kind = "accepted" if loss["accepted"] else "missing" if loss["exact"] else "possibly_missing"
    how_many = "an unknown number" if loss["count"] is None else f"{loss['count']:,}"
    title = f"{moment(loss['after_ns'])} to {moment(loss['before_ns'])}: {how_many} {kind.replace('_', ' ')}"
    return Mark(f"band {kind}", title, LEFT + first * slot, TOP, (last - first + 1) * slot, BOTTOM - TOP)


def volume(history: History, losses: Sequence[dict[str, Any]] = ()) -> Chart | None:
    if not (periods := history.in_order()):
        return None
    most = max(1, *(period.statuses.total() for _, period in periods))
    step = next(each * 10**power for power in count() for each in (1, 2, 5) if 5 * each * 10**power >= most)
    top = ceil(most / step) * step
    slot, x_ticks = _time_axis(history)
    chart = Chart(x_ticks, [(_y(tick / top), f"{tick:,}") for tick in range(0, top + 1, step)])
    bands = [_loss_band(loss, history, slot) for loss in losses]
    chart.bars += {(band.kind, band.x, band.width): band for band in bands}.values()
    for at, (start, period) in enumerate(periods):
        y = float(BOTTOM)
        for status in STATUSES:
            if number := period.statuses[status]:
                # One rejection among thousands must still show.
                y -= (height := max(1.5, BOTTOM - _y(number / top)))
                title = f"{moment(start * 10**9)}: {number:,} {status}"
                chart.bars.append(Mark(status, title, LEFT + (at + 0.1) * slot, y, 0.8 * slot, height))
    return chart


def freshness(history: History) -> Chart | None:
    periods = history.in_order()
    shares = {"slow": 0.95, "typical": 0.5}
    delays = {kind: [period.delay_seconds(share) for _, period in periods] for kind, share in shares.items()}
    if not (known := [delay for each in delays.values() for delay in each if delay]):
        return None
    low = max(tick for tick in _DELAY_TICKS[:-1] if tick <= min(known))
    high = min((tick for tick in _DELAY_TICKS if tick > max(known)), default=_DELAY_TICKS[-1])

    def y_of(seconds: float) -> float:
        return _y(log(seconds / low) / log(high / low))

    slot, x_ticks = _time_axis(history)
    ticks = [tick for tick in _DELAY_TICKS if low <= tick <= high]
    chart = Chart(x_ticks, [(y_of(tick), length(tick)) for tick in ticks[:: ceil(len(ticks) / 7)]])
    for kind, values in delays.items():
        path = []
        for at, delay in enumerate(values):
            if delay:
                title = f"{moment(periods[at][0] * 10**9)}: {length(delay)}"
                chart.dots.append(dot := Mark(kind, title, LEFT + (at + 0.5) * slot, y_of(delay)))
                path.append(f"{'L' if at and values[at - 1] else 'M'}{dot.x:.1f} {dot.y:.1f}")
        chart.lines[kind] = "".join(path)
    return chart
