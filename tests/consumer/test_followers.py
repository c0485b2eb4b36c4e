"""Checkpoints are published by a follower: from a durable cursor, at least once, and apart from the ACKs."""

import pytest

from nats_sinks.daemon import following
from tests.followers.helpers import drain
from tests.operations.helpers import patched
from tests.support.site import numbered, wait_for

HANGS = patched("""
import time
from nats_sinks.followers.follower import Follower
Follower._heads = lambda follower: time.sleep(600)
""")


def follow(site, subject="heads.a"):
    site.configure(ledger={"checkpoint_subject": subject})


def published(site):
    return [each.body.decode() for each in site.stream_messages("HEADS")]


@pytest.fixture
def site(site):
    site.add_stream("HEADS", ["heads.*"])
    follow(site)
    return site


def test_a_head_is_published_once_unless_its_cursor_is_lost_or_the_subject_changes(site):
    site.drain(numbered(3))
    head = site.cli("checkpoint").stdout
    site.drain()
    assert published(site).count(head) == 1
    (cursor,) = site.state.glob("followers/checkpoints/*.json")
    cursor.write_text("damaged")
    site.drain()
    assert published(site).count(head) == 2
    follow(site, "heads.b")
    site.drain()
    assert published(site).count(head) == 3


def test_a_head_that_the_connection_dropped_is_published_again(site, proxy):
    site.start()
    wait_for(lambda: published(site))
    proxy.drop_request(b"PUB heads.a")
    site.publish(numbered(1))
    assert proxy.tripped.wait(30)
    site.wait_until_acked()
    head = site.cli("checkpoint").stdout
    wait_for(lambda: head in published(site))


def test_a_head_that_the_server_refuses_is_held_and_holds_no_message(site_with, monkeypatch):
    denied = 'permissions: { publish: { deny: ["heads.a"] } }'
    site = site_with(f"authorization {{ users: [{{ user: u, password: p, {denied} }}] }}", user="u", password="p")
    site.configure(nats={"user": "u", "password": "p"})
    follow(site)
    monkeypatch.setattr(following, "FAILING_SECONDS", 0)
    assert "checkpoints stays behind" in drain(site, numbered(3), code=1)
    site.wait_until_acked()
    assert list(site.state.glob("followers/*/*.json")) == []


def test_a_follower_that_hangs_delays_no_ack_and_does_not_prevent_a_stop(site):
    daemon = site.start(command=HANGS)
    site.publish(numbered(3))
    site.wait_until_acked()
    daemon.stop()
    assert (published(site), site.wire()) == ([], numbered(3))


def test_a_head_with_a_bad_signature_stops_the_daemon(site):
    daemon = site.start()
    wait_for(lambda: published(site))
    (segment,) = site.segments()
    log = segment.name.partition(".")[0].partition("-")[0]
    # The same commit does not verify as the head of another log.
    segment.with_name(segment.name.replace(log, "0" * len(log))).write_bytes(segment.read_bytes())
    assert daemon.wait(30) == 1
    assert "The head of log" in daemon.log


def test_a_log_that_no_worker_holds_is_followed(postgres_site):
    site = postgres_site
    site.add_stream("HEADS", ["heads.*"])
    for daemon in [site.start(), site.start()]:
        for start in range(0, 40, 2):
            site.publish(numbered(2, start))
        site.wait_until_acked()
        daemon.stop()
    follow(site)
    site.drain()
    heads = site.cli("checkpoint").stdout
    last_by_log = {note.partition("\n")[0]: note for note in published(site)}
    assert len(last_by_log) == 2 and all(note in heads for note in last_by_log.values())
