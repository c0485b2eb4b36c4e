"""What a kind of store must offer for reading. Nothing that it returns is trusted: the Reader checks it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from nats_sinks.common.ranges import Range
from nats_sinks.ledger.commit import Commit
from nats_sinks.records.record import Entry, Ref, Tombstone, decode_entry, published_between

END = 2**63 - 1
"""An index beyond the end of any log."""

EVERYTHING = ((0, END - 1),)

_PART_LINES = 256


def in_parts(lines: list[bytes]) -> Iterator[tuple[int, list[bytes]]]:
    """Yield positions and lines. Entries decode a third faster in parts that fit the processor's cache."""
    return ((at, lines[at : at + _PART_LINES]) for at in range(0, len(lines), _PART_LINES))


@dataclass
class RawBatch:
    """Lines as the store holds them, with the commit line that follows them."""

    lines: list[bytes]
    commit: bytes | None
    """None if nothing signs these lines."""
    source: str
    first_line: int | None = None

    def place(self, position: int) -> str:
        """Say where a person would look for the line at `position`."""
        return self.source if self.first_line is None else f"{self.source} line {self.first_line + position}"


class Span(NamedTuple):
    """The entries of a log from `start` up to `stop`."""

    log: str
    start: int
    stop: int


class Arrival(NamedTuple):
    """Where a log has a message of some stream."""

    log: str
    log_index: int
    sequence: int
    jetstream_at_ns: int


class Wanted(NamedTuple):
    """The part of a selection by which a store may leave records unread."""

    clock: str = "created"
    since_ns: int = -END
    until_ns: int = END
    metadata_texts: tuple[str, ...] = ()
    """The mission metadata has one of these, unless it is escaped or only in the headers."""

    @property
    def has_window(self) -> bool:
        return self.since_ns > -END or self.until_ns < END


class Space(NamedTuple):
    used_bytes: int
    free_bytes: int


class UploadLag(NamedTuple):
    url: str
    segments: int
    """Sealed, and not in the bucket as they are now."""
    seconds: float
    """How long the oldest of them has waited."""
    pending_erasures: int
    """Objects of which the bucket may still have a version with erased records."""


class Subtrees(NamedTuple):
    """The roots of the subtrees that one batch completed. With them, one subtree can be checked without the rest."""

    start: int
    stop: int
    """The size of the log before the batch, and after it."""
    roots: list[bytes]


class CrossCheck(ABC):
    """Compares whatever a store derives from a log, such as an index or columns, with the log itself."""

    @abstractmethod
    def batches(self) -> Iterator[RawBatch]:
        """Stream all that the log holds in the span, damaged or unsigned too, with whatever `check` will need."""

    @abstractmethod
    def check(self, batch: RawBatch, at: int, entries: Sequence[Entry]) -> Iterator[str]:
        """Yield this batch's faults. It is given each batch that verified, in order, decoded `in_parts`."""

    def finish(self) -> Iterator[str]:
        """Yield the faults that lie anywhere in the span."""
        yield from ()


class Storage(ABC):
    """Reads a store's logs. It changes nothing, and works while a daemon writes. Faults raise StoreUnavailable."""

    subtree_height: ClassVar[int]
    """A lookup reads and checks 2 to this power entries at a time."""
    finds_strays_quickly: ClassVar[bool] = False
    """Whether `strays` takes the same time in a store of any size."""

    def parts(self) -> Sequence[Storage]:
        """Return the storages that it joins, or itself."""
        return [self]

    def part_with(self, log: str) -> Storage:
        return self

    # Where it is

    @abstractmethod
    def describe(self) -> str:
        """Say where the store is, as the config does, with no secret and without connecting."""

    @abstractmethod
    def locations(self) -> tuple[str, ...]:
        """Return names of that place which do not depend on how the config spells it."""

    def is_at(self, location: str) -> bool:
        return location == self.describe() or location in self.locations()

    def has_log_at(self, location: str, log: str) -> bool | None:
        """Say whether another place holds that log now. None if that cannot be seen from here."""
        return None

    def space(self) -> Space | None:
        """Say how much the store takes, and how much is left for it. None where its own server watches that."""
        return None

    def upload_lag(self) -> UploadLag | None:
        """Say how far a cold tier is behind, without asking it. None where there is none."""
        return None

    def is_replica(self) -> bool:
        """Say whether the place is marked as one that only `copy` writes to."""
        return False

    # The logs

    @abstractmethod
    def exists(self) -> bool:
        """Say whether the directory or the tables are there."""

    @abstractmethod
    def logs(self) -> list[str]:
        """Return the ids of all logs, sorted."""

    @abstractmethod
    def head(self, log: str) -> Commit | None:
        """Return the last commit. It is durable, so no later one will contradict it."""

    @abstractmethod
    def commit_before(self, log: str, index: int) -> Commit | None:
        """Return the last commit whose size is at most `index`: the one before the batch of that entry."""

    @abstractmethod
    def batches(self, log: str, start: int = 0, stop: int = END) -> Iterator[RawBatch]:
        """Stream the batches from the one that begins at `start`. Those that begin from `stop` on may be left out."""

    @abstractmethod
    def lines(self, span: Span) -> list[bytes]:
        """Return the lines of a few entries."""

    def few_lines(self, span: Span, max_bytes: int) -> list[bytes] | None:
        """Do as `lines`. It may return None if they are larger than this."""
        return self.lines(span)

    def absent(self, log: str) -> list[str]:
        """Name any part of the log that can be seen to be gone without reading it."""
        return []

    # What is derived from them

    @abstractmethod
    def candidates(self, field: str, values: Sequence[str], after: Ref | None) -> Iterator[Span]:
        """Yield, in the order of storing, spans that hold every record which was indexed under one of the values."""

    def wanted_candidates(self, field: str, values: Sequence[str], after: Ref | None, wanted: Wanted) -> Iterator[Span]:
        """Do as `candidates`, but for any that can be seen not to be wanted."""
        return self.candidates(field, values, after)

    def narrowed(self, span: Span, wanted: Wanted) -> Iterable[Span]:
        """Return, in order, the parts of a span that hold every wanted message."""
        return [span]

    def times(self, wanted: Wanted) -> list[tuple[int, int]]:
        """Return the earliest and latest time of each part of the store that a window can leave unread. A hint."""
        return []

    @abstractmethod
    def notice_candidates(self, kinds: Sequence[str], within: Span | None = None) -> Iterator[Span]:
        """Yield, in the order of storing, spans that hold every notice of these kinds."""

    def notice_candidates_backwards(self, kinds: Sequence[str]) -> Iterator[Span]:
        """Do as `notice_candidates`, from the last."""
        return reversed(list(self.notice_candidates(kinds)))

    @abstractmethod
    def arrivals(self, stream: str, first: int, last: int) -> Iterator[Arrival]:
        """Yield the messages with these sequences, erased ones too, but not their replays."""

    def published_between(self, arrival: Arrival) -> tuple[int, int]:
        """Return the earliest and latest JetStream time that the message can have. They differ only if it is erased."""
        for line in self.lines(Span(arrival.log, arrival.log_index, arrival.log_index + 1)):
            if isinstance(entry := decode_entry(line), Tombstone):
                return published_between(entry)
        return arrival.jetstream_at_ns, arrival.jetstream_at_ns

    def stored_before(self, log: str, time_ns: int, among: Sequence[Range] = EVERYTHING) -> list[Span]:
        """Return, in order, spans that hold every record which was stored by then and is not erased.

        Those that are not `among` these entries may be left out.
        """
        return [Span(log, 0, END)]

    @abstractmethod
    def subtrees(self, log: str, index: int) -> Subtrees | None:
        """Return the roots that were kept for the batch of that entry, if any were."""

    @abstractmethod
    def explain(self, field: str) -> str:
        """Say how `candidates` would search, for `--dry-run`."""

    @abstractmethod
    def counts(self) -> Mapping[str, int]:
        """Count messages by their effective status, as `count_statuses` would."""

    @abstractmethod
    def cross_check(self, span: Span) -> CrossCheck:
        """Begin to check a span that starts with a batch. The caller may stop reading once it is past its end."""

    def seams(self, span: Span, step: int) -> Iterable[int]:
        """Return entries, about `step` apart, at which to cut a span so that several processes can check it.

        The `cross_check` that stops at a seam gives every line that the one from there does not, and then ends.
        """
        return ()

    @abstractmethod
    def strays(self) -> list[str]:
        """Name things that a reader could take for records, but that belong to no log."""

    def close(self) -> None:  # noqa: B027
        """Release any connection. A later call opens another."""
