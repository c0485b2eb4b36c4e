"""A generation is a life of a stream in which each sequence names one message. No I/O.

Recreating or restoring a stream repeats sequences, and begins a new one. Clocks can step, so a record belongs to a
generation by its place in the logs, not by its time.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from nats_sinks.accounting.look import Scope, same_consumer
from nats_sinks.records.record import Notice
from nats_sinks.store.storage import END, Arrival

SOURCE, WATERMARK = "source", "watermark"

Sizes = dict[str, int]


class Message(NamedTuple):
    sequence: int
    at_ns: int


class Cut(NamedTuple):
    """From these sizes of the logs on, sequences above `above` named other messages than before."""

    above: int
    sizes: Sizes

    def is_before(self, arrival: Arrival) -> bool:
        return arrival.log_index >= self.sizes.get(arrival.log, 0)


class Mark(msgspec.Struct, frozen=True):
    """A watermark: each sequence up to `through` is in a log or in a gap notice, or was never ours."""

    generation: str
    through: int
    at_ns: int
    """Whatever was published before this time is within `through`."""
    sizes: Sizes
    """It holds only while the logs are at least this long."""
    complete: bool
    filters: list[str]
    """The scope beyond `through`."""
    created: str
    delivered: int = 0
    acknowledged: int | None = None
    """The consumer, and its counts at the time."""
    stream_was_empty: bool = False
    latest: Message | None = None
    """The highest that we had stored."""
    stream_last: Message | None = None
    """With `latest`, it shows later whether the stream is still the same."""

    @property
    def scope(self) -> Scope:
        return Scope(self.complete, self.filters)

    def notice(self, sizes: Sizes) -> Notice:
        return Notice.of(WATERMARK, **msgspec.to_builtins(self) | {"sizes": sizes})


@dataclass
class Generation:
    id: str
    first_source: dict[str, Any]
    source: dict[str, Any]
    """The last `source` notice, which names the present consumer."""
    mark: Mark
    cuts: list[Cut]
    """Where it and its forebears began. It shares with them the messages from before a restore."""
    later_cuts: list[Cut] = field(default_factory=list)
    since_ns: int = 0
    until_ns: int = END
    """Version 1 had no cuts, and told generations apart by JetStream's time."""
    version_1_names: set[int] = field(default_factory=set)
    """The times by which its gap notices name it."""
    successor: Generation | None = None

    @classmethod
    def of(cls, source: dict[str, Any]) -> Generation:
        """Begin one from its first `source` notice, which serves as a watermark until there is one."""
        mark = Mark(
            generation=source["generation"],
            through=source["first_sequence"] - 1,
            at_ns=source["stream_first_at_ns"],
            sizes=source.get("sizes", {}),
            complete=source["complete"],
            filters=source["filters"],
            created=source["created"],
            acknowledged=source.get("acknowledged"),
            stream_was_empty=source["stream_first"] > source.get("stream_last", END),
        )
        cuts = [Cut(*cut) for cut in source.get("cuts", [(0, {})])]
        return cls(source["generation"], source, source, mark, cuts, since_ns=source.get("since_ns", 0))

    @property
    def stream(self) -> str:
        return str(self.source["stream"])

    @property
    def first_sequence(self) -> int:
        return int(self.first_source["first_sequence"])

    @property
    def unsure_through(self) -> int:
        """Up to here, an absent sequence may be a message that the generation before this one stored."""
        return int(self.first_source.get("unsure_through", 0))

    @property
    def is_version_1(self) -> bool:
        return "cuts" not in self.first_source

    @property
    def next_id(self) -> str:
        """Each worker that sees the same restore comes to the same id."""
        line, _, number = self.id.rpartition("/")
        return f"{line}/{int(number) + 1}"

    def has(self, arrival: Arrival) -> bool:
        if not self.since_ns <= arrival.jetstream_at_ns < self.until_ns:
            return False
        begun = all(cut.is_before(arrival) for cut in self.cuts if arrival.sequence > cut.above)
        return begun and not any(cut.is_before(arrival) for cut in self.later_cuts if arrival.sequence > cut.above)

    @property
    def has_all(self) -> bool:
        """Whether every record of the stream is in it, as in most stores."""
        bounds = self.since_ns, self.until_ns, self.later_cuts
        return bounds == (0, END, []) and not any(cut.sizes for cut in self.cuts)


def first_id(stream: str, consumer: str) -> str:
    return f"{stream}/{consumer}/1"


def line_of(generation: str) -> str:
    """Return what a generation's id shares with those before and after it."""
    return generation.rpartition("/")[0]


def current(generations: list[Generation], stream: str, consumer: str, filters: list[str]) -> Generation | None:
    """Return the generation that this consumer goes on with: its own, or that of one which it replaces."""
    open_ones = [each for each in reversed(generations) if each.stream == stream and not each.successor]
    own = [each for each in open_ones if each.source["consumer"] == consumer]
    return next(iter(own or [each for each in open_ones if each.source["filters"] == filters]), None)


def add_source(generations: list[Generation], source: dict[str, Any]) -> None:
    """Take in the next `source` notice."""
    if "generation" not in source:
        return _add_version_1(generations, source)
    by_id = {each.id: each for each in generations}
    if known := by_id.get(source["generation"]):
        known.source = source
        return None
    if "cuts" in source:
        new = Generation.of(source)
        line = line_of(source["generation"])
        for earlier in (each for each in generations if line_of(each.id) == line):
            earlier.later_cuts.append(new.cuts[-1])
            earlier.successor = earlier.successor or new
        generations.append(new)
    return None


def _add_version_1(generations: list[Generation], source: dict[str, Any]) -> None:
    """Version 1 began anew with each consumer and each change of scope."""
    before = current(generations, source["stream"], source["consumer"], source["filters"])
    is_same_consumer = before and same_consumer(before.source["created"], source["created"])
    if before and is_same_consumer and before.source["complete"] == source["complete"]:
        before.version_1_names.add(source["stream_first_at_ns"])
        return
    name = before.next_id if before else first_id(source["stream"], source["consumer"])
    generations.append(new := Generation.of(source | {"generation": name}))
    new.version_1_names.add(source["stream_first_at_ns"])
    if before:
        before.successor, new.since_ns = new, before.since_ns
        if not is_same_consumer:
            before.until_ns = new.since_ns = source["stream_first_at_ns"]
