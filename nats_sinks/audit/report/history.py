"""Volume and delay over time, in memory that does not grow with the records."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil, log2

from nats_sinks.audit.selection import created_at_ns
from nats_sinks.records.record import Record, Tombstone

MAX_PERIODS = 96
_MINUTE, _HOUR, _DAY = 60, 3600, 86_400
# In seconds. Each divides the next, so that periods merge exactly.
_WIDTHS = (
    *(1, 5, 15, 30),
    *(n * _MINUTE for n in (1, 5, 15, 30)),
    *(n * _HOUR for n in (1, 3, 6, 12)),
    *(n * _DAY for n in (1, 7, 28, 364, 3640)),
)
_STEPS_PER_DOUBLING = 8


def _step_of(delay_ns: int) -> int:
    return ceil(log2(max(min(delay_ns, 2**65) / 1e6, 1)) * _STEPS_PER_DOUBLING)


@dataclass
class Period:
    statuses: Counter[str] = field(default_factory=Counter)
    delays: Counter[int] = field(default_factory=Counter)
    """By step of a logarithmic scale, which begins at a millisecond."""

    def take(self, other: Period) -> None:
        self.statuses.update(other.statuses)
        self.delays.update(other.delays)

    def delay_seconds(self, share: float) -> float | None:
        """The delay that this share of the messages stayed within, at most 9% too high."""
        left = share * self.delays.total()
        for step in sorted(self.delays):
            if (left := left - self.delays[step]) <= 0:
                return float(2 ** (step / _STEPS_PER_DOUBLING)) / 1000
        return None


class History:
    """Periods are by JetStream's time, which an erased record keeps and no publisher can set."""

    def __init__(self) -> None:
        self.width = _WIDTHS[0]
        self.periods: defaultdict[int, Period] = defaultdict(Period)
        """By their start, in seconds since the epoch."""
        self.first_ns, self.last_ns = 2**63, 0
        self.ahead = 0
        """Messages that claim to be made after they were stored."""

    def reach(self, at_ns: int) -> Period:
        """Return the period of that time, which the charts then include."""
        if at_ns > self.last_ns or at_ns < self.first_ns:
            self.first_ns, self.last_ns = min(self.first_ns, at_ns), max(self.last_ns, at_ns)
            while self.last_ns - self.first_ns >= (MAX_PERIODS - 1) * self.width * 10**9:
                self._widen()
        return self.periods[at_ns // 10**9 // self.width * self.width]

    def add(self, messages: Sequence[Record | Tombstone]) -> None:
        if not (times := [each.jetstream_at_ns for each in messages]):
            return
        earliest, latest = min(times), max(times)
        if earliest >= 0 and latest < 2**63:
            self.reach(earliest)  # Both first, as either may widen the periods.
            if self.reach(latest) is self.reach(earliest):
                self._add_to(self.reach(latest), messages)
                return
        if len(messages) > 1:  # Else it is an edited line.
            self.add(messages[: len(messages) // 2])
            self.add(messages[len(messages) // 2 :])

    def _add_to(self, period: Period, messages: Sequence[Record | Tombstone]) -> None:
        period.statuses.update([each.status for each in messages])
        # A replay's store time says when someone fixed a fault, not how fresh the data was.
        delays = sorted(
            [
                each.stored_at_ns - created_at_ns(each)
                for each in messages
                if type(each) is Record and each.status == "stored" and not each.replay_of
            ]
        )
        start = bisect_left(delays, 0)
        self.ahead += start
        while start < len(delays) and delays[start] < 2**64:
            stop = bisect_right(delays, step := _step_of(delays[start]), start, key=_step_of)
            period.delays[step] += stop - start
            start = stop

    def take(self, other: History) -> None:
        if other.periods:
            self.reach(other.first_ns)
            self.reach(other.last_ns)
        for start, period in other.periods.items():
            self.periods[start // self.width * self.width].take(period)
        self.ahead += other.ahead

    def _widen(self) -> None:
        self.width = _WIDTHS[_WIDTHS.index(self.width) + 1]
        narrow, self.periods = self.periods, defaultdict(Period)
        for start, period in narrow.items():
            self.periods[start // self.width * self.width].take(period)

    def in_order(self) -> list[tuple[int, Period]]:
        """Empty periods too: a silence is a finding."""
        starts = range(min(self.periods), max(self.periods) + 1, self.width) if self.periods else ()
        return [(start, self.periods.get(start) or Period()) for start in starts]

    def overall(self) -> Period:
        whole = Period()
        for period in self.periods.values():
            whole.take(period)
        return whole
