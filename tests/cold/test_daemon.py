"""The daemon uploads in the background, and acknowledges whatever becomes of the bucket."""

import json
import random
import shutil
import time

import pytest

from nats_sinks.daemon import following
from tests.admission.test_artifacts import manifest, put
from tests.cold.helpers import go_cold, in_bucket, local_copies, other_config, tracks
from tests.evidence.helpers import ask, invoke, run
from tests.followers.helpers import drain, receiving
from tests.operations.helpers import reserved_port, scrape
from tests.retention.helpers import hold, keep_artifacts
from tests.support.proxy import Proxy
from tests.support.site import message, wait_for


def records_in_bucket(site):
    return json.loads(invoke("verify", other_config(site, "nothing"), "--format", "json").stdout)["records"]


def test_an_outage_delays_no_ack_at_start_or_for_a_redelivery_and_shows_as_lag(site, bucket):
    site.add_dlq()
    site.connected(lambda link: link.client.jetstream().create_object_store("bulk"))
    keep_artifacts(site)
    put(site, "a", b"an artifact")
    with Proxy(bucket.server.port) as proxy, reserved_port() as address:
        go_cold(site, bucket, endpoint_url=f"http://127.0.0.1:{proxy.port}", lock_for="1d")
        site.configure(metrics={"listen": address}, delivery={"batch_size": 200})
        daemon = site.start()
        site.publish([manifest("a", b"an artifact")])
        wait_for(lambda: in_bucket(bucket) == b"an artifact")
        hold(site, "--subject", "events.other")
        daemon.stop()
        site.configure(sink={"segment_bytes": 300_000})
        site.drain(tracks(3000))
        assert records_in_bucket(site) == 3001 and not local_copies(site)

        proxy.stall()
        started, sent = time.monotonic(), proxy.bytes_sent
        daemon = site.start()
        daemon.kill()
        site.api("CONSUMER.DELETE.EVENTS.custody")  # So that all comes again.
        site.publish(tracks(1000, 3000))
        daemon = site.start()
        site.wait_until_acked()
        assert time.monotonic() - started < 25  # A request to the bucket would wait for 30 s.
        found = wait_for(lambda: (found := scrape(address))["upload_lag_seconds"] and found)
        assert (found["ready"], found["outcomes_total:redelivered"], proxy.bytes_sent) == (1, 3001, sent)
        assert found["upload_backlog_segments"] > 0

        proxy.refusing = True
        proxy.cut()
        proxy.resume()
        daemon.wait_for_log("Holding uploads")
        assert ask(site, "status")["upload_lag"]["segments"] > 0
        proxy.refusing = False
        wait_for(lambda: scrape(address)["upload_backlog_segments"] == 0)
        daemon.stop()
        assert ask(site, "verify")["records"] == 4001


@pytest.mark.long
def test_a_first_drain_in_an_outage_stores_all_and_exits_1(site, bucket):
    with Proxy(bucket.server.port) as proxy:
        proxy.refusing = True
        go_cold(site, bucket, endpoint_url=f"http://127.0.0.1:{proxy.port}")
        assert "not all are uploaded" in site.drain(tracks(10), code=1).stderr
    assert site.consumer()["ack_floor"]["stream_seq"] == 10
    go_cold(site, bucket)
    run(site, "archive")
    assert records_in_bucket(site) == 10


@pytest.mark.parametrize("rounds", [2, pytest.param(20, marks=[pytest.mark.long, pytest.mark.timeout(900)])])
def test_killing_the_daemon_or_the_bucket_at_random_loses_nothing(site, bucket, rounds):
    go_cold(site, bucket, lock_for="1d")
    site.configure(sink={"segment_bytes": 50_000}, delivery={"batch_size": 50})
    chance, daemon = random.Random(rounds), site.start()
    for turn in range(rounds):
        uploaded = len(list(site.store.glob("*.cold")))
        site.publish(tracks(300, 300 * turn))
        wait_for(lambda: len(list(site.store.glob("*.cold"))) > uploaded, 60)  # noqa: B023
        time.sleep(chance.uniform(0, 0.15))
        if turn % 2:
            bucket.server.kill()
            bucket.server.start()
        else:
            daemon.kill()
            daemon.wait()
            daemon = site.start()
    daemon.stop()
    site.drain()
    assert not local_copies(site)
    site.assert_holds(tracks(300 * rounds))
    assert records_in_bucket(site) == 300 * rounds


@pytest.mark.long
def test_a_lost_machine_is_restored_from_the_bucket_and_the_stream(site, bucket):
    go_cold(site, bucket)
    site.drain(tracks(50))
    daemon = site.start()
    site.publish(tracks(20, 50))  # These stay in the open segment.
    site.wait_until_acked()
    daemon.stop()
    shutil.rmtree(site.store)
    assert "--moved" in site.cli("run", "--drain", code=1).stderr
    assert "--accept" in run(site, "recover", "--moved", code=1).stderr
    run(site, "recover", "--moved", "--accept")
    site.drain()
    assert records_in_bucket(site) == 70


@pytest.mark.long
def test_each_of_several_stores_has_its_own_cold_tier(site, bucket):
    cold = bucket.settings | {"local_for": "0s"}
    site.settings["routes"] = [{"store": "second", "subject": "events.second"}]
    site.configure(stores={"second": {"type": "file", "directory": "second", "cold": cold}})
    site.drain([message(b"routed", subject="events.second"), message(b"elsewhere")])
    assert b"routed" in in_bucket(bucket) and b"elsewhere" not in in_bucket(bucket)
    assert "already" in run(site, "archive").stdout
    assert b"routed" in run(site, "export").stdout_bytes


def test_a_drain_uploads_though_a_follower_stays_behind(site, bucket, monkeypatch):
    monkeypatch.setattr(following, "FAILING_SECONDS", 0)
    go_cold(site, bucket)
    with receiving() as receiver:
        receiver.answer = lambda body: (503, {})
        site.configure(followers={"siem": {"type": "http", "url": receiver.url}})
        assert "siem stays behind" in drain(site, tracks(10), code=1)
    assert records_in_bucket(site) == 10


def test_a_bucket_is_not_shared_left_out_or_taken_for_a_replica(site, bucket):
    go_cold(site, bucket)
    drain(site, tracks(3))
    twin = site.settings["sink"] | {"directory": "twin"}
    site.configure(stores={"twin": twin})
    assert "same cold.url" in run(site, "validate", code=2).output
    site.configure(stores=None, followers={"twin": twin})
    assert "OK" not in run(site, "verify", "--store", "twin", code=1).output
    site.configure(followers=None, sink={"cold": None})
    assert "Put that section back" in drain(site, code=2)
    assert "Put that section back" in run(site, "test-sink", code=1).output
