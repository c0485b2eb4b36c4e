"""A loss is always reported, and a stored or foreign message never is."""

import shutil
import time

import pytest

from tests.accounting.helpers import (
    SteppedClock,
    accept,
    check,
    copy_on_server,
    in_gaps,
    others,
    spans,
    store_behind_consumer,
)
from tests.consumer.helpers import recreate_stream
from tests.support.site import message, numbered, wait_for


def test_a_restored_store_gets_again_what_the_stream_still_has(site):
    store_behind_consumer(site, numbered(100), numbered(100, 100))
    check(site, code=1, stored=100, passed_over=100)
    site.drain()
    site.assert_holds(numbered(200))
    assert check(site, stored=200)["missing_is_exact"]
    assert in_gaps(site) == []


def test_a_restored_store_gets_a_gap_for_what_the_stream_no_longer_has(site):
    recreate_stream(site, max_msgs=150)
    store_behind_consumer(site, numbered(100), numbered(100, 100))
    site.api("STREAM.PURGE.EVENTS", {"seq": 141})
    check(site, code=1, stored=100, missing=40, passed_over=60)
    site.drain()
    site.assert_holds(numbered(100) + numbered(60, 140))
    assert spans(site.notices("gap")) == [([[101, 140]], True)]
    check(site, code=1, stored=160, missing=40)


def test_a_daemon_that_lost_its_store_and_its_state_stops(site):
    site.drain(numbered(100))
    shutil.rmtree(site.store)
    shutil.rmtree(site.state)
    assert "nats-sink recover" in site.drain(numbered(1), code=1).stderr
    assert site.consumer()["num_pending"] == 1
    assert "OK" not in site.cli("coverage", code=1).stdout


def test_messages_are_stored_though_the_consumer_outlived_the_end_of_its_stream(site):
    (blocks,) = site.server.directory.glob("jetstream/*/streams/EVENTS/msgs")
    site.drain(numbered(3))
    copy_on_server(site, blocks, site.directory / "blocks")
    site.drain(numbered(5, 3))
    copy_on_server(site, site.directory / "blocks", blocks)
    assert site.api("STREAM.INFO.EVENTS")["state"]["last_seq"] == 3
    assert "recreated or restored" in site.drain(numbered(7, 8)).stderr
    site.assert_holds(numbered(15))
    assert in_gaps(site) == []


def test_a_stream_that_lost_its_files_and_begins_again_fails_the_check(site):
    (blocks,) = site.server.directory.glob("jetstream/*/streams/EVENTS/msgs")
    copy_on_server(site, blocks, site.directory / "blocks")
    site.drain(numbered(3))
    site.publish(numbered(2, 3))
    copy_on_server(site, site.directory / "blocks", blocks)
    assert site.api("STREAM.INFO.EVENTS")["state"]["last_seq"] == 0
    assert not site.json("coverage", code=1)["missing_is_exact"]


def test_what_a_restored_server_dropped_under_repeated_sequences_is_reported(site):
    data, backup = site.server.directory / "jetstream", site.directory / "server-backup"
    recreate_stream(site, max_msgs=100)
    site.drain(numbered(100))
    copy_on_server(site, data, backup)
    site.drain(numbered(100, 100))
    copy_on_server(site, backup, data)
    site.publish(numbered(200, 200))
    site.cli("coverage", code=1)
    site.drain()
    site.assert_holds(numbered(200) + numbered(100, 300))
    result = site.json("coverage", code=1)
    assert in_gaps(site) == list(range(101, 201))
    assert result["missing"] + result["possibly_missing"] == 100 and not result["missing_is_exact"]
    accept(site)
    site.cli("coverage")


def test_an_overrun_just_before_a_stop_is_all_in_gap_notices(site):
    recreate_stream(site, max_msgs=1000)
    site.configure(delivery={"batch_size": 10})
    daemon = site.start()
    site.publish(numbered(20_000))
    daemon.stop()
    site.drain()
    stored = [each["stream_sequence"] for each in site.records()]
    assert len(stored) < 20_000, "the stream was not overrun"
    assert sorted(stored + in_gaps(site)) == list(range(1, 20_001))
    check(site, code=1, stored=len(stored), missing=20_000 - len(stored))


def test_evictions_under_a_narrower_filter_fail_the_check(site):
    recreate_stream(site, max_msgs=10)
    site.configure(nats={"subject": "events.test"})
    site.drain(numbered(5))
    site.publish(numbered(100))
    check(site, code=1, stored=5, pending=10, possibly_missing=90)
    site.drain()
    assert check(site, code=1, stored=15, possibly_missing=90)["unknown"] == 90
    assert "POSSIBLY MISSING: up to 90 messages" in site.cli("coverage", "--offline", code=1).stdout


def test_a_server_that_is_down_fails_the_check_unless_it_is_offline(site):
    site.drain(numbered(3))
    site.server.stop()
    said = site.cli("coverage", code=1).stdout
    assert "NOT CHECKED" in said and "--offline" in said and "OK" not in said
    assert not check(site, "--offline", stored=3)["missing_is_exact"]


def test_three_workers_on_a_stream_at_its_limit_sign_no_gap_for_a_stored_message(postgres_site):
    site = postgres_site
    recreate_stream(site, max_msgs=50)
    site.configure(delivery={"batch_size": 5})
    workers = [site.start() for _ in range(3)]
    published, until = 0, time.monotonic() + 3
    while time.monotonic() < until:
        site.publish(numbered(120, published))
        published += 120
        time.sleep(0.1)
    site.wait_until_acked()
    for worker in workers:
        worker.stop()
    site.drain()
    stored = [each["stream_sequence"] for each in site.records()]
    lost = set(in_gaps(site))  # Two workers can enter one gap at the same moment.
    assert sorted([*stored, *lost]) == list(range(1, published + 1))
    assert site.json("coverage", code=None)["missing"] == len(lost)


def test_what_a_mirror_filters_out_is_not_missing(site):
    site.api("STREAM.DELETE.EVENTS")
    site.add_stream("ORIGIN")
    site.add_stream(subjects=(), mirror={"name": "ORIGIN", "filter_subject": "events.test"})
    site.configure(nats={"subject": None})
    site.drain()
    for turn in 1, 2:
        site.publish([*others(4), message(), *others(7), message()])
        wait_for(lambda turn=turn: site.api("STREAM.INFO.EVENTS")["state"]["messages"] == 2 * turn)
        check(site, **({"stored": 2} if turn == 2 else {}), pending=2)
        site.drain()
    check(site, stored=4)
    assert in_gaps(site) == []


@pytest.mark.parametrize("killed", [False, True], ids=["stopped", "killed"])
def test_a_clock_that_steps_back_makes_no_gap_in_a_work_queue(site, killed):
    recreate_stream(site, retention="workqueue")
    with SteppedClock(site.server.port) as clock:
        site.configure(nats={"url": f"nats://127.0.0.1:{clock.port}"})
        daemon = site.start()
        site.publish(numbered(10))
        clock.step()
        site.publish(numbered(10, 10))
        site.wait_until_acked()
        if killed:
            daemon.kill()
            daemon.wait()
        else:
            daemon.stop()
        site.drain(numbered(10, 20))
        assert check(site, stored=30)["missing_is_exact"]
    times = {each["stream_sequence"]: each["jetstream_at_ns"] for each in site.records()}
    assert times[30] < times[1]
    assert in_gaps(site) == []


def test_a_filter_that_rarely_matches_on_a_stream_at_its_limit_makes_no_gap(site):
    recreate_stream(site, max_msgs=50)
    site.configure(nats={"subject": "events.test"})
    daemon = site.start()
    site.publish(numbered(1))
    time.sleep(1.5)  # Until the daemon has seen its pull stay open.
    for turn in range(25):
        site.publish(others(80) + numbered(turn == 12, 1))
        time.sleep(0.2)
    check(site, stored=2)
    daemon.stop()
    check(site, stored=2)
    assert in_gaps(site) == []
