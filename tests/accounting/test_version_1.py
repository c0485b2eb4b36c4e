"""A store of version 1 has no watermarks, and its notices name no generation."""

from nats_sinks.records.record import Notice
from nats_sinks.store.plugins import open_store
from tests.accounting.helpers import accept, check, in_gaps, lose, spans
from tests.operations.helpers import patched
from tests.support.site import numbered

WITHOUT_ACCOUNTING = patched("""
import asyncio
from nats_sinks.daemon.accountant import Accountant
Accountant.knows_stream = Accountant.may_pull = True
Accountant.close_books = Accountant.finish = lambda self: asyncio.sleep(0)
Accountant.keep_up = lambda self: asyncio.Event().wait()
""")


def drain_as_version_1(site, messages):
    site.publish(messages)
    daemon = site.start("--drain", wait=False, command=WITHOUT_ACCOUNTING)
    assert daemon.wait(30) == 0, daemon.log


def add_notices_of_version_1(site, gap=None):
    since_ns = site.records()[0]["jetstream_at_ns"]
    consumer = {"consumer": "custody", "created": site.consumer()["created"], "complete": True, "filters": ["events.>"]}
    start = {"first_sequence": 1, "stream_first": 1, "stream_first_at_ns": since_ns, "maybe_recreated": False}
    notices = [Notice.of("source", stream="EVENTS", **consumer, **start)]
    if gap:
        count = gap[1] - gap[0] + 1
        notices.append(Notice.of("gap", stream="EVENTS", since_ns=since_ns, exact=True, count=count, sequences=[gap]))
    with open_store(site.config) as store, store.log.maintenance():
        store.log.add_notices(notices)
    assert site.notices("watermark") == []


def test_a_real_loss_stays_and_one_that_had_no_notice_gets_one(site):
    drain_as_version_1(site, numbered(2))
    lose(site, 5)
    drain_as_version_1(site, numbered(2))
    add_notices_of_version_1(site, gap=(3, 5))
    check(site, code=1, stored=4, missing=5)
    site.drain(numbered(1))
    assert in_gaps(site) == [3, 4, 5, 6, 7]
    assert sorted(spans(accept(site))) == [([[3, 5]], True), ([[6, 7]], True)]
    check(site, stored=5, missing=5, accepted=5)


def test_a_gap_for_stored_messages_is_no_loss(site):
    drain_as_version_1(site, numbered(6))
    add_notices_of_version_1(site, gap=(2, 4))
    site.api("STREAM.PURGE.EVENTS")
    assert check(site, stored=6)["missing_is_exact"]
    site.drain(numbered(1))
    assert check(site, stored=7)["missing_is_exact"]
    assert accept(site) == []
