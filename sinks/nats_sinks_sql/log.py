"""The Log contract, over a database: checks the tables, and opens a Writer whenever it has none."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nats_sinks.config.model import Config
from nats_sinks.errors import StoreUnavailable
from nats_sinks.records.batch import Batch
from nats_sinks.records.record import Notice, Record, Ref
from nats_sinks.store.continuity import Consent, Continuity
from nats_sinks.store.destination import Appended
from nats_sinks.store.log import Erasure, Log
from nats_sinks_sql import ddl, rows
from nats_sinks_sql.storage import SqlStorage
from nats_sinks_sql.writer import Writer


def require_create(storage: SqlStorage) -> None:
    try:
        storage.session.rehearse_create(ddl.create_statements(storage.dialect))
    except StoreUnavailable as error:
        advice = "Or have a DBA apply `nats-sink ddl CONFIG`"
        raise StoreUnavailable(f"Cannot CREATE the tables. {error} {advice}.") from None


def require_insert(storage: SqlStorage) -> None:
    """Insert no rows into each table, which needs all that inserting some does."""
    if storage.is_partitioned:
        storage.partitions.rehearse_make(storage.session)
    for table in storage.dialect.schema.tables(partitioned=storage.is_partitioned):
        names = ", ".join(column.name for column in table.columns)
        nothing = f"SELECT {names} FROM {table.name} WHERE 1 = 0"
        try:
            storage.session.rehearse(f"INSERT INTO {table.name} ({names}) {nothing}")
        except StoreUnavailable as error:
            raise StoreUnavailable(f"Cannot SELECT from and INSERT into {table.name}. {error}") from None


class SqlLog(Log):
    is_shared = True

    storage: SqlStorage

    def __init__(self, config: Config, storage: SqlStorage) -> None:
        super().__init__(config, storage)
        self._dialect = storage.dialect
        self._writer: Writer | None = None
        self._started = False

    def derive(self, records: Sequence[Record], lines: Sequence[bytes]) -> list[rows.Derived]:
        return list(map(rows.derive, records, lines, strict=True))

    def probe(self) -> str:
        storage = self.storage
        if self._may_create() and not any(storage.session.shape(table) for table in self._dialect.schema):
            require_create(storage)
            return f"{storage.describe()} will be made on the first run"
        self._check_tables()
        require_insert(storage)
        Continuity(storage, self.state).breaks()
        heads = filter(None, map(storage.head, storage.logs()))
        return f"{storage.describe()} has {sum(head.size for head in heads)} entries"

    def _may_create(self) -> bool:
        """Say whether to make the tables. Never in place of used ones: they may have been renamed by mistake."""
        if self._started or not self._dialect.options.auto_create:
            return False
        open_logs = (saved for saved in self.state.saved_checkpoints().values() if not saved.closed)
        return not any(self.storage.is_at(location) for saved in open_logs for location in saved.locations)

    def _check_tables(self, *, create: bool = False) -> None:
        ddl.check_tables(self._dialect, self.storage.session, create=create)
        ddl.refuse_unknown_format(self.storage.names(), self.storage.describe())

    @contextmanager
    def _writing(self, consent: Consent = Consent()) -> Iterator[Writer]:  # noqa: B008
        try:
            if self._writer is None:
                self._check_tables(create=self._may_create() or (consent.accept and self._dialect.options.auto_create))
                self._writer = Writer(self, self.storage, consent)
                self._started = True
            yield self._writer
        except BaseException:
            self.stop()
            raise

    def start(self) -> None:
        self.store_id()

    def store_id(self) -> str:
        with self._writing() as writer:
            return writer.chain.store_id

    def append(self, batch: Batch) -> Appended:
        with self._writing() as writer:
            return writer.append(batch)

    def add_notices(self, notices: Sequence[Notice]) -> list[Ref]:
        with self._writing() as writer:
            return writer.add_notices(notices)

    def erase(self, log: str, erasures: Sequence[Erasure]) -> None:
        with self._writing() as writer:
            writer.erase(log, erasures)

    def traces_of_erasure(self) -> list[str]:
        with self._writing():
            return self.storage.session.traces_of_erasure()

    def free_erased(self) -> None:
        self.partitions_dropped += self.storage.erased.purge(self.state.trusted_keys())

    @property
    def shrinks_runs(self) -> bool:
        return self.storage.is_partitioned

    def tick(self) -> None:
        with self._writing() as writer:
            writer.tick()

    @contextmanager
    def maintenance(self) -> Iterator[None]:
        with self._writing() as writer:
            writer.lock_maintenance()
        try:
            yield
        finally:
            self.stop()

    def recover(self, consent: Consent) -> list[str]:
        self.stop()
        with self._writing(consent) as writer:
            writer.add_absent_subtree_roots()
            for log, zone in self.storage.zones.unsaved():
                self.storage.zones.save(log, zone)
        self.stop()
        return writer.done

    def stop(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.chain.save(now=True)
        self.storage.close()
