"""How Oracle stores the columns that hold records.

Left to its defaults a LOB takes its tablespace's NOLOGGING, and a standby or a recovery then lacks every value above
4 kB. Uncached, each such value costs a direct write.
"""

from collections.abc import Iterator
from contextlib import suppress

from nats_sinks.errors import CustodyError, StoreUnavailable
from nats_sinks_sql.dialect import Session
from nats_sinks_sql.schema import Schema, Table, bare_name

OWNER = "COALESCE(?, SYS_CONTEXT('USERENV', 'CURRENT_SCHEMA'))"

# A partitioned table has its settings in each partition, and in the defaults for new ones.
_SETTINGS = (
    f"SELECT COLUMN_NAME, LOGGING, CACHE, SECUREFILE FROM ALL_LOBS WHERE OWNER = {OWNER} AND TABLE_NAME = ? "
    "AND PARTITIONED = 'NO' UNION "
    f"SELECT COLUMN_NAME, LOGGING, CACHE, SECUREFILE FROM ALL_LOB_PARTITIONS WHERE TABLE_OWNER = {OWNER} "
    "AND TABLE_NAME = ? UNION "
    f"SELECT COLUMN_NAME, DEF_LOGGING, DEF_CACHE, DEF_SECUREFILE FROM ALL_PART_LOBS WHERE TABLE_OWNER = {OWNER} "
    "AND TABLE_NAME = ?"
)
_FORCE_LOGGING = "SELECT FORCE_LOGGING FROM V$DATABASE"


def _lob_columns(table: Table) -> list[str]:
    return [column.name for column in table.columns if column.kind in ("json", "line")]


def storage_clause(table: Table) -> str:
    if not (names := _lob_columns(table)):
        return ""
    return f"\nLOB ({', '.join(names)}) STORE AS SECUREFILE (ENABLE STORAGE IN ROW CACHE LOGGING)"


def lob_settings(session: Session, owner: str | None, table: Table) -> list[tuple[str, str, str, str]]:
    """Return each LOB column with its LOGGING, CACHE and SECUREFILE, once for each way in which it is stored."""
    rows = session.select(_SETTINGS, *(owner, bare_name(table)) * 3)
    return [row for row in rows if row[0] in _lob_columns(table)]


def check_lobs(session: Session, schema: Schema) -> Iterator[str]:
    """Raise CustodyError if a value could be lost, and yield advice where writing is only slow."""
    for table in filter(_lob_columns, schema):
        rows = lob_settings(session, schema.owner, table)
        unlogged = {name for name, logging, _, _ in rows if logging == "NO"}
        uncached = {name for name, _, cache, _ in rows if cache != "YES"}
        if unlogged and not _logging_is_forced(session):
            raise CustodyError(
                f"The table {table.name} has NOLOGGING LOBs, so a standby or a recovery would lose acknowledged "
                f"messages. Have its owner run this, and then take a backup: {_remedy(table, unlogged | uncached)}"
            )
        if uncached:
            yield (
                f"The table {table.name} has uncached LOBs, so each message above 4 kB costs a direct write. "
                f"Its owner can run this: {_remedy(table, uncached)}"
            )
        if any(securefile == "NO" for *_, securefile in rows):
            yield f"The table {table.name} has slow BasicFiles LOBs. `nats-sink copy` moves it to new tables."


def _logging_is_forced(session: Session) -> bool:
    with suppress(StoreUnavailable):  # Few users may read this view.
        return session.select(_FORCE_LOGGING) == [("YES",)]
    return False


def _remedy(table: Table, columns: set[str]) -> str:
    return " ".join(f"ALTER TABLE {table.name} MODIFY LOB ({name}) (CACHE LOGGING);" for name in sorted(columns))
