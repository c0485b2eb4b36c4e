"""A lease on Oracle holds no transaction for long, and its loss is noticed."""

import time
from contextlib import closing

import pytest

from nats_sinks.errors import StoreUnavailable
from nats_sinks.store.plugins import open_store
from nats_sinks_sql.oracle import OracleDialect, OracleSession
from nats_sinks_sql.schema import MAINTENANCE
from tests.support.site import wait_for

LOCKERS = """SELECT pid, virtualtransaction FROM pg_locks l JOIN pg_class c ON c.oid = l.relation
WHERE c.relname ILIKE %s AND l.mode = 'RowShareLock'"""


@pytest.fixture
def lockers(oracle_site, monkeypatch):
    """A function that gives the process and the transaction of each session with a lease."""
    oracle_site.database.require_private()
    monkeypatch.setattr(OracleSession, "lease_renewal_seconds", 0.4)
    return lambda: oracle_site.database.server.sql(LOCKERS, [f"{oracle_site.table}_LOGS"])


def test_a_lease_outlasts_its_transactions_while_another_session_polls_for_it(oracle_site, lockers):
    with open_store(oracle_site.config) as store:
        store.start()
    dialect = OracleDialect(oracle_site.config.sink)
    with closing(dialect.connect(writing=True)) as holder, closing(dialect.connect(writing=True)) as rival:
        assert holder.try_lease(MAINTENANCE)
        [(process, first)] = wait_for(lockers)
        transactions, end = {first}, time.monotonic() + 2
        while time.monotonic() < end or len(transactions) < 3:
            assert not rival.try_lease(MAINTENANCE)
            transactions |= {each for pid, each in lockers() if pid == process}
        assert holder.select("SELECT 7 FROM DUAL") == [(7,)]
        holder.close()
        assert rival.try_lease(MAINTENANCE)


def test_a_worker_whose_lease_has_ended_notices_and_takes_another(oracle_site, lockers):
    def fails():
        try:
            store.tick()
        except StoreUnavailable as error:
            return str(error)

    with open_store(oracle_site.config) as store:
        store.start()
        [(process, _)] = wait_for(lockers)
        oracle_site.database.server.sql("SELECT pg_terminate_backend(%s)", [process])
        assert "was lost" in wait_for(fails)
        store.tick()
        [(successor, _)] = wait_for(lockers)
    assert successor != process
    assert len(oracle_site.json("verify")["logs"]) == 1
