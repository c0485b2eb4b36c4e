"""Repeated copies: erasures, crashes, and a source that is being written."""

import os
import signal
import subprocess
import sys
from itertools import count

import pytest

from nats_sinks.followers import copying
from nats_sinks.store.plugins import open_store
from tests.admission.helpers import event
from tests.audit.offline import tracked
from tests.evidence.helpers import admitted, ask, run, write
from tests.replicas.helpers import assert_same, copy
from tests.retention.helpers import all_bytes, apply, artifact_path, doomed, expire, hold, keep_artifacts, manifest
from tests.support.site import numbered

# Copies in small writes, and kills itself just before the given sync or database write.
KILLED_AT = """
import itertools, os, signal, sys
from nats_sinks.cli.main import main
from nats_sinks.followers import copying

calls, fatal = itertools.count(1), int(sys.argv.pop(1))
def counted(function):
    def call(*arguments):
        if next(calls) == fatal:
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments)
    return call
if sys.argv.pop(1) == "file":
    from nats_sinks.common import durable
    from nats_sinks_file import appender, eraser
    for module, name in (durable, "sync_directory"), (appender, "write_all"), (eraser, "sync_directory"):
        setattr(module, name, counted(getattr(module, name)))
else:
    from nats_sinks_sql.postgres import PostgresSession
    PostgresSession.insert, PostgresSession.modify = counted(PostgresSession.insert), counted(PostgresSession.modify)
copying._WRITE_LINES = 4
main()
"""


def assert_nothing_doomed(site):
    site.state, shared = site.directory / "no-state", site.state
    assert b"doomed" not in all_bytes(site)
    site.state = shared


@pytest.mark.parametrize("kind", ["file", "postgres", "oracle"])
def test_erasures_follow_with_their_artifacts(site, place, kind):
    keep_artifacts(site)
    expire(site)
    manifests = [manifest(site, b"doomed data"), manifest(site, b"both"), manifest(site, b"both", "events.kept")]
    write(site.config, [*doomed(4), *manifests])
    copy(site, replica := place(kind, site))
    assert artifact_path(replica, b"doomed data").exists()
    write(site.config, doomed(2, 4), start=8)
    apply(site)
    assert "Erased 6 records" in copy(site, replica)
    assert_same(site, replica)
    assert_nothing_doomed(replica)
    assert artifact_path(replica, b"both").exists()
    assert "Copied 0 entries" in copy(site, replica)


def test_a_held_record_stays_and_a_shared_artifact_directory_is_left_alone(site, place):
    keep_artifacts(site)
    expire(site)
    write(site.config, [*doomed(2), manifest(site, b"data")])
    replica = place("file", site)
    replica.configure(artifacts={"directory": str(site.directory / "artifacts")})
    assert "artifact" not in copy(site, replica).splitlines()[1]
    hold(site, "--field", "track_id", "--value", "doomed-1")
    apply(site)
    assert "Erased 2 records" in copy(site, replica)
    assert_same(site, replica)


def test_an_erasure_during_a_copy_is_followed_in_the_same_run(site, place, monkeypatch):
    keep_artifacts(site)
    expire(site)
    write(site.config, [*doomed(6), manifest(site, b"doomed data"), *doomed(3, 6)])
    replica, writes = place("postgres", site), count()
    monkeypatch.setattr(copying, "_WRITE_LINES", 3)
    with open_store(site.config) as source, open_store(replica.config) as target:
        copying.copy(source, target, lambda entries: next(writes) or apply(site))
    assert_same(site, replica)
    assert_nothing_doomed(replica)


def test_an_identity_that_was_erased_and_claimed_again_in_another_log(postgres_site, place):
    site = postgres_site
    expire(site)
    site.configure(sink={"idempotency": {"strategy": "message_id"}})
    old, new = admitted(site.config, [event("a", subject="events.old.a"), event("a")])
    with open_store(site.config) as worker:
        worker.write_batch([old])
        copy(site, replica := place("postgres", site))
        apply(site)
        worker.write_batch([new])
    copy(site, replica)
    assert_same(site, replica)


@pytest.mark.parametrize("kind", ["file", "postgres"])
def test_a_copy_that_is_killed_at_any_write_goes_on(site, place, kind):
    keep_artifacts(site)
    expire(site)
    write(site.config, [*doomed(2), manifest(site, b"doomed data")])
    replicas = [place(kind, site) for _ in range(20 if kind == "file" else 10)]
    for replica in replicas:
        copy(site, replica)
    write(site.config, [*doomed(2, 2), *tracked(6)], start=4)
    apply(site)
    write(site.config, [manifest(site, b"kept", "events.kept")], start=12)
    for fatal, replica in enumerate(replicas, 1):
        command = [sys.executable, "-c", KILLED_AT, str(fatal), kind, "copy", site.path, replica.path]
        code = subprocess.run(command, capture_output=True).returncode
        copy(site, replica)
        assert_same(site, replica)
        assert_nothing_doomed(replica)
        if code != -signal.SIGKILL:
            break
    assert code == 0 and fatal > 4


@pytest.mark.parametrize("tear", ["cut", "zeros", "nothing"])
def test_a_write_that_a_power_cut_tore_is_made_again(site, place, tear):
    write(site.config, tracked(9))
    copy(site, replica := place("file", site))
    next(replica.store.glob("*.sqlite")).unlink()
    [segment] = replica.segments()
    data = segment.read_bytes()
    at = data.index(b'"stream_sequence":2,')
    torn = {"cut": data[:at], "zeros": data[:at] + bytes(50) + data[at + 50 :], "nothing": b""}
    segment.write_bytes(torn[tear])
    copy(site, replica)
    assert_same(site, replica)
    assert not list(replica.store.glob("set-aside/*"))


def test_a_trickle_is_written_with_few_syncs(site, place, monkeypatch):
    write(site.config, tracked(300), batch=1)
    replica, syncs = place("file", site), []
    monkeypatch.setattr(os, "fsync", syncs.append)
    copy(site, replica)
    assert len(syncs) < 40
    copy(site, database := place("postgres", site))
    assert database.sql("SELECT COUNT(DISTINCT CAST(xmin AS text)) FROM {T}") == [(1,)]


def test_copies_while_the_daemon_writes(site, place):
    daemon, replica = site.start(), place("postgres", site)
    for start in range(0, 12_000, 2000):
        site.publish(numbered(2000, start))
        copy(site, replica)
    run(replica, "verify", "--copy")
    site.wait_until_acked()
    daemon.stop()
    copy(site, replica)
    assert_same(site, replica)
    assert ask(replica, "verify")["records"] == 12_000
