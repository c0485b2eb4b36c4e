"""A command reads what its answer needs, however much else there is. These count work, and time nothing."""

import os
import random
import sqlite3
import time

import pytest

from nats_sinks.audit.retention.eraser import was_interrupted
from nats_sinks.common.times import format_time
from nats_sinks.records.record import Notice
from nats_sinks.store import receipts
from nats_sinks.store.plugins import open_store
from nats_sinks_file import block_times
from nats_sinks_file import storage as file_storage
from nats_sinks_sql import storage as sql_storage
from tests.audit.offline import EPOCH_NS, tracked
from tests.evidence.helpers import WITHOUT_ORACLE, ask, run, write
from tests.retention.helpers import apply, expire
from tests.selection.helpers import exported, found, sequences
from tests.support.site import message

MISSION = "--where", "mission_id=M"


def at(second):
    return format_time(EPOCH_NS + second * 10**9)


def event(second=None, subject="events.test"):
    headers = {} if second is None else {"Nats-Time-Stamp": at(second)}
    return message(headers=headers, subject=subject, metadata={"mission_id": "M"})


def page(site, *flags):
    return ask(site, "query-lineage", "--limit", 10, *flags)


def write_rejected(site, messages, **options):
    site.configure(mission_metadata={"max_bytes": 2})
    write(site.config, messages, **options)
    site.configure(mission_metadata=None)


@WITHOUT_ORACLE
def test_a_window_and_an_ordered_page_read_little_more_than_they_give(any_site, hashed):
    site, total = any_site, 6000
    write(site.config, [event(n) for n in range(1, total + 1)], batch=500)
    for selection in MISSION, ("--subject", ">"):
        assert hashed.during(page, site, *selection, "--since", at(total - 4)) < total / 4
        assert sequences(hashed.result["records"]) == list(range(total - 4, total + 1))
        for order, expected in ("oldest", range(1, 21)), ("newest", range(total, total - 20, -1)):
            assert hashed.during(page, site, *selection, "--order", order) < total / 4
            first = hashed.result
            assert hashed.during(page, site, *selection, "--order", order, "--after", first["next"]) < total / 4
            assert sequences(first["records"] + hashed.result["records"]) == list(expected)


def test_a_late_page_of_a_scan_starts_where_the_last_ended(offline, hashed):
    offline.fill(*[300] * 5)
    after = page(offline, "--where", "message_id=m-1490")["records"][0]["record"]
    assert hashed.during(page, offline, "--subject", ">", "--after", after) < 1000
    assert sequences(hashed.result["records"]) == list(range(1491, 1501))


def test_retention_asks_only_when_the_blocks_that_it_does_not_know_were_stored(offline):
    offline.fill(1500)
    with offline.open() as store:
        [log] = store.storage.logs()
        assert store.storage.stored_before(log, time.time_ns(), [(600, 610), (1400, 1499)]) == [
            (log, 512, 768),
            (log, 1280, 1502),
        ]


def test_windows_give_what_a_scan_does_whatever_the_times(offline, monkeypatch):
    monkeypatch.setattr("nats_sinks_file.block_times._BLOCKS_IN_A_HINT", 1)
    draw = random.Random(0)
    seconds = [draw.choice([n, n, n, n // 50, None]) if n < 900 else n for n in range(1500)]
    seconds[700], seconds[1300] = 10**8, -(10**8)
    events = [event(second, "events.old.x" if 200 < n < 600 else "events.test") for n, second in enumerate(seconds)]
    offline.write(events[:700], events[700:710], events[710:])
    expire(offline)
    apply(offline)
    for clock, moments in ("created", (0, 255, 1290)), ("jetstream", (512,)):
        for since in moments:
            window = "--time", clock, "--since", at(since), "--until", at(since + 40)
            assert exported(offline, *window) == exported(offline, *window, "--scan") != []
            found(offline, *MISSION, *window)
            for order in "oldest", "newest":
                assert found(offline, *MISSION, *window[:2], "--since", at(since), "--order", order)
                found(offline, *window[:2], "--until", at(since), "--order", order)
    assert ask(offline, "verify")["ok"]


def change_times(offline, statement):
    with sqlite3.connect(next(offline.store.glob("*.sqlite"))) as index:
        index.create_function("checksum", -1, lambda *values: block_times._checksum(values))
        index.executescript(statement)
    index.close()


def test_verify_reports_times_that_would_hide_a_record(offline):
    offline.fill(300)
    columns = "block, created_from, created_to, jetstream_from, jetstream_to, stored_from, stored_to"
    change_times(offline, f"UPDATE times SET created_to = 0; UPDATE times SET checksum = checksum({columns})")
    assert "hides records from --since" in run(offline, "verify", code=1).stdout


@pytest.mark.parametrize(
    "damage", ["UPDATE times SET stored_to = 0", "UPDATE times SET stored_to = 'x'", "DELETE FROM times"]
)
def test_damaged_times_hide_no_record(offline, damage):
    offline.fill(300)
    change_times(offline, damage)
    window = "--time", "stored", "--since", "2001-01-01"
    assert len(exported(offline, *window)) == 300
    offline.fill(10)
    assert ask(offline, "verify")["ok"]


def test_a_lookup_goes_through_a_long_index_a_part_at_a_time(offline, monkeypatch, count):
    monkeypatch.setattr(file_storage, "RUN", 256)
    monkeypatch.setattr(file_storage.FileStorage._spans, "__defaults__", (256,))
    offline.fill(1500, 1500)
    looked_up = count(file_storage.Index, "blocks", lambda index, key, start, stop: (stop - start) * (key == "T-1"))
    assert looked_up.during(page, offline, "--where", "track_id=T-1") == 256
    assert offline.found("track_id", "T-1") == list(range(1, 3001, 3))


@WITHOUT_ORACLE
def test_replays_are_read_once_and_only_if_many_records_are_in_doubt(any_site, hashed):
    site, total = any_site, 2000
    write_rejected(site, [event()] * total, batch=500)
    assert ask(site, "quarantine replay")["stored"] == total
    write_rejected(site, [message(id="lone", metadata={"mission_id": "other"})], start=total + 1)
    assert hashed.during(page, site, *MISSION) < 3 * total
    assert [each["status"] for each in hashed.result["records"]] == ["stored"] * 10
    assert hashed.during(page, site, "--where", "message_id=lone") < total * 0.8
    assert [each["status"] for each in hashed.result["records"]] == ["quarantined"]
    assert page(site, "--where", "metadata.mission_id=M", "--since", at(-1))["records"][0]["replay_of"]


def test_a_record_whose_replay_comes_after_many_others_is_still_superseded(offline):
    write_rejected(offline, [event()] * 600 + tracked(1), batch=601)
    ask(offline, "quarantine replay")
    assert [each["status"] for each in page(offline, "--where", "message_id=m-1")["records"]] == ["stored"]


def test_the_work_of_a_replay_and_a_proof_is_at_most_linear_in_the_segments(offline, count):
    offline.configure(sink={"segment_bytes": 1})
    write_rejected(offline, tracked(60), batch=1)
    time.sleep(0.05)  # A directory that has only just changed is listed again.
    listings, opened = count(os, "listdir"), count(file_storage.Folder, "segment")
    assert opened.during(ask, offline, "quarantine replay", "--dry-run") < 3 * 60
    assert (opened.result["stored"], listings.total < 5) == (60, True)
    assert listings.during(run, offline, "prove", "--message-id", "m-30") < 5


def test_verify_reads_each_receipt_once_however_their_records_interleave(offline, count):
    subjects = [f"events.old.{n}" for n in range(18)]
    offline.write([event(subject=subject) for subject in subjects * 10])
    for subject in subjects:
        expire(offline, subject)
        apply(offline)
    read = count(receipts, "items_of")
    assert read.during(ask, offline, "verify") == len(subjects)
    assert read.result["erased"] == 180


def test_the_last_notice_of_a_frequent_kind_is_found_from_the_end(any_site, hashed, count, monkeypatch):
    monkeypatch.setattr(sql_storage, "PAGE", 2)
    is_file = any_site.config.sink.type == "file"
    notices = [Notice.of("erasure_end", receipts=[], spared=[], number=n) for n in range(3000 if is_file else 9)]
    with open_store(any_site.config) as store:
        store.start()
        for start in range(0, len(notices), 100):
            store.log.add_notices(notices[start : start + 100])
        reader, searches = store.log.reader(), count(sql_storage.SqlStorage, "_pages")
        assert hashed.during(reader.last_notice, "erasure", "erasure_end") < 600
        assert hashed.result.data["number"] == len(notices) - 1
        assert (was_interrupted(reader), reader.last_notice("none"), searches.total) == (False, None, 0)


def test_a_lookup_fails_if_a_row_is_gone_from_the_middle_of_a_log(sql_site):
    write(sql_site.config, tracked(200), batch=50)
    assert found(sql_site, "--where", "message_id=m-100") == [100]
    sql_site.delete(100)
    assert "rows among its entries" in run(sql_site, "query-lineage", "--where", "message_id=m-100", code=1).stderr
