"""Oracle commits whatever is open at a clean logoff, so no session logs off before it has rolled back."""

import gc
import subprocess
import sys

import pytest

from nats_sinks.errors import StoreUnavailable
from nats_sinks_sql.ddl import FORMAT
from nats_sinks_sql.oracle import OracleDialect
from tests.support.oracle_relay import ROLLBACK, OracleRelay
from tests.support.site import numbered, wait_for


@pytest.fixture
def relay(oracle_site):
    oracle_site.database.require_private()
    oracle_site.drain()
    with OracleRelay(oracle_site.database.port) as relay:
        oracle_site.configure(sink={"timeout_seconds": 2, **oracle_site.database.login(relay.port)})
        yield relay


@pytest.fixture
def dialect(oracle_site, relay):
    return OracleDialect(oracle_site.config.sink)


def half_written(site):
    return site.sql("SELECT COUNT(*) FROM {T}_LOGS WHERE LOG_ID = 'half'") != [(0,)]


@pytest.mark.parametrize("rollback_times_out", [False, True])
def test_rows_of_a_timed_out_insert_are_not_committed(oracle_site, relay, rollback_times_out):
    daemon = oracle_site.start()
    relay.time_out(rb"INSERT INTO %b \(" % oracle_site.table.encode())
    if rollback_times_out:
        relay.time_out(ROLLBACK, arrives=False)
    relay.refusing = True
    oracle_site.publish(numbered(1))
    daemon.wait_for_log("did not answer within 2 s")
    wait_for(lambda: not relay.open_connections)
    assert relay.tripped.is_set()
    assert oracle_site.sql("SELECT COUNT(*) FROM {T}") == [(0,)]
    relay.refusing = False
    oracle_site.publish(numbered(2, 1))
    oracle_site.wait_until_acked(60)
    daemon.stop()
    oracle_site.assert_holds(numbered(3), "stored")


def test_a_later_call_cannot_commit_what_a_failed_one_left_open(oracle_site, relay, dialect):
    session, logs = dialect.connect(writing=True), dialect.schema.logs
    relay.time_out(rb"INSERT INTO")
    with pytest.raises(StoreUnavailable, match="did not answer"):
        session.insert((logs, [("half",)]), (logs, [("rest",)]))
    with pytest.raises(StoreUnavailable):
        session.insert((logs, [("later",)]))
    assert not half_written(oracle_site)


def test_a_connection_that_is_collected_does_not_log_off(relay, dialect):
    session = dialect.connect(writing=True)
    assert session.try_lease(FORMAT)
    del session
    gc.collect()
    wait_for(lambda: not relay.open_connections)
    assert (relay.connections, relay.logoffs) == (2, 1)  # That of the leases, which has rolled back.


def test_a_transaction_that_is_open_when_the_interpreter_exits_is_not_committed(oracle_site, relay):
    program = f"""
import oracledb
from nats_sinks.config.load import load_config
from nats_sinks_sql.ddl import FORMAT
from nats_sinks_sql.oracle import OracleDialect
db = OracleDialect(load_config({str(oracle_site.path)!r}).sink).login.connect()
try:
    db.cursor().execute("INSERT INTO {oracle_site.table}_LOGS (LOG_ID) VALUES ('half')")
except oracledb.Error as error:
    print(error)
"""
    relay.time_out(rb"INSERT INTO")
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "DPY-4024" in done.stdout
    wait_for(lambda: not relay.open_connections)
    assert not half_written(oracle_site)


def test_a_login_that_succeeds_after_its_deadline_is_closed(relay, dialect):
    relay.stall()
    with pytest.raises(StoreUnavailable) as kept:  # Its traceback keeps the attempt from being collected.
        dialect.connect(writing=True)
    relay.resume()
    wait_for(lambda: not relay.open_connections)
    assert "no answer" in str(kept.value)


def test_a_sound_session_logs_off_both_of_its_connections(relay, dialect):
    session = dialect.connect(writing=True)
    assert session.try_lease(FORMAT)
    session.close()
    assert relay.logoffs == 2
