"""An optimizer's statistics hold sample values, and must not outlive an erasure."""

import re
from contextlib import closing

import pytest

from nats_sinks_sql import oracle
from nats_sinks_sql.oracle import OracleDialect
from nats_sinks_sql.postgres import PostgresDialect
from nats_sinks_sql.statements import IN_LIST, Statements
from tests.retention.helpers import doomed, expire
from tests.sql.test_schema import statements
from tests.support.databases import Postgres
from tests.support.postgres_server import PostgresServer
from tests.support.stores import SqlSite

OWNER = "sink"


@pytest.fixture(scope="module", params=[14, 18], ids=["system", "18"])
def database(request):
    """PostgreSQL 18 clears statistics in another way than earlier versions."""
    with PostgresServer(at_least=request.param) as server:
        database = Postgres(server)
        for role in "writer", "auditor", "retention":
            server.sql(f"CREATE ROLE {role} LOGIN PASSWORD '{database.password}'")
        yield database


@pytest.fixture
def site(database, server, tmp_path):
    with SqlSite(server, tmp_path, database) as site:
        site.add_stream()
        yield site


def act_as(site, role):
    site.configure(sink={"auto_create": False, **site.database.login(user=role)})


def make_tables(site, *, sampled=False):
    """`sampled` tables are those of releases whose DDL did not turn sampling off."""
    for statement in statements(site, "--writer=writer", "--auditor=auditor", "--retention=retention"):
        if not (sampled and "SET STATISTICS" in statement):
            site.sql(statement)


def store_analyze_and_erase(site, *, code):
    """`retention apply` exits 1 if it leaves traces."""
    act_as(site, "writer")
    site.drain(doomed(5))
    site.sql("ANALYZE {T}, {T}_KEYS")
    act_as(site, "retention")
    expire(site)
    said = site.cli("retention apply", "--yes", code=code).stdout
    assert "Erased 5 records" in said
    assert ("may still hold erased values" in said) == (code == 1)
    site.sql("VACUUM FULL {T}, {T}_KEYS")


def samples(site):
    """Read as the superuser, who sees all that an auditor can, and more."""
    query = "SELECT CAST(s AS text) FROM pg_stats s WHERE tablename ILIKE %s"
    return [row for (row,) in site.database.server.sql(query, [f"{site.table}%"]) if "doomed" in row]


def traces(site, role):
    act_as(site, role)
    with closing(PostgresDialect(site.config.sink).connect(writing=True)) as session:
        return session.traces_of_erasure()


def follow(site, advice):
    for sentence in advice:
        site.sql(sentence.split(": ", 1)[1])


def test_new_tables_are_never_sampled(site):
    make_tables(site)
    store_analyze_and_erase(site, code=0)
    assert samples(site) == []
    seen = site.sql("SELECT attname FROM pg_stats WHERE tablename = lower('{T}_KEYS')", user="auditor")
    assert sorted(seen) == [("field_name",), ("log_id",), ("log_index",), ("stored_at_epoch_ns",)]
    assert traces(site, "retention") == []


def test_the_owner_of_sampled_tables_clears_them_for_good(site):
    make_tables(site, sampled=True)
    store_analyze_and_erase(site, code=1)
    assert samples(site)
    assert traces(site, OWNER) == []
    assert samples(site) == []
    site.drain(doomed(5, 5))
    site.sql("ANALYZE {T}, {T}_KEYS")
    assert samples(site) == []
    texts = "information_schema.columns WHERE table_name = lower('{T}') AND data_type = 'text'"
    assert site.sql(f"SELECT DISTINCT collation_name FROM {texts}") == [("C",)]
    assert site.sql("SELECT COUNT(*) FROM {T}_VIEW WHERE STATUS = 'stored'", user="auditor") == [(5,)]
    site.cli("verify")


def test_the_retention_role_is_given_sql_that_clears_sampled_tables(site):
    make_tables(site, sampled=True)
    store_analyze_and_erase(site, code=1)
    advice = traces(site, "retention")
    assert len(advice) == 2 and all(f"its owner, {OWNER}," in sentence for sentence in advice)
    assert samples(site)
    follow(site, advice)
    assert samples(site) == []
    assert traces(site, "retention") == []


def test_statistics_that_a_dba_added_are_cleared_or_named(site):
    make_tables(site)
    site.sql("CREATE INDEX {T}_TEXT ON {T} ((PAYLOAD_JSON ->> 'text'))")
    site.sql("CREATE STATISTICS {T}_PAIR ON SUBJECT, TRACK_ID FROM {T}")
    store_analyze_and_erase(site, code=1)
    assert samples(site)
    assert traces(site, "retention")[0].endswith(f": ANALYZE {site.table};")
    [advice] = traces(site, OWNER)
    assert samples(site) == []
    follow(site, [advice])
    assert traces(site, OWNER) == []


def test_lookups_use_their_indexes_without_statistics(site):
    make_tables(site)
    site.sql(
        "INSERT INTO {T} (LOG_ID, LOG_INDEX, STATUS, STREAM_NAME, STREAM_SEQUENCE, JETSTREAM_TIMESTAMP_EPOCH_NS, "
        "REPLAYED, STORED_AT_EPOCH_NS, TRACK_ID, RECORD_JSON) "
        "SELECT 'log', n, 'stored', 'S', n, n, 0, n, 'T-' || n, '{}' FROM generate_series(1, 50000) n"
    )
    site.sql("INSERT INTO {T}_KEYS SELECT LOG_ID, LOG_INDEX, LOG_INDEX, 'track_id', TRACK_ID, TRACK_ID FROM {T}")
    site.sql("INSERT INTO {T}_LOGS (LOG_ID) VALUES ('log')")
    site.sql(
        "INSERT INTO {T}_COMMITS (LOG_ID, FIRST_INDEX, TREE_SIZE, BATCH_BYTES, STORED_AT_EPOCH_NS, COMMIT_JSON) "
        "SELECT LOG_ID, LOG_INDEX, LOG_INDEX + 1, 0, LOG_INDEX, '{}' FROM {T}"
    )
    site.sql("ANALYZE {T}, {T}_KEYS")
    dialect, first_page = PostgresDialect(site.config.sink), [-1, -1, "0", "0", -1]
    sql = Statements(dialect)
    with closing(dialect.connect(writing=False)) as session:
        for query, binds in (
            (sql.lookup("TRACK_ID", ())[0], ["T-7", *first_page]),
            (sql.lookup("FIELD_VALUE", ())[0], ["T-7", "track_id", *first_page]),
            (sql.claims, [f"T-{n}" for n in range(IN_LIST)]),
            (sql.deliveries, ["S", *range(IN_LIST)]),
        ):
            plan = str(session.select(f"EXPLAIN {query}", *binds))
            scanned = set(re.findall(r"Seq Scan on (\w+)", plan))
            assert "Index" in plan and scanned <= {f"{site.table}_logs".lower()}  # That has one row for each worker.
            assert "Presorted Key" in plan or "FETCH FIRST" not in query  # A page must not read every match.


def test_oracle_retention_fails_while_an_erasable_column_has_statistics(oracle_site):
    site = oracle_site
    site.database.require_private()
    site.drain(doomed(2))
    expire(site)
    gather = "INSERT INTO ALL_TAB_COL_STATISTICS VALUES (SYS_CONTEXT('USERENV', 'CURRENT_SCHEMA'), '{T}', :name, 'low')"
    site.sql(gather, {"name": "LOG_INDEX"})
    assert "Erased 2 records" in site.cli("retention apply", "--yes").stdout
    site.sql(gather, {"name": "SUBJECT"})
    said = site.cli("retention apply", "--yes", code=1).stdout
    assert said.count("DELETE_TABLE_STATS") == 1 and f"DELETE_TABLE_STATS(USER, '{site.table}')" in said
    site.sql("DELETE FROM ALL_TAB_COL_STATISTICS WHERE TABLE_NAME = '{T}'")
    site.cli("retention apply", "--yes")


def test_oracle_names_statistics_that_it_cannot_rule_out(oracle_site, monkeypatch):
    oracle_site.database.require_private()
    oracle_site.drain()
    monkeypatch.setattr(oracle, "_SAMPLED_COLUMNS", oracle._SAMPLED_COLUMNS.replace("ALL_TAB_COL", "ABSENT"))
    with closing(OracleDialect(oracle_site.config.sink).connect(writing=True)) as session:
        advice = session.traces_of_erasure()
    assert len(advice) == 2 and f"DELETE_TABLE_STATS(USER, '{oracle_site.table}')" in advice[0]
