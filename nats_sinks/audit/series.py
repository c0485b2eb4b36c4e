"""Whether each producer's own numbering and timing is complete. Memory grows only with the gaps."""

import heapq
from bisect import bisect_left
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple

from msgspec import Struct, field

from nats_sinks.common.overflow import OverflowMap
from nats_sinks.records.record import Series

MAX_LISTED = 10_000
_TRACKS_IN_MEMORY = 20_000
_MAX_GAPS_SHOWN = 20
# A reading may be half an interval late before one counts as missed.
_SLACK_INTERVALS = 1.5


class _Runs(Struct, array_like=True, gc=False):
    """Disjoint [first, last, time at last], in order."""

    runs: list[list[Any]] = []

    def add(self, first: int, last: int, slack: int, at_ns: int | None) -> int:
        """Join whatever is within `slack`. Returns how many of the numbers were there already."""
        runs = self.runs
        if not runs or runs[-1][1] < first:  # The usual case.
            if runs and runs[-1][1] >= first - slack:
                runs[-1][1:] = last, at_ns
            else:
                runs.append([first, last, at_ns])
            return 0
        start = end = bisect_left(runs, first - slack, key=itemgetter(1))
        while end < len(runs) and runs[end][0] <= last + slack:
            end += 1
        joined = [*runs[start:end], [first, last, at_ns]]
        shared = sum(max(0, min(last, run[1]) - max(first, run[0]) + 1) for run in joined[:-1])
        runs[start:end] = [[min(run[0] for run in joined), *max(joined, key=lambda run: run[1])[1:]]]
        return shared

    def gaps(self) -> list[tuple[int, int]]:
        return [(before[1], after[0]) for before, after in zip(self.runs, self.runs[1:], strict=False)]


class _Track(Struct, array_like=True, gc=False):
    records: int = 0
    overlaps: int = 0
    overlapping: int = 0
    late: int = 0
    sequences: _Runs = field(default_factory=_Runs)
    times: _Runs = field(default_factory=_Runs)
    interval_ns: int = 0
    _highest: tuple[int, int] | None = None
    """The highest position so far, and when JetStream got it."""

    @property
    def has_gaps(self) -> bool:
        return len(self.sequences.runs) > 1 or len(self.times.runs) > 1

    @property
    def has_findings(self) -> bool:
        return self.has_gaps or bool(self.overlaps or self.late)

    def add(self, series: Series, arrived_ns: int) -> None:
        self.records += 1
        position = series.at_ns
        if series.first is not None and series.last is not None and series.first <= series.last:
            shared = self.sequences.add(series.first, position := series.last, 1, series.at_ns)
            self.overlaps += shared > 0
            self.overlapping += shared
        if series.at_ns is not None and series.interval_ns and series.interval_ns > 0:
            self.interval_ns = series.interval_ns
            self.times.add(series.at_ns, series.at_ns, int(series.interval_ns * _SLACK_INTERVALS), series.at_ns)
        if position is not None:
            if self._highest is None or position > self._highest[0]:
                self._highest = position, arrived_ns
            elif position < self._highest[0] and arrived_ns > self._highest[1]:
                self.late += 1

    def summary(self) -> dict[str, Any]:
        gaps = [(before + 1, after - 1) for before, after in self.sequences.gaps()]
        silences = self.times.gaps()
        numbered, complete = self.sequences.runs, self.sequences.runs or self.times.runs
        return {
            "records": self.records,
            "first_sequence": numbered[0][0] if numbered else None,
            "last_sequence": numbered[-1][1] if numbered else None,
            "gap_count": len(gaps),
            "missing_sequences": sum(last - first + 1 for first, last in gaps),
            "gaps": gaps[:_MAX_GAPS_SHOWN],
            "overlaps": self.overlaps,
            "overlapping_sequences": self.overlapping,
            "late_arrivals": self.late,
            "missed_intervals": sum(max(1, round((end - start) / self.interval_ns) - 1) for start, end in silences),
            # Complete from the first that was seen up to here. A late record moves it.
            "watermark_sequence": numbered[0][1] if numbered else None,
            "watermark_ns": complete[0][2] if complete else None,
        }


def has_findings(summary: dict[str, Any]) -> bool:
    return any(summary[name] for name in ("gap_count", "overlaps", "late_arrivals", "missed_intervals"))


class Summary(NamedTuple):
    listed: list[dict[str, Any]]
    """In the order of their names. If there are too many, those with findings have their places first."""
    total: int
    with_gaps: int


_Key = tuple[str, tuple[str, ...], str]


class Producers:
    """Sequences order events within one boot only, so each boot is a track of its own."""

    def __init__(self) -> None:
        self._tracks: OverflowMap[_Key, _Track] = OverflowMap(_Key, _Track, _TRACKS_IN_MEMORY)

    def add(self, series: Series, arrived_ns: int) -> None:
        self._tracks[series.profile, series.producer, series.boot or ""].add(series, arrived_ns)

    def summary(self) -> Summary:
        total = with_gaps = 0

        def ranked() -> Iterator[tuple[bool, _Key, _Track]]:
            nonlocal total, with_gaps
            for key, track in self._tracks.everything():
                total, with_gaps = total + 1, with_gaps + track.has_gaps
                yield not track.has_findings, key, track

        listed = [
            {"profile": profile, "producer": "/".join(producer), "boot": boot or None, **track.summary()}
            for _, (profile, producer, boot), track in sorted(heapq.nsmallest(MAX_LISTED, ranked()), key=itemgetter(1))
        ]
        return Summary(listed, total, with_gaps)

    def close(self) -> None:
        self._tracks.close()
