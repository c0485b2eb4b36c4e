"""What a kind of store must offer for writing."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import ClassVar, NamedTuple

from nats_sinks.config.model import Config
from nats_sinks.errors import NothingToArchive, StoreUnavailable
from nats_sinks.records.record import DeliveryId, Notice, Record, Ref, Tombstone
from nats_sinks.store.continuity import Consent
from nats_sinks.store.destination import Destination
from nats_sinks.store.indexing import indexing_rules
from nats_sinks.store.reader import OnDamage, Reader
from nats_sinks.store.sameness import Sameness
from nats_sinks.store.state import State
from nats_sinks.store.storage import Storage


class Erasure(NamedTuple):
    record: Record
    """Enough of it to find what the store derived from it. Its content may be left out."""
    tombstone: Tombstone


class Archived(NamedTuple):
    segments: int = 0
    bytes_before: int = 0
    bytes_after: int = 0
    left: int = 0
    """Sealed segments that are still not compressed, or not uploaded."""
    uploaded: int = 0
    dropped: int = 0
    purged: int = 0
    """Versions with erased records that were deleted from the bucket."""
    pending: tuple[str, ...] = ()
    """What is said of those that could not be yet."""

    def require_complete(self) -> None:
        if self.left:
            raise StoreUnavailable(f"Sealed segments are not archived yet ({self.left}). Run it again.")

    def plus(self, bytes_before: int, bytes_after: int) -> Archived:
        return Archived(self.segments + 1, self.bytes_before + bytes_before, self.bytes_after + bytes_after)


class Log(Destination):
    """The one way to write to a store. Use it between `start` and `stop`, or inside `maintenance`.

    After a fault it drops its lock or connection, and the next call starts again from what is durable.
    """

    is_shared: ClassVar[bool] = False
    """Whether several daemons can write to the store at once, each to a log of its own."""

    def __init__(self, config: Config, storage: Storage) -> None:
        """`storage` is the log's own, and sees what it has just written."""
        self.storage, self.state = storage, State(config.ledger)
        self.dead_letter_subject = config.dead_letter.active_subject
        """For the records that the store itself quarantines."""
        self.sameness = Sameness(config, storage)
        self.indexing_rules = indexing_rules(config)
        self.partitions_dropped = 0

    @abstractmethod
    def store_id(self) -> str: ...

    @abstractmethod
    def add_notices(self, notices: Sequence[Notice]) -> list[Ref]:
        """Commit entries that are no messages."""

    def prepare_erasure(self, places: Iterable[Ref]) -> None:
        """Do, before `maintenance` keeps the daemon waiting, whatever is slow about erasing these records."""

    @abstractmethod
    def erase(self, log: str, erasures: Sequence[Erasure]) -> None:
        """Put tombstones in place of records, given in order, and drop all that was derived from them.

        It erases nothing once someone else has entered a hold since `maintenance` began.
        """

    @property
    def shrinks_runs(self) -> bool:
        """Whether it frees the space of range tombstones, and knows a redelivery by one."""
        return False

    def free_erased(self) -> None:
        """Finish what `erase` left for the end of a run, also of one that crashed."""

    def traces_of_erasure(self) -> list[str]:
        """Clear what else the store keeps of erased records. Returns what the operator must do about the rest."""
        return []

    @abstractmethod
    def maintenance(self) -> AbstractContextManager[None]:
        """Let a command write, daemon running or not. There is one holder at a time, so keep it to about a second."""

    @abstractmethod
    def recover(self, consent: Consent) -> list[str]:
        """Do what `start` does after a crash, and rebuild any cache. Returns what was done."""

    def archive(self) -> Archived:
        """Do now what a daemon does in the background with what is no longer written to."""
        raise NothingToArchive("Only a file store is archived. A database compresses and backs up its own tables.")

    @abstractmethod
    def probe(self) -> str:
        """Raise if `start` or a write would fail, else say what was found. It changes nothing."""

    def has_delivery(self, delivery: DeliveryId) -> bool:
        stream, sequence, at_ns = delivery
        sizes = self.reader().sizes
        found = self.storage.arrivals(stream, sequence, sequence)
        windows = (self.storage.published_between(each) for each in found if each.log_index < sizes.get(each.log, 0))
        return any(earliest <= at_ns <= latest for earliest, latest in windows)

    def reader(self) -> Reader:
        """Open a reader for the writer's own notices. It passes over damage, which must not stop new messages."""
        self.store_id()  # After a fault, this connects again.
        reader = Reader(self.storage, self.state.trusted_keys(), OnDamage.SKIP)
        reader.check_heads()
        return reader
