"""A store: a sink that keeps signed logs, with a Log to write them and Readers to read them back."""

import logging
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Self

from msgspec.structs import replace

from nats_sinks.config.model import Config
from nats_sinks.errors import ConfigError, CustodyError, IntegrityError
from nats_sinks.ledger.note import Verifier
from nats_sinks.records.batch import Batch
from nats_sinks.records.record import Record
from nats_sinks.store.artifact_files import ArtifactFiles
from nats_sinks.store.cold import ColdTier
from nats_sinks.store.contract import Outcome, Sink
from nats_sinks.store.identity import Identity, describe_foreign, identify, was_written_at
from nats_sinks.store.log import Log
from nats_sinks.store.reader import OnDamage, Reader
from nats_sinks.store.replica import Replica
from nats_sinks.store.state import SavedCheckpoint, State
from nats_sinks.store.storage import Storage

logger = logging.getLogger(__name__)


class Store(Sink):
    """A kind of store supplies a Storage and a Log. Reading needs no `start`."""

    def __init__(self, config: Config) -> None:
        super().__init__(config.sink)
        self.config, self.state = config, State(config.ledger)
        self.storage = self.make_storage()
        self.artifacts = ArtifactFiles(config.artifacts.directory) if config.artifacts else None
        self.keys: Sequence[Verifier] = ()
        """If there are any, readers trust these alone."""
        self.is_copy = False
        """The user has said so, and it may then be behind the state directory."""
        self.out_of_reach: list[str] = []
        """The stores that a union had to leave out, each with why."""
        self._said_unchecked = False

    @classmethod
    def from_config(cls, config: Config) -> Self:
        return cls(config)

    @abstractmethod
    def make_storage(self) -> Storage: ...

    @abstractmethod
    def make_log(self) -> Log: ...

    def make_replica(self) -> Replica:
        raise ConfigError(f"sink.type: the `{self.config.sink.type}` store cannot be a replica.")

    @property
    def members(self) -> Sequence[Store]:
        """The stores that it joins, or itself."""
        return [self]

    def make_cold_tier(self) -> ColdTier | None:
        return None

    def cold_place(self) -> str | None:
        """Name where its cold tier is, which no other store may share."""
        return None

    def ignore_cold_copy(self) -> None:
        """From now on read only the place that is written, and let no bucket stand in for it if it is empty."""

    @cached_property
    def log(self) -> Log:
        return self.make_log()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    # Reading

    def trusted_keys(self) -> Sequence[Verifier]:
        with suppress(PermissionError, ConfigError):  # An auditor may be shut out of the state directory.
            return self.keys or self.state.trusted_keys()
        return ()

    def _saved_checkpoints(self) -> dict[str, SavedCheckpoint]:
        with suppress(PermissionError):
            return self.state.saved_checkpoints()
        return {}

    def identity(self) -> Identity:
        return identify(self.storage, self._saved_checkpoints())

    def saved_here(self) -> list[SavedCheckpoint]:
        """Return the state directory's checkpoints of whichever store was last written at this place."""
        return [saved for saved in self._saved_checkpoints().values() if was_written_at(self.storage, saved)]

    def known_id(self) -> str | None:
        """Return the store's identity, also if all of the store is gone."""
        return self.identity().id if self.storage.exists() else next((each.store for each in self.saved_here()), None)

    def closed_logs(self) -> set[str]:
        """Return the logs that `recover --accept` has closed. Any damage in them was there, or shows in `verify`."""
        return {log for log, saved in self.identity().saved.items() if saved.closed}

    def require_logs(self) -> None:
        """Refuse a place with no log: an empty answer from the wrong place would look like a true one."""
        if not (self.storage.exists() and any(map(self.storage.head, self.storage.logs()))):
            advice = f"Check the config's `{self.config.store_key}`, or run the daemon first"
            raise CustodyError(f"{self.describe()} holds no log. {advice}.")

    def deciding_reader(self, on_damage: OnDamage = OnDamage.RAISE, excused: Collection[str] = ()) -> Reader:
        """Open a reader for what leads to a write, which may rest only on entries whose signature was checked."""
        if self.storage.logs() and not self.trusted_keys():
            raise IntegrityError(f"There is no key in {self.state.directory} to check the store with. Restore it.")
        return self.reader(on_damage, excused)

    def reader(self, on_damage: OnDamage = OnDamage.RAISE, excused: Collection[str] = ()) -> Reader:
        """Open a reader, once the store is known to be whole, its own, and not rolled back."""
        reader = self.heads_reader(on_damage, excused)
        for log in reader.heads:
            for part in self.storage.absent(log):
                reader.report(log, f"Log {log} lacks {part}")
        return reader

    def heads_reader(self, on_damage: OnDamage = OnDamage.RAISE, excused: Collection[str] = ()) -> Reader:
        """Open a reader whose heads are known to be the store's own, signed, and not rolled back."""
        identity = self.identity()
        for log, why in identity.foreign.items():
            raise IntegrityError(f"{describe_foreign(log, why)}.")
        reader = Reader(self.storage, self.trusted_keys(), on_damage, excused)
        if self.config.whole.stores:
            reader.store_names = dict.fromkeys(reader.heads, self.config.store_name)
        for log, why in identity.rollbacks(self.storage, copy=self.is_copy):
            problem = f"Log {log} in {self.describe()} was rolled back: {why}"
            if identity.elsewhere and not self.is_copy:
                problem += ". If this is an older copy of the store, add --copy"
            elif not reader.heads:
                problem += f". No log is there at all: check the config's `{self.config.store_key}`"
                problem += ", and that its disk is mounted"
            reader.report(log, problem)
        if not reader.heads:
            reader.finish()
            self.require_logs()
        reader.check_heads()
        self._say_what_is_unchecked(reader)
        return reader

    def _say_what_is_unchecked(self, reader: Reader) -> None:
        if not reader.trusted and not self._said_unchecked:
            logger.warning("Signatures were not checked, as there is no trusted key. Pass --key signing.pub.")
        elif reader.pinned and not self._said_unchecked:
            logs = ", ".join(sorted(reader.pinned))
            logger.warning("Signatures were not checked in log %s, whose key is lost.", logs)
        self._said_unchecked = True

    # The Sink contract

    def describe(self) -> str:
        return self.storage.describe()

    def probe(self) -> str:
        return self.log.probe()

    def start(self) -> None:
        self.log.start()

    def write_batch(self, records: Sequence[Record]) -> Mapping[int, Outcome]:
        unstamped = [replace(record, log_index=0, stored_at_ns=0) for record in records]
        return self.log.append(Batch.of(unstamped, self.log.derive)).outcomes

    def tick(self) -> None:
        self.log.tick()

    def stop(self) -> None:
        try:
            if "log" in vars(self):
                self.log.stop()
        finally:
            self.storage.close()
