"""Databases and tables that a DBA has set up in their own way."""

from contextlib import closing

import pytest
from pydantic import ValidationError

from nats_sinks.errors import CustodyError
from nats_sinks.store.plugins import open_store
from nats_sinks_sql.oracle import OracleDialect
from nats_sinks_sql.oracle_login import OracleOptions
from nats_sinks_sql.postgres import PostgresOptions
from nats_sinks_sql.reserved import POSTGRES_WORDS
from tests.evidence.helpers import run, write
from tests.support.site import message, numbered


@pytest.mark.parametrize("view", ["all_lobs", "all_lob_partitions", "all_part_lobs"])
def test_unlogged_lobs_are_refused_and_slow_ones_named_once(oracle_site, caplog, view):
    def connect_with(*settings):
        row = [owner, oracle_site.table, "RECORD_JSON", *settings, *(["NO"] if view == "all_lobs" else [])]
        server.sql(f"DELETE FROM oracle.{view}")
        server.sql(f"INSERT INTO oracle.{view} VALUES ({', '.join(['%s'] * len(row))})", row)
        with closing(dialect.connect(writing=True)):
            return [record.getMessage() for record in caplog.records]

    oracle_site.database.require_private()
    server, dialect = oracle_site.database.server, OracleDialect(oracle_site.config.sink)
    [(owner,)] = oracle_site.sql("SELECT SYS_CONTEXT('USERENV', 'CURRENT_SCHEMA') FROM DUAL")
    remedy = f"ALTER TABLE {oracle_site.table} MODIFY LOB (RECORD_JSON) (CACHE LOGGING);"
    assert connect_with("YES", "YES", "YES") == []
    [advice] = connect_with("YES", "NO", "YES")
    assert remedy in advice
    assert connect_with("YES", "NO", "YES") == [advice]
    with pytest.raises(CustodyError, match="NOLOGGING") as refusal:
        connect_with("NO", "NO", "YES")
    assert remedy in str(refusal.value)
    dialect.connect(writing=False).close()


def test_rows_are_stored_under_row_level_security_and_one_that_a_policy_refuses_is_quarantined(postgres_site):
    site = postgres_site
    site.drain()
    for table in "{T}", "{T}_KEYS", "{T}_COMMITS", "{T}_LOGS":
        site.sql(f"ALTER TABLE {table} ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY")
        assert "lacks a policy" in run(site, "test-sink", code=1).output
        site.sql(f"CREATE POLICY everything ON {table} USING (true)")
    site.sql("CREATE POLICY low ON {T} AS RESTRICTIVE FOR INSERT WITH CHECK (PRIORITY IS DISTINCT FROM 'high')")
    messages = [
        message('{"a":  "\\u00e9 é %s"}'.encode(), id="m", metadata={"track_id": ["1", "2"]}),
        message(b"\xff"),
        message(b"{}", {"Nats-Sinks-Priority": "high"}),
        *numbered(70),
    ]
    assert "72 stored, 1 quarantined" in site.drain(messages).stderr
    site.assert_holds(messages)


def test_a_new_store_needs_utf8_and_a_used_one_in_sql_ascii_goes_on(postgres_site):
    site, server, name = postgres_site, postgres_site.database.server, postgres_site.table.lower()
    server.sql(f"CREATE DATABASE {name} OWNER {site.database.user} ENCODING 'SQL_ASCII' TEMPLATE template0")
    site.configure(sink={"dsn": site.settings["sink"]["dsn"].removesuffix("postgres") + name})
    for command in ["test-sink"], ["run", "--drain"]:
        assert "A new store needs UTF8" in site.cli(*command, code=1).stderr
    relabel = "UPDATE pg_database SET encoding = pg_char_to_encoding(%s) WHERE datname = %s"
    server.sql(relabel, ["UTF8", name])
    site.drain(numbered(1))
    server.sql(relabel, ["SQL_ASCII", name])
    site.drain(numbered(1, 1))
    site.assert_holds(numbered(2), "stored")


def test_names_that_need_quotes_are_refused_or_reached_through_the_search_path(postgres_site):
    site, server = postgres_site, postgres_site.database.server
    reserved = server.sql("SELECT upper(word) FROM pg_get_keywords() WHERE catcode IN ('R', 'T')")
    assert {word for (word,) in reserved} <= POSTGRES_WORDS
    for table in "order", "user.events", '"Audit".events':
        with pytest.raises(ValidationError, match=r"reserved word|without quotes"):
            PostgresOptions(type="postgres", dsn="dbname=x", table=table)
    for table in "order", "audit.events", "custody.session":
        with pytest.raises(ValidationError, match="reserved word"):
            OracleOptions(type="oracle", dsn="x", user="x", table=table)
    server.sql(f'CREATE SCHEMA "{site.table}" AUTHORIZATION {site.database.user}')
    site.configure(sink={"table": f"{site.table}.order"})
    assert "search_path" in site.cli("test-sink", code=1).stderr
    dsn = f"{site.settings['sink']['dsn']}?options=-csearch_path%3D%22{site.table}%22"
    site.configure(sink={"dsn": dsn, "table": "events"})
    site.drain(numbered(2))
    assert site.sql('SELECT COUNT(*) FROM "{T}".events') == [(2,)]


def test_oracle_lookups_spell_their_order_as_the_index_that_they_find_does(oracle_site):
    def look_up():
        with open_store(oracle_site.config) as store:
            store.dialect.statements_run = {}
            assert sum(stop - start for _, start, stop in store.storage.candidates("track_id", ["T"], None)) == 130
            [sql] = (each for each in store.dialect.statements_run if "e.TRACK_ID = ?" in each)
        return sql.partition("ORDER BY ")[2].rpartition(") x")[0].replace("e.", "")

    write(oracle_site.config, numbered(130, metadata={"track_id": "T"}), batch=130)
    assert f"(TRACK_ID, {look_up()})" in run(oracle_site, "ddl").stdout
    assert look_up().count("CASE WHEN TRACK_ID IS NOT NULL") == 3
    oracle_site.sql("DROP INDEX {T}_L7")
    oracle_site.sql("CREATE INDEX {T}_L7 ON {T} (TRACK_ID, STORED_AT_EPOCH_NS, LOG_ID, LOG_INDEX)")
    assert look_up() == "STORED_AT_EPOCH_NS, LOG_ID, LOG_INDEX"
