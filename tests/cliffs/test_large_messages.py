"""A large message costs a few times its size, and nothing once it has passed."""

import json
import random
import tracemalloc

import pytest

from nats_sinks.jetstream.connection import Connection
from tests.consumer.helpers import add_consumer
from tests.identity.helpers import drain
from tests.support.site import message

KIB, MIB = 2**10, 2**20
BUDGET = 128 * KIB


@pytest.fixture
def pulls(monkeypatch):
    """The request of each pull that a daemon in this process sends."""
    sent, send = [], Connection.send

    def noting(connection, commands):
        if b".CONSUMER.MSG.NEXT." in commands[:100]:
            sent.append(json.loads(commands.split(b"\r\n")[1]))
        return send(connection, commands)

    monkeypatch.setattr(Connection, "send", noting)
    return sent


def test_pulls_shrink_again_after_a_large_message(site_with, pulls):
    site = site_with("max_payload: 1MB\nmax_pending: 1200KB")
    site.configure(delivery={"batch_bytes": 2 * BUDGET})
    site.publish([message(b"x" * 1000 * KIB), *[message(b"y" * 10 * KIB)] * 500])
    drain(site)
    assert "Slow Consumer" not in (site.server.directory / "server.log").read_text()
    assert len([each for each in pulls if each["max_bytes"] > BUDGET]) <= 2
    assert len(pulls) < 60
    assert site.consumer()["delivered"]["consumer_seq"] == 501


def test_a_large_message_that_comes_again_is_not_starved(site):
    """Server 2.9 lets a redelivery that fits no pull wait out `ack_wait` once more."""
    site.configure(delivery={"batch_bytes": 2 * BUDGET}, consumer_management={"ack_wait_seconds": 1})
    add_consumer(site, ack_wait=10**9)
    site.publish([message(b"x" * 2 * BUDGET)])

    async def take_and_drop(link):
        inbox = await link.client.subscribe("dropped")
        await link.client.publish("$JS.API.CONSUMER.MSG.NEXT.EVENTS.custody", b"1", reply="dropped")
        await inbox.next_msg(10)

    site.connected(take_and_drop)
    drain(site)
    assert site.consumer()["ack_floor"]["stream_seq"] == 1


def test_a_burst_of_large_messages_takes_a_few_times_the_memory_of_one(site_with):
    size, site = 6 * MIB, site_with("max_payload: 8MB")
    site.configure(delivery={"batch_bytes": MIB})
    drain(site, [message()])
    site.publish([message(random.Random(0).randbytes(size))] * 8)
    tracemalloc.start()
    try:
        drain(site)
        drain(site, [message()])  # A start reads the last records.
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak / size < 7.5, "base64 adds a third to each copy, and encoders reserve half as much again"
    assert site.consumer()["ack_floor"]["stream_seq"] == 10
