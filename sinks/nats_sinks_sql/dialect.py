"""What differs between databases. Everything else is written once, against these two classes."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple

from nats_sinks.errors import StoreUnavailable
from nats_sinks_sql.schema import DAY_NS, Column, Index, Row, Rows, Schema, Table
lazy from nats_sinks_sql.partitions import Partitions

Step = tuple[str, Sequence[Column], Sequence[Row]]
"""A statement, the types of its binds, and the rows to run it for."""


class Conflict(StoreUnavailable):
    """A unique key was violated. Which one, only a look at the rows can tell."""


class RowRefused(StoreUnavailable):
    """An error on the short list of those that one row's values can cause."""


class NoPartition(StoreUnavailable):
    """A row's partition has yet to be made."""


class Shape(NamedTuple):
    """A table as the database describes it."""

    columns: dict[str, str]
    """Each column's type, spelled as `Dialect.column_type` spells it."""
    unique_keys: list[frozenset[str]]
    index_count: int


class Session(ABC):
    """One connection. Each call has a deadline, and any failure is a StoreUnavailable that quotes no value.

    SQL uses `?` for binds. `json` and `line` values are bytes, both ways.
    """

    lease_renewal_seconds: ClassVar[float] = 0
    """How often a lease is renewed, if it needs that."""

    @abstractmethod
    def select(self, sql: str, *binds: object) -> list[Any]: ...

    @abstractmethod
    def insert(self, *loads: tuple[Table, Rows]) -> None:
        """One transaction, durable on return. After Conflict or RowRefused it is rolled back, else unknown.

        It reads each load to its end before it looks at the next, which may be filled only then.
        """

    @abstractmethod
    def modify(self, *steps: Step) -> None:
        """One transaction of statements, each with the types of its binds, run for each of its rows."""

    @abstractmethod
    def create(self, statements: Sequence[str]) -> None:
        """Apply DDL. What exists already is no error, since workers start together."""

    @abstractmethod
    def uncommitted(self, statement: str) -> AbstractContextManager[None]:
        """Run a statement, and roll it back when the block ends."""

    def rehearse(self, statement: str) -> None:
        """Run a statement and roll it back, to learn whether this user may run it."""
        with self.uncommitted(statement):
            pass

    @abstractmethod
    def rehearse_create(self, statements: Sequence[str]) -> None:
        """Raise if `create` is known to fail for this user. Changes nothing."""

    @abstractmethod
    def shape(self, table: Table) -> Shape | None:
        """None if the table does not exist."""

    def sparse_indexes(self) -> set[str]:
        """Name the lookup indexes that `Dialect.lookup_order` must be told are sparse. Version 0.1.0 made none."""
        return set()

    @abstractmethod
    def try_lease(self, name: str) -> bool:
        """Lock a row of the logs table until this session ends, however it ends."""

    @abstractmethod
    def fence(self) -> None:
        """Let no other fenced transaction commit between now and the end of this session's next one."""

    @abstractmethod
    def locations(self) -> tuple[str, ...]:
        """Name the events table by its address with its true schema, and then as the database knows itself."""

    @abstractmethod
    def traces_of_erasure(self) -> list[str]:
        """Clear the optimizer's statistics of erased values. Call it on a writing session, after the erasure commits.

        Returns a sentence for each trace that this user could not clear. It ends with the SQL for the table's owner.
        """

    @abstractmethod
    def close(self) -> None: ...


def in_tablespace(tablespace: str | None) -> str:
    return f" TABLESPACE {tablespace}" if tablespace else ""


class Dialect(ABC):
    read_privilege: ClassVar[str]
    make_partitions: ClassVar[type[Partitions]]
    survives_fork = True
    """Whether the driver can connect in a forked process."""

    def __init__(self, options: Any) -> None:
        self.options = options
        self.schema = Schema.named(options.table)
        self.partitions = self.make_partitions(self.schema)
        self.statements_run: dict[str, Sequence[object]] | None = None
        """If it is set, each statement that succeeds is entered here, with its first binds."""

    def note_run(self, sql: str, binds: Sequence[object]) -> None:
        if self.statements_run is not None:
            self.statements_run.setdefault(sql, binds)

    def is_to_partition(self, table: Table) -> bool:
        return bool(self.options.partition_days) and table.name == self.schema.events.name

    @abstractmethod
    def describe(self) -> str:
        """The database, with no secret in it."""

    @abstractmethod
    def connect(self, *, writing: bool) -> Session: ...

    @abstractmethod
    def with_binds(self, sql: str) -> str:
        """Spell each `?` as the database does."""

    @abstractmethod
    def column_type(self, column: Column) -> str: ...

    @abstractmethod
    def create_table(self, table: Table, body: str, tablespace: str | None) -> str: ...

    @abstractmethod
    def create_index(self, table: Table, index: Index, tablespace: str | None) -> str: ...

    def lookup_order(self, table: Table, index: Index, *, sparse: bool, alias: str = "") -> list[str]:
        """Return a row's time of storing, log and index, spelled as that lookup index has them."""
        return [alias + name for name in ("STORED_AT_EPOCH_NS", *(column.name for column in table.columns[:2]))]

    def first_rows(self, query: str, count: int) -> str:
        return f"{query} FETCH FIRST {count} ROWS ONLY"

    @abstractmethod
    def as_timestamp(self, nanoseconds: str) -> str:
        """Return the expression for a column's time, with its zone."""

    def as_text(self, column: str) -> str:
        """Return a JSON column as LIKE takes it."""
        return column

    def as_json(self, column: str) -> str:
        return column

    def view_settings(self, view: str) -> list[str]:
        """Statements that follow CREATE VIEW."""
        return []

    def terminated(self, statement: str) -> str:
        """Return a statement as a script has it."""
        return f"{statement};"

    def key_index(self, table: Table, tablespace: str | None) -> str:
        """Return what follows a primary key's columns."""
        return f" USING INDEX{in_tablespace(tablespace)}" if tablespace else ""

    def partition_clause(self) -> str:
        return self.partitions.clause(self.options.partition_days * DAY_NS)

    def table_settings(self, table: Table) -> list[str]:
        """Statements that follow CREATE TABLE."""
        return []

    def overdue(self, started: float) -> StoreUnavailable | None:
        """For a call that failed. Drivers report a deadline as a connection that the server closed."""
        if time.monotonic() - started < (seconds := self.options.timeout_seconds):
            return None
        advice = "Check the network, its load and its locks, or raise sink.timeout_seconds"
        return StoreUnavailable(f"{self.describe()} did not answer within {seconds:g} s. {advice}.")

    def selected(self, column: Column) -> str:
        """Return the expression that reads a column back."""
        return column.name
