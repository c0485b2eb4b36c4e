"""Losses have times, and `coverage` answers for a period by reading that period."""

import time

from nats_sinks.common.times import parse_time
from nats_sinks.store.reader import Reader
from tests.accounting.helpers import check, lose, now, spans
from tests.support.site import message, numbered


def test_a_loss_is_dated_by_its_neighbours(site):
    site.drain(numbered(2))
    before = time.time_ns()
    site.publish(numbered(3))
    after = time.time_ns()
    site.publish(numbered(1))
    site.api("STREAM.PURGE.EVENTS", {"seq": 6})
    (unrecorded,) = site.json("coverage", code=1)["losses"]
    site.drain()
    (recorded,) = site.json("coverage", "--offline", code=1)["losses"]
    times = {each["stream_sequence"]: each["jetstream_at_ns"] for each in site.records()}
    for loss in unrecorded, recorded:
        assert times[2] <= loss["after_ns"] <= before and after <= loss["before_ns"] == times[6]


def test_a_period_has_its_own_losses_and_counts(any_site):
    site = any_site
    site.publish(numbered(2))
    first = now()
    site.drain(numbered(1))
    lose(site, 3)
    site.publish(numbered(4))
    second = now()
    site.drain(numbered(5))
    assert check(site, "--until", first, stored=2)["missing_is_exact"]
    middle = check(site, "--since", first, "--until", second, code=1, stored=5, missing=3)
    assert spans(middle["losses"]) == [([[4, 6]], True)]
    assert (middle["since_ns"], middle["until_ns"]) == (parse_time(first), parse_time(second))
    check(site, "--since", second, stored=5)
    assert "OK: nothing is missing in this period." in site.cli("coverage", "--since", second).stdout
    site.server.stop()
    check(site, "--until", first, stored=2)
    check(site, "--since", second, code=1, stored=5)


def test_only_the_period_is_read(site, monkeypatch):
    times = []
    for _ in range(6):
        times.append(now())
        site.drain(numbered(3000))
    lines_read, decode = [], Reader.decode_apart

    def counting(reader, log, lines):
        lines_read.extend(lines)
        return decode(reader, log, lines)

    monkeypatch.setattr(Reader, "decode_apart", counting)
    check(site, "--since", times[3], "--until", times[4], stored=3000)
    assert 3000 <= len(lines_read) < 10_000


def test_a_message_that_was_replayed_later_counts_as_stored_in_its_period(site):
    site.configure(pre_sink_policy={"rules": [{"subject": "events.late", "require_priority": True}]})
    site.publish([message(subject="events.late"), message()])
    until = now()
    site.drain()
    check(site, "--until", until, stored=1, quarantined=1)
    site.drain(numbered(3))
    site.configure(pre_sink_policy=None)
    site.cli("quarantine replay")
    check(site, stored=5)
    check(site, "--until", until, stored=2)


def test_a_backlog_counts_only_in_a_period_that_can_have_it(site):
    site.publish(numbered(2))
    until = now()
    site.drain()
    site.publish(numbered(3))
    check(site, "--until", until, stored=2)
    check(site, "--since", until, pending=3)


def test_a_period_that_ends_before_it_begins_is_refused(site):
    assert "Swap them" in site.cli("coverage", "--since", "1d", "--until", "2d", code=2).stderr
