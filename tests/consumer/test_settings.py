"""The consumer is made, checked or refused at start."""

import pytest

from tests.consumer.helpers import add_consumer, error_line, gaps, needs_server
from tests.support.site import message, numbered


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("max_deliver", 5),
        ("ack_policy", "all"),
        ("headers_only", True),
        ("deliver_subject", "pushed"),
        ("filter_subject", "events.other"),
    ],
)
def test_an_unsafe_consumer_is_refused_by_the_name_of_its_setting(site, setting, value):
    add_consumer(site, **{setting: value})
    assert setting in error_line(site)


@pytest.mark.parametrize("limit", [{"max_batch": 3}, {"max_bytes": 1000}, {"max_ack_pending": 7}], ids=str)
def test_pulls_keep_within_the_consumers_limits(site, limit):
    add_consumer(site, max_expires=10**9, **limit)
    site.drain(numbered(100))
    assert site.wire() == numbered(100)


def test_a_message_above_the_consumers_max_bytes_stops_the_daemon(site):
    add_consumer(site, max_bytes=1000)
    assert "max_bytes" in site.drain([message(b"x" * 2000)], code=1).stderr


def test_a_new_consumer_keeps_within_the_servers_limit(site_with):
    site = site_with("jetstream { limits { max_ack_pending: 50 } }")
    site.drain(numbered(200))
    assert site.consumer()["config"]["max_ack_pending"] == 50


def test_bind_only_never_creates_the_consumer(site):
    site.configure(consumer_management={"mode": "bind_only"})
    assert "does not exist" in error_line(site)
    add_consumer(site)
    assert "3 stored" in site.drain(numbered(3)).stderr


def test_only_reconcile_changes_an_existing_consumer(site):
    add_consumer(site, ack_wait=60 * 10**9, description="theirs")
    site.drain()
    assert site.consumer()["config"]["ack_wait"] == 60 * 10**9
    site.configure(consumer_management={"mode": "reconcile"})
    site.drain()
    config = site.consumer()["config"]
    assert config["ack_wait"] == 2 * 10**9
    assert config["description"] == f"theirs [nats-custody store {site.notices('store')[0]['id']}]"


def test_a_filter_that_the_stream_never_matches_is_refused(site):
    site.configure(nats={"subject": "evnets.>"})
    assert "nats.subject" in error_line(site)


def test_several_filters_take_only_their_subjects(site):
    needs_server(site, (2, 10, 0))
    site.configure(nats={"subject": None}, consumer_management={"filter_subjects": ["events.c", "events.a"]})
    site.drain([message(subject=f"events.{name}") for name in "abcb"])
    assert [record["subject"] for record in site.records()] == ["events.a", "events.c"]
    assert gaps(site) == []


def test_a_jetstream_domain_is_used(site_with):
    site = site_with("jetstream { domain: hub }")
    site.configure(nats={"domain": "edge"})
    assert "nats.domain" in error_line(site)
    site.configure(nats={"domain": "hub"})
    site.drain(numbered(5))
    assert [record["stream_sequence"] for record in site.records()] == [1, 2, 3, 4, 5]


def test_test_sink_changes_nothing(site):
    site.add_dlq()
    site.publish(numbered(3))

    def everything():
        files = {path: path.is_file() and path.read_bytes() for path in site.directory.rglob("*")}
        ours = {path: data for path, data in files.items() if not path.is_relative_to(site.server.directory)}
        return ours, [site.api(f"STREAM.INFO.{name}")["state"] for name in ("EVENTS", "REJECTS")]

    before = everything()
    assert site.json("test-sink")["ok"]
    assert everything() == before
    site.drain()
    site.publish(numbered(3))
    site.configure(consumer_management={"mode": "reconcile", "ack_wait_seconds": 9})
    before = everything()
    assert site.json("test-sink")["ok"]
    assert everything() == before
    assert site.consumer()["config"]["ack_wait"] == 2 * 10**9
    assert site.consumer()["num_pending"] == 3
