"""Works out which messages left the stream before they reached any log. No I/O: `gap_watch.py` does that.

A jump in sequence proves nothing: workers, filters and redeliveries all cause those. So this considers only sequences
that can no longer be delivered, and has the store asked about them.

There are two states. Before the first look at the server there is no `Tracking`. After it there is one, for one
source: a consumer as it was created, and whether its filter covers the stream.

    State     Event                        Call          Enters in the log                    Next state
    none      a look                       `begin`       `source`, unless the log has it      tracking
    tracking  a look at another source     `begin`       `source`, unless the log has it      tracking, anew
    tracking  a batch is committed         `committed`                                        more is known
    tracking  a look at the same source    `suspects`,   `gap`, for the suspects that no log
                                           `advance`     and no earlier gap has               the floor rises

Invariants:

1. Each sequence from the source's first up to the floor is in a log, in a gap notice, in flight, or was never ours.
2. While the source stays the same, the floor only rises, and only after the gaps below it are durable.
3. A sequence counts as stored only with a JetStream time of at least `since_ns`, since a recreated stream repeats it.
4. A gap is exact only if the filter covers the stream. Otherwise it is an upper bound.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from nats_sinks.common import ranges
from nats_sinks.common.ranges import Range
from nats_sinks.common.times import parse_time
from nats_sinks.jetstream.consumer import ConsumerInfo
from nats_sinks.jetstream.streams import StreamInfo
from nats_sinks.records.record import Notice

_MAX_RANGES_IN_NOTICE = 1000


class Look(NamedTuple):
    """What the server said of the consumer, and after that of the stream."""

    consumer_name: str
    consumer: ConsumerInfo
    stream: StreamInfo

    @property
    def exact(self) -> bool:
        """Whether the consumer gets every message of the stream."""
        skips = self.consumer.config["deliver_policy"] == "last_per_subject"
        return self.stream.covered_by(self.consumer.filters) and not skips

    @property
    def identity(self) -> dict[str, str]:
        """The fields by which a `source` notice names this consumer."""
        return {"stream": self.stream.name, "consumer": self.consumer_name, "created": self.consumer.created}

    @property
    def settled_through(self) -> int:
        """No message up to this sequence can be delivered any more."""
        return max(self.consumer.done_through, self.stream.first - 1)


class History(NamedTuple):
    """What the store says of a stream."""

    source: Notice | None
    """The last `source` notice with the look's identity."""
    latest_at_ns: int
    latest_sequence: int
    """The newest message in any log. Both are 0 if there is none."""
    gaps: Sequence[Notice]
    """Needed only if `scope_changed`."""


@dataclass
class Tracking:
    stream: str
    created: str
    exact: bool
    since_ns: int
    floor: int
    """The first sequence that is not yet accounted for."""
    known: list[Range] = field(default_factory=list)
    """Sequences from the floor on that we committed."""

    def is_for(self, look: Look) -> bool:
        return (self.created, self.exact) == (look.consumer.created, look.exact)

    def committed(self, sequences: Iterable[int]) -> None:
        self.known += ranges.from_numbers(sequences)

    def suspects(self, look: Look, in_flight: Iterable[int]) -> list[Range]:
        """Return the sequences that may have left the stream unread, for all that this worker knows."""
        if self.exact and look.stream.has_holes:
            last = look.settled_through
        elif self.exact or look.stream.config.get("retention") == "limits":
            last = look.stream.first - 1
        else:
            return []  # Other subjects leave a work queue or an interest stream all the time.
        return ranges.holes(self.floor, last, self.known + ranges.from_numbers(in_flight))

    def gap(self, suspects: list[Range], stored: list[Range], earlier: Iterable[Notice]) -> list[Range]:
        """Return the suspects that are neither stored nor in an earlier gap notice."""
        first, last = suspects[0][0], suspects[-1][1]
        unsuspected = ranges.holes(first, last, suspects)
        return ranges.holes(first, last, unsuspected + stored + _gap_ranges(earlier, self.stream, self.since_ns))

    def gap_notices(self, gap: list[Range]) -> list[Notice]:
        pieces = (gap[at : at + _MAX_RANGES_IN_NOTICE] for at in range(0, len(gap), _MAX_RANGES_IN_NOTICE))
        about = {"stream": self.stream, "since_ns": self.since_ns, "exact": self.exact}
        return [Notice.of("gap", **about, count=ranges.count(piece), sequences=piece) for piece in pieces]

    def advance(self, look: Look) -> None:
        self.floor = max(self.floor, look.settled_through + 1)
        self.known = [(first, last) for first, last in ranges.merge(self.known) if last >= self.floor]


def scope_changed(source: Notice | None, look: Look) -> bool:
    """Whether the filter has begun or ceased to cover the stream since the source was entered."""
    return source is not None and source.data["complete"] != look.exact


def begin(look: Look, history: History, before: Tracking | None) -> tuple[Tracking, Notice | None]:
    """Return the new state, and any `source` notice that must be durable first.

    A `source` notice says from which sequence on this store answers for the stream.
    """
    source = _source(look, history, before)
    floor, since_ns = source.data["first_sequence"], source.data["stream_first_at_ns"]
    if 0 < history.latest_sequence <= look.stream.last:
        if history.source is None:  # A new consumer on an old stream: what left in between is a gap too.
            floor = min(floor, history.latest_sequence + 1)
        elif history.latest_at_ns >= since_ns:
            floor = max(floor, history.latest_sequence + 1)
    tracking = Tracking(look.stream.name, look.consumer.created, exact=look.exact, since_ns=since_ns, floor=floor)
    return tracking, None if source is history.source else source


def _source(look: Look, history: History, before: Tracking | None) -> Notice:
    scope = {"complete": look.exact, "filters": look.consumer.filters}
    if (source := history.source) is None:
        return Notice.of(
            "source",
            **look.identity,
            **scope,
            first_sequence=look.settled_through + 1,
            stream_first=look.stream.first,
            stream_first_at_ns=look.stream.first_at_ns or parse_time(look.consumer.created),
            maybe_recreated=look.stream.may_be_new_since(history.latest_at_ns, history.latest_sequence),
        )
    if not scope_changed(source, look):
        return source
    # We do not know when it changed, so nothing exact is claimed for the time since the last look.
    if look.exact:
        first = look.settled_through + 1
    elif before:
        first = before.floor
    else:
        since_ns = source.data["stream_first_at_ns"]
        stored_through = history.latest_sequence if history.latest_at_ns >= since_ns else 0
        first = max([stored_through, *(last for _, last in _gap_ranges(history.gaps, look.stream.name, since_ns))]) + 1
    return Notice.of("source", **source.data | scope | {"first_sequence": max(first, source.data["first_sequence"])})


def _gap_ranges(notices: Iterable[Notice], stream: str, since_ns: int) -> list[Range]:
    ours = (each.data for each in notices if (each.data["stream"], each.data["since_ns"]) == (stream, since_ns))
    return [(first, last) for gap in ours for first, last in gap["sequences"]]
