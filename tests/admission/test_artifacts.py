import asyncio
import hashlib
import random
import signal
import sys
import threading
import time
from types import SimpleNamespace

import pytest
from nats.js.api import ObjectMeta, ObjectMetaOptions

from nats_sinks.config.protection import ArtifactsConfig
from nats_sinks.daemon.artifacts import Fetcher
from nats_sinks.jetstream.objects import ObjectInfo
from nats_sinks.records.record import Artifact
from nats_sinks.store.artifact_files import Download
from tests.admission.helpers import add_profile, deliver_again, files_of, found, key, letters, refusal, verdicts
from tests.operations.helpers import patched, reserved_port, scrape
from tests.support.site import message, numbered, wait_for

DATA = random.Random(1).randbytes(3_000_000)
DIGEST = hashlib.sha256(DATA).hexdigest()

KILLED_MID_DOWNLOAD = """
import os, runpy
from nats_sinks.store.artifact_files import Download
write = Download.write
Download.write = lambda *arguments: (write(*arguments), os.kill(os.getpid(), 9))
runpy.run_module("nats_sinks", run_name="__main__")
"""


@pytest.fixture
def site(site):
    site.connected(lambda link: link.client.jetstream().create_object_store("bulk"))
    add_profile(site, "blob", artifact={part: f"metadata.{part}" for part in ("name", "digest", "size")})
    site.configure(artifacts={"bucket": "bulk", "directory": "artifacts", "wait_seconds": 0})
    return site


def put(site, name, data, chunk_size=128 * 1024):
    async def work(link):
        bucket = await link.client.jetstream().object_store("bulk")
        await bucket.put(name, data, ObjectMeta(name, options=ObjectMetaOptions(max_chunk_size=chunk_size)))

    site.connected(work)


def manifest(name, data=DATA, subject="events.test", **changes):
    metadata = {"profile": "blob", "name": name, "digest": hashlib.sha256(data).hexdigest(), "size": len(data)}
    return message(subject=subject, metadata=metadata | changes)


def kept(site):
    """Every file in the artifact directory, but for those that name the stores that use it."""
    files = files_of(site.directory / "artifacts")
    return {path.name: data for path, data in files.items() if not path.match("v1/stores/*")}


def test_objects_are_kept_once_under_their_digest_and_verify_scrubs_them(site):
    objects = {"a b/ø?.bin": DATA, "same": DATA, "empty": b"", "large chunks": DATA[1:]}
    for name, data in objects.items():
        put(site, name, data, 2**20 if name == "large chunks" else 100_000)
    site.drain([manifest(name, data) for name, data in objects.items()])
    assert verdicts(site) == ["stored"] * 4
    assert kept(site) == {hashlib.sha256(data).hexdigest(): data for data in objects.values()}
    assert len(found(site, "artifact_sha256", DIGEST)) == 2
    assert site.json("verify")["artifacts"] == 4
    [path] = site.directory.glob(f"artifacts/**/{DIGEST}")
    path.write_bytes(DATA[:-1] + b"?")
    assert "was changed" in site.cli("verify", code=1).stdout
    path.unlink()
    assert "is missing" in site.cli("verify", code=1).stdout
    deliver_again(site)
    assert not path.exists()


def test_a_late_object_holds_up_no_other_message(site):
    site.configure(artifacts={"wait_seconds": 600}, delivery={"batch_size": 2})
    daemon = site.start()
    site.publish([*[manifest("late")] * 10, *numbered(20)])
    wait_for(lambda: (info := site.consumer())["num_pending"] == 0 and info["num_ack_pending"] == 10)
    assert sorted(site.wire()) == sorted(numbered(20))
    put(site, "late", DATA)
    site.wait_until_acked()
    daemon.stop()
    assert (verdicts(site), kept(site)) == (["stored"] * 30, {DIGEST: DATA})


def test_a_missing_or_wrong_object_quarantines_its_manifest_until_a_replay_finds_it(site):
    site.add_dlq()
    site.configure(artifacts={"wait_seconds": 0.3})
    put(site, "other", DATA[::-1])
    put(site, "right", DATA)
    site.drain([manifest("late"), manifest("other"), manifest("right", size=5)])
    assert (verdicts(site), kept(site)) == (["artifact_missing", "artifact_mismatch", "artifact_mismatch"], {})
    assert len(letters(site)) == 3
    assert site.json("quarantine replay", 1, "--dry-run")["stored"] == 0
    put(site, "late", DATA)
    assert (site.json("quarantine replay", 1, "--dry-run")["stored"], kept(site)) == (1, {})
    assert site.json("quarantine replay", 1, 3)["stored"] == 1
    assert (verdicts(site), kept(site)) == (["stored", "artifact_mismatch", "artifact_mismatch"], {DIGEST: DATA})
    site.cli("verify")


def test_a_kill_during_a_download_leaves_no_partial_file_after_a_restart(site):
    put(site, "a", DATA)
    site.publish([manifest("a")])
    assert site.start(command=[sys.executable, "-c", KILLED_MID_DOWNLOAD], wait=False).wait(60) == -signal.SIGKILL
    assert [name.endswith(".partial") for name in kept(site)] == [True]
    site.drain()
    assert (verdicts(site), kept(site)) == (["stored"], {DIGEST: DATA})


def test_a_cancelled_download_closes_its_file_only_after_the_write_in_progress(tmp_path, monkeypatch):
    started, closed, events = threading.Event(), threading.Event(), []

    def slow_write(download, chunks):
        started.set()
        closed.wait(0.3)
        events.append("written")

    def close(download, *exception, real=Download.__exit__):
        real(download)
        events.append("closed")
        closed.set()

    async def info(name):
        return ObjectInfo("nuid", 1, 1)

    async def chunks(info):
        yield b"x"

    async def main():
        fetcher = Fetcher(None, ArtifactsConfig(bucket="bulk", directory=tmp_path))
        fetcher.bucket = SimpleNamespace(info=info, chunks=chunks)
        fetcher.files.prepare()
        task = asyncio.create_task(fetcher.fetch(Artifact("a", DIGEST, 1)))
        await asyncio.to_thread(started.wait, 30)
        task.cancel()
        await asyncio.wait([task])

    monkeypatch.setattr(Download, "write", slow_write)
    monkeypatch.setattr(Download, "__exit__", close)
    asyncio.run(main())
    assert events == ["written", "closed"]


def test_a_vanished_directory_holds_the_manifest_and_quarantines_nothing(site):
    put(site, "a", DATA)
    daemon = site.start()
    away = (site.directory / "artifacts").rename(site.directory / "away")
    site.publish([manifest("a")])
    daemon.wait_for_log("is gone")
    away.rename(site.directory / "artifacts")
    site.wait_until_acked()
    assert (verdicts(site), kept(site)) == (["stored"], {DIGEST: DATA})


def test_manifests_that_wait_for_a_bucket_share_one_retry_loop(site):
    counting = patched("import gc\ngc.collect = lambda: print('collecting', flush=True)")
    with reserved_port() as address:
        site.configure(metrics={"enabled": True, "listen": address}, consumer_management={"ack_wait_seconds": 60})
        site.configure(artifacts={"wait_seconds": 600}, delivery={"retry_backoff_ms": 100})
        daemon = site.start(command=counting)
    site.api("STREAM.DELETE.OBJ_bulk")
    started = time.monotonic()
    site.publish([manifest("a", b"data")] * 500)
    wait_for(lambda: scrape(address)["retries_total:artifacts"] >= 503)
    site.publish(numbered(1))
    wait_for(lambda: scrape(address)["messages_acked_total"] == 1)
    retries, collections = scrape(address)["retries_total:artifacts"] - 500, daemon.log.count("collecting")
    assert max(retries, collections) <= (time.monotonic() - started) / 0.1 + 1
    site.connected(lambda link: link.client.jetstream().create_object_store("bulk"))
    put(site, "a", b"data")
    site.wait_until_acked(60)
    assert verdicts(site) == ["stored"] * 501


def test_a_missing_bucket_stops_the_start(site):
    site.configure(artifacts={"bucket": "typo"})
    assert "artifacts.bucket" in site.drain([manifest("a")], code=1).stderr


def test_artifacts_go_with_encryption_only_on_plain_subjects(site):
    encryption = {"rules": [{"subject": "events.sealed.>", **key(1)}]}
    assert "artifacts.subjects" in refusal(artifacts=site.settings["artifacts"], encryption=encryption)
    site.configure(artifacts={"subjects": ["events.test"]}, encryption=encryption)
    put(site, "a", DATA)
    site.drain([manifest("a", subject="events.sealed.a")])
    assert ([record["flags"] for record in site.records()], kept(site)) == ([["artifact_not_kept"]], {})
