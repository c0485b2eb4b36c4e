import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nats_sinks.errors import StoreInUse, StoreUnavailable
from nats_sinks.records.record import Notice
from nats_sinks.store.plugins import open_store
from tests.audit.offline import OPENING, tracked
from tests.support.site import numbered


def first_entries(site):
    return [int(path.name.split(".")[1]) for path in site.segments()]


def test_a_second_daemon_is_refused(site):
    first = site.start()
    assert "Another daemon is writing" in site.cli("run", "--drain", code=1).stderr
    first.stop()


def test_the_daemon_locks_again_after_its_lock_files_were_deleted(offline):
    with offline.started() as store:
        store.write_batch(offline.admit(tracked(1)))
        for path in offline.store.glob("*.lock"):
            path.unlink()
        with pytest.raises(StoreUnavailable):
            store.tick()
        store.tick()
        with pytest.raises(StoreInUse):
            offline.fill(1)


def test_maintenance_takes_turns_with_a_daemon_under_load(site):
    daemon, done = site.start(), threading.Event()

    def load():
        sent = 0
        while not done.wait(0.01):
            site.publish(numbered(200, sent))
            sent += 200
        return sent

    with ThreadPoolExecutor() as pool, open_store(site.config) as store:
        sent = pool.submit(load)
        try:
            turns = []
            while len(turns) < 4 or turns[-1].index - turns[0].index < 1000:
                with store.log.maintenance():
                    turns += store.log.add_notices([Notice.of("turn")])
                time.sleep(0.1)
        finally:
            done.set()
        site.wait_until_acked()
        daemon.stop()
        assert [ref for ref, _ in store.reader().notices("turn")] == turns
    assert site.json("verify")["records"] == sent.result()


def test_everything_is_private_whatever_the_umask(offline):
    umask = os.umask(0)
    try:
        offline.fill(2)
        with offline.segments()[0].open("ab") as file:
            file.write(b"torn")
        offline.fill(2)
    finally:
        os.umask(umask)
    paths = [offline.store, offline.state, *offline.store.rglob("*"), *offline.state.rglob("*")]
    assert {".tail", ".sqlite", ".key", ".jsonl"} <= {path.suffix for path in paths}
    assert [path for path in paths if path.stat().st_mode & 0o077] == []


def test_segments_roll_by_size_between_batches(offline):
    offline.configure(sink={"segment_bytes": 8000})
    offline.fill(20, 1, 20, 1)
    assert first_entries(offline) == [0, OPENING + 20, OPENING + 41]
    offline.assert_holds_each_once(42)


def test_segments_roll_by_the_age_of_their_first_entry_across_restarts(offline, monkeypatch):
    offline.configure(sink={"segment_seconds": 3600})
    now = time.time_ns()
    for minutes in 0, 40, 80, 100:
        monkeypatch.setattr(time, "time_ns", lambda minutes=minutes: now + minutes * 60 * 10**9)
        offline.fill(1)
    assert first_entries(offline) == [0, OPENING + 2]


def test_each_batch_costs_one_sync_after_its_write_and_a_new_segment_syncs_its_directory(offline, monkeypatch):
    synced, fsync = [], os.fsync
    offline.configure(sink={"segment_bytes": 20_000})
    with offline.started() as store:
        store.write_batch(offline.admit(tracked(50)))
        monkeypatch.setattr(os, "fsync", lambda descriptor: (synced.append(os.fstat(descriptor)), fsync(descriptor)))
        store.write_batch(offline.admit(tracked(1)))
        assert offline.store.stat().st_ino in [each.st_ino for each in synced]
        for size in 1, 500:
            synced.clear()
            store.write_batch(offline.admit(tracked(size)))
            status = offline.segments()[1].stat()
            assert [(each.st_ino, each.st_size) for each in synced] == [(status.st_ino, status.st_size)]


def test_a_daemon_holds_while_its_directory_is_away_and_then_stores_each_message_once(site):
    daemon = site.start()
    site.publish(numbered(5))
    site.wait_until_acked()
    away = shutil.move(site.store, site.directory / "away")
    site.publish(numbered(5, 5))
    daemon.wait_for_log("is gone")
    assert site.consumer()["ack_floor"]["stream_seq"] == 5
    assert not site.store.exists()
    shutil.move(away, site.store)
    site.wait_until_acked()
    daemon.stop()
    assert site.wire() == numbered(10)
    site.cli("verify")
