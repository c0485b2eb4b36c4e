"""What the daemon needs of a sink, and what the audit commands need of a store."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from nats_sinks.common.ranges import Range
from nats_sinks.config.model import Config, SinkOptions
from nats_sinks.errors import ConfigError
from nats_sinks.ledger.commit import Commit
from nats_sinks.records.packed import Packed
from nats_sinks.records.record import DeliveryId, Entry, Notice, Record, Ref, Tombstone
from nats_sinks.store.state import State

_PART_LINES = 256


class Outcome(NamedTuple):
    """The verdict that a sink holds for a message."""

    status: str
    reason: str | None = None
    detail: str | None = None
    redelivered: bool = False
    """The sink already had this delivery, so it wrote nothing and its earlier verdict stands."""


class Sink(ABC):
    """Makes records durable. It cannot ACK: the daemon does, once `write_batch` has returned.

    One thread makes all calls: `start` until it succeeds, then `write_batch` and `tick`, then `stop`.
    After StoreUnavailable, or any exception that is no CustodyError, the daemon waits and repeats the call.
    """

    Options: ClassVar[type[SinkOptions]] = SinkOptions
    """The model of the config's `sink` section."""

    def __init__(self, options: Any) -> None:
        self.options = options

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Must not touch the destination."""
        return cls(config.sink)

    def start(self) -> None:  # noqa: B027
        """Connect, lock and recover."""

    @abstractmethod
    def write_batch(self, records: Sequence[Record]) -> Mapping[int, Outcome] | None:
        """Make every record durable, or raise. A delivery that comes again must add nothing.

        Return an outcome, by position, only for a record whose verdict is not simply the one it came with.
        """

    def write_packed(self, batch: Sequence[Packed]) -> Mapping[int, Outcome] | None:
        """What the daemon calls. Only a sink that keeps records as their lines gains by overriding it."""
        return self.write_batch([each.record() for each in batch])

    def tick(self) -> None:  # noqa: B027
        """Called several times a second between batches, for housekeeping."""

    def stop(self) -> None:  # noqa: B027
        """Release everything. Also called after a `start` that failed."""

    def probe(self) -> str:
        """For `test-sink`: raise if `start` or a write would fail, else say what was found. Changes nothing."""
        return "this sink has no live check"

    def ddl(self, *, writer: str, auditor: str, retention: str) -> str:
        """For `nats-sink ddl`: what a DBA must apply, with grants to these roles."""
        raise ConfigError(f"sink.type: the `{self.options.type}` sink has no tables. This command is for databases.")

    def describe(self) -> str:
        """Where the records go, with no secret in it."""
        return str(self.options.type)


@dataclass
class Batch:
    """Lines as the store holds them, not yet checked, with the commit line that follows them."""

    lines: list[bytes]
    commit: bytes | None
    """None if nothing signs these lines."""
    source: str
    first_line: int | None = None

    def parts(self) -> Iterator[tuple[int, list[bytes]]]:
        """Positions and lines. Entries decode a third faster in parts that fit the processor's cache."""
        return ((at, self.lines[at : at + _PART_LINES]) for at in range(0, len(self.lines) or 1, _PART_LINES))

    def place(self, position: int) -> str:
        """Where a person would look for the line at `position`."""
        return self.source if self.first_line is None else f"{self.source} line {self.first_line + position}"


class Erasure(NamedTuple):
    record: Record
    """Enough of it to find what the store derived from it. Its content may be left out."""
    tombstone: Tombstone


class CrossCheck(ABC):
    """Compares whatever a store derives from a log, such as an index or columns, with the log itself."""

    @abstractmethod
    def check(self, batch: Batch, at: int, entries: Sequence[Entry]) -> Iterator[str]:
        """Given, in order, each of the `parts` of each batch that verified, decoded. Yields faults."""

    def finish(self) -> Iterator[str]:
        yield from ()


class Store(Sink):
    """A sink that keeps signed logs and can be read back.

    Reading needs no `start`, changes nothing, and works while a daemon writes. Faults raise StoreUnavailable.
    """

    def __init__(self, options: Any, state: State) -> None:
        super().__init__(options)
        self.state = state
        self.dead_letter_subject: str | None = None
        """For the records that the store itself quarantines."""

    @classmethod
    def from_config(cls, config: Config) -> Self:
        store = cls(config.sink, State(config.ledger))
        store.dead_letter_subject = config.dead_letter.active_subject
        return store

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    # Reading the logs

    @abstractmethod
    def logs(self) -> list[str]:
        """The ids of all logs. `describe` names the store in the state directory, so it must be stable."""

    @abstractmethod
    def head(self, log: str) -> Commit | None:
        """The last commit. It is durable, so no later one will contradict it."""

    @abstractmethod
    def commit_before(self, log: str, index: int) -> Commit | None:
        """The last commit whose size is at most `index`: the one before the batch of that entry."""

    @abstractmethod
    def batches(self, log: str, start: int = 0) -> Iterator[Batch]:
        """Stream a log from the entry `start` on. From 0 that is all it holds, damaged or unsigned too."""

    @abstractmethod
    def cross_check(self, log: str) -> CrossCheck: ...

    @abstractmethod
    def counts(self) -> Mapping[str, int]:
        """Messages by their effective status, as `count_statuses` would give. Quick, and not verified."""

    def strays(self) -> list[str]:
        """Things that a reader could take for records, but that belong to no log."""
        return []

    # Looking things up: committed entries only, oldest first

    @abstractmethod
    def find(self, field: str, value: str, after: Ref | None = None) -> Iterator[tuple[Ref, Record]]:
        """The records for which `value` is in `record.values(field)`, from an index."""

    @abstractmethod
    def explain_find(self, field: str) -> str:
        """How `find` would search, for `--dry-run`."""

    @abstractmethod
    def notices(self, kind: str, after: Ref | None = None) -> Iterator[tuple[Ref, Notice]]: ...

    # Writing: between `start` and `stop`, or inside `maintenance`

    @abstractmethod
    def latest(self, stream: str) -> tuple[int, int] | None:
        """The JetStream time and the sequence of the stream's newest message in any log, or one nearly so."""

    @abstractmethod
    def sequences(self, stream: str, first: int, last: int, since_ns: int) -> list[Range]:
        """Which of these sequences any log has, with a JetStream time of at least `since_ns`."""

    def has_delivery(self, delivery: DeliveryId) -> bool:
        stream, sequence, at_ns = delivery
        # A later message with this sequence belongs to a recreated stream.
        return self.sequences(stream, sequence, sequence, at_ns) != self.sequences(
            stream, sequence, sequence, at_ns + 1
        )

    @abstractmethod
    def add_notices(self, notices: Sequence[Notice]) -> list[Ref]:
        """Commit entries that are no messages."""

    @abstractmethod
    def erase(self, log: str, erasures: Sequence[Erasure]) -> None:
        """Put tombstones in place of records, given in order, and drop all that was derived from them."""

    @abstractmethod
    def maintenance(self) -> AbstractContextManager[None]:
        """Lets a command write, daemon running or not. One holder at a time, so keep it to about a second."""

    @abstractmethod
    def recover(self, *, accept: bool) -> list[str]:
        """Do what `start` does after a crash, and rebuild any cache. Returns what was done.

        With `accept`, close each broken log and enter the discontinuity in a new one.
        """
