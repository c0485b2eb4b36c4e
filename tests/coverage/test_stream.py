"""Every sequence of a real stream is accounted for."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.consumer.helpers import add_consumer, bad, recreate_stream
from tests.support.site import message, numbered, wait_for

CLASSES = (
    "stored",
    "duplicate",
    "quarantined",
    "erased",
    "pending",
    "missing",
    "unknown",
    "passed_over",
    "filtered_out",
)


def check(site, *arguments, exact=True, fails=False, **expected):
    """Classes that are not named must be empty."""
    result = site.json("coverage", *arguments, code=1 if fails or expected.get("missing") else 0)
    assert {name: result[name] for name in CLASSES if result[name]} == expected
    assert result["missing_is_exact"] is exact
    return result


def purge(site):
    site.api("STREAM.PURGE.EVENTS")


def other(count):
    return numbered(count, subject="events.other")


def test_what_a_limit_dropped_while_the_daemon_was_down_is_missing(any_site):
    recreate_stream(any_site, max_msgs=100)
    any_site.drain(numbered(7))
    any_site.publish(numbered(500))
    check(any_site, stored=7, missing=400, pending=100)
    any_site.drain()
    assert check(any_site, stored=107, missing=400)["streams"][0]["missing_ranges"] == [[8, 407]]


def test_a_first_run_on_an_empty_stream_counts_as_having_run(site):
    recreate_stream(site, max_msgs=100)
    site.drain()
    site.publish(numbered(500))
    assert "MISSING: 400 messages of EVENTS never reached custody: 1-400." in site.cli("coverage", code=1).stdout
    site.drain()
    check(site, stored=100, missing=400)


def test_a_backlog_is_pending_until_it_is_purged(site):
    site.drain(numbered(3))
    site.publish(numbered(4))
    check(site, stored=3, pending=4)
    purge(site)
    check(site, stored=3, missing=4)


def test_a_deleted_message_is_missing_only_if_it_was_not_stored(site):
    site.drain(numbered(3))
    site.publish(numbered(4))
    for sequence in 2, 5, 7:
        site.api("STREAM.MSG.DELETE.EVENTS", {"seq": sequence})
    check(site, stored=3, pending=2, missing=2)
    site.drain()
    assert check(site, stored=5, missing=2)["streams"][0]["missing_ranges"] == [[5, 5], [7, 7]]


def test_the_table_counts_the_ranges_that_it_leaves_out(site):
    site.drain()
    site.publish(numbered(241))

    async def delete(link):
        for sequence in range(2, 241, 2):
            await link.api("STREAM.MSG.DELETE.EVENTS", {"seq": sequence})

    site.connected(delete)
    assert "2, 4, 6, 8, 10 and 115 more ranges." in site.cli("coverage", code=1).stdout


def test_what_leaves_a_work_queue_on_our_ack_is_not_missing(site):
    recreate_stream(site, retention="workqueue")
    site.drain(numbered(20))
    site.publish(numbered(2))
    check(site, stored=20, pending=2)


def test_what_left_under_a_narrower_filter_is_unknown(site):
    site.configure(nats={"subject": "events.test"})
    site.drain(numbered(2))
    site.publish(other(3) + numbered(1))
    check(site, stored=2, pending=1, filtered_out=3)
    purge(site)
    assert check(site, exact=False, fails=True, stored=2, unknown=4)["possibly_missing"] == 4


def test_a_subject_added_to_the_stream_later_is_not_taken_for_a_loss(site):
    site.drain(numbered(2))
    site.publish(numbered(1))
    purge(site)
    site.drain()
    site.api("STREAM.UPDATE.EVENTS", {"name": "EVENTS", "subjects": ["events.>", "theirs.>"]})
    site.publish(numbered(3, subject="theirs.x"))
    purge(site)
    check(site, exact=False, stored=2, missing=1, unknown=3)
    site.drain(numbered(1))
    check(site, exact=False, stored=3, missing=1, unknown=3)

    site.api("STREAM.UPDATE.EVENTS", {"name": "EVENTS", "subjects": ["events.>"]})
    site.drain()
    site.publish(numbered(5))
    purge(site)
    check(site, exact=False, stored=3, missing=6, unknown=3)


def test_a_running_daemon_notices_that_its_filter_no_longer_covers_the_stream(site):
    site.start()
    site.api("STREAM.UPDATE.EVENTS", {"name": "EVENTS", "subjects": ["events.>", "theirs.>"]})
    wait_for(lambda: [source["complete"] for source in site.notices("source")] == [True, False])


def test_what_left_before_the_first_start_is_unknown(site):
    site.publish(numbered(5))
    purge(site)
    site.drain(numbered(2))
    check(site, stored=2, unknown=5)


def test_what_another_client_took_from_our_consumer_is_passed_over(site):
    site.drain(numbered(2))
    site.publish(numbered(3))
    site.api("CONSUMER.DELETE.EVENTS.custody")
    add_consumer(site, deliver_policy="new")
    assert "Run the daemon" in check(site, fails=True, stored=2, passed_over=3)["notes"][0]


def test_the_sequences_of_a_recreated_stream_count_anew(site):
    site.drain(numbered(5))
    recreate_stream(site)
    site.publish(numbered(8))
    check(site, exact=False, fails=True, stored=5, pending=8)
    site.api("STREAM.MSG.DELETE.EVENTS", {"seq": 8})
    site.drain()
    assert check(site, exact=False, stored=12, missing=1)["streams"][0]["lives"] == 2


def test_a_recreated_stream_that_begins_where_the_old_one_ended_makes_the_figure_a_bound(site):
    site.drain(numbered(5))
    recreate_stream(site, max_msgs=3)
    site.publish(numbered(8))
    assert check(site, exact=False, fails=True, stored=5, pending=3, unknown=5)["streams"][0]["maybe_recreated"]
    site.drain()
    assert check(site, exact=False, fails=True, stored=8, unknown=5)["possibly_missing"] == 5


def test_a_new_consumer_on_the_old_stream_leaves_the_figure_exact(site):
    site.drain(numbered(5))
    purge(site)
    site.api(f"CONSUMER.DELETE.EVENTS.{site.json('show-effective-config')['nats']['consumer']}")
    site.publish(numbered(3))
    check(site, stored=5, pending=3)
    site.drain()
    check(site, stored=8)


def test_a_restored_stream_counts_anew_from_where_its_backup_ended(site):
    def copy(source, target):
        site.server.stop()
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(source, target)
        site.server.start()

    data, backup = site.server.directory / "jetstream", site.directory / "backup"
    site.drain(numbered(5))
    copy(data, backup)
    site.drain(numbered(5))
    copy(backup, data)
    site.publish(numbered(3))
    check(site, exact=False, fails=True, stored=10, pending=3)
    site.drain()
    site.publish(numbered(1))
    purge(site)
    check(site, exact=False, stored=13, missing=1)


def test_a_deleted_stream_makes_the_figure_a_bound(site):
    site.drain(numbered(2))
    site.api("STREAM.DELETE.EVENTS")
    assert "does not exist" in check(site, exact=False, fails=True, stored=2)["notes"][0]


def test_without_the_server_missing_is_what_the_daemon_noticed_and_a_bound(site):
    recreate_stream(site, max_msgs=10)
    site.drain(numbered(1))
    site.drain(numbered(15))
    site.publish(numbered(30))
    check(site, "--offline", exact=False, stored=11, missing=5)
    site.server.stop()
    said = site.cli("coverage", code=1).stdout
    assert "could not be asked" in said and "more may be missing" in said and "MISSING: 5 messages" in said


def test_the_logs_of_several_workers_add_up(postgres_site):
    site = postgres_site
    site.configure(delivery={"batch_size": 5})
    workers = [site.start(), site.start()]
    site.publish(numbered(400))
    site.wait_until_acked()
    for worker in workers:
        worker.stop()
    assert len({each["log"] for each in site.json("verify")["logs"] if each["entries"] > 3}) == 2
    check(site, stored=400)


@pytest.mark.parametrize("retention", ["limits", "workqueue"])
def test_nothing_seems_missing_while_the_daemon_writes(site, retention):
    recreate_stream(site, retention=retention)
    site.drain(numbered(1))
    site.start()
    with ThreadPoolExecutor(1) as pool:
        looking = pool.submit(lambda: [site.json("coverage") for _ in range(5)])
        while not looking.done():
            site.publish(numbered(20))
    assert {result[name] for result in looking.result() for name in CLASSES[5:]} == {0}


def test_a_replayed_or_erased_message_counts_once(site):
    site.configure(pre_sink_policy={"rules": [{"subject": "events.late", "require_priority": True}]})
    site.drain([message(subject="events.late"), message(), bad()])
    site.configure(pre_sink_policy=None, retention={"rules": [{"subject": "events.late", "keep": "0.001s"}]})
    site.cli("quarantine replay", code=None)
    assert sum(check(site, stored=2, quarantined=1)["reasons"].values()) == 1
    site.cli("retention apply", "--yes")
    assert check(site, stored=1, erased=1, quarantined=1)["streams"][0]["lives"] == 1
