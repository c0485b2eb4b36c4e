"""What a trial asks of a database that the store itself never does."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from nats_sinks_sql.dialect import Dialect, Session
from nats_sinks_sql.oracle_lobs import OWNER, check_lobs, lob_settings
from nats_sinks_sql.schema import bare_name


class Inspector(ABC):
    who: ClassVar[str]
    """The query for the session's user and its schema."""
    view_query: ClassVar[str]
    """For a message id, its status, its JetStream time as text in UTC, and the metadata's `unit`."""
    sound_storage: ClassVar[str]
    """What is known if there are no `storage_faults`."""
    denied: ClassVar[str]
    """A pattern for the error of a missing grant."""

    def __init__(self, dialect: Dialect, session: Session) -> None:
        self.dialect, self.session = dialect, session
        self.name = dialect.schema.events.name
        self.tables = dialect.schema.tables(partitioned=bool(dialect.options.partition_days))
        self.large_tables = [table for table in self.tables if table is not dialect.schema.logs]

    @abstractmethod
    def version(self) -> str: ...

    @abstractmethod
    def storage_faults(self) -> list[str]:
        """Say where the tables are not stored as the DDL asks."""

    @abstractmethod
    def prepare_plans(self) -> None:
        """Gather statistics, while the tables are full."""

    @abstractmethod
    def plan_faults(self, sql: str, binds: Sequence[object]) -> list[str]:
        """Name the steps of a statement's plan that would take longer as the tables grow."""

    @abstractmethod
    def drops(self) -> list[str]:
        """Return the statements that remove all that the DDL makes."""

    @abstractmethod
    def leftovers(self) -> list[str]: ...


class PostgresInspector(Inspector):
    who = "SELECT CAST(current_user AS text), CAST(current_schema() AS text)"
    view_query = (
        "SELECT STATUS, to_char(JETSTREAM_AT AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS'), "
        "MISSION_METADATA ->> 'unit' FROM {view} WHERE MESSAGE_ID = ?"
    )
    sound_storage = "fsync is on"
    denied = "permission denied"

    def version(self) -> str:
        return str(self.session.select("SELECT 'PostgreSQL ' || current_setting('server_version')")[0][0])

    def storage_faults(self) -> list[str]:
        [(fsync,)] = self.session.select("SELECT current_setting('fsync')")
        return [] if fsync == "on" else ["fsync is off, so a power cut can lose acknowledged messages"]

    def prepare_plans(self) -> None:
        self.session.create([f"ANALYZE {table.name}" for table in self.tables])

    def plan_faults(self, sql: str, binds: Sequence[object]) -> list[str]:
        # Reading a small table whole is the best plan. The question is whether there is another.
        with self.session.uncommitted("SET LOCAL enable_seqscan = off"):
            [([plan],)] = self.session.select(f"EXPLAIN (FORMAT JSON) {sql}", *binds)
        return [
            f"{step['Node Type']} of all {step['Relation Name']}"
            for step in _steps(plan["Plan"])
            if step["Node Type"] == "Seq Scan" or ("Index Name" in step and _filters_whole_index(step))
            if step["Relation Name"].upper() != bare_name(self.dialect.schema.logs)
        ]

    def drops(self) -> list[str]:
        return [
            f"DROP VIEW IF EXISTS {self.name}_VIEW",
            *(f"DROP TABLE IF EXISTS {table.name}" for table in self.tables),
            *(f"DROP FUNCTION IF EXISTS {self.name}_{suffix}" for suffix in ("ADD", "DROP", "WIDTH")),
        ]

    def leftovers(self) -> list[str]:
        names = "SELECT relname AS name FROM pg_class UNION SELECT proname FROM pg_proc"
        sql = f"SELECT CAST(name AS text) FROM ({names}) x WHERE starts_with(upper(name), ?)"
        return [name for (name,) in self.session.select(sql, bare_name(self.dialect.schema.events))]


def _steps(step: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield step
    for child in step.get("Plans", ()):
        yield from _steps(child)


def _filters_whole_index(step: dict[str, Any]) -> bool:
    return "Filter" in step and "Index Cond" not in step


class OracleInspector(Inspector):
    who = "SELECT USER, SYS_CONTEXT('USERENV', 'CURRENT_SCHEMA') FROM DUAL"
    view_query = (
        "SELECT STATUS, TO_CHAR(JETSTREAM_AT, 'YYYY-MM-DD HH24:MI:SS'), "
        "JSON_VALUE(MISSION_METADATA, '$.unit') FROM {view} WHERE MESSAGE_ID = ?"
    )
    sound_storage = "The LOBs are SecureFiles, cached and logged"
    denied = "ORA-01031|ORA-41900"

    def version(self) -> str:
        sql = "SELECT VALUE FROM NLS_DATABASE_PARAMETERS WHERE PARAMETER = 'NLS_RDBMS_VERSION'"
        return " ".join(["Oracle", *(version for (version,) in self.session.select(sql))])

    def storage_faults(self) -> list[str]:
        if not lob_settings(self.session, self.dialect.schema.owner, self.dialect.schema.events):
            raise LookupError("ALL_LOBS does not list the tables' LOBs")
        return list(check_lobs(self.session, self.dialect.schema))

    def prepare_plans(self) -> None:
        owner = f"'{self.dialect.schema.owner}'" if self.dialect.schema.owner else "NULL"
        for table in self.large_tables:
            place = f"{owner}, '{bare_name(table)}'"
            # Reading a small table whole is the best plan, so the optimizer is told that it fills 800 GB.
            enlarge = f"DBMS_STATS.SET_TABLE_STATS({place}, numblks => 100000000)"
            self.session.rehearse(f"BEGIN DBMS_STATS.GATHER_TABLE_STATS({place}); {enlarge}; END;")

    def plan_faults(self, sql: str, binds: Sequence[object]) -> list[str]:
        # EXPLAIN PLAN does not look at binds, as a real run does. These values are the trial's own.
        literals = iter(map(_literal, binds))
        statement = re.sub(r"\?", lambda _: next(literals), sql)
        with self.session.uncommitted(f"EXPLAIN PLAN SET STATEMENT_ID = 'nats-custody' FOR {statement}"):
            steps = self.session.select(
                "SELECT OPERATION, OPTIONS, OBJECT_NAME FROM PLAN_TABLE WHERE STATEMENT_ID = 'nats-custody'"
            )
        if not steps:
            raise LookupError("EXPLAIN PLAN left no rows in PLAN_TABLE")
        must_not_sort = "ROWNUM" in sql and not self.dialect.options.partition_days
        return [
            f"{operation} {options} {name or ''}".strip()
            for operation, options, name in steps
            if self._reads_whole(operation, options, name)
            or (must_not_sort and operation == "SORT" and (options or "").startswith("ORDER BY"))
        ]

    def _reads_whole(self, operation: str, options: str | None, name: str | None) -> bool:
        """The optimizer still knows that the indexes are small, so only a whole table counts against it."""
        is_large = name in {bare_name(table) for table in self.large_tables}
        return is_large and operation == "TABLE ACCESS" and "FULL" in (options or "")

    def drops(self) -> list[str]:
        tables = (f"DROP TABLE {table.name} PURGE" for table in self.tables)
        return [f"DROP VIEW {self.name}_VIEW", f"DROP PROCEDURE {self.name}_DROP", *tables]

    def leftovers(self) -> list[str]:
        sql = f"SELECT DISTINCT OBJECT_NAME FROM ALL_OBJECTS WHERE OWNER = {OWNER} AND OBJECT_NAME LIKE ?"
        schema = self.dialect.schema
        return [name for (name,) in self.session.select(sql, schema.owner, f"{bare_name(schema.events)}%")]


def _literal(value: object) -> str:
    if isinstance(value, str):
        return "'{}'".format(value.replace("'", "''"))
    return "NULL" if value is None else str(value)


INSPECTORS: dict[str, type[Inspector]] = {"oracle": OracleInspector, "postgres": PostgresInspector}
