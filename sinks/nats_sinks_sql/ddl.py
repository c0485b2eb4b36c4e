"""Creating the tables, granting on them, and refusing tables of another shape."""

from nats_sinks.errors import CustodyError, StoreUnavailable
from nats_sinks_sql.dialect import Dialect, Session, Shape
from nats_sinks_sql.schema import Column, Table

FORMAT = "nats_sinks.sql.v2"
"""The version of the layout. It is a row of the logs table."""
KNOWN_FORMATS = ("nats_sinks.sql.v1", FORMAT)
"""These have the same tables. The second adds kinds of rows, which a writer of the first must not meet."""


def refuse_unknown_format(names: set[str], place: str) -> None:
    """`names` are the rows of the logs table."""
    for name in names:
        if name.startswith(FORMAT[:-1]) and name not in KNOWN_FORMATS:
            raise CustodyError(f"{place} has the layout {name}. Upgrade nats-custody to use it.")


def create_statements(dialect: Dialect) -> list[str]:
    statements = []
    for table in dialect.schema:
        parts = [_column_definition(dialect, column) for column in table.columns]
        parts += [
            f"CONSTRAINT {dialect.schema.index_name(index)} PRIMARY KEY ({', '.join(index.columns)})"
            for index in table.indexes
            if index.purpose == "primary"
        ]
        statements.append(dialect.create_table(table, "(\n  " + ",\n  ".join(parts) + "\n)"))
        statements += dialect.table_settings(table)
        statements += [dialect.create_index(table, index) for index in table.indexes if index.purpose != "primary"]
    return statements


def _column_definition(dialect: Dialect, column: Column) -> str:
    definition = f"{column.name} {dialect.column_type(column)}"
    return f"{definition} NOT NULL" if column.required else definition


def script(dialect: Dialect, writer: str, auditor: str, retention: str) -> str:
    schema = dialect.schema
    sections = {
        f"Tables, in the layout {FORMAT}.": create_statements(dialect),
        "The daemon only adds rows.": [f"GRANT SELECT, INSERT ON {table.name} TO {writer}" for table in schema],
        "Auditors only read.": [f"GRANT {dialect.read_privilege} ON {table.name} TO {auditor}" for table in schema],
        "Retention adds receipts, and replaces records with tombstones.": [
            f"GRANT SELECT, INSERT, UPDATE ON {schema.events.name} TO {retention}",
            f"GRANT SELECT, INSERT, DELETE ON {schema.keys.name} TO {retention}",
            *(f"GRANT SELECT, INSERT ON {table.name} TO {retention}" for table in (schema.commits, schema.logs)),
        ],
    }
    return "\n".join(f"-- {title}\n" + "".join(f"{each};\n" for each in sql) for title, sql in sections.items())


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
    # Someone may be applying the DDL now. The last table is read first: once it is there, so is every key.
    shapes = [(table, session.shape(table)) for table in reversed(dialect.schema)][::-1]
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
