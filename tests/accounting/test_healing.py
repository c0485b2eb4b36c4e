"""The daemon fetches what the consumer has passed, no log has, and the stream still holds."""

from tests.accounting.helpers import check, in_gaps, others, store_behind_consumer
from tests.consumer.helpers import add_consumer, bad, needs_server
from tests.operations.helpers import patched
from tests.startup.test_permissions import deny, permit, users
from tests.support.site import message, numbered

DIES_AFTER_ONE_COMMIT = patched("""
import os
from nats_sinks_file.log import FileLog
write = FileLog.append
def dying(log, batch):
    write(log, batch)
    os._exit(9)
FileLog.append = dying
""")


def test_healed_messages_are_stored_whole_and_once(any_site):
    odd = [message(b"", id="empty"), message(b"\xff\x00", [("A", "1"), ("A", "2")], "events.b.c")]
    store_behind_consumer(any_site, numbered(3), numbered(20, 3) + odd)
    any_site.drain(numbered(2, 23))
    any_site.assert_holds(numbered(25) + odd)
    assert check(any_site, stored=27)["missing_is_exact"]


def test_under_a_narrow_filter_only_our_messages_are_healed(site):
    site.configure(nats={"subject": "events.test"})
    store_behind_consumer(site, numbered(2), others(70) + numbered(3, 2) + others(5) + numbered(1, 5) + others(2))
    check(site, code=1, stored=2, passed_over=4)
    site.drain()
    site.assert_holds(numbered(6))
    assert check(site, stored=6)["filtered_out"] == 77


def test_each_of_several_filters_is_healed(site):
    needs_server(site, (2, 10))
    site.configure(nats={"subject": None}, consumer_management={"filter_subjects": ["events.test", "events.b.*"]})
    ours = [message(subject="events.b.x"), *numbered(2, 1), message(subject="events.b.y")]
    store_behind_consumer(site, numbered(1), [each for own in ours for each in (*others(3), own)])
    site.drain()
    site.assert_holds(numbered(1) + ours)
    check(site, stored=5)


def test_what_a_new_consumer_skipped_is_healed(site):
    site.drain(numbered(2))
    site.publish(numbered(3, 2))
    site.api("CONSUMER.DELETE.EVENTS.custody")
    add_consumer(site, deliver_policy="new")
    site.configure(consumer_management={"deliver_policy": "new", "ack_wait_seconds": None})
    site.drain()
    site.assert_holds(numbered(5))


def test_a_healed_message_that_is_rejected_gets_its_letter(site):
    site.add_dlq()
    store_behind_consumer(site, numbered(2), [bad(b"1"), *numbered(2, 2)])
    site.api("STREAM.DELETE.REJECTS")
    site.add_dlq()
    site.drain()
    check(site, stored=4, quarantined=1)
    assert len(site.stream_messages("REJECTS")) == 1


def test_a_letter_is_sent_though_the_daemon_died_just_after_healing_its_message(site):
    site.add_dlq()
    store_behind_consumer(site, numbered(2), [bad(b"1")])
    site.api("STREAM.DELETE.REJECTS")
    site.add_dlq()
    assert site.start(wait=False, command=DIES_AFTER_ONE_COMMIT).wait(30) == 9
    assert site.stream_messages("REJECTS") == []
    site.drain()
    check(site, stored=2, quarantined=1)
    assert len(site.stream_messages("REJECTS")) == 1


def test_healing_goes_on_after_a_kill(site):
    store_behind_consumer(site, numbered(2), numbered(300, 2))
    site.configure(delivery={"batch_size": 10})
    assert site.start(wait=False, command=DIES_AFTER_ONE_COMMIT).wait(30) == 9
    halfway = site.json("coverage", code=1)
    assert 2 < halfway["stored"] == 302 - halfway["passed_over"] < 302
    site.drain()
    site.assert_holds(numbered(302))
    check(site, stored=302)
    assert in_gaps(site) == []


def test_without_the_permission_the_daemon_stops_and_names_it(site_with):
    site = site_with(users({}), user="admin", password="a")
    site.configure(nats={"user": "daemon", "password": "d"})
    deny(site, "publish", "$JS.API.STREAM.MSG.GET.EVENTS")
    store_behind_consumer(site, numbered(2), numbered(3, 2))
    for arguments in ["--drain"], []:
        said = site.cli("run", *arguments, code=1).stderr
        assert "$JS.API.STREAM.MSG.GET.EVENTS" in said and "EVENTS 3-5" in said
    check(site, code=1, stored=2, passed_over=3)
    permit(site, {})
    site.drain()
    check(site, stored=5)


def test_after_a_restored_store_is_healed_retention_waits_for_a_review_of_the_holds(site):
    site.configure(retention={"rules": [{"subject": "events.>", "keep": "0.001s"}]})
    store_behind_consumer(site, numbered(2), numbered(3, 2))
    site.drain()
    assert "hold review" in site.cli("retention apply", "--yes", code=1).stderr
    check(site, stored=5)
    site.cli("hold review", "--authority", "Counsel", "--reason", "No hold was lost")
    site.cli("retention apply", "--yes")
    assert check(site)["erased"] == 5
