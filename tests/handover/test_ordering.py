"""`query-lineage` by each clock, over several stores."""

from itertools import product

from nats_sinks.common.times import format_time
from tests.audit.offline import EPOCH_NS, OfflineSite
from tests.evidence.helpers import ask, run
from tests.routing.test_daemon import add_secret_store, drain
from tests.support.site import message

TRACK = "--where", "track_id=T"
ERASE = "--authority", "DPO", "--reason", "R-1", "--yes"
CLOCKS = {
    "created": "message_created_at_epoch_ns",
    "jetstream": "jetstream_timestamp_epoch_ns",
    "stored": "stored_at_epoch_ns",
}


def event(minute, classification):
    headers = {"Nats-Sinks-Classification": classification, "Nats-Time-Stamp": f"2026-01-01T00:{minute:02}:00Z"}
    return message(headers=headers, metadata={"track_id": "T"})


def pages(site, *arguments, after=None):
    records = []
    while True:
        page = ask(site, "query-lineage", *TRACK, "--limit", 4, *arguments, *(["--after", after] if after else []))
        records += page["records"]
        if not (after := page["next"]):
            return records


def test_pages_follow_the_clock_over_all_stores_while_records_come_and_go(site):
    add_secret_store(site)
    drain(site, [event(minute, ("PUBLIC", "SECRET")[n % 2]) for n, minute in enumerate([5, 3, 3, 3, 9, 1, 3, 3, 7])])
    stored = pages(site)
    for (clock, name), order in product(CLOCKS.items(), ("oldest", "newest")):
        expected = sorted(stored, key=lambda each: (each[name], each["record"][:17], each["stream_sequence"]))
        assert pages(site, "--order", order, "--time", clock) == expected[:: 1 if order == "oldest" else -1]
    assert run(site, "query-lineage", *TRACK, "--count", "--limit", 2).stdout == "9\n"
    assert run(site, "query-lineage", *TRACK, "--count", "--store", "secret").stdout == "4\n"

    newest, first = (
        pages(site, "--order", "newest"),
        ask(site, "query-lineage", *TRACK, "--order", "newest", "--limit", 4),
    )
    last = first["records"][-1]["record"]
    assert pages(site, "--order", "newest", "--scan", after=last) == newest[4:]
    run(site, "erase", "--record", last, *ERASE)
    drain(site, [event(30, "SECRET")])
    assert pages(site, "--order", "newest", after=first["next"]) == newest[4:]
    for others in [], ["--order", "oldest"], ["--order", "newest", "--time", "stored"], ["--count"]:
        assert "--after" in run(site, "query-lineage", *TRACK, *others, "--after", first["next"], code=2).stderr
    for cursor in "newest.created.1@0001-000000000000:3", "newest.created.x@y", last:
        run(site, "query-lineage", *TRACK, "--order", "newest", "--after", cursor, code=2)


def test_an_empty_answer_mentions_what_was_erased_in_its_window(tmp_path, monkeypatch):
    site = OfflineSite(tmp_path)
    site.fill(9)

    def mentions(since, until):
        window = [format_time(EPOCH_NS + second * 10**9) for second in (since, until)]
        query = *TRACK, "--since", window[0], "--until", window[1]
        in_table, in_json = run(site, "query-lineage", *query).stdout, ask(site, "query-lineage", *query)
        counted = run(site, "query-lineage", *query, "--count")
        assert counted.stdout == "0\n"
        assert ("erased" in in_table) == ("erased" in counted.stderr) == ("erased_in_window" in in_json)
        return "erased" in in_table

    assert not mentions(0, 10)
    run(site, "erase", "--where", "message_id=m-3", *ERASE)
    assert [mentions(0, 3), mentions(3, 4), mentions(4, 10)] == [False, True, False]
    monkeypatch.setattr("nats_sinks.audit.retention.eraser._MANY_RECORDS", 1)
    run(site, "erase", "--where", "message_id=m-6", "--where", "message_id=m-7", *ERASE)
    assert [mentions(4, 6), mentions(6, 7), mentions(8, 10)] == [False, True, False]
    assert "erased" not in run(site, "query-lineage", "--where", "track_id=T-1").stdout
