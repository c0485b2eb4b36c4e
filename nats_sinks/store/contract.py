"""The documented contract of a sink."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

from nats_sinks.config.model import Config, SinkOptions
from nats_sinks.errors import ConfigError
from nats_sinks.records.record import Record
from nats_sinks.store.trial import Trial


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

    def tick(self) -> None:  # noqa: B027
        """Called several times a second between batches, for housekeeping."""

    def stop(self) -> None:  # noqa: B027
        """Release everything. Also called after a `start` that failed."""

    def probe(self) -> str:
        """For `test-sink`: raise if `start` or a write would fail, else say what was found. Changes nothing."""
        return "this sink has no live check"

    def ddl(self, *, writer: str, auditor: str, retention: str, tablespace: str | None = None) -> str:
        """For `nats-sink ddl`: what a DBA must apply, with grants to these roles."""
        raise ConfigError(f"sink.type: the `{self.options.type}` sink has no tables. This command is for databases.")

    def trial(self, logins: Mapping[str, Config], messages: int) -> Trial:
        """For `nats-sink test-database`. `logins` has a config for some of the roles of `ddl`."""
        raise ConfigError(f"sink.type: the `{self.options.type}` sink has no tables. This command is for databases.")

    def describe(self) -> str:
        """Where the records go, with no secret in it."""
        return str(self.options.type)
