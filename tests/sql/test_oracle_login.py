"""Logging in to Oracle when addresses hang, the password is refused, or the server demands more."""

import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from types import SimpleNamespace

import oracledb
import pytest

from nats_sinks.errors import StoreUnavailable
from nats_sinks_sql import oracle_login
from nats_sinks_sql.oracle import OracleDialect
from nats_sinks_sql.oracle_login import OracleOptions
from tests.support.oracle_relay import OracleRelay
from tests.support.site import wait_for


@pytest.fixture
def rig(oracle):
    oracle.require_private()
    oracle.start()
    return oracle


def dialect_for(rig, port=None, **changes):
    return OracleDialect(OracleOptions(type="oracle", **rig.login(port) | changes))


@contextmanager
def silent_port(*, drops_packets=False):
    """A listener that never answers. Once its backlog is full, the kernel drops what comes."""
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0 if drops_packets else 8) as listener,
        socket.socket() as filler,
    ):
        if drops_packets:
            filler.connect(listener.getsockname())
        yield listener.getsockname()[1]


def address(port):
    return f"(ADDRESS=(PROTOCOL=tcp)(HOST=127.0.0.1)(PORT={port}))"


def description(addresses):
    return f"(DESCRIPTION={addresses}(CONNECT_DATA=(SERVICE_NAME=FREEPDB1)))"


def test_a_first_login_that_stalls_does_not_block_the_next(rig):
    with silent_port() as port:
        program = f"""
from nats_sinks.errors import StoreUnavailable
from nats_sinks_sql.oracle import OracleDialect, OracleOptions
for login, seconds in ({rig.login(port)!r}, 0.2), ({rig.login()!r}, 20):
    try:
        dialect = OracleDialect(OracleOptions(type="oracle", timeout_seconds=seconds, **login))
        print(dialect.connect(writing=False).select("SELECT 7 FROM DUAL"))
    except StoreUnavailable as error:
        print(error)
"""
        said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    first, second = said.splitlines()
    assert "no answer" in first
    assert second == "[(7,)]"


@pytest.mark.parametrize("form", ["dropped packets", "address list", "description list", "alias", "easy connect"])
def test_a_silent_first_address_is_passed_over(rig, form, tmp_path, monkeypatch):
    monkeypatch.setattr(oracle_login, "_ADDRESS_SECONDS", 0.5)
    with silent_port(drops_packets=form == "dropped packets") as port:
        silent, sound = address(port), address(rig.port)
        (tmp_path / "tnsnames.ora").write_text(f"both = {description(silent + sound)}")
        dsn = {
            "dropped packets": description(silent + sound),
            "address list": description(f"(ADDRESS_LIST={silent})(ADDRESS_LIST={sound})"),
            "description list": f"(DESCRIPTION_LIST=(LOAD_BALANCE=off){description(silent)}{description(sound)})",
            "alias": "both",
            "easy connect": f"127.0.0.1:{port},127.0.0.1:{rig.port}/FREEPDB1",
        }[form]
        dialect = dialect_for(rig, dsn=dsn, timeout_seconds=10, config_dir=str(tmp_path))
        with closing(dialect.connect(writing=False)) as session:
            assert session.select("SELECT 7 FROM DUAL") == [(7,)]


def test_the_pause_after_a_refused_password_doubles_up_to_a_quarter_of_an_hour(rig, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(oracle_login, "time", SimpleNamespace(monotonic=lambda: clock.now))
    dialect, minutes, refusals = dialect_for(rig, password="wrong"), [], []
    connect = dialect.login._connect_to_any_address

    def ask_the_rig_once(password):  # It answers each further wrong password more slowly.
        minutes.append(clock.now // 60)
        if not refusals:
            with pytest.raises(oracledb.Error) as refusal:
                connect(password)
            refusals.append(refusal.value)
        raise refusals[0]

    monkeypatch.setattr(dialect.login, "_connect_to_any_address", ask_the_rig_once)
    for clock.now in range(0, 3000, 60):
        with pytest.raises(StoreUnavailable, match="ORA-01017"):
            dialect.connect(writing=False)
    assert minutes == [0, 1, 3, 7, 15, 30, 45]


def test_native_network_encryption_names_thick_mode_and_thick_mode_names_the_client(oracle_site, rig):
    with OracleRelay(rig.port) as relay:
        relay.requires_encryption = True
        oracle_site.configure(sink=rig.login(relay.port))
        said = oracle_site.cli("test-sink", code=1).stderr
        assert "Native Network Encryption" in said
        assert "sink.thick_mode = true" in said
        assert "password" not in said
        oracle_site.configure(sink={"thick_mode": True})
        said = oracle_site.cli("test-sink", code=1).stderr
    if "DPI-1047" not in said:
        pytest.skip("this machine has an Oracle client")
    assert "needs Oracle Instant Client" in said


def test_a_thick_connection_is_closed_only_once_it_has_rolled_back():
    calls = []

    def rollback():
        calls.append("rollback")
        if len(calls) == 1:
            raise oracledb.DatabaseError("DPI-1067: call timeout exceeded")

    db = SimpleNamespace(thin=False, call_timeout=0, is_healthy=lambda: True, rollback=rollback)
    db.close = lambda: calls.append("close")
    oracle_login.close(db)
    wait_for(lambda: "close" in calls)
    assert calls == ["rollback", "rollback", "close"]


def test_a_writer_turns_parallel_dml_off_and_sends_a_statement_once(oracle_site, rig):
    oracle_site.drain()
    with OracleRelay(rig.port) as relay, closing(dialect_for(rig, relay.port).connect(writing=True)) as session:
        lines = f"SELECT COMMIT_JSON FROM {oracle_site.table}_COMMITS WHERE FIRST_INDEX = ?"
        assert [len(session.select(lines, index)) for index in (-1, -1, 0)] == [0, 0, 1]
        sent = b"".join(relay.requests)
        relay.requests.clear()
        assert [len(session.select(lines, index)) for index in (0, 0)] == [1, 1]
        assert [session.select("SELECT ? FROM DUAL", n) for n in range(3)] == [[(0,)], [(1,)], [(2,)]]
        assert b"".join(relay.requests).count(b"SELECT") == 1
    assert b"ALTER SESSION DISABLE PARALLEL DML" in sent
