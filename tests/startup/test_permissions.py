"""A denied permission is named: by `test-sink`, by a drain, and by the probes of a running daemon."""

import asyncio
import json
import signal

import pytest

from nats_sinks.jetstream.acks import Acker
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.consumer import Consumer
from nats_sinks.jetstream.permissions import PermissionWatch
from nats_sinks.records.batch import Batch
from tests.consumer.helpers import add_consumer, bad
from tests.operations.helpers import probes, scrape, wait_for_state
from tests.startup.helpers import consumer_count, details, failures
from tests.support.site import numbered, wait_for

ACK = "publish", "$JS.ACK.EVENTS.custody.>"
PULL = "publish", "$JS.API.CONSUMER.MSG.NEXT.EVENTS.custody"
LOOKUP = "publish", "$JS.API.CONSUMER.INFO.EVENTS.custody"
CREATE = "publish", "$JS.API.CONSUMER.CREATE.EVENTS.custody"
INBOXES = "subscribe", "_INBOX.custody.*.*"
LETTERS = "publish", "rejects.events"


def users(permissions, **settings):
    daemon = {"user": "daemon", "password": "d", "permissions": permissions}
    account = {"jetstream": "enabled", "users": [{"user": "admin", "password": "a"}, daemon]}
    return json.dumps({**settings, "accounts": {"A": account}}, indent=1)


@pytest.fixture
def site(site_with):
    site = site_with(users({}), user="admin", password="a")
    site.configure(nats={"user": "daemon", "password": "d"})
    return site


def permit(site, permissions):
    log = site.server.directory / "server.log"
    reloads = log.read_text().count("Reloaded server configuration")
    jetstream = {"store_dir": str(site.server.directory)}  # A reload forgets the command line's.
    (site.server.directory / "server.conf").write_text(users(permissions, jetstream=jetstream))
    site.server.process.send_signal(signal.SIGHUP)
    wait_for(lambda: log.read_text().count("Reloaded server configuration") > reloads)


def deny(site, action, subject):
    permit(site, {action: {"deny": [subject]}})


@pytest.mark.parametrize("permission", [ACK, PULL, LOOKUP, CREATE, LETTERS], ids=lambda each: each[1])
def test_the_test_and_a_drain_name_the_permission(site, permission):
    site.add_dlq()
    site.publish([*numbered(3), bad()])
    deny(site, *permission)
    named = " to ".join(permission)
    (detail,) = failures(site).values()
    assert named in detail
    assert consumer_count(site) == 0
    assert named in site.drain(code=1).stderr.splitlines()[-1]


def test_the_inbox_is_named(site):
    allowed, named = "_INBOX.*.*", INBOXES[1]
    site.publish(numbered(3))
    permit(site, {"subscribe": {"allow": [allowed]}})
    (detail,) = failures(site).values()
    assert f"subscribe to {named}" in detail
    assert f"subscribe to {named}" in site.drain(code=1).stderr.splitlines()[-1]


def test_checkpoints_need_their_permission_and_healing_is_only_mentioned(site):
    site.configure(ledger={"checkpoint_subject": "heads"})
    deny(site, "publish", "heads")
    assert "publish to heads" in failures(site)["checkpoints"]
    deny(site, "publish", "$JS.API.STREAM.MSG.GET.EVENTS")
    assert "$JS.API.STREAM.MSG.GET.EVENTS" in details(site)["permissions"]


def test_no_subscriber_hears_the_checks(site):
    site.add_dlq()
    site.configure(ledger={"checkpoint_subject": "heads"})

    async def listen(link):
        subjects = "heads", LETTERS[1], ACK[1], PULL[1], CREATE[1]
        subscriptions = [await link.client.subscribe(subject) for subject in subjects]
        await link.api("INFO")
        await asyncio.to_thread(site.cli, "test-sink")
        await link.api("INFO")
        return sum(each.pending_msgs for each in subscriptions)

    assert site.connected(listen) == 0


@pytest.mark.parametrize("permission", [ACK, PULL, LOOKUP, INBOXES], ids=lambda each: each[1])
def test_a_denial_that_begins_and_ends_while_it_runs(site, address, permission):
    site.configure(delivery={"batch_size": 4})
    daemon = site.start()
    site.publish(numbered(3))
    wait_for(lambda: scrape(address)["messages_acked_total"] == 3)
    deny(site, *permission)
    site.publish(numbered(10, 3))
    assert wait_for_state(address, "denied")["denied"] == [" to ".join(permission)]
    assert probes(address) == (200, 503)
    assert permission[1] in daemon.log
    if permission == ACK:
        assert scrape(address)["messages_acked_total"] == 3
    permit(site, {})
    site.wait_until_acked()
    assert wait_for_state(address, "idle")["denied"] == []
    if permission == ACK:
        assert scrape(address)["messages_acked_total"] == 13
    daemon.stop()
    assert sorted(site.wire()) == sorted(numbered(13))


def test_a_message_with_no_reply_subject_is_not_acknowledged(site):
    add_consumer(site)
    reply, counted = b"$JS.ACK.EVENTS.custody.1.9.9.1.0", []
    batch = Batch(*([1, 2] for _ in Batch.__struct_fields__))
    batch.replies = [reply, b""]

    async def main():
        async with Connection(site.config.nats) as link:
            consumer = Consumer(link, site.config)
            await consumer.bind()
            acker = Acker(link, consumer, PermissionWatch(link), counted.append)
            epoch = link.epoch
            acker.in_progress([b""])
            acker.give_back([b"", reply])
            assert not await acker.ack(batch[1:])
            assert (await acker.ack(batch)).replies == [reply]
            await consumer.refresh()
            assert link.epoch == epoch

    asyncio.run(main())
    assert [each.replies for each in counted] == [[reply]]


def test_republish_names_a_denied_prefix_and_takes_turns_with_the_daemon(site):
    site.add_stream("REPLAY", ["replay.>"])
    site.drain(numbered(3))
    arguments = "--subject", ">", "--to", "replay"
    permit(site, {"publish": {"deny": ["replay.>", "$JS.API.STREAM.NAMES"]}})
    assert "grant replay.>" in site.cli("republish", *arguments, code=1).stderr
    permit(site, {"publish": {"deny": ["$JS.API.STREAM.NAMES"]}})
    site.start()
    assert "Entered in the log" in site.cli("republish", *arguments).stderr
    assert len(site.stream_messages("REPLAY")) == 3
