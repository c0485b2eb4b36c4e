"""Creating the tables, granting on them, and refusing tables of another shape."""

from nats_sinks.errors import ConfigError, CustodyError, StoreUnavailable
from nats_sinks_sql.dialect import Dialect, Session, Shape
from nats_sinks_sql.schema import DAY_NS, TIME, Column, Table

FORMAT = "nats_sinks.sql.v2"
"""The version of the layout. It is a row of the logs table."""
PARTITIONED_FORMAT = "nats_sinks.sql.v3"
KNOWN_FORMATS = ("nats_sinks.sql.v1", FORMAT, PARTITIONED_FORMAT)
"""The first two have the same tables. The second adds kinds of rows, which a writer of the first must not meet."""

_VIEW_TIMES = {
    "CREATED_AT": f"COALESCE(e.MESSAGE_CREATED_AT_EPOCH_NS, e.{TIME})",
    "JETSTREAM_AT": f"e.{TIME}",
    "RECEIVED_AT": "e.RECEIVED_AT_EPOCH_NS",
    "STORED_AT": "e.STORED_AT_EPOCH_NS",
}


def refuse_unknown_format(names: set[str], place: str) -> None:
    """`names` are the rows of the logs table."""
    for name in names:
        if name.startswith(FORMAT[:-1]) and name not in KNOWN_FORMATS:
            raise CustodyError(f"{place} has the layout {name}. Upgrade nats-custody to use it.")


def create_statements(dialect: Dialect, tablespace: str | None = None) -> list[str]:
    statements, days = [], dialect.options.partition_days
    for table in dialect.schema.tables(partitioned=bool(days)):
        parts = [_column_definition(dialect, column) for column in table.columns]
        parts += [
            f"CONSTRAINT {dialect.schema.index_name(index)} PRIMARY KEY ({', '.join(index.columns)})"
            + dialect.key_index(table, tablespace)
            for index in table.indexes
            if index.purpose == "primary"
        ]
        statements.append(dialect.create_table(table, "(\n  " + ",\n  ".join(parts) + "\n)", tablespace))
        statements += dialect.table_settings(table)
        others = (index for index in table.indexes if index.purpose != "primary")
        statements += [dialect.create_index(table, index, tablespace) for index in others]
    return statements + (dialect.partitions.routines(days * DAY_NS, tablespace) if days else [])


def view_statements(dialect: Dialect) -> list[str]:
    """A row for each message. A replay from quarantine stands for the record that it supersedes."""
    events = dialect.schema.events
    texts = [f"e.{column.name}" for column in events.columns if column.kind == "text"]
    columns = [texts[0], "e.LOG_INDEX", *texts[1:3], "e.STREAM_SEQUENCE", *texts[3:]]
    columns += [f"{dialect.as_timestamp(source)} AS {name}" for name, source in _VIEW_TIMES.items()]
    columns += [f"{dialect.as_json(f'e.{name}_JSON')} AS {name}" for name in ("MISSION_METADATA", "PAYLOAD")]
    same_delivery = " AND ".join(f"r.{name} = e.{name}" for name in ("STREAM_NAME", "STREAM_SEQUENCE", TIME))
    replay = f"SELECT 1 FROM {events.name} r WHERE {same_delivery} AND r.REPLAYED > e.REPLAYED"
    select = "SELECT\n  " + ",\n  ".join(columns) + f"\nFROM {events.name} e\nWHERE NOT EXISTS ({replay})"
    return [f"CREATE OR REPLACE VIEW {events.name}_VIEW AS {select}", *dialect.view_settings(f"{events.name}_VIEW")]


def _column_definition(dialect: Dialect, column: Column) -> str:
    definition = f"{column.name} {dialect.column_type(column)}"
    return f"{definition} NOT NULL" if column.required else definition


def grants(dialect: Dialect, role: str, grantee: str) -> list[str]:
    """`role` is writer, auditor or retention."""
    schema, partitioned = dialect.schema, bool(dialect.options.partition_days)
    names, events = [table.name for table in schema.tables(partitioned=partitioned)], schema.events.name
    if role == "auditor":
        return [f"GRANT {dialect.read_privilege} ON {name} TO {grantee}" for name in [*names, f"{events}_VIEW"]]
    privileges = dict.fromkeys(names, "SELECT, INSERT")
    if role == "retention":
        privileges[events] += ", DELETE" if partitioned else ", UPDATE"
        privileges[schema.keys.name] += ", DELETE"
        if partitioned:
            privileges[schema.erased.name] += ", UPDATE"
    on_tables = [f"GRANT {granted} ON {name} TO {grantee}" for name, granted in privileges.items()]
    return on_tables + (dialect.partitions.grants(grantee, may_drop=role == "retention") if partitioned else [])


def script(dialect: Dialect, writer: str, auditor: str, retention: str, tablespace: str | None = None) -> str:
    names = {"writer": writer, "auditor": auditor, "retention": retention, "tablespace": tablespace or "-"}
    for option, name in names.items():
        if name.upper() == "PUBLIC" or dialect.options.reserved_among([name.upper()]):
            raise ConfigError(f"--{option}: {name} has a meaning of its own in SQL. Give another name.")
    layout = PARTITIONED_FORMAT if dialect.options.partition_days else FORMAT
    sections = {
        f"Tables, in the layout {layout}.": create_statements(dialect, tablespace),
        "A view for people.": view_statements(dialect),
        "The daemon only adds rows.": grants(dialect, "writer", writer),
        "Auditors only read.": grants(dialect, "auditor", auditor),
        "Retention adds receipts, and replaces records with tombstones.": grants(dialect, "retention", retention),
    }
    return "\n".join(
        f"-- {title}\n" + "".join(f"{dialect.terminated(each)}\n" for each in sql) for title, sql in sections.items()
    )


def _column_difference(dialect: Dialect, table: Table, shape: Shape) -> str | None:
    if lacking := [column.name for column in table.columns if column.name not in shape.columns]:
        noun = "column" if len(lacking) == 1 else "columns"
        return f"lacks the {noun} {', '.join(lacking)}"
    for column in table.columns:
        if (found := shape.columns[column.name]) != (wanted := dialect.column_type(column)):
            return f"has {column.name} as {found}, not {wanted}"
    return None


def _key_difference(table: Table, shape: Shape) -> str | None:
    for index in table.indexes:
        if index.purpose in ("primary", "unique") and frozenset(index.columns) not in shape.unique_keys:
            return f"has no unique key on ({', '.join(index.columns)}), so it could take a message twice"
    return None


def check_tables(dialect: Dialect, session: Session, *, create: bool = False) -> None:
    """Raises StoreUnavailable for a missing table, which may come back, and CustodyError for a wrong one."""
    schema = dialect.schema
    # The table of tombstones is made first, so it is looked for last.
    is_used, is_partitioned = session.shape(schema.events), bool(session.shape(schema.erased))
    if is_used and is_partitioned and frozenset(schema.events.indexes[0].columns) in is_used.unique_keys:
        raise CustodyError(
            f"The table {schema.events.name} has no partitions, but the DDL for partitions was applied over it. "
            f"Have its owner drop {schema.erased.name}, which is empty, and apply `nats-sink ddl CONFIG` without "
            "sink.partition_days. For partitions, `nats-sink copy` the store to a new table."
        )
    if is_used and dialect.options.partition_days and not is_partitioned:
        raise CustodyError(
            f"The table {schema.events.name} has no partitions, and sink.partition_days asks for them. "
            "Remove that setting, or `nats-sink copy` the store to a new table."
        )
    tables = schema.tables(partitioned=is_partitioned or bool(dialect.options.partition_days))
    # Someone may be applying the DDL now. The last table is read first: once it is there, so is every key.
    shapes = [(table, session.shape(table)) for table in reversed(tables)][::-1]
    for table, shape in shapes:
        if shape:
            _refuse(table, _column_difference(dialect, table, shape))
    if create and not all(shape and shape.index_count >= len(table.indexes) for table, shape in shapes):
        session.create(create_statements(dialect))
        return check_tables(dialect, session)
    for table, shape in shapes:
        if shape is None:
            raise StoreUnavailable(
                f"The table {table.name} does not exist in {dialect.describe()}, or this user cannot see it. "
                "For a new store, set sink.auto_create or have a DBA apply `nats-sink ddl CONFIG`. "
                "If a used store is lost for good, run `nats-sink recover CONFIG --accept` as well."
            )
    for table, shape in shapes:
        _refuse(table, _key_difference(table, shape) if shape else None)
    return None


def _refuse(table: Table, difference: str | None) -> None:
    if difference:
        advice = "Name a new table in sink.table, or compare this one with `nats-sink ddl CONFIG`"
        raise CustodyError(f"The table {table.name} {difference}. {advice}.")
