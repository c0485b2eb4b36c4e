"""The Oracle dialect, on python-oracledb. The SQL is for 19c and later."""

import logging
import re
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count, groupby
from typing import Any

from nats_sinks.errors import CustodyError, StoreUnavailable
from nats_sinks_sql.dialect import Conflict, Dialect, RowRefused, Session, Shape, in_tablespace
from nats_sinks_sql.oracle_leases import Leases
from nats_sinks_sql.oracle_lobs import OWNER, check_lobs, storage_clause
from nats_sinks_sql.oracle_login import Login, OracleOptions, close, error_code, oracledb
from nats_sinks_sql.partitions import OraclePartitions
from nats_sinks_sql.schema import DAY_NS, FENCE, Column, Index, Row, Rows, Table, bare_name
from nats_sinks_sql.store import SqlStore

logger = logging.getLogger(__name__)

# What one row's values can cause, in our columns or in a DBA's constraint, index, virtual column or policy.
_ROWS_OWN = {
    f"ORA-{number:05d}"
    for numbers in (
        (1400, 2290, 2291, 28115),  # NOT NULL, CHECK, a foreign key, a row policy.
        (1401, 1426, 1438, 1476, 1722, 12899),  # Sizes and numbers.
        (1830, 1839, 1840, 1841, 1843, 1847, 1850, 1851, 1852, 1858, 1861),  # Dates.
        (40441, 40456, 40459, 40462, 40470, 40473, 40478, 40875),  # JSON.
    )
    for number in numbers
}
_EXISTS = {"ORA-00955", "ORA-01408"}
_NO_PRIVILEGE, _NO_SUCH_TABLE = "ORA-01031", "ORA-00942"
_LOB_TYPES = oracledb.DB_TYPE_CLOB, oracledb.DB_TYPE_BLOB, oracledb.DB_TYPE_LONG, oracledb.DB_TYPE_LONG_RAW

_COLUMNS = (
    "SELECT COLUMN_NAME, DATA_TYPE, DATA_LENGTH, DATA_PRECISION FROM ALL_TAB_COLUMNS "
    f"WHERE OWNER = {OWNER} AND TABLE_NAME = ?"
)
_INDEXES = (
    "SELECT i.INDEX_NAME, i.UNIQUENESS, c.COLUMN_NAME FROM ALL_INDEXES i JOIN ALL_IND_COLUMNS c "
    f"ON c.INDEX_OWNER = i.OWNER AND c.INDEX_NAME = i.INDEX_NAME WHERE i.TABLE_OWNER = {OWNER} "
    "AND i.TABLE_NAME = ? ORDER BY i.INDEX_NAME"
)
_SPARSE_INDEXES = (
    f"SELECT INDEX_NAME FROM ALL_INDEXES WHERE TABLE_OWNER = {OWNER} AND TABLE_NAME IN (?, ?, ?) "
    "AND INDEX_TYPE = 'FUNCTION-BASED NORMAL'"
)
_SAMPLED_COLUMNS = (
    f"SELECT COLUMN_NAME FROM ALL_TAB_COL_STATISTICS WHERE OWNER = {OWNER} AND TABLE_NAME = ? AND LOW_VALUE IS NOT NULL"
)
_PLACE = f"SELECT {OWNER}, SYS_CONTEXT('USERENV', 'DB_UNIQUE_NAME'), SYS_CONTEXT('USERENV', 'CON_NAME') FROM DUAL"
_CHARACTER_SET = "SELECT VALUE FROM NLS_DATABASE_PARAMETERS WHERE PARAMETER = 'NLS_CHARACTERSET'"


class OracleDialect(Dialect):
    read_privilege = "READ"  # Unlike SELECT, it cannot lock rows.
    make_partitions = OraclePartitions

    def __init__(self, options: OracleOptions) -> None:
        super().__init__(options)
        self.login = Login(options, self.describe())
        self.advice_given: set[str] = set()
        self.survives_fork = not options.thick_mode  # The client library has threads of its own.

    def describe(self) -> str:
        return f"Oracle {' '.join(self.options.dsn.split())}"

    def connect(self, *, writing: bool) -> Session:
        return OracleSession(self, writing)

    def with_binds(self, sql: str) -> str:
        numbers = count(1)
        return re.sub(r"\?", lambda _: f":{next(numbers)}", sql)

    def column_type(self, column: Column) -> str:
        # The JSON type needs 21c and re-encodes its content. JSON_VALUE reads a plain CLOB.
        types = {"integer": "NUMBER(20)", "json": "CLOB", "line": "BLOB"}
        return types.get(column.kind, f"VARCHAR2({column.size} BYTE)")

    def create_table(self, table: Table, body: str, tablespace: str | None) -> str:
        partitions = f" {self.partition_clause()}" if self.is_to_partition(table) else ""
        return f"CREATE TABLE {table.name} {body}{in_tablespace(tablespace)}{storage_clause(table)}{partitions}"

    def create_index(self, table: Table, index: Index, tablespace: str | None) -> str:
        columns = list(index.columns)
        if index.purpose == "lookup":  # Oracle stops a top-N query early only if the index gives its whole order.
            columns += self.lookup_order(table, index, sparse=True)
        kind = "UNIQUE INDEX" if index.purpose == "unique" else "INDEX"
        name = ".".join(filter(None, [self.schema.owner, self.schema.index_name(index)]))
        local = " LOCAL" if self.is_to_partition(table) else ""
        return f"CREATE {kind} {name} ON {table.name} ({', '.join(columns)}){local}{in_tablespace(tablespace)}"

    def lookup_order(self, table: Table, index: Index, *, sparse: bool, alias: str = "") -> list[str]:
        order = super().lookup_order(table, index, sparse=sparse, alias=alias)
        if not sparse:
            return order
        # A row stays out of an index only if every part of its key is NULL.
        return [f"(CASE WHEN {alias}{index.columns[0]} IS NOT NULL THEN {column} END)" for column in order]

    def first_rows(self, query: str, count: int) -> str:
        # With FETCH FIRST, 19c sorts every match of an index on expressions.
        return f"SELECT * FROM ({query}) x WHERE ROWNUM <= {count}"

    def key_index(self, table: Table, tablespace: str | None) -> str:
        if self.is_to_partition(table):
            return f" USING INDEX LOCAL{in_tablespace(tablespace)}"
        return super().key_index(table, tablespace)

    def as_timestamp(self, nanoseconds: str) -> str:
        days = f"FLOOR({nanoseconds} / {DAY_NS})"
        # Days apart, since an interval of seconds has too few digits for all years.
        seconds = f"({nanoseconds} - {days} * {DAY_NS}) / 1000000000"
        epoch = "TIMESTAMP '1970-01-01 00:00:00 +00:00'"
        return f"{epoch} + {days} * INTERVAL '1' DAY + {seconds} * INTERVAL '1' SECOND"

    def as_json(self, column: str) -> str:
        return f"TREAT({column} AS JSON)"

    def terminated(self, statement: str) -> str:
        return f"{statement}\n/" if statement.endswith("END;") else f"{statement};"


def _lobs_as_bytes(cursor: oracledb.Cursor, column: Any) -> Any:
    """Fetched inline. As locators, each value would cost its own round trips."""
    # When Oracle describes a cached statement again, the driver gives its CLOBs as LONG.
    if column.type_code in (oracledb.DB_TYPE_CLOB, oracledb.DB_TYPE_LONG):
        return cursor.var(oracledb.DB_TYPE_LONG, arraysize=cursor.arraysize, outconverter=str.encode)
    if column.type_code is oracledb.DB_TYPE_BLOB:
        return cursor.var(oracledb.DB_TYPE_LONG_RAW, arraysize=cursor.arraysize)
    return None


def _bind_type(column: Column) -> Any:
    """LONG binds send a LOB's content with its row."""
    types = {"integer": oracledb.DB_TYPE_NUMBER, "json": oracledb.DB_TYPE_LONG, "line": oracledb.DB_TYPE_LONG_RAW}
    return types.get(column.kind, column.size)


def _for_binding(columns: Sequence[Column], rows: Sequence[Any]) -> list[Any]:
    texts = [position for position, column in enumerate(columns) if column.kind == "json"]
    bound = list(map(list, rows))
    for row in bound:
        for position in texts:
            row[position] = row[position] and row[position].decode()
    return bound


class OracleSession(Session):
    lease_renewal_seconds = 5.0

    def __init__(self, dialect: OracleDialect, writing: bool) -> None:
        self._dialect = dialect
        self._db = dialect.login.connect()
        self._db.outputtypehandler = _lobs_as_bytes
        self._leases: Leases | None = None
        self._commit_waits = False
        try:
            with self._call() as cursor:  # Paging needs ORDER BY and `>` to agree.
                cursor.execute("ALTER SESSION SET NLS_SORT = BINARY NLS_COMP = BINARY")
            if writing:
                self._prepare_for_writing()
        except BaseException:
            self.close()
            raise

    def _prepare_for_writing(self) -> None:
        if (found := self.select(_CHARACTER_SET)[0][0]) != "AL32UTF8":
            raise CustodyError(
                f"{self._dialect.describe()} has the character set {found}, which loses text. Use AL32UTF8."
            )
        # Autonomous Database's _high and _medium services turn it on. Parallel DML locks the whole table.
        with self._call() as cursor, _ignoring({_NO_PRIVILEGE}):
            cursor.execute("ALTER SESSION DISABLE PARALLEL DML")
        # A DBA's NOWAIT would let a commit return before it is durable.
        with self._call() as cursor, _ignoring({_NO_PRIVILEGE}):
            cursor.execute("ALTER SESSION SET COMMIT_WAIT = FORCE_WAIT")
            self._commit_waits = True
        self._check_lobs()

    def _check_lobs(self) -> None:
        try:
            advice = set(check_lobs(self, self._dialect.schema))
        except StoreUnavailable as error:
            if _NO_SUCH_TABLE not in str(error):
                raise
            logger.debug("The LOBs' storage was not checked, as this user cannot read ALL_LOBS.")
            return
        for line in sorted(advice - self._dialect.advice_given):
            logger.warning("%s", line)
        self._dialect.advice_given |= advice

    @contextmanager
    def _call(self) -> Iterator[oracledb.Cursor]:
        if self._leases and self._leases.lost:
            raise StoreUnavailable(
                f"The lease in {self._dialect.describe()} was lost: {self._leases.lost}. "
                "The daemon takes a new one. Any other command must be run again."
            )
        started = time.monotonic()
        try:
            with self._db.cursor() as cursor:
                yield cursor
        except (oracledb.Error, OSError) as error:
            if overdue := self._dialect.overdue(started):
                raise overdue from None
            code, database = error_code(error), self._dialect.describe()
            if code == "ORA-00001" or code in _ROWS_OWN:
                with self._call():
                    self._db.rollback()
                # From 23ai on, the text of these quotes the row's values.
                kind = Conflict if code == "ORA-00001" else RowRefused
                raise kind(
                    f"the database refused the row: {code}. Check the table's constraints in {database}."
                ) from None
            from_trigger = code.startswith("ORA-20")
            cause = code if from_trigger else str(error).split("\n")[0].rstrip(".")
            raise StoreUnavailable(f"{database} failed: {cause}. Check the database, and this user's grants.") from None

    def select(self, sql: str, *binds: object) -> list[Any]:
        text = self._dialect.with_binds(sql)
        with self._call() as cursor:
            cursor.arraysize = 500
            cursor.execute(text, binds)
            rows = list(cursor.fetchall())
            has_lobs = any(column[1] in _LOB_TYPES for column in cursor.description or ())
        self._dialect.note_run(sql, binds)
        if has_lobs and not rows:  # Take it out of the statement cache, since the emulator could not run it again.
            with self._call() as cursor:
                cursor.prepare(text, cache_statement=False)
        return rows

    def insert(self, *loads: tuple[Table, Rows]) -> None:
        def statement(table: Table) -> str:
            names = ", ".join(column.name for column in table.columns)
            return f"INSERT INTO {table.name} ({names}) VALUES ({', '.join('?' * len(table.columns))})"

        self.modify(*((statement(table), table.columns, list(rows)) for table, rows in loads))

    def modify(self, *steps: tuple[str, Sequence[Column], Sequence[Row]]) -> None:
        try:
            self._run_and_commit([step for step in steps if step[2]])
        except Conflict, RowRefused:
            raise  # Rolled back already.
        except BaseException:
            self.close()  # The next commit or DDL on this connection would commit half of these steps.
            raise

    def _run_and_commit(self, steps: Sequence[tuple[str, Sequence[Column], Sequence[Row]]]) -> None:
        with self._call() as cursor:
            for number, (sql, columns, rows) in enumerate(steps, 1):
                # The commit rides on the last statement, which saves a round trip.
                self._db.autocommit = self._commit_waits and number == len(steps)
                try:
                    cursor.setinputsizes(*map(_bind_type, columns))
                    cursor.executemany(self._dialect.with_binds(sql), _for_binding(columns, rows))
                    self._dialect.note_run(sql, rows[0])
                finally:
                    with suppress(oracledb.Error):
                        self._db.autocommit = False
            if not self._commit_waits:  # Autonomous Database may refuse the session setting.
                cursor.execute("COMMIT WRITE WAIT IMMEDIATE")

    def create(self, statements: Sequence[str]) -> None:
        for statement in statements:
            with self._call() as cursor, _ignoring(_EXISTS):
                cursor.execute(statement)

    @contextmanager
    def uncommitted(self, statement: str) -> Iterator[None]:
        with self._call() as cursor:
            cursor.execute(statement)
        try:
            yield
        finally:
            with self._call():
                self._db.rollback()

    def rehearse_create(self, statements: Sequence[str]) -> None:
        """Look at the privileges, since Oracle commits DDL."""
        try:
            held = {name for (name,) in self.select("SELECT PRIVILEGE FROM SESSION_PRIVS")}
            [(user, owner)] = self.select(f"SELECT USER, {OWNER} FROM DUAL", self._dialect.schema.owner)
        except StoreUnavailable:
            return  # Nothing is known, then.
        if "CREATE SESSION" not in held:  # Each login has that, so this list is not the whole truth.
            return
        if user != owner:
            lacking = sorted({"CREATE ANY TABLE", "CREATE ANY INDEX"} - held)
        else:
            lacking = [] if held & {"CREATE TABLE", "CREATE ANY TABLE"} else ["CREATE TABLE"]
        if lacking:
            raise StoreUnavailable(f"{user} lacks {' and '.join(lacking)} in {self._dialect.describe()}.")

    def shape(self, table: Table) -> Shape | None:
        names = self._dialect.schema.owner, bare_name(table)
        columns = {
            name: {"VARCHAR2": f"VARCHAR2({length} BYTE)", "NUMBER": f"NUMBER({precision or '*'})"}.get(kind, kind)
            for name, kind, length, precision in self.select(_COLUMNS, *names)
        }
        indexes = [
            (key[1], [row[2] for row in rows])
            for key, rows in groupby(self.select(_INDEXES, *names), lambda row: row[:2])
        ]
        keys = [frozenset(names) for uniqueness, names in indexes if uniqueness == "UNIQUE"]
        return Shape(columns, keys, len(indexes)) if columns else None

    def sparse_indexes(self) -> set[str]:
        schema = self._dialect.schema
        tables = map(bare_name, (schema.events, schema.keys, schema.commits))
        return {name for (name,) in self.select(_SPARSE_INDEXES, schema.owner, *tables)}

    def try_lease(self, name: str) -> bool:
        if self._leases is None:
            self._leases = Leases(
                self._dialect.login.connect(), self._dialect.schema.logs.name, self.lease_renewal_seconds
            )
            weakref.finalize(self, self._leases.release)
        with self._call():
            return self._leases.take(name)

    def fence(self) -> None:
        """The lease is another connection's, and can end unnoticed. This lock is the transaction's own."""
        with self._call() as cursor:
            cursor.execute(f"SELECT LOG_ID FROM {self._dialect.schema.logs.name} WHERE LOG_ID = :1 FOR UPDATE", [FENCE])
            cursor.fetchall()

    def locations(self) -> tuple[str, ...]:
        schema = self._dialect.schema
        [(owner, database, container)] = self.select(_PLACE, schema.owner)
        table = f"table {owner}.{bare_name(schema.events)}"
        by_address = f"{self._dialect.describe()}, {table}"
        return (by_address, f"Oracle database {database}/{container}, {table}") if database else (by_address,)

    def traces_of_erasure(self) -> list[str]:
        """Clears nothing: a table without statistics changes plans, which is for its DBA to decide."""
        traces = []
        for table in self._dialect.schema:
            if table.erasable and self._may_have_samples(table):
                owner = self._dialect.schema.owner
                schema = f"'{owner}'" if owner else "USER"
                place = f"{schema}, '{bare_name(table)}'"
                traces.append(
                    f"Oracle's statistics of {table.name} may still hold erased values. Have its owner run this: "
                    f"BEGIN DBMS_STATS.DELETE_TABLE_STATS({place}); DBMS_STATS.LOCK_TABLE_STATS({place}); END;"
                )
        return traces

    def _may_have_samples(self, table: Table) -> bool:
        """Oracle keeps each column's lowest and highest value, and perhaps a histogram, for any reader to see."""
        try:
            rows = self.select(_SAMPLED_COLUMNS, self._dialect.schema.owner, bare_name(table))
        except StoreUnavailable:
            return True
        return any((column.name,) in rows for column in table.erasable)

    def close(self) -> None:
        close(self._db)
        if self._leases:
            self._leases.close()


@contextmanager
def _ignoring(codes: set[str]) -> Iterator[None]:
    try:
        yield
    except oracledb.Error as error:
        if error_code(error) not in codes:
            raise


class OracleStore(SqlStore):
    Options = OracleOptions
    make_dialect = OracleDialect
