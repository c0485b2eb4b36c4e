"""sqlfluff's Oracle grammar parses every statement. The rig accepts more than Oracle does, and lacks some of it."""

import ast
import re
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from sqlfluff.core import FluffConfig, Linter

import nats_sinks_sql
from nats_sinks.store.storage import Wanted
from nats_sinks_sql import ddl
from nats_sinks_sql.oracle import OracleDialect, OracleOptions, OracleSession
from nats_sinks_sql.schema import LOOKUP_FIELDS
from nats_sinks_sql.statements import Statements
from nats_sinks_sql.trial.inspectors import OracleInspector

SOURCE = Path(nats_sinks_sql.__file__).parent
LINTER = Linter(FluffConfig(overrides={"dialect": "oracle", "templater": "raw"}))
STARTS_SQL = re.compile("(SELECT|INSERT|UPDATE|DELETE|ALTER|CREATE|DROP|GRANT|COMMIT|EXPLAIN|BEGIN) ")
# What Oracle's SQL Language Reference has and sqlfluff lacks, each with what is parsed in its place.
NOT_IN_SQLFLUFF = {
    r"(?<![\w:]):(\d+)(?![\w:])": r":b\1",  # Binds by number.
    "^COMMIT WRITE WAIT IMMEDIATE$": "COMMIT",
    "^EXPLAIN PLAN SET STATEMENT_ID = '[^']*' FOR ": "",
    "COLUMN_NAME, LOGGING,": "COLUMN_NAME,",
    r"\nLOB \([\w, ]+\) STORE AS SECUREFILE \(ENABLE STORAGE IN ROW CACHE LOGGING\)": "",
    r" PARTITION BY RANGE \(\w+\) INTERVAL \(\d+\) \(PARTITION \w+ VALUES LESS THAN \(0\)\)$": "",
    " LOCAL TABLESPACE": " TABLESPACE",
    r"^(CREATE INDEX [^(]+\([\w, ]+), (\(CASE .* END\))\)(.*)": r"\1)\3; SELECT \2 FROM DUAL",
}


class Recorder:
    """Stands for a connection and its cursor. Every query finds one row."""

    description, call_timeout = None, 0

    def __init__(self):
        self.statements = []

    @contextmanager
    def cursor(self):
        yield self

    def execute(self, sql, binds=()):
        self.statements.append(sql)

    executemany = execute

    def fetchall(self):
        query = self.statements[-1]
        if "NLS_CHARACTERSET" in query:
            return [("AL32UTF8",)]
        if "ALL_LOBS" in query:
            return [("RECORD_JSON", "NO", "NO", "YES")]
        return {"V$DATABASE": [("YES",)], "SESSION_PRIVS": [("CREATE SESSION",)]}.get(query.split()[-1], [])

    def rollback(self, *arguments):
        pass

    setinputsizes = close = rollback


def session_statements(dialect):
    db = Recorder()
    dialect.login = SimpleNamespace(connect=lambda: db)
    session, schema = OracleSession(dialect, writing=True), dialect.schema
    inspector, partitions = OracleInspector(dialect, session), dialect.partitions
    session._commit_waits = False
    for call in (
        lambda: session.insert(*((table, [(None,) * len(table.columns)]) for table in inspector.tables)),
        lambda: session.rehearse_create([]),
        lambda: session.shape(schema.events),
        lambda: session.try_lease("log"),
        lambda: partitions.drop(session, 0, 0),
        lambda: partitions.width_ns(session),
        lambda: partitions.count(session),
        lambda: inspector.plan_faults("SELECT 1 FROM DUAL WHERE 1 = ?", [1]),
        session.sparse_indexes,
        session.fence,
        session.locations,
        session.traces_of_erasure,
        inspector.version,
        inspector.prepare_plans,
        inspector.leftovers,
    ):
        with suppress(ValueError, LookupError):  # It found no row.
            call()
    session.close()
    return [*db.statements, *inspector.drops(), inspector.who, inspector.view_query.format(view="V")]


def all_statements(partition_days, tablespace):
    options = OracleOptions(type="oracle", dsn="db", user="u", table="CUSTODY.EVENTS", partition_days=partition_days)
    dialect = OracleDialect(options)
    sql, schema = Statements(dialect), dialect.schema
    statements = [*ddl.create_statements(dialect, tablespace), *ddl.view_statements(dialect)]
    statements += [each for role in ("writer", "auditor", "retention") for each in ddl.grants(dialect, role, role)]
    statements += [text for _, text in sql.fixed(partitioned=bool(partition_days))]
    every_index = {schema.index_name(index) for table in schema for index in table.indexes}
    windows = [Wanted(clock, 1, 2, ("text",)) for clock in ("created", "jetstream", "stored")]
    for column in LOOKUP_FIELDS[0].upper(), "FIELD_VALUE":
        statements += [
            sql.lookup(column, sparse, wanted)[0] for sparse in ((), every_index) for wanted in (None, windows[0])
        ]
    statements += [sql.lookup("NOTICE_KIND", every_index)[0], *(sql.unwanted_blocks(each)[0] for each in windows)]
    statements += session_statements(dialect)
    dynamic = [each for text in statements for each in re.findall("EXECUTE IMMEDIATE '(SELECT[^']*)'", text)]
    return [dialect.with_binds(re.sub(r"(, \?){30,}", "", each)) for each in [*statements, *dynamic]]


@pytest.fixture(scope="module")
def statements():
    return sorted({*all_statements(None, None), *all_statements(7, "SPACE")})


def faults_of(statement):
    for pattern, stand_in in NOT_IN_SQLFLUFF.items():
        statement = re.sub(pattern, stand_in, statement)
    return [each.desc()[:200] for each in LINTER.parse_string(f"{statement.removesuffix(';')};\n").violations]


def test_every_statement_parses(statements):
    # Those that differ only in a name or a number are parsed once.
    kinds = {re.sub(r"EVENTS\w*|\d+|\w+_ID\b", "", each): each for each in statements}
    assert len(kinds) > 80
    assert {each: faults for each in kinds.values() if (faults := faults_of(each))} == {}
    for pattern in NOT_IN_SQLFLUFF:
        assert any(re.search(pattern, each) for each in statements), pattern
    assert faults_of("SELECT LOG_ID FROM EVENTS WHERE ORDER BY 1")


def test_no_statement_in_oracles_own_modules_is_left_out(statements):
    text = re.sub(r":\d+", "?", "\n".join(statements))
    for path in [*SOURCE.glob("oracle*.py"), SOURCE / "statements.py", SOURCE / "ddl.py"]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and STARTS_SQL.match(node.value):
                assert re.sub(r":\d+", "?", node.value) in text or node.value in IN_ADVICE, path


IN_ADVICE = {"ALTER TABLE ", "CREATE SESSION", "CREATE ANY TABLE", "CREATE ANY INDEX"}
