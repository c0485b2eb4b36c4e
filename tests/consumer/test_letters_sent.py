"""The log says how far dead letters are out, and an erased record does not cost an excluded message its letter."""

import time

from nats_sinks.store.plugins import open_store
from tests.admission.helpers import deliver_again, letters, original
from tests.consumer.helpers import bad
from tests.operations.helpers import patched
from tests.retention.helpers import apply, exported
from tests.support.site import message, numbered, wait_for

ENTERS_NO_NOTICE = patched("""
from nats_sinks.daemon.letters_sent import LettersSent
LettersSent.acknowledged = lambda *_: None
""")


def notices(site):
    return site.notices("letters_sent")


def covered(site):
    """The sequences of the quarantine records that some notice covers."""
    said = notices(site)
    with open_store(site.config) as store:
        return {
            record.stream_sequence
            for ref, record in store.reader().find("quarantine", "any quarantine")
            for notice in said
            if ref.index < notice["sizes"].get(ref.log, 0)
            and (notice["through"] is None or record.stream_sequence <= notice["through"])
        }


def test_a_drain_covers_its_letters_and_an_idle_daemon_adds_nothing(any_site):
    site = any_site
    site.add_dlq()
    site.drain([bad(), *numbered(3), bad()])
    assert covered(site) == {1, 5}
    last = notices(site)[-1]
    assert (last["stream"], last["consumer"], last["through"]) == ("EVENTS", "custody", None)
    head = site.cli("checkpoint").stdout
    site.drain()
    daemon = site.start()
    time.sleep(1.5)
    daemon.stop()
    assert site.cli("checkpoint").stdout == head
    site.cli("verify")


def test_without_a_dlq_there_is_no_notice(site):
    site.drain([bad()])
    assert notices(site) == []


def test_a_running_daemon_covers_its_letters_with_about_one_notice_a_second(site):
    site.add_dlq()
    started = time.monotonic()
    site.start()
    for _ in range(30):
        site.publish([bad()])
        time.sleep(0.05)
    wait_for(lambda: covered(site) == set(range(1, 31)))
    assert len(notices(site)) <= time.monotonic() - started + 1


def test_a_letter_that_waits_in_an_outage_is_not_covered(site):
    site.add_dlq()
    daemon = site.start()
    site.publish([bad()])
    wait_for(lambda: covered(site) == {1})
    site.api("STREAM.DELETE.REJECTS")
    site.publish([bad(), *numbered(3)])
    daemon.wait_for_log("Holding rejected messages")
    daemon.stop()
    assert covered(site) == {1}
    site.add_dlq()
    site.start()
    wait_for(lambda: covered(site) == {1, 2})


def test_it_keeps_trying_while_another_worker_holds_an_earlier_message(site):
    async def take(link):
        inbox = await link.client.subscribe(link.client.new_inbox())
        await link.client.publish("$JS.API.CONSUMER.MSG.NEXT.EVENTS.custody", b"1", reply=inbox.subject)
        return (await inbox.next_msg(30)).reply

    site.add_dlq()
    site.configure(consumer_management={"ack_wait_seconds": 600})
    site.drain()
    site.publish([message(), bad()])
    reply = site.connected(take)
    site.start()
    wait_for(lambda: letters(site) and notices(site)[-1]["through"] == 0)
    count = len(notices(site))
    time.sleep(2.5)
    assert (covered(site), len(notices(site))) == (set(), count)
    site.connected(lambda link: link.request(reply, b"+ACK"))
    wait_for(lambda: covered(site) == {2})


def test_a_start_covers_the_letters_of_a_daemon_that_died_before_its_notice(site):
    site.add_dlq()
    daemon = site.start(command=ENTERS_NO_NOTICE)
    wait_for(lambda: notices(site))
    site.publish([bad()])
    site.wait_until_acked()
    daemon.kill()
    daemon.wait()
    assert covered(site) == set()
    site.start()
    wait_for(lambda: covered(site) == {1})


def test_an_excluded_message_that_comes_again_after_its_erasure_goes_to_the_dlq(site):
    site.add_dlq()
    site.configure(
        pre_sink_policy={"rules": [{"subject": "events.secret", "allowed_classifications": ["PUBLIC"]}]},
        retention={"rules": [{"subject": ">", "keep": "0s"}]},
    )
    site.drain([secret := message(b"only copy", subject="events.secret"), bad(), message()])
    apply(site)
    assert [each["status"] for each in exported(site)] == ["erased"] * 3
    site.api("STREAM.DELETE.REJECTS")
    site.add_dlq()
    assert "3 redelivered" in deliver_again(site).stderr
    assert [(original(letter), letter["reason"]) for letter in letters(site)] == [(secret, "policy_excluded")]
