"""The Oracle dialect, on python-oracledb in thin mode. The SQL is for 19c and later.

Oracle commits an open transaction at a clean logoff, and rolls it back when the socket just closes. The driver rolls
back before it logs off only if it knows of a transaction, and after a call that timed out it does not. So every
connection is made unable to log off, and `_close` lifts that once a rollback has succeeded.
"""

import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from itertools import count, groupby
from typing import Annotated, Any

from pydantic import AfterValidator, SecretStr

from nats_sinks.config.base import ConfigPath
from nats_sinks.errors import CustodyError, StoreUnavailable, missing_extra
from nats_sinks_sql.dialect import Conflict, Dialect, RowRefused, Session, Shape, in_tablespace
from nats_sinks_sql.options import SqlOptions
from nats_sinks_sql.partitions import OraclePartitions
from nats_sinks_sql.schema import DAY_NS, FENCE, Column, Index, Row, Table, bare_name
from nats_sinks_sql.store import SqlStore

try:
    import oracledb
except ImportError:
    raise missing_extra("oracle", "oracledb") from None

_ROWS_OWN = {f"ORA-{number:05d}" for number in (12899, 1400, 1438, 1426, 1722, 2290, 40441)}
_REFUSED_LOGIN = {"ORA-01017", "ORA-28000", "ORA-28001"}
_EXISTS = {"ORA-00955", "ORA-01408"}
_NO_PRIVILEGE = "ORA-01031"
_FIRST_LOGIN_PAUSE_SECONDS = 60
_CLOSE_TIMEOUT_MS = 1000  # On a stalled link, closing would wait out the whole deadline again.

_OWNER = "COALESCE(?, SYS_CONTEXT('USERENV', 'CURRENT_SCHEMA'))"
_COLUMNS = (
    "SELECT COLUMN_NAME, DATA_TYPE, DATA_LENGTH, DATA_PRECISION FROM ALL_TAB_COLUMNS "
    f"WHERE OWNER = {_OWNER} AND TABLE_NAME = ?"
)
_INDEXES = (
    "SELECT i.INDEX_NAME, i.UNIQUENESS, c.COLUMN_NAME FROM ALL_INDEXES i JOIN ALL_IND_COLUMNS c "
    f"ON c.INDEX_OWNER = i.OWNER AND c.INDEX_NAME = i.INDEX_NAME WHERE i.TABLE_OWNER = {_OWNER} "
    "AND i.TABLE_NAME = ? ORDER BY i.INDEX_NAME"
)
_SAMPLED_COLUMNS = (
    f"SELECT COLUMN_NAME FROM ALL_TAB_COL_STATISTICS WHERE OWNER = {_OWNER} AND TABLE_NAME = ? "
    "AND LOW_VALUE IS NOT NULL"
)
_PLACE = f"SELECT {_OWNER}, SYS_CONTEXT('USERENV', 'DB_UNIQUE_NAME'), SYS_CONTEXT('USERENV', 'CON_NAME') FROM DUAL"
_CHARACTER_SET = "SELECT VALUE FROM NLS_DATABASE_PARAMETERS WHERE PARAMETER = 'NLS_CHARACTERSET'"


def _checked_dsn(dsn: str) -> str:
    if "@" in dsn or re.search(r"(password|pwd|secret)\s*=", dsn, re.IGNORECASE) or not dsn.strip():
        raise ValueError("must be host:port/service, a descriptor or a TNS alias; the login goes in user and password")
    return dsn.strip()


def _checked_user(user: str) -> str:
    if "/" in user and not re.fullmatch('"[^"]*"', user):  # A habit from SQL*Plus: user/password.
        raise ValueError("must be the user's name alone; the password goes in password, password_env or password_file")
    return user


class OracleOptions(SqlOptions):
    dsn: Annotated[str, AfterValidator(_checked_dsn)]
    user: Annotated[str, AfterValidator(_checked_user)]
    config_dir: ConfigPath | None = None
    """The directory of tnsnames.ora."""
    wallet_location: ConfigPath | None = None
    """The directory of ewallet.pem, for mTLS."""
    wallet_password: SecretStr | None = None
    wallet_password_env: str | None = None
    wallet_password_file: ConfigPath | None = None


def _code(error: BaseException) -> str:
    return str(getattr(error.args[0] if error.args else None, "full_code", ""))


class OracleDialect(Dialect):
    read_privilege = "READ"  # Unlike SELECT, it cannot lock rows.
    make_partitions = OraclePartitions

    def __init__(self, options: OracleOptions) -> None:
        super().__init__(options)
        self._refusal: tuple[str | None, float, StoreUnavailable] | None = None
        self._pause = _FIRST_LOGIN_PAUSE_SECONDS

    def describe(self) -> str:
        return f"Oracle {' '.join(self.options.dsn.split())}"

    def connect(self, *, writing: bool) -> Session:
        return OracleSession(self, writing)

    def log_in(self) -> oracledb.Connection:
        """A refused password is tried again only slowly, or the account would lock. A new one is tried at once."""
        options, password = self.options, self.options.secret("password")
        if self._refusal and self._refusal[0] == password and time.monotonic() < self._refusal[1]:
            raise self._refusal[2].with_traceback(None)
        settings = {
            "user": options.user,
            "password": password,
            "config_dir": options.config_dir and str(options.config_dir),
            "wallet_location": options.wallet_location and str(options.wallet_location),
            "wallet_password": options.secret("wallet_password"),
            "tcp_connect_timeout": options.timeout_seconds,
            "expire_time": 1,
            "round_trip_callback": _refuse_logoff,
        }
        try:
            db = _within(options.timeout_seconds, lambda: oracledb.connect(options.dsn, **settings))
        except (oracledb.Error, OSError) as error:
            cause = " ".join(line for line in str(error).split("\n") if not line.startswith("Help:")).rstrip(".")
            failure = StoreUnavailable(
                f"Cannot connect to {self.describe()}: {cause or 'no answer'}. Check it, sink.dsn, user and password."
            )
            if _code(error) in _REFUSED_LOGIN:
                self._refusal, self._pause = (password, time.monotonic() + self._pause, failure), 2 * self._pause
            raise failure from None
        self._refusal, self._pause = None, _FIRST_LOGIN_PAUSE_SECONDS
        db.call_timeout = max(1, int(options.timeout_seconds * 1000))
        return db

    def with_binds(self, sql: str) -> str:
        numbers = count(1)
        return re.sub(r"\?", lambda _: f":{next(numbers)}", sql)

    def column_type(self, column: Column) -> str:
        # The JSON type needs 21c and re-encodes its content. JSON_VALUE reads a plain CLOB.
        types = {"integer": "NUMBER(20)", "json": "CLOB", "line": "BLOB"}
        return types.get(column.kind, f"VARCHAR2({column.size} BYTE)")

    def create_table(self, table: Table, body: str, tablespace: str | None) -> str:
        partitions = f" {self.partition_clause()}" if self.is_to_partition(table) else ""
        return f"CREATE TABLE {table.name} {body}{in_tablespace(tablespace)}{partitions}"

    def create_index(self, table: Table, index: Index, tablespace: str | None) -> str:
        # Oracle stops a top-N query early only if the index gives its whole order.
        columns = list(index.columns)
        if index.purpose == "lookup":
            columns += ["STORED_AT_EPOCH_NS", *(column.name for column in table.columns[:2])]
        kind = "UNIQUE INDEX" if index.purpose == "unique" else "INDEX"
        name = ".".join(filter(None, [self.schema.owner, self.schema.index_name(index)]))
        local = " LOCAL" if self.is_to_partition(table) else ""
        return f"CREATE {kind} {name} ON {table.name} ({', '.join(columns)}){local}{in_tablespace(tablespace)}"

    def key_index(self, table: Table, tablespace: str | None) -> str:
        if self.is_to_partition(table):
            return f" USING INDEX LOCAL{in_tablespace(tablespace)}"
        return super().key_index(table, tablespace)

    def as_timestamp(self, nanoseconds: str) -> str:
        # Days apart, since an interval of seconds has too few digits for all years.
        days = f"NUMTODSINTERVAL(TRUNC({nanoseconds} / {DAY_NS}), 'DAY')"
        seconds = f"NUMTODSINTERVAL(MOD({nanoseconds}, {DAY_NS}) / 1000000000, 'SECOND')"
        return f"TIMESTAMP '1970-01-01 00:00:00 +00:00' + {days} + {seconds}"

    def as_json(self, column: str) -> str:
        return f"TREAT({column} AS JSON)"

    def terminated(self, statement: str) -> str:
        return f"{statement}\n/" if statement.endswith("END;") else f"{statement};"


def _within(seconds: float, connect: Callable[[], oracledb.Connection]) -> oracledb.Connection:
    """The driver's timeout covers only the TCP handshake, and not a login that stalls."""
    future: Future[oracledb.Connection] = Future()

    def attempt() -> None:
        try:
            future.set_result(connect())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=attempt, daemon=True).start()
    try:
        return future.result(seconds)
    except BaseException:
        future.add_done_callback(_close_abandoned)
        raise


def _close_abandoned(login: Future[oracledb.Connection]) -> None:
    if login.exception() is None:
        _close(login.result())


def _refuse_logoff(round_trip: str) -> None:
    """Make the driver close the socket without a logoff, also at garbage collection and at interpreter exit."""
    if round_trip == "logoff":
        raise ConnectionAbortedError("a logoff could commit an open transaction")


def _close(db: oracledb.Connection) -> None:
    """Roll back and log off. If the rollback fails, drop the socket instead."""
    with suppress(oracledb.Error, OSError):
        db.call_timeout = min(db.call_timeout or _CLOSE_TIMEOUT_MS, _CLOSE_TIMEOUT_MS)
        try:
            db.rollback()
            db.round_trip_callback = None
        except (oracledb.Error, OSError):
            db.call_timeout = 1  # The driver may try its own rollback. It drops a socket that stays silent.
        db.close()


def _lobs_as_bytes(cursor: oracledb.Cursor, column: Any) -> Any:
    """Fetched inline. As locators, each value would cost its own round trips."""
    if column.type_code is oracledb.DB_TYPE_CLOB:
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
    def __init__(self, dialect: OracleDialect, writing: bool) -> None:
        self._dialect = dialect
        self._db = dialect.log_in()
        self._db.outputtypehandler = _lobs_as_bytes
        self._leases: oracledb.Connection | None = None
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
        # A DBA's NOWAIT would let a commit return before it is durable.
        with self._call() as cursor, _ignoring({_NO_PRIVILEGE}):
            cursor.execute("ALTER SESSION SET COMMIT_WAIT = FORCE_WAIT")
            self._commit_waits = True

    @contextmanager
    def _call(self, db: oracledb.Connection | None = None) -> Iterator[oracledb.Cursor]:
        started = time.monotonic()
        try:
            with (db or self._db).cursor() as cursor:
                yield cursor
        except (oracledb.Error, OSError) as error:
            if overdue := self._dialect.overdue(started):
                raise overdue from None
            code, database = _code(error), self._dialect.describe()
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
        with self._call() as cursor:
            cursor.arraysize = 500
            # The test rig breaks on a cached LOB query that first found no rows. This costs Oracle a soft parse.
            cursor.prepare(self._dialect.with_binds(sql), cache_statement=False)
            cursor.execute(None, binds)
            return list(cursor.fetchall())

    def insert(self, *loads: tuple[Table, Sequence[Row]]) -> None:
        def statement(table: Table) -> str:
            names = ", ".join(column.name for column in table.columns)
            return f"INSERT INTO {table.name} ({names}) VALUES ({', '.join('?' * len(table.columns))})"

        self.modify(*((statement(table), table.columns, rows) for table, rows in loads))

    def modify(self, *steps: tuple[str, Sequence[Column], Sequence[Row]]) -> None:
        try:
            self._run_and_commit([step for step in steps if step[2]])
        except (Conflict, RowRefused):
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
                finally:
                    with suppress(oracledb.Error):
                        self._db.autocommit = False
            if not self._commit_waits:  # Autonomous Database may refuse the session setting.
                cursor.execute("COMMIT WRITE WAIT IMMEDIATE")

    def create(self, statements: Sequence[str]) -> None:
        for statement in statements:
            with self._call() as cursor, _ignoring(_EXISTS):
                cursor.execute(statement)

    def rehearse(self, statement: str) -> None:
        with self._call() as cursor:
            cursor.execute(statement)
            self._db.rollback()

    def rehearse_create(self, statements: Sequence[str]) -> None:
        """Look at the privileges, since Oracle commits DDL."""
        try:
            held = {name for (name,) in self.select("SELECT PRIVILEGE FROM SESSION_PRIVS")}
            [(user, owner)] = self.select(f"SELECT USER, {_OWNER} FROM DUAL", self._dialect.schema.owner)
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

    def try_lease(self, name: str) -> bool:
        """A commit would release a row lock, so leases have a connection of their own."""
        self._leases = self._leases or self._dialect.log_in()
        with self._call(self._leases) as cursor:
            table = self._dialect.schema.logs.name
            cursor.execute(f"SELECT LOG_ID FROM {table} WHERE LOG_ID = :1 FOR UPDATE SKIP LOCKED", [name])
            return bool(cursor.fetchall())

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
        for db in filter(None, (self._db, self._leases)):
            _close(db)


@contextmanager
def _ignoring(codes: set[str]) -> Iterator[None]:
    try:
        yield
    except oracledb.Error as error:
        if _code(error) not in codes:
            raise


class OracleStore(SqlStore):
    Options = OracleOptions
    make_dialect = OracleDialect
