"""Segments in a bucket give the same answers, and whatever happens to them there is noticed."""

import http.server
import json
import random
import shutil
import threading
from pathlib import Path

import pytest
from botocore.exceptions import ClientError
from hypothesis import given
from hypothesis import strategies as st

from nats_sinks.common.strictjson import encode
from nats_sinks.records.record import Ref, Tombstone
from nats_sinks.store.storage import RawBatch
from nats_sinks_file.cold.outline import Outline, Outliner, deliveries_of
from tests.cold.helpers import GROUNDS, fill, go_cold, local_copies, other_config, track, tracks
from tests.evidence.helpers import ask, invoke, run, save
from tests.released.make import use_sample_key
from tests.retention.helpers import hold
from tests.support.minio import Objects
from tests.support.proxy import Proxy
from tests.support.site import message


def answers(site):
    holds = run(site, "hold list").stdout
    return [track(site, n) for n in (0, 399, 400, 1599)], run(site, "export").stdout, holds


def test_locked_segments_leave_the_disk_and_every_command_reads_them(offline, bucket):
    fill(offline, segments=2)
    hold(offline, "--where", "track_id=T-00007")
    fill(offline, segments=2)
    before, checkpoint = answers(offline), save(offline, "checkpoint", "checkpoint")
    go_cold(offline, bucket, lock_for="1d", local_for="1h")
    assert "can be listed" in offline.open().probe()
    count = len(offline.segments())
    assert ask(offline, "status", code=1)["upload_lag"]["segments"] == count - 1

    done = ask(offline, "archive")
    assert (done["uploaded"], done["dropped"], done["left"]) == (count, 0, 0)
    assert [bucket.read(each) for each in bucket.versions()] == [path.read_bytes() for path in local_copies(offline)]
    assert "up to date" in run(offline, "status", code=1).stdout
    for version in bucket.versions():
        with pytest.raises(ClientError, match="WORM"):
            bucket.call("delete_object", **version, BypassGovernanceRetention=True)

    go_cold(offline, bucket, lock_for="1d")
    assert (ask(offline, "archive")["dropped"], local_copies(offline)) == (count, [])
    assert "already" in run(offline, "archive").stdout and len(bucket.versions()) == count
    assert answers(offline) == before
    assert ask(offline, "verify", "--checkpoint", checkpoint)["records"] == 1600
    run(offline, "verify", "--incremental")
    run(offline, "prove", "--where", "track_id=T-00300", "--output", proof := offline.directory / "proof.json")
    invoke("verify-proof", proof, "--key", offline.state / "signing.pub")
    run(offline, "recover")
    assert answers(offline) == before and not local_copies(offline)

    offline.configure(sink={"cold": None})
    assert "Set sink.cold.url" in run(offline, "export", code=1).stderr
    go_cold(offline, bucket, url=f"s3://{bucket.name}/elsewhere")
    assert bucket.settings["url"] in run(offline, "export", code=1).stderr


def overwritten(bucket, version):
    bucket.call("put_object", Key=version["Key"], Body=b"something else")


def hidden(bucket, version):
    bucket.call("delete_object", Key=version["Key"])


def deleted(bucket, version):
    bucket.call("delete_object", **version)


def rotten(bucket, version):
    """Change its bytes on the server's disk."""
    folder, sample = bucket.server.directory / "data" / bucket.name / version["Key"], bucket.read(version)[1000:1032]
    [path] = [path for path in folder.rglob("*") if path.is_file() and sample in path.read_bytes()]
    path.write_bytes(path.read_bytes().replace(sample, bytes(32)))


@pytest.mark.parametrize("harm", [overwritten, hidden, deleted, rotten])
def test_a_harmed_object_fails_verify_and_its_local_copy_stays_until_it_is_mended(offline, bucket, harm):
    fill(offline)
    go_cold(offline, bucket, local_for="forever")
    run(offline, "archive")
    harm(bucket, version := bucket.versions()[2])
    assert version["Key"] in run(offline, "verify", code=1).output
    go_cold(offline, bucket)
    if harm is rotten:  # The server will not give it out.
        run(offline, "archive", code=1)
        assert local_copies(offline)[0].name in version["Key"]
        deleted(bucket, version)
    run(offline, "archive")
    assert not local_copies(offline)
    offline.assert_holds_each_once(1600)

    harm(bucket, version := bucket.versions()[1])
    assert version["Key"] in run(offline, "verify", code=1).output
    if harm in (deleted, rotten):
        run(offline, "query-lineage", "--where", "track_id=T-00100", code=1)
        return
    assert track(offline, 100)  # From the version that was uploaded.
    outsider = other_config(offline, "empty")
    assert version["Key"] in invoke("verify", outsider, code=1).output
    run(offline, "recover")
    run(offline, "archive")
    run(offline, "verify")
    invoke("verify", outsider)


@pytest.mark.long
def test_a_bucket_without_versions_serves_without_a_lock_and_an_overwrite_is_noticed(offline, minio):
    go_cold(offline, bucket := minio.new_bucket(lock=False), lock_for="1d")
    fill(offline)
    with pytest.raises(Exception, match="no object lock"):
        offline.open().probe()
    assert "Lock" in run(offline, "archive", code=1).stderr and not bucket.versions()
    go_cold(offline, bucket)
    run(offline, "archive")
    run(offline, "erase", "--where", "track_id=T-00500", "--yes", *GROUNDS)
    assert ask(offline, "verify")["erased"] == 1
    overwritten(bucket, version := bucket.versions()[1])
    assert version["Key"] in run(offline, "verify", code=1).output
    run(offline, "query-lineage", "--where", "track_id=T-00100", code=1)


def test_a_lookup_fetches_a_small_part_of_a_large_segment(offline, bucket):
    noise = random.Random(0)
    messages = [message(b'{"x":"%b"}' % noise.randbytes(390).hex().encode(), id=f"m-{n}") for n in range(20_000)]
    offline.write(*(messages[at : at + 4000] for at in range(0, len(messages), 4000)))
    with Proxy(bucket.server.port) as proxy:
        go_cold(offline, bucket, endpoint_url=f"http://127.0.0.1:{proxy.port}")
        assert ask(offline, "archive")["bytes_after"] > 8e6
        for n in 0, 3999, 9000:
            before = proxy.bytes_received
            assert len(ask(offline, "query-lineage", "--where", f"message_id=m-{n}")["records"]) == 1
            assert 0 < proxy.bytes_received - before < 2e6


def test_a_new_machine_reads_the_bucket_with_the_public_key_and_restores_with_the_state(offline, bucket):
    go_cold(offline, bucket, lock_for="1d")
    fill(offline)
    run(offline, "archive")
    before, key = answers(offline), ("--key", offline.state / "signing.pub")
    shutil.rmtree(offline.store)
    auditor = other_config(offline, "nothing", ledger={"state_directory": "no-state"})
    assert json.loads(invoke("verify", auditor, *key, "--format", "json").stdout)["records"] == 1600
    found = invoke("query-lineage", auditor, *key, "--where", "track_id=T-00400", "--format", "json").stdout
    assert json.loads(found)["records"] == before[0][2]
    for writing in (["hold", "add", auditor, "--subject", "a", *GROUNDS], ["archive", auditor]):
        assert "--moved" in invoke(*writing, code=1).stderr
    assert "--moved" in run(offline, "recover", "--accept", code=1).stderr
    assert not (offline.directory / "nothing").exists() and not offline.store.exists()

    assert "Took 5 segments" in run(offline, "recover", "--moved").stdout
    assert answers(offline) == before and not local_copies(offline)
    offline.write(tracks(10, 1600))
    assert ask(offline, "archive")["uploaded"] == 1
    offline.assert_holds_each_once(1610)


def test_a_store_that_copy_restored_goes_on_in_the_same_bucket(offline, bucket):
    go_cold(offline, bucket, lock_for="1d")
    fill(offline)
    run(offline, "archive")
    versions = bucket.versions()
    shutil.rmtree(offline.store)
    offline.configure(sink={"segment_bytes": None})
    invoke("copy", other_config(offline, "nothing"), offline.path)
    run(offline, "recover", "--moved")
    offline.write(tracks(10, 1600))
    run(offline, "archive")
    assert bucket.versions()[:-1] == versions and not local_copies(offline)
    offline.assert_holds_each_once(1610)
    invoke("verify", other_config(offline, "nothing"))


@pytest.mark.long
def test_recover_brings_an_older_backup_up_to_the_bucket_and_makes_stubs_again(offline, bucket):
    go_cold(offline, bucket)
    fill(offline)
    run(offline, "archive")
    offline.configure(sink={"segment_bytes": None})
    offline.write(tracks(10, 1600))
    shutil.copytree(offline.store, backup := offline.directory / "backup")
    offline.write(tracks(10, 1610))
    run(offline, "archive")
    shutil.rmtree(offline.store)
    backup.rename(offline.store)
    run(offline, "verify", code=1)
    run(offline, "recover")
    offline.assert_holds_each_once(1620)

    stubs = sorted(offline.store.glob("*.cold"))
    pin, _, _ = stubs[1].read_bytes().partition(b"\n")
    stubs[1].write_bytes(pin + b"\n" + stubs[2].read_bytes().partition(b"\n")[2])
    assert stubs[1].name in run(offline, "verify", code=1).output
    stubs[1].unlink()
    assert "lacks its entries" in run(offline, "export", code=1).stderr
    stubs[0].write_bytes(b"{")
    assert "recover" in run(offline, "export", code=1).stderr
    run(offline, "recover")
    offline.assert_holds_each_once(1620)


@pytest.mark.long
def test_a_closed_log_is_uploaded_whole_and_another_store_is_kept_out(offline, bucket):
    go_cold(offline, bucket)
    offline.write(tracks(5), tracks(5, 5))
    (offline.state / "signing.key").unlink()
    run(offline, "recover", "--accept")
    run(offline, "archive")
    assert json.loads(invoke("verify", other_config(offline, "nothing"), "--format", "json").stdout)["records"] == 10

    versions = bucket.versions()
    offline.configure(sink={"directory": "second"}, ledger={"state_directory": "second-state"})
    offline.write(tracks(5))
    assert "another store" in run(offline, "archive", code=1).stderr
    assert bucket.versions() == versions


def test_a_web_server_is_not_taken_for_an_empty_bucket(offline):
    class Page(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"<html>A console</html>")

    with http.server.HTTPServer(("127.0.0.1", 0), Page) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        offline.configure(
            sink={"cold": {"url": "s3://bucket", "endpoint_url": f"http://127.0.0.1:{server.server_port}"}}
        )
        offline.write(tracks(1))
        assert "not from S3" in run(offline, "archive", code=1).stderr


def test_a_released_stub_and_its_object_open(offline, minio):
    sample, bucket = Path(__file__).parents[1] / "released/cold-v1", Objects(minio, "sample")
    minio.start()
    bucket.call("create_bucket")
    for name, labels in json.loads((sample / "metadata.json").read_text()).items():
        bucket.call("put_object", Key=f"years/of/{name}", Body=(sample / "bucket" / name).read_bytes(), Metadata=labels)
    shutil.copytree(sample / "store", offline.store)
    use_sample_key(offline)
    go_cold(offline, bucket)
    assert ask(offline, "verify")["records"] == 3
    invoke("verify", other_config(offline, "nothing"))
    offline.write(tracks(4))  # Three come again.
    offline.assert_holds_each_once(4)


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"lock_for": "31d"}, "could not be erased in time"),
        ({"lock_for": "6m"}, "ambiguous"),
        ({"local_for": "6m"}, "ambiguous"),
        ({"lock_for": "0s"}, "from 1s"),
        ({"lock_mode": "governance"}, "without lock_for"),
        ({"lock_for": "1d", "lock_mode": "complience"}, "compliance"),
        ({"url": "https://bucket/prefix"}, "s3://"),
        ({"url": "s3://bucket/../other"}, "s3://"),
        ({"endpoint_url": "127.0.0.1:9000"}, "an address"),
        ({"endpoint_url": "http://user:secret@127.0.0.1"}, "no login"),
        ({"local_four": "1d"}, "local_for"),
    ],
)
def test_a_wrong_setting_is_refused(offline, settings, complaint):
    rules = [{"subject": "a", "keep": "forever"}, {"subject": "b", "keep": "30d"}]
    offline.configure(sink={"cold": {"url": "s3://bucket/a/", "lock_for": "30d"}}, retention={"rules": rules})
    run(offline, "validate")
    offline.configure(sink={"cold": {"url": "s3://bucket"} | settings})
    said = run(offline, "validate", code=2).stderr
    assert complaint in said and "secret" not in said


NUMBER = st.integers(0, 2**64)


@given(st.lists(st.tuples(st.sampled_from("AB"), NUMBER, NUMBER, st.booleans())), st.integers(0, 9), st.integers(0))
def test_an_outline_gives_back_its_deliveries_or_nothing(rows, start, at):
    entries = [Tombstone(n, "erased", *row, bytes(32), Ref("log", 0)) for n, row in enumerate(rows)]
    outliner = Outliner()
    outliner.take(RawBatch(list(map(encode, entries)), None, ""))
    data, expected = bytearray(outliner.finish()), list(deliveries_of(entries[start : start + 5]))
    assert Outline.parse(bytes(data)).deliveries(start, start + 5) == expected
    data[at % len(data)] ^= 1
    damaged = Outline.parse(bytes(data))
    assert damaged is None or damaged.deliveries(start, start + 5) == expected
