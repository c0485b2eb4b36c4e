"""The Store contract, over a database."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

from nats_sinks.common.ranges import Range
from nats_sinks.errors import CustodyError, StoreUnavailable
from nats_sinks.ledger.commit import Commit
from nats_sinks.records.record import Notice, Record, Ref
from nats_sinks.store import continuity
from nats_sinks.store.contract import Batch, CrossCheck, Erasure, Outcome, Store
from nats_sinks.store.state import State
from nats_sinks_sql import ddl
from nats_sinks_sql.crosscheck import ColumnCheck
from nats_sinks_sql.dialect import Dialect, Session
from nats_sinks_sql.reader import Reader
from nats_sinks_sql.schema import LOOKUP_FIELDS
from nats_sinks_sql.statements import Statements
from nats_sinks_sql.writer import Writer


class SqlStore(Store):
    make_dialect: ClassVar[type[Dialect]]

    def __init__(self, options: Any, state: State) -> None:
        super().__init__(options, state)
        self.dialect = self.make_dialect(options)
        self._sql = Statements(self.dialect)
        self._session: Session | None = None
        self._writer: Writer | None = None
        self._started = False

    def describe(self) -> str:
        return f"{self.dialect.describe()}, table {self.options.table}"

    def ddl(self, *, writer: str, auditor: str, retention: str) -> str:
        return ddl.script(self.dialect, writer, auditor, retention)

    def probe(self) -> str:
        session = self._session = self.dialect.connect(writing=True)
        if self._may_create() and not any(session.shape(table) for table in self.dialect.schema):
            return f"{self.describe()} will be made on the first run"
        self._check_tables(session)
        continuity.require_unbroken(self)
        return f"{self.describe()} has {sum(head.size for head in map(self.head, self.logs()) if head)} entries"

    def _may_create(self) -> bool:
        """Never in place of tables that we have used: they may have been renamed by mistake."""
        used = any(kept.store == self.describe() and not kept.closed for kept in self.state.remembered().values())
        return bool(self.options.auto_create) and not (self._started or used)

    def _check_tables(self, session: Session, *, create: bool = False) -> None:
        ddl.check_tables(self.dialect, session, create=create)
        for (name,) in session.select(self._sql.leases):
            if name.startswith(ddl.FORMAT[:-1]) and name != ddl.FORMAT:
                raise CustodyError(f"{self.describe()} has the layout {name}. Upgrade nats-custody to use it.")

    # Reading

    @contextmanager
    def _reading(self) -> Iterator[Reader]:
        """A failed session is dropped, so that the next call connects again."""
        try:
            self._session = self._session or self.dialect.connect(writing=False)
            yield Reader(self.dialect, self._sql, self._session)
        except StoreUnavailable:
            self.stop()
            raise

    def logs(self) -> list[str]:
        with self._reading() as reader:
            return reader.logs()

    def head(self, log: str) -> Commit | None:
        with self._reading() as reader:
            return reader.commit_before(log)

    def commit_before(self, log: str, index: int) -> Commit | None:
        with self._reading() as reader:
            return reader.commit_before(log, index)

    def batches(self, log: str, start: int = 0) -> Iterator[Batch]:
        with self._reading() as reader:
            yield from reader.batches(log, start)

    def cross_check(self, log: str) -> CrossCheck:
        return ColumnCheck(self.dialect.schema, log)

    def counts(self) -> Mapping[str, int]:
        with self._reading() as reader:
            return reader.counts()

    def strays(self) -> list[str]:
        with self._reading() as reader:
            return list(reader.strays())

    def find(self, field: str, value: str, after: Ref | None = None) -> Iterator[tuple[Ref, Record]]:
        with self._reading() as reader:
            yield from reader.find(field, value, after)

    def explain_find(self, field: str) -> str:
        by_column = [self._sql.find_by_column(field)] if field in LOOKUP_FIELDS else []
        return "\n".join(f"{self.dialect.with_binds(sql)};" for sql in [*by_column, self._sql.find_by_key])

    def notices(self, kind: str, after: Ref | None = None) -> Iterator[tuple[Ref, Notice]]:
        with self._reading() as reader:
            yield from reader.notices(kind, after)

    # Writing

    @contextmanager
    def _writing(self, *, accept: bool = False) -> Iterator[Writer]:
        try:
            if self._writer is None:
                self.stop()
                session = self._session = self.dialect.connect(writing=True)
                self._check_tables(session, create=self._may_create() or (accept and self.options.auto_create))
                self._breaks = continuity.find_breaks(self) if accept else []
                self._writer = Writer(self, self.dialect, session, self._breaks)
                self._started = True
            yield self._writer
        except BaseException:
            self.stop()
            raise

    def start(self) -> None:
        with self._writing():
            pass

    def write_batch(self, records: Sequence[Record]) -> dict[int, Outcome]:
        with self._writing() as writer:
            return writer.write(records)

    def add_notices(self, notices: Sequence[Notice]) -> list[Ref]:
        with self._writing() as writer:
            return writer.add_notices(notices)

    def erase(self, log: str, erasures: Sequence[Erasure]) -> None:
        with self._writing() as writer:
            writer.erase(log, erasures)

    def latest(self, stream: str) -> tuple[int, int] | None:
        with self._writing(), self._reading() as reader:
            return reader.latest(stream)

    def sequences(self, stream: str, first: int, last: int, since_ns: int) -> list[Range]:
        with self._writing(), self._reading() as reader:
            return reader.sequences(stream, first, last, since_ns)

    def tick(self) -> None:
        if self._writer:
            self._writer.chain.remember()

    @contextmanager
    def maintenance(self) -> Iterator[None]:
        with self._writing() as writer:
            writer.lock_maintenance()
        try:
            yield
        finally:
            self.stop()

    def recover(self, *, accept: bool) -> list[str]:
        self.stop()
        with self._writing(accept=accept):
            return continuity.close_logs(self, self._breaks)

    def stop(self) -> None:
        writer, session, self._writer, self._session = self._writer, self._session, None, None
        if writer:
            writer.chain.remember(now=True)
        if session:
            session.close()
