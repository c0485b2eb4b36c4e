"""Partitions of the events table, by JetStream time. Routines of the table's owner make and drop them.

A partition is dropped only if its extent is what the caller saw. That is the sum, over the logs, of one more than the
highest index in it, so a row that came since then prevents it. Its bounds must also be those that the caller
assumed: a DBA can merge, detach or add partitions, or change their length.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from decimal import Decimal

from nats_sinks_sql.dialect import Session
from nats_sinks_sql.oracle_lobs import OWNER
from nats_sinks_sql.schema import DAY_NS, FENCE, INTEGER, TIME, Schema, bare_name

_CLOCK_SKEW_NS = 3600 * 10**9


def extent_query(events: str, logs: str, start: str, end: str) -> str:
    within = f"e.{TIME} >= {start} AND e.{TIME} < {end}"
    highest = f"SELECT MAX(e.LOG_INDEX) FROM {events} e WHERE e.LOG_ID = l.LOG_ID AND {within}"
    return f"SELECT COALESCE(SUM(x.HIGHEST + 1), 0) FROM (SELECT ({highest}) AS HIGHEST FROM {logs} l) x"


class Partitions(ABC):
    def __init__(self, schema: Schema) -> None:
        self.schema, self.name = schema, schema.events.name

    @abstractmethod
    def clause(self, width_ns: int) -> str:
        """Return what CREATE TABLE says after the columns."""

    @abstractmethod
    def routines(self, width_ns: int, tablespace: str | None) -> list[str]:
        """Return the DDL that follows the tables."""

    @abstractmethod
    def grants(self, grantee: str, *, may_drop: bool) -> list[str]: ...

    @abstractmethod
    def width_ns(self, session: Session) -> int | None:
        """Ask the database how long a partition is."""

    @abstractmethod
    def make(self, session: Session, times: Iterable[int]) -> None:
        """Make sure of the partitions for these times."""

    @abstractmethod
    def drop(self, session: Session, start_ns: int, extent: int) -> None: ...

    @abstractmethod
    def count(self, session: Session) -> int:
        """Ask the database how many partitions there are."""

    def rehearse_make(self, session: Session) -> None:  # noqa: B027
        """Raise if `make` would fail. Changes nothing."""

    def may_drop(self, end_ns: int) -> bool:
        return True

    def needs_fence(self, earliest_ns: int) -> bool:
        """Say whether a batch from that time on must keep `drop` out until it commits."""
        return False


class PostgresPartitions(Partitions):
    def clause(self, width_ns: int) -> str:
        return f"PARTITION BY RANGE ({TIME})"

    def routines(self, width_ns: int, tablespace: str | None) -> list[str]:
        name, events, logs = self.name, bare_name(self.schema.events), bare_name(self.schema.logs)
        part = f"'{events.lower()}_' || to_char(DATE '1970-01-01' + CAST(start_ns / {DAY_NS} AS integer), 'YYYYMMDD')"
        no_samples = ", ".join(f"ALTER {column.name} SET STATISTICS 0" for column in self.schema.events.erasable)
        as_owner = "RETURNS void LANGUAGE plpgsql SECURITY DEFINER"
        place = f" SET default_tablespace = {tablespace}" if tablespace else ""
        extent = extent_query(events, logs, "start_ns", f"start_ns + {width_ns}")
        is_ours = (
            f"EXISTS (SELECT FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid WHERE inhrelid = to_regclass(part)\n"
            f"      AND inhparent = to_regclass('{events}') AND pg_get_expr(c.relpartbound, c.oid)\n"
            "        = format('FOR VALUES FROM (%L) TO (%L)', start_ns, start_ns + width_ns))"
        )
        # Attaching, unlike PARTITION OF, lets readers and writers go on.
        add = f"""CREATE OR REPLACE FUNCTION {name}_ADD(at_ns bigint) {as_owner}{place} AS $$
DECLARE
  width_ns bigint;
  start_ns bigint;
  part text;
BEGIN
  -- If other partitions have some of that time, this makes one for the day alone, unless they have that too.
  FOREACH width_ns IN ARRAY ARRAY[{width_ns}, {DAY_NS}] LOOP
    start_ns := at_ns - at_ns % width_ns;
    part := {part};
    IF {is_ours} THEN
      RETURN;
    END IF;
    BEGIN
      LOCK TABLE ONLY {events} IN SHARE UPDATE EXCLUSIVE MODE;
      EXECUTE 'CREATE TABLE ' || part || ' (LIKE {events} INCLUDING CONSTRAINTS INCLUDING DEFAULTS INCLUDING GENERATED)'
        || ' WITH (toast_tuple_target = 8160)';
      EXECUTE 'ALTER TABLE ' || part || ' {no_samples}';
      EXECUTE 'ALTER TABLE {events} ATTACH PARTITION ' || part
        || ' FOR VALUES FROM (' || start_ns || ') TO (' || start_ns + width_ns || ')';
      RETURN;
    EXCEPTION WHEN duplicate_table OR invalid_object_definition OR check_violation THEN
      NULL;
    END;
  END LOOP;
END $$"""
        drop = f"""CREATE OR REPLACE FUNCTION {name}_DROP(start_ns bigint, extent bigint) {as_owner}
  SET lock_timeout = '5s' AS $$
DECLARE
  width_ns bigint := {width_ns};
  part text := {part};
BEGIN
  LOCK TABLE ONLY {events} IN ACCESS EXCLUSIVE MODE;
  IF {is_ours}
      AND extent = ({extent}) THEN
    EXECUTE 'DROP TABLE ' || part;
  END IF;
END $$"""
        # They run as the owner, so no caller's search path may decide what their names mean.
        own_path = f"""DO $$
DECLARE
  path text := (SELECT CAST(relnamespace AS regnamespace) FROM pg_class WHERE oid = CAST('{name}' AS regclass));
BEGIN
  EXECUTE 'ALTER FUNCTION {name}_ADD SET search_path = ' || path || ', pg_temp';
  EXECUTE 'ALTER FUNCTION {name}_DROP SET search_path = ' || path || ', pg_temp';
END $$"""
        width = f"CREATE OR REPLACE FUNCTION {name}_WIDTH() RETURNS bigint LANGUAGE sql AS 'SELECT {width_ns}'"
        return [add, drop, own_path, width, f"REVOKE ALL ON FUNCTION {name}_ADD, {name}_DROP FROM PUBLIC"]

    def grants(self, grantee: str, *, may_drop: bool) -> list[str]:
        functions = ["ADD", "WIDTH", "DROP"] if may_drop else ["ADD"]
        return [f"GRANT EXECUTE ON FUNCTION {self.name}_{each} TO {grantee}" for each in functions]

    def width_ns(self, session: Session) -> int | None:
        [(width,)] = session.select(f"SELECT {self.name}_WIDTH()")
        return int(width)

    def make(self, session: Session, times: Iterable[int]) -> None:
        for day in sorted({at_ns // DAY_NS for at_ns in times}):
            session.select(f"SELECT {self.name}_ADD(CAST(? AS bigint))", day * DAY_NS)

    def count(self, session: Session) -> int:
        return int(session.select("SELECT COUNT(*) FROM pg_inherits WHERE inhparent = to_regclass(?)", self.name)[0][0])

    def rehearse_make(self, session: Session) -> None:
        session.rehearse(f"SELECT {self.name}_ADD({time.time_ns()})")

    def drop(self, session: Session, start_ns: int, extent: int) -> None:
        session.select(f"SELECT {self.name}_DROP(CAST(? AS bigint), CAST(? AS bigint))", start_ns, extent)


class OraclePartitions(Partitions):
    """Oracle makes interval partitions itself, for any user who may insert."""

    def clause(self, width_ns: int) -> str:
        return f"PARTITION BY RANGE ({TIME}) INTERVAL ({width_ns}) (PARTITION BEFORE_1970 VALUES LESS THAN (0))"

    def routines(self, width_ns: int, tablespace: str | None) -> list[str]:
        name, logs = self.name, self.schema.logs.name
        events = bare_name(self.schema.events)
        # The events table is named only in dynamic SQL, so that DDL on it cannot invalidate the running procedure.
        # DDL commits, so it runs in a transaction of its own while this one keeps the fence.
        return [
            f"""CREATE OR REPLACE PROCEDURE {name}_DROP(start_ns IN NUMBER, seen IN NUMBER) AUTHID DEFINER AS
  fence_row VARCHAR2(32);
  width_ns NUMBER;
  present NUMBER;
  PROCEDURE drop_partition(part IN VARCHAR2) IS
    PRAGMA AUTONOMOUS_TRANSACTION;
  BEGIN
    EXECUTE IMMEDIATE 'ALTER TABLE {name} DROP PARTITION "' || part || '" UPDATE GLOBAL INDEXES';
  END;
BEGIN
  SELECT LOG_ID INTO fence_row FROM {logs} WHERE LOG_ID = '{FENCE}' FOR UPDATE;
  SELECT TO_NUMBER(t."INTERVAL") INTO width_ns FROM USER_PART_TABLES t WHERE t.TABLE_NAME = '{events}';
  EXECUTE IMMEDIATE '{extent_query(name, logs, ":1", ":2")}'
    INTO present USING start_ns, start_ns + width_ns;
  FOR p IN (
    SELECT t.PARTITION_NAME, t.HIGH_VALUE FROM USER_TAB_PARTITIONS t
    WHERE t.TABLE_NAME = '{events}' AND t."INTERVAL" = 'YES'
  ) LOOP
    IF TO_NUMBER(SUBSTR(p.HIGH_VALUE, 1, 100)) = start_ns + width_ns AND present = seen THEN
      drop_partition(p.PARTITION_NAME);
    END IF;
  END LOOP;
END;"""
        ]

    def grants(self, grantee: str, *, may_drop: bool) -> list[str]:
        return [f"GRANT EXECUTE ON {self.name}_DROP TO {grantee}"] if may_drop else []

    def width_ns(self, session: Session) -> int | None:
        sql = f'SELECT "INTERVAL" FROM ALL_PART_TABLES WHERE OWNER = {OWNER} AND TABLE_NAME = ?'
        rows = session.select(sql, self.schema.owner, bare_name(self.schema.events))
        return int(Decimal(rows[0][0])) if rows and rows[0][0] else None

    def make(self, session: Session, times: Iterable[int]) -> None:
        pass

    def drop(self, session: Session, start_ns: int, extent: int) -> None:
        session.modify((f"BEGIN {self.name}_DROP(?, ?); END;", (INTEGER, INTEGER), [(start_ns, extent)]))

    def count(self, session: Session) -> int:
        sql = f"SELECT COUNT(*) FROM ALL_TAB_PARTITIONS WHERE TABLE_OWNER = {OWNER} AND TABLE_NAME = ?"
        return int(session.select(sql, self.schema.owner, bare_name(self.schema.events))[0][0])

    def may_drop(self, end_ns: int) -> bool:
        """Only once its time is over, so that writers of today's messages need no fence."""
        return end_ns + _CLOCK_SKEW_NS <= time.time_ns()

    def needs_fence(self, earliest_ns: int) -> bool:
        return earliest_ns // DAY_NS < time.time_ns() // DAY_NS
