"""What a kind of store must offer to hold another store's lines and commits. A replica signs nothing."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from nats_sinks.errors import CustodyError
from nats_sinks.records.record import Entry
from nats_sinks.store.checks import SoundBatch
from nats_sinks.store.log import Erasure
from nats_sinks.store.storage import Storage


class CopiedBatch(NamedTuple):
    """A batch whose signature and tombstones were checked, with each of its lines decoded."""

    sound: SoundBatch
    entries: list[Entry]


class BatchRefused(CustodyError):
    """The replica cannot hold a batch as it is. Those before it were written."""


class Replica(ABC):
    """The writing end of a copy. It trusts its caller, and never touches a state directory.

    Inside `locked`, call `begin`, then `append` and `erase` in any order, then `finish`. After an error, leave
    `locked` and start again: the heads in `storage` say how far it got.
    """

    storage: Storage
    """The replica's own, which sees what was just written."""

    @abstractmethod
    def probe(self) -> str:
        """Raise if the place cannot be written, else say what was found. It changes nothing."""

    @abstractmethod
    def locked(self) -> AbstractContextManager[None]:
        """Keep every other writer out, or raise StoreInUse. It makes the directory or the tables if need be."""

    @abstractmethod
    def begin(self) -> None:
        """Mark the place as a replica, and drop whatever a crash left unfinished."""

    @abstractmethod
    def append(self, log: str, batches: Sequence[CopiedBatch]) -> None:
        """Add batches that follow on from the log's head, with one sync or transaction for them all."""

    @abstractmethod
    def erase(self, log: str, erasures: Sequence[Erasure]) -> None:
        """Put tombstones in place of records, given in order, and drop all that was derived from them."""

    @abstractmethod
    def finish(self) -> None:
        """Bring any index up to date."""

    def traces_of_erasure(self) -> list[str]:
        """Clear what else the store keeps of erased records. Returns what the operator must do about the rest."""
        return []

    @abstractmethod
    def promotion(self) -> AbstractContextManager[None]:
        """Keep copying out while the block makes the replica the store. If the block succeeds, take the mark off."""
