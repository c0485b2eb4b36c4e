"""The PostgreSQL dialect, on psycopg."""

import os
import re
import socket
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, PlainSerializer

from nats_sinks.config.base import REDACTED, encode_login
from nats_sinks.errors import CustodyError, StoreUnavailable, missing_extra
from nats_sinks_sql.dialect import Conflict, Dialect, NoPartition, RowRefused, Session, Shape, in_tablespace
from nats_sinks_sql.options import SqlOptions
from nats_sinks_sql.partitions import PostgresPartitions
from nats_sinks_sql.reserved import POSTGRES_WORDS
from nats_sinks_sql.schema import Column, Index, Row, Rows, Table, bare_name
from nats_sinks_sql.store import SqlStore

try:
    import psycopg
    from psycopg.conninfo import conninfo_to_dict, make_conninfo
    from psycopg.sql import quote
except ImportError:
    raise missing_extra("postgres", "psycopg[binary]") from None

# Data exceptions, NOT NULL, a foreign key, CHECK, an exclusion constraint, and a value too large for an index.
_ROWS_OWN = ("22", "23502", "23503", "23514", "23P01", "54000")
# A row that a policy refuses has the SQLSTATE of a missing grant. Only the function that raises it differs.
_CHECKS_ROW_POLICIES = "ExecWithCheckOptions"
# JSON and text have the binary form of bytea, which spares decoding them only to encode them again.
_COPY_TYPES = {"integer": "int8", "text": "text", "json": "bytea", "line": "bytea"}
_SECRET_KEYWORD = re.compile("password|secret|scram_.*_key")

_COLUMNS = """
SELECT upper(a.attname), format_type(a.atttypid, a.atttypmod), c.relpersistence = 'p'
FROM pg_class c JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
WHERE c.oid = to_regclass(?)"""
_INDEXES = """
SELECT i.indisunique, pg_get_expr(i.indpred, i.indrelid),
  ARRAY(SELECT upper(attname) FROM pg_attribute WHERE attrelid = i.indrelid AND attnum = ANY(i.indkey))
FROM pg_index i WHERE i.indrelid = to_regclass(?) AND i.indisvalid"""
# Whether row-level security applies to this user, with no policy that lets it read or none that lets it insert.
_SHUT_OUT = """
SELECT row_security_active(t) AND EXISTS (SELECT FROM unnest(ARRAY['r', 'a']) AS command WHERE NOT EXISTS (
  SELECT FROM pg_policy, unnest(polroles) AS role WHERE polrelid = t AND polpermissive
  AND CAST(polcmd AS text) IN ('*', command) AND (role = 0 OR pg_has_role(role, 'USAGE'))))
FROM to_regclass(?) AS t"""
_PLACE = """
SELECT coalesce((SELECT n.nspname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.oid = to_regclass(?)), current_schema()),
  current_database(), has_function_privilege('pg_control_system()', 'EXECUTE')"""
# An index that a DBA added on an expression has sample values of its own.
_TABLE_FACTS = """
SELECT n.nspname, c.relname, pg_get_userbyid(c.relowner), pg_has_role(c.relowner, 'USAGE'), pg_relation_size(c.oid),
  EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indexprs IS NOT NULL)
FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = to_regclass(?)"""
# Columns that ANALYZE samples or once sampled, each with its type and collation.
_SAMPLED_COLUMNS = """
SELECT a.attname, format_type(a.atttypid, a.atttypmod)
  || coalesce(' COLLATE ' || CAST(CAST(nullif(a.attcollation, 0) AS regcollation) AS text), '')
FROM pg_attribute a
WHERE a.attrelid = to_regclass(?) AND upper(a.attname) = ANY(?) AND (a.attstattarget IS DISTINCT FROM 0
  OR a.attname IN (SELECT attname FROM pg_stats WHERE schemaname = ? AND tablename = ?))
ORDER BY a.attnum"""
# A view's options and query, and a select list of NULLs with the same columns.
_VIEW = """
SELECT coalesce(' WITH (' || array_to_string(c.reloptions, ', ') || ')', ''), pg_get_viewdef(c.oid), (
  SELECT string_agg(format('CAST(NULL AS %%s)%%s AS %%I', format_type(atttypid, atttypmod),
    ' COLLATE ' || CAST(CAST(nullif(attcollation, 0) AS regcollation) AS text), attname), ', ' ORDER BY attnum)
  FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0)
FROM pg_class c WHERE c.oid = to_regclass(?) AND c.relkind = 'v'"""
_EXTENDED_STATISTICS = """
SELECT format('%%s.%%I', CAST(stxnamespace AS regnamespace), stxname) FROM pg_statistic_ext
WHERE stxrelid = to_regclass(?) AND (stxexprs IS NOT NULL OR EXISTS (
  SELECT FROM pg_attribute WHERE attrelid = stxrelid AND attnum = ANY(stxkeys) AND upper(attname) = ANY(?)))"""
_CLEARS_STATISTICS_SINCE = 180_000  # The version that added pg_clear_attribute_stats.
# Rebuilding the indexes of a larger table would keep the daemon waiting, so its owner picks the time.
_MAX_BYTES_TO_REINDEX = 256 * 2**20
# The server ends a transaction whose worker has frozen, so that its rows block no other worker.
_SETTINGS = """
SELECT current_setting('server_encoding'),
  set_config('statement_timeout', ?, false), set_config('idle_in_transaction_session_timeout', ?, false),
  set_config('default_transaction_read_only', ?, false),
  set_config('tcp_keepalives_idle', '60', false),
  set_config('default_transaction_isolation', 'read committed', false),
  set_config('synchronous_commit', CASE current_setting('synchronous_commit')
    WHEN 'off' THEN 'on' ELSE current_setting('synchronous_commit') END, false)"""


def _checked_dsn(text: str) -> str:
    dsn = text.lstrip()
    if dsn.startswith(("postgresql://", "postgres://")):
        dsn = _with_encoded_login(dsn)
    malformed = ValueError("must be like postgresql://user@host:5432/database, or `host=... dbname=...`")
    try:
        parts = {key: str(value) for key, value in conninfo_to_dict(dsn).items()}
    except psycopg.Error, UnicodeError:
        raise malformed from None
    # These three are printed, so a password must not have slipped into them.
    holds_login = any(re.search(":.*@", parts.get(key, "")) for key in ("host", "dbname"))
    if holds_login or not re.fullmatch("[0-9, ]*", parts.get("port", "")):
        raise malformed
    return dsn


def _with_encoded_login(url: str) -> str:
    """Let a password hold any character. The login ends at the last `@` before the parameters."""
    keywords = "|".join(option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults())
    query = re.search(rf"\?({keywords}|ssl)=", url)
    end = query.start() if query else len(url)
    address, parameters = url[:end], url[end:]
    if re.search("://.*:.*@", address, re.DOTALL):
        address = encode_login(address)
    return address + parameters.replace("@", "%40")


def _redacted_dsn(dsn: str) -> str:
    secrets: dict[str, Any] = {key: REDACTED for key in conninfo_to_dict(dsn) if _SECRET_KEYWORD.search(key)}
    return make_conninfo(dsn, **secrets)


class PostgresOptions(SqlOptions):
    dsn: Annotated[str, AfterValidator(_checked_dsn), PlainSerializer(_redacted_dsn)]
    """A libpq URL or connection string. TLS settings go here too."""

    @classmethod
    def reserved_among(cls, names: list[str]) -> set[str]:
        return POSTGRES_WORDS.intersection(names[:1])  # After a dot, any word is a name.


class _TableFacts(NamedTuple):
    """A row of _TABLE_FACTS."""

    schema: str
    name: str
    owner: str
    is_ours: bool
    size: int
    has_expression_index: bool


def _stop_sampling(table: Table, columns: Iterable[str], separator: str = " ") -> str:
    changes = (f"{separator}ALTER {name} SET STATISTICS 0" for name in columns)
    return f"ALTER TABLE {table.name}{','.join(changes)}"


class PostgresDialect(Dialect):
    read_privilege = "SELECT"
    make_partitions = PostgresPartitions

    def describe(self) -> str:
        parts = conninfo_to_dict(self.options.dsn)
        host = parts.get("host") or parts.get("hostaddr") or parts.get("service") or "localhost"
        return f"PostgreSQL {host}:{parts.get('port', 5432)}/{parts.get('dbname') or parts.get('user', '')}"

    def connect(self, *, writing: bool) -> Session:
        return PostgresSession(self, writing)

    def with_binds(self, sql: str) -> str:
        numbers = count(1)
        return "".join(f"${next(numbers)}" if character == "?" else character for character in sql)

    def column_type(self, column: Column) -> str:
        return {"integer": "bigint", "json": "json"}.get(column.kind, "text")

    def create_table(self, table: Table, body: str, tablespace: str | None) -> str:
        # Byte order, as our paging assumes. By default rows above 2 kB are compressed, which is slow.
        body = body.replace(" text", ' text COLLATE "C"')
        storage = self.partition_clause() if self.is_to_partition(table) else "WITH (toast_tuple_target = 8160)"
        return f"CREATE TABLE IF NOT EXISTS {table.name} {body} {storage}{in_tablespace(tablespace)}"

    def create_index(self, table: Table, index: Index, tablespace: str | None) -> str:
        columns = list(index.columns)
        if index.purpose == "lookup":
            columns.append("STORED_AT_EPOCH_NS")
        kind = "UNIQUE INDEX" if index.purpose == "unique" else "INDEX"
        sql = f"CREATE {kind} IF NOT EXISTS {self.schema.index_name(index)} ON {table.name} ({', '.join(columns)})"
        sql += in_tablespace(tablespace)
        if any(column.name == columns[0] and not column.required for column in table.columns):
            sql += f" WHERE {columns[0]} IS NOT NULL"
        return sql

    def table_settings(self, table: Table) -> list[str]:
        # ANALYZE copies sample values into pg_stats, where any reader of the table finds them after an erasure.
        if not table.erasable:
            return []
        return [_stop_sampling(table, [column.name for column in table.erasable], separator="\n  ")]

    def as_timestamp(self, nanoseconds: str) -> str:
        return f"TIMESTAMPTZ 'epoch' + {nanoseconds} / 1000 * INTERVAL '1 microsecond'"

    def as_text(self, column: str) -> str:
        return f"CAST({column} AS text)"

    def view_settings(self, view: str) -> list[str]:
        # Otherwise the view's owner would read for the user, past any row-level security.
        return [f"ALTER VIEW {view} SET (security_invoker = true)"]

    def selected(self, column: Column) -> str:
        name = column.name
        return f"convert_to(CAST({name} AS text), 'UTF8')" if column.kind in ("json", "line") else name


class PostgresSession(Session):
    def __init__(self, dialect: PostgresDialect, writing: bool) -> None:
        self._dialect, self._seconds = dialect, dialect.options.timeout_seconds
        try:
            self._db = psycopg.connect(
                dialect.options.dsn,
                password=dialect.options.secret("password"),
                connect_timeout=max(2, round(self._seconds)),
                client_encoding="UTF8",
                fallback_application_name="nats-custody",
                autocommit=True,
            )
        except psycopg.Error as error:
            cause = str(error).split("\n")[0].rstrip(".")
            raise StoreUnavailable(
                f"Cannot connect to {dialect.describe()}: {cause}. Check it, and sink.dsn."
            ) from None
        self._writing, self._may_copy = writing, True
        deadline = str(int(self._seconds * 1000))
        try:
            encoding = self.select(_SETTINGS, deadline, deadline, "off" if writing else "on")[0][0]
            self._check_encoding(encoding, writing)
        except BaseException:
            self.close()
            raise

    def _check_encoding(self, encoding: str, writing: bool) -> None:
        database = self._dialect.describe()
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise CustodyError(f"{database} has the encoding {encoding}, which loses text. Use UTF8.")
        if encoding == "SQL_ASCII" and writing and not self._has_commits():
            raise CustodyError(
                f"{database} has the encoding SQL_ASCII, in which one body with an escape such as \\u00e9 fails "
                "every JSON query. A new store needs UTF8: CREATE DATABASE ... ENCODING 'UTF8' TEMPLATE template0."
            )

    def _has_commits(self) -> bool:
        commits = self._dialect.schema.commits
        return bool(self.shape(commits) and self.select(f"SELECT 1 FROM {commits.name} LIMIT 1"))

    @contextmanager
    def _call(self) -> Iterator[None]:
        """The server's own timeout cannot reach us over a stalled link, so a timer cuts the socket as well."""
        started = time.monotonic()
        try:
            with socket.socket(fileno=os.dup(self._db.fileno())) as link:
                timer = threading.Timer(self._seconds + 1, _cut, [link])
                timer.daemon = True
                timer.start()
                try:
                    yield
                finally:
                    timer.cancel()
        except psycopg.Error as error:
            raise self._dialect.overdue(started) or self._classified(error) from None

    def _classified(self, error: psycopg.Error) -> StoreUnavailable:
        code, database = error.sqlstate or "", self._dialect.describe()
        # The text of these can quote a row, so only its code and constraint are shown.
        name = " ".join(filter(None, [f"SQLSTATE {code}", type(error).__name__, error.diag.constraint_name]))
        if code == "23514" and not error.diag.constraint_name and error.diag.source_function == "ExecFindPartition":
            return NoPartition(f"{database} has no partition for a message's time. Compare it with `nats-sink ddl`.")
        if code == "23505" or code.startswith(_ROWS_OWN) or error.diag.source_function == _CHECKS_ROW_POLICIES:
            kind = Conflict if code == "23505" else RowRefused
            rules = "row-level security policies" if code == "42501" else "constraints"
            return kind(f"the database refused the row: {name}. Check the table's {rules} in {database}.")
        harmless = code[:2] in ("", "08", "0A", "25", "28", "3F", "40", "42", "53", "55", "57", "58")
        cause = (error.diag.message_primary or str(error)).split("\n")[0].rstrip(".") if harmless else name
        advice = "Check the database, and this user's grants"
        if code == "3F000":
            advice = "Names in sink.table mean lower case. For a schema with capitals, put it in the user's search_path"
        return StoreUnavailable(f"{database} failed: {cause}. {advice}.")

    def select(self, sql: str, *binds: object) -> list[Any]:
        with self._call():
            rows = self._db.execute(sql.replace("?", "%s"), binds, binary=True).fetchall()
        self._dialect.note_run(sql, binds)
        return rows

    def insert(self, *loads: tuple[Table, Rows]) -> None:
        with self._call():
            try:
                self._load(loads)
            except psycopg.errors.FeatureNotSupported:  # COPY refuses a table with row-level security.
                self._may_copy = False
                self._load(loads)

    def _load(self, loads: Sequence[tuple[Table, Rows]]) -> None:
        with self._db.transaction(), self._db.cursor() as cursor:
            for table, rows in loads:
                if rows:
                    (_copy_rows if self._may_copy else _insert_rows)(cursor, table, rows)
                    if cursor.rowcount != len(rows):
                        raise StoreUnavailable(f"The table {table.name} dropped rows silently. Check its triggers.")

    def modify(self, *steps: tuple[str, Sequence[Column], Sequence[Row]]) -> None:
        with self._call(), self._db.transaction(), self._db.cursor() as cursor:
            for sql, _, rows in (step for step in steps if step[2]):
                cursor.executemany(sql.replace("?", "%s"), map(_as_text, rows))
                self._dialect.note_run(sql, rows[0])

    def create(self, statements: Sequence[str]) -> None:
        with self._call(), self._db.transaction():
            self._db.execute("SELECT pg_advisory_xact_lock(hashtextextended('nats-custody ddl', 0))")
            for statement in statements:
                self._db.execute(statement.encode())

    @contextmanager
    def uncommitted(self, statement: str) -> Iterator[None]:
        try:
            with self._call():
                self._db.execute("BEGIN")
                self._db.execute(statement.encode())
            yield
        finally:
            if not self._db.closed:
                with self._call():
                    self._db.execute("ROLLBACK")

    def rehearse_create(self, statements: Sequence[str]) -> None:
        with self._call(), self._db.transaction(force_rollback=True):
            self.create(statements)

    def shape(self, table: Table) -> Shape | None:
        if not (columns := self.select(_COLUMNS, table.name)):
            return None
        if not columns[0][2]:
            raise CustodyError(f"The table {table.name} is unlogged, so a crash would empty it. Make it LOGGED.")
        if self._writing and self.select(_SHUT_OUT, table.name)[0][0]:
            raise StoreUnavailable(
                f"The table {table.name} has row-level security, and this user lacks a policy for SELECT or INSERT. "
                f"Have its owner add one, such as: CREATE POLICY writer ON {table.name} TO <this user> USING (true);"
            )
        indexes = self.select(_INDEXES, table.name)
        keys = [
            frozenset(names)
            for unique, predicate, names in indexes
            if unique and names and (predicate or "").upper() in ("", f"({names[0]} IS NOT NULL)")
        ]
        return Shape({name: kind for name, kind, _ in columns}, keys, len(indexes))

    def try_lease(self, name: str) -> bool:
        # A row lock would need an open transaction, and that would hold up vacuum.
        sql = "SELECT pg_try_advisory_lock(hashtextextended(?, CAST(CAST(to_regclass(?) AS oid) AS bigint)))"
        return bool(self.select(sql, name, self._dialect.schema.logs.name)[0][0])

    def fence(self) -> None:
        """The maintenance lease does that already, since it ends only with this very session."""

    def locations(self) -> tuple[str, ...]:
        events = self._dialect.schema.events
        [(schema, database, may_ask)] = self.select(_PLACE, events.name)
        table = f"table {(self._dialect.schema.owner or schema or '').lower()}.{bare_name(events).lower()}"
        by_address = f"{self._dialect.describe()}, {table}"
        if not may_ask:
            return (by_address,)
        [(cluster, port)] = self.select("SELECT system_identifier, current_setting('port') FROM pg_control_system()")
        return by_address, f"PostgreSQL cluster {cluster}:{port}/{database}, {table}"

    def traces_of_erasure(self) -> list[str]:
        traces = []
        for table in self._dialect.schema:
            if table.erasable:
                traces += [self._clear_statistics(table), self._extended_statistics(table)]
        return [trace for trace in traces if trace]

    def _extended_statistics(self, table: Table) -> str | None:
        """Name a DBA's CREATE STATISTICS objects. ANALYZE cannot refresh them once their columns are not sampled."""
        rows = self.select(_EXTENDED_STATISTICS, table.name, [column.name for column in table.erasable])
        if not rows:
            return None
        return (
            f"Extended statistics on {table.name} may still hold erased values. "
            f"Have their owner run this: DROP STATISTICS {', '.join(name for (name,) in rows)};"
        )

    def _clear_statistics(self, table: Table) -> str | None:
        """Remove the table's sample values, or say how its owner can. Our own DDL lets none be gathered."""
        facts = _TableFacts(*self.select(_TABLE_FACTS, table.name)[0])
        erasable = [column.name for column in table.erasable]
        types = dict(self.select(_SAMPLED_COLUMNS, table.name, erasable, facts.schema, facts.name))
        statements, rebuilds_indexes = [], False
        if types:
            statements.append(_stop_sampling(table, types))
            if self._db.info.server_version >= _CLEARS_STATISTICS_SINCE:
                place = f"{quote(facts.schema)}, {quote(facts.name)}"
                names = f"unnest(ARRAY[{', '.join(map(quote, types))}])"
                statements.append(f"SELECT pg_clear_attribute_stats({place}, name, false) FROM {names} AS name")
            else:
                # Giving a column the type that it has drops its statistics, and rewrites no row.
                changes = ", ".join(f"ALTER {name} TYPE {kind}" for name, kind in types.items())
                statements += self._past_the_view(table, f"ALTER TABLE {table.name} {changes}")
                rebuilds_indexes = True
        if facts.has_expression_index:
            statements.append(f"ANALYZE {table.name}")
        if not statements:
            return None
        if facts.is_ours and not (rebuilds_indexes and facts.size > _MAX_BYTES_TO_REINDEX):
            with suppress(StoreUnavailable):  # A lock or a view can be in the way. The owner then sees which.
                self.create(statements)
                return None
        cost = ", which locks the table while it rebuilds its indexes" if rebuilds_indexes else ""
        return (
            f"PostgreSQL's statistics of {table.name} may still hold erased values. "
            f"Have its owner, {facts.owner}, run this{cost}: {'; '.join(statements)};"
        )

    def _past_the_view(self, table: Table, statement: str) -> list[str]:
        """No column that a view uses can be given a type. Emptying the view for a moment keeps its grants."""
        view = f"{table.name}_VIEW"
        for options, query, nulls in self.select(_VIEW, view):
            replace = f"CREATE OR REPLACE VIEW {view}{options} AS"
            one_line = re.sub(r"\n *", " ", query).strip(" ;")
            return [f"{replace} SELECT {nulls} WHERE false", statement, f"{replace} {one_line}"]
        return [statement]

    def close(self) -> None:
        self._db.close()


def _as_text(values: Iterable[object]) -> list[object]:
    return [value.decode() if isinstance(value, bytes) else value for value in values]


def _copy_rows(cursor: psycopg.Cursor[Any], table: Table, rows: Rows) -> None:
    names = ", ".join(column.name for column in table.columns)
    with cursor.copy(f"COPY {table.name} ({names}) FROM STDIN (FORMAT BINARY)") as copy:
        copy.set_types([_COPY_TYPES[column.kind] for column in table.columns])
        for row in rows:
            copy.write_row(row)


def _insert_rows(cursor: psycopg.Cursor[Any], table: Table, rows: Rows) -> None:
    names = ", ".join(column.name for column in table.columns)
    binds = ", ".join(["%s"] * len(table.columns))
    cursor.executemany(f"INSERT INTO {table.name} ({names}) VALUES ({binds})", map(_as_text, rows))


def _cut(link: socket.socket) -> None:
    with suppress(OSError):
        link.shutdown(socket.SHUT_RDWR)


class PostgresStore(SqlStore):
    Options = PostgresOptions
    make_dialect = PostgresDialect
