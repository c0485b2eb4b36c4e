"""Erasure reaches the bucket as soon as its locks allow, and says so until then."""

import json
import shutil
import time

from tests.cold.helpers import erase, fill, go_cold, in_bucket, local_copies, other_config, track, tracks
from tests.evidence.helpers import ask, invoke, run
from tests.handover.helpers import check, members
from tests.retention.helpers import apply, artifact_path, doomed, expire, hold, keep_artifacts, manifest, release
from tests.support.proxy import Proxy


def lock_ends(bucket):
    heads = [bucket.call("head_object", **version) for version in bucket.versions()]
    return [head["ObjectLockRetainUntilDate"].timestamp() for head in heads if "ObjectLockRetainUntilDate" in head]


def test_an_erasure_is_pending_while_the_old_version_is_locked(offline, bucket):
    go_cold(offline, bucket, lock_for="1d", lock_mode="governance")
    fill(offline)
    run(offline, "archive")
    old, ends = bucket.versions()[2], lock_ends(bucket)
    said = erase(offline, 500, code=1).stdout
    assert "pending" in said and "locked" in said
    assert lock_ends(bucket)[2:4] == [ends[2]] * 2  # The new version's lock is no longer.
    assert not track(offline, 500) and track(offline, 501) and not local_copies(offline)
    run(offline, "archive")  # The log has one more entry, which says who erased.
    outsider = other_config(offline, "nothing")
    assert json.loads(invoke("verify", outsider, "--format", "json").stdout)["erased"] == 1
    assert "pending" in apply(offline, code=1)["traces"][0]

    shutil.rmtree(offline.store)  # It stays known.
    run(offline, "recover", "--moved")
    assert ask(offline, "status", code=1)["upload_lag"]["pending_erasures"] == 1
    bucket.call("put_object_legal_hold", **old, LegalHold={"Status": "ON"})
    bucket.call("put_object_retention", **old, Retention={}, BypassGovernanceRetention=True)
    assert "pending" in run(offline, "archive").stdout and b"T-00500" in in_bucket(bucket)
    bucket.call("put_object_legal_hold", **old, LegalHold={"Status": "OFF"})
    done = ask(offline, "archive")
    assert (done["purged"], done["pending"]) == (1, [])
    assert b"T-00500" not in in_bucket(bucket) and b"T-00501" in in_bucket(bucket)
    assert apply(offline)["ok"]


def test_retention_deletes_versions_and_artifacts_once_their_lock_ends_and_a_hold_keeps_them(offline, bucket):
    keep_artifacts(offline)
    go_cold(offline, bucket, lock_for="1s")
    blobs = {b"doomed blob": "events.old.a", b"held blob": "events.old.held", b"kept blob": "events.new"}
    offline.write([manifest(offline, *each) for each in blobs.items()], doomed(1200), tracks(700))
    held = hold(offline, "--subject", "events.old.held")
    run(offline, "archive")
    assert not any(artifact_path(offline, data).exists() for data in blobs)
    assert all(data in in_bucket(bucket) for data in blobs) and len(lock_ends(bucket)) == 4
    assert ask(offline, "verify")["artifacts"] == 3
    run(offline, "package", "--subject", "events.old.a", "-o", package := offline.directory / "case.zip")
    assert b"doomed blob" in members(package).values() and "1 artifact" in check(offline, package)
    replica = other_config(offline, "replica", sink={"cold": None}, artifacts={"bucket": "bulk", "directory": "theirs"})
    invoke("copy", offline.path, replica)
    invoke("verify", replica)

    offline.configure(retention={"rules": [{"subject": "events.old.>", "keep": "1s"}]})
    time.sleep(max(0, max(lock_ends(bucket)) - time.time()))
    assert apply(offline)["erased"] == 1201
    assert b"doomed" not in in_bucket(bucket) and b"held blob" in in_bucket(bucket)
    release(offline, held)
    assert apply(offline, code=None)["erased"] == 1
    time.sleep(max(0, max(lock_ends(bucket)) - time.time()))
    assert apply(offline)["ok"]
    assert b"held blob" not in in_bucket(bucket) and b"kept blob" in in_bucket(bucket)
    outsider = other_config(offline, "nothing", artifacts={"bucket": "bulk", "directory": "none"})
    invoke("verify", outsider)

    [kept] = [version for version in bucket.versions() if "artifacts" in version["Key"]]
    bucket.call("put_object", Key=kept["Key"], Body=b"other")
    assert "overwritten" in run(offline, "verify", code=1).output


def test_an_erasure_under_a_config_without_the_bucket_or_in_an_outage_is_pending(offline, bucket):
    go_cold(offline, bucket, local_for="forever")
    expire(offline)
    offline.write(doomed(3), tracks(3))
    run(offline, "archive")
    offline.configure(sink={"cold": None})
    assert "sink.cold" in apply(offline, code=1)["traces"][0]
    with Proxy(bucket.server.port) as proxy:
        proxy.refusing = True
        go_cold(offline, bucket, endpoint_url=f"http://127.0.0.1:{proxy.port}")
        assert "pending" in offline.open().log.traces_of_erasure()[0]
    go_cold(offline, bucket)
    assert b"doomed" in in_bucket(bucket)
    run(offline, "archive")
    assert b"doomed" not in in_bucket(bucket)
    invoke("verify", other_config(offline, "nothing"))
