from nats_sinks.store.plugins import open_store
from tests.audit.offline import snapshot
from tests.evidence.helpers import TABLES, invoke, run
from tests.support.stores import SqlSite


def copy(source, target, *options, code=0):
    return invoke("copy", source.path, target.path, *options, code=code).output


def logs_of(site):
    """Every line and commit line, by log and batch."""
    with open_store(site.config) as store:
        storage = store.storage
        return {log: [(each.lines, each.commit) for each in storage.batches(log)] for log in storage.logs()}


def assert_same(source, replica):
    assert logs_of(replica) == logs_of(source)
    run(replica, "verify")


def contents(site):
    if isinstance(site, SqlSite):
        return [sorted(map(repr, site.sql(f"SELECT * FROM {table}"))) for table in TABLES]
    return snapshot(site.store)


def assert_refused(source, target, why, code=1):
    before = contents(target), snapshot(target.state)
    assert why in copy(source, target, code=code)
    assert (contents(target), snapshot(target.state)) == before
