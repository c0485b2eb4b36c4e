"""`run` and `test-sink` agree about a consumer that would lose messages, or deliver none."""

import pytest

from tests.consumer.helpers import add_consumer, needs_server, recreate_stream
from tests.startup.helpers import assert_both_refuse, consumer_count, details, failures
from tests.support.site import numbered

HOUR = 3600 * 10**9


def test_a_filter_that_left_the_config_is_refused_or_reconciled(site):
    add_consumer(site, filter_subject="events.a")
    site.configure(nats={"subject": None})
    assert_both_refuse(site, "asks for the whole stream")
    site.configure(consumer_management={"mode": "reconcile"})
    site.cli("test-sink")
    site.drain()
    assert "3 stored" in site.drain(numbered(3, subject="events.b")).stderr


def test_a_filter_that_takes_the_whole_stream_is_no_difference(site):
    add_consumer(site)
    site.configure(nats={"subject": None})
    assert "3 stored" in site.drain(numbered(3)).stderr


def test_bind_only_takes_the_consumers_filter_unless_the_config_has_one(site):
    add_consumer(site, filter_subject="events.a")
    site.configure(nats={"subject": None}, consumer_management={"mode": "bind_only"})
    assert "its own filter events.a" in details(site)["consumer"]
    site.configure(nats={"subject": ">"})
    assert_both_refuse(site, "asks for the whole stream")


def test_a_consumer_that_expires_is_refused_or_reconciled_on_an_interest_stream(site):
    recreate_stream(site, retention="interest")
    add_consumer(site, inactive_threshold=HOUR)
    assert_both_refuse(site, "inactive_threshold")
    site.configure(consumer_management={"mode": "reconcile"})
    site.cli("test-sink")
    site.drain()
    assert not site.consumer()["config"].get("inactive_threshold")


def test_a_consumer_in_memory_is_refused_on_an_interest_stream(site):
    recreate_stream(site, retention="interest")
    add_consumer(site, mem_storage=True)
    assert_both_refuse(site, "mem_storage")


def test_an_interest_stream_that_expires_consumers_is_refused_before_one_is_made(site):
    needs_server(site, (2, 10, 0))
    recreate_stream(site, retention="interest", consumer_limits={"inactive_threshold": HOUR})
    assert_both_refuse(site, "consumer_limits.inactive_threshold")
    assert consumer_count(site) == 0


@pytest.mark.parametrize("retention", ["limits", "workqueue"])
def test_expiry_is_allowed_where_the_next_consumer_gets_every_message(site, retention):
    recreate_stream(site, retention=retention)
    add_consumer(site, inactive_threshold=HOUR)
    assert "inactive_threshold" in site.drain(numbered(1)).stderr
    site.configure(consumer_management={"deliver_policy": "new"})
    assert "deliver_policy new" in failures(site)["consumer"]


def test_what_reconcile_cannot_mend_fails_the_test_too(site):
    add_consumer(site, ack_policy="all")
    site.configure(consumer_management={"mode": "reconcile"})
    assert_both_refuse(site, "ack_policy")


def test_a_paused_consumer_fails_a_drain_and_is_waited_for_by_a_daemon(site):
    needs_server(site, (2, 11, 0))
    add_consumer(site, pause_until="2200-01-01T00:00:00Z")
    site.publish(numbered(3))
    assert_both_refuse(site, "paused until 2200")
    site.start().wait_for_log("paused until 2200")
    site.api("CONSUMER.PAUSE.EVENTS.custody")
    site.wait_until_acked()


def test_priority_groups_are_refused(site):
    needs_server(site, (2, 11, 0))
    add_consumer(site, priority_groups=["a"], priority_policy="overflow")
    assert_both_refuse(site, "priority_groups")


@pytest.mark.parametrize(
    ("stream", "cause"), [({"max_consumers": 1}, "max_consumers"), ({"retention": "workqueue"}, "only one consumer")]
)
def test_a_stream_with_no_place_for_our_consumer(site, stream, cause):
    recreate_stream(site, **stream)
    add_consumer(site)
    site.configure(nats={"consumer": "second"})
    assert cause in failures(site)["consumer"]
    site.drain(code=1)


def test_a_checkpoint_subject_that_loops(site):
    site.configure(nats={"subject": None}, ledger={"checkpoint_subject": "events.heads"})
    assert_both_refuse(site, "own filter", "checkpoints")
