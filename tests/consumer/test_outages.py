"""The server, the network and the consumer fail under a running daemon."""

import asyncio
import gc
import socket
import sys
import time
from contextlib import ExitStack, suppress

import pytest

from nats_sinks.daemon.runner import Runner
from nats_sinks.errors import CustodyError, NatsUnavailable
from nats_sinks.jetstream import pulls
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.publisher import publish
from tests.consumer.helpers import GatedStore, add_consumer, assert_holds_exactly, gaps, recreate_stream, running
from tests.support.site import numbered, wait_for


def test_a_recreated_stream_gets_new_records_for_old_sequences(site):
    site.drain(numbered(20))
    recreate_stream(site)
    site.drain(numbered(30))
    assert_holds_exactly(site, numbered(20) + numbered(30))
    assert gaps(site) == []


def test_a_recreated_consumer_stores_nothing_twice(site):
    site.drain(numbered(20))
    site.api("CONSUMER.DELETE.EVENTS.custody")
    assert "20 redelivered" in site.drain(numbered(5, 20)).stderr
    assert site.wire() == numbered(25)


def test_acks_held_while_the_stream_was_recreated_acknowledge_nothing(site):
    site.configure(delivery={"batch_size": 1}, consumer_management={"ack_wait_seconds": 60})
    site.publish(numbered(10))
    store = GatedStore.from_config(site.config)

    async def take_as_another_worker(link):
        inbox = await link.client.subscribe(link.client.new_inbox())
        await link.client.publish("$JS.API.CONSUMER.MSG.NEXT.EVENTS.custody", b"1", reply=inbox.subject)
        await inbox.next_msg(30)

    with running(site.config, store):
        assert store.entered.wait(30)
        wait_for(lambda: site.consumer()["num_ack_pending"] >= 2)
        recreate_stream(site)
        add_consumer(site, ack_wait=600 * 10**9)
        site.publish(numbered(1, 100))
        site.connected(take_as_another_worker)
        time.sleep(0.3)  # A stall, as far as the daemon can tell.
        store.gate.set()
        wait_for(lambda: b'{"n":1}' in site.segments()[0].read_bytes())
    assert site.consumer()["num_ack_pending"] == 1


def test_a_deleted_consumer_stops_the_daemon_and_is_named(site):
    daemon = site.start()
    site.api("CONSUMER.DELETE.EVENTS.custody")
    assert daemon.wait(30) == 1
    assert "custody or its stream EVENTS was deleted" in daemon.log


def test_the_daemon_outlasts_a_server_restart(site):
    daemon = site.start()
    site.publish(numbered(100))
    site.server.stop()
    daemon.wait_for_log("Lost the connection")
    time.sleep(1.5)  # Several attempts fail.
    site.server.start()
    site.publish(numbered(100, 100))
    site.wait_until_acked()
    daemon.stop()
    assert_holds_exactly(site, numbered(200))


def test_lost_acks_store_nothing_twice(site, proxy):
    proxy.drop_request(b"PUB $JS.ACK.")
    assert "redelivered" in site.drain(numbered(100)).stderr
    assert_holds_exactly(site, numbered(100))


def test_pulling_goes_on_after_a_silent_network(site, proxy):
    daemon = site.start()
    proxy.stall()
    site.publish(numbered(100))
    time.sleep(pulls._SILENCE_SECONDS + 0.3)
    proxy.resume()
    site.wait_until_acked()
    daemon.stop()
    assert_holds_exactly(site, numbered(100))


def test_a_request_ends_with_its_connection(site, proxy, monkeypatch):
    monkeypatch.setattr("nats_sinks.jetstream.connection.REQUEST_SECONDS", 600)
    proxy.drop_reply_after(b"STREAM.INFO")

    async def main():
        async with Connection(site.config.nats) as link, asyncio.timeout(30):
            await link.api("STREAM.INFO.EVENTS")

    with pytest.raises(NatsUnavailable):
        asyncio.run(main())


def test_a_dead_reader_is_noticed(site):
    async def main():
        runner = Runner(site.config)
        task = asyncio.create_task(runner.run())
        await asyncio.to_thread(wait_for, site.segments)
        runner._sources[0].connection.client._reading_task.cancel()
        async with Connection(site.config.nats) as link:
            await publish(link, numbered(5))
        await asyncio.to_thread(site.wait_until_acked)
        runner.stop()
        await task

    asyncio.run(main())
    assert sorted(site.wire()) == numbered(5)


def test_a_commit_slower_than_ack_wait_causes_no_redelivery(site):
    site.publish(numbered(10))
    store = GatedStore.from_config(site.config)
    with running(site.config, store) as errors:
        assert store.entered.wait(30)
        time.sleep(3)
        info = site.consumer()
        store.gate.set()
        site.wait_until_acked()
    assert (info["num_ack_pending"], info["delivered"]["consumer_seq"], errors) == (10, 10, [])


def test_idle_pulls_leave_no_memory_and_no_tasks_behind(site, monkeypatch):
    monkeypatch.setattr(pulls, "_EXPIRES_NS", 10**6)
    monkeypatch.setattr(pulls, "_HEARTBEAT_NS", 0)

    async def main():
        runner = Runner(site.config)
        task = asyncio.create_task(runner.run())

        async def after(count):
            while not task.done() and int(runner._sources[0]._puller._slots[0].inbox.rpartition(b".")[2] or 0) < count:
                await asyncio.sleep(0.05)
            gc.collect()
            return sys.getallocatedblocks(), len(asyncio.all_tasks())

        (blocks, tasks), (later_blocks, later_tasks) = await after(200), await after(2200)
        runner.stop()
        await task
        assert later_blocks - blocks < 1000
        assert later_tasks <= tasks + 2

    asyncio.run(main())


def until_it_works(call):
    def attempt():
        with suppress(CustodyError):
            return [call()]

    return wait_for(attempt, 90)[0]


@pytest.fixture
def cluster(site_with):
    with ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(3)]
    routes = ", ".join(f"nats://127.0.0.1:{port}" for port in ports)
    config = "server_name: n{0}\ncluster {{ name: test, listen: 127.0.0.1:{0}, routes: [{1}] }}"
    sites = [site_with(config.format(port, routes), stream=False) for port in ports]
    logs = [site.server.directory / "server.log" for site in sites]
    wait_for(lambda: any("metadata leader" in log.read_text() for log in logs), 60)
    until_it_works(lambda: sites[0].add_stream(num_replicas=3))
    return sites[0]


def test_pulling_goes_on_after_a_leader_change(cluster):
    daemon = cluster.start()
    cluster.publish(numbered(50))
    until_it_works(lambda: cluster.api("CONSUMER.LEADER.STEPDOWN.EVENTS.custody"))
    cluster.publish(numbered(50, 50))
    until_it_works(cluster.wait_until_acked)
    daemon.stop()
    assert_holds_exactly(cluster, numbered(100))
