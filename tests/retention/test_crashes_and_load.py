import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from nats_sinks.audit.retention import erasure
from nats_sinks.audit.verify import verify
from nats_sinks.store.plugins import open_store
from tests.audit.offline import tracked
from tests.evidence.helpers import WITHOUT_ORACLE, ask, backed_up, run, write
from tests.retention.helpers import (
    all_bytes,
    apply,
    apply_directly,
    doomed,
    expire,
    keep_artifacts,
    manifest,
    surviving,
)
from tests.support.site import numbered, wait_for


def fill(site):
    """A replay, its source, an artifact and plain records expire. The messages 5 and 6 stay."""
    expire(site)
    keep_artifacts(site)
    site.configure(pre_sink_policy={"rules": [{"subject": ">", "require_priority": True}]})
    write(site.config, doomed(1))
    site.configure(pre_sink_policy=None)
    run(site, "quarantine replay")
    write(site.config, [manifest(site, b"doomed"), *doomed(2, 1), *tracked(2)], 2)
    return backed_up(site)


def assert_resumes(site):
    run(site, "verify")
    apply(site)
    assert b"doomed" not in all_bytes(site)
    assert surviving(site) == [5, 6]


def dies_at(step, config):
    """Apply in a child that ends, with no cleaning up, before its nth sync or unlink. False if it got through."""
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, 9)
        return code == 9
    try:
        calls = itertools.count()
        for name in "fsync", "unlink":
            real = getattr(os, name)
            setattr(os, name, lambda *args, real=real: os._exit(9) if next(calls) == step else real(*args))
        apply_directly(config)
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_file_store_verifies_and_resumes_after_a_crash_at_any_step(offline):
    restore, step = fill(offline), 0
    while dies_at(step, offline.config):
        assert_resumes(offline)
        restore()
        step += 1
    assert step > 20


class Crash(BaseException):
    pass


def test_a_database_verifies_and_resumes_after_a_crash_at_any_step(postgres_site, monkeypatch):
    restore = fill(postgres_site)
    monkeypatch.setattr("nats_sinks_sql.storage._ERASE_ROWS", 2)
    with open_store(postgres_site.config) as store:
        store.start()
        session = type(store.storage.session)

    def crashing(real, calls, step):
        def call(*arguments):
            real(*arguments)
            if next(calls) == step:
                raise Crash

        return call

    for step in range(6):  # Two receipts, three transactions of tombstones, and the notice of the end.
        with monkeypatch.context() as patch, pytest.raises(Crash):
            calls = itertools.count()
            for name in "insert", "modify":
                patch.setattr(session, name, crashing(getattr(session, name), calls, step))
            apply_directly(postgres_site.config)
        assert_resumes(postgres_site)
        restore()


@WITHOUT_ORACLE
def test_apply_works_beside_a_busy_daemon_and_a_running_verify(any_site, monkeypatch):
    site, done = any_site, threading.Event()
    expire(site)
    monkeypatch.setattr(erasure, "_BATCH_RECORDS", 15)
    site.publish(doomed(60))
    daemon, config = site.start(), site.config
    site.wait_until_acked()

    def publish():
        count = 0
        while not done.wait(0.05) and count < 1000:
            site.publish(numbered(10))
            count += 10
        return count

    def keep_verifying():
        faults = []
        while not done.wait(0.05):
            with open_store(config) as store:
                faults += verify(store).faults
        return faults

    with ThreadPoolExecutor() as pool:
        published, faults = pool.submit(publish), pool.submit(keep_verifying)
        try:
            wait_for(lambda: site.consumer()["delivered"]["stream_seq"] > 60)
            result = apply_directly(config)
        finally:
            done.set()
    assert (result.ok, result.erased, faults.result()) == (True, 60, [])
    site.wait_until_acked()
    daemon.stop()
    assert surviving(site) == list(range(61, 61 + published.result()))
    assert ask(site, "verify")["erased"] == 60
    assert b"doomed" not in all_bytes(site)
