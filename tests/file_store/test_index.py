"""The index is a cache: whatever happens to it, answers stay the same."""

import random
import shutil
import sqlite3
from contextlib import closing, suppress

import pytest

from nats_sinks.errors import StoreUnavailable
from nats_sinks_file import index
from tests.audit.offline import OPENING, OfflineSite, tracked
from tests.support.site import message


def index_of(site):
    (path,) = site.store.glob("*.index.sqlite")
    return path


def sql(statement, *values):
    def run(site):
        with closing(sqlite3.connect(index_of(site))) as db, db:
            db.execute(statement, values)

    return run


def rewrite(change):
    return lambda site: index_of(site).write_bytes(change(index_of(site).read_bytes()))


def from_another_store(site):
    (site.directory / "other").mkdir()
    other = OfflineSite(site.directory / "other")
    other.write([message(subject="events.other")] * 300, [message(subject="events.other")] * 300)
    shutil.copy(index_of(other), index_of(site))


def stale_rows(site):
    with closing(sqlite3.connect(index_of(site))) as db, db:
        db.execute("ATTACH ? AS old", (str(site.directory / "stale"),))
        db.execute("REPLACE INTO postings SELECT * FROM old.postings")


HARMS = {
    "missing": lambda site: index_of(site).unlink(),
    "empty": rewrite(lambda data: b""),
    "truncated": rewrite(lambda data: data[: len(data) // 2]),
    "garbled": rewrite(lambda data: data[:4096] + random.Random(1).randbytes(len(data) - 4096)),
    "garbled schema": rewrite(lambda data: data.replace(b"TABLE postings", b"TABL\xff postings")),
    "stale": lambda site: shutil.copy(site.directory / "stale", index_of(site)),
    "stale rows": stale_rows,
    "from another store": from_another_store,
    "postings deleted": sql("DELETE FROM postings"),
    "postings emptied": sql("UPDATE postings SET words = x''"),
    "progress deleted": sql("DELETE FROM progress"),
    "table dropped": sql("DROP TABLE postings"),
}


def redeliver(site, store, count, start):
    batch = site.admit(tracked(count, start), start=start)
    with suppress(StoreUnavailable):  # The daemon would try again.
        store.write_batch(batch)
    assert [each.redelivered for each in store.write_batch(batch).values()] == [True] * count


@pytest.mark.parametrize("harm", HARMS)
def test_a_bad_index_changes_no_answer_and_doubles_no_redelivery(offline, harm):
    offline.fill(300)
    shutil.copy(index_of(offline), offline.directory / "stale")
    offline.fill(300)
    HARMS[harm](offline)
    assert offline.found("track_id", "T-1") == list(range(1, 601, 3))
    assert offline.found("message_id", "m-600") == [600]
    assert offline.verified().faults == []
    with offline.started() as store:
        redeliver(offline, store, 600, 1)
    offline.assert_holds_each_once(600)


def test_random_damage_to_the_index_changes_no_answer(offline):
    offline.fill(10, 10)
    path, chance = index_of(offline), random.Random(2)
    sound = path.read_bytes()
    used = [at for at, byte in enumerate(sound) if byte]
    for _ in range(60):
        data = bytearray(sound)
        for at in chance.sample(used, 3):
            data[at] = chance.randrange(256)
        path.write_bytes(data)
        assert offline.found("track_id", "T-1") == list(range(1, 21, 3))
        with offline.started() as store:
            redeliver(offline, store, 20, 1)
    offline.assert_holds_each_once(20)


def test_an_index_deleted_under_the_writer_is_made_again(offline):
    offline.fill(3)
    with offline.started() as store:
        index_of(offline).unlink()
        redeliver(offline, store, 3, 4)
    offline.assert_holds_each_once(6)


def test_lookups_hold_across_a_run_boundary_with_any_run_damaged(offline):
    offline.fill(*[index.RUN // 8] * 8)
    offline.fill(300)
    sound, edge = index_of(offline).read_bytes(), index.RUN - OPENING  # The last message of the first run.
    for run in None, 1, 0:
        index_of(offline).write_bytes(sound)
        sql("DELETE FROM postings WHERE id / ? = ?", index.BUCKETS, run)(offline)
        for n in 1, edge, edge + 1:
            assert offline.found("message_id", f"m-{n}") == [n]
        with offline.started() as store:
            assert [record.stream_sequence for _, record in store.reader().find("message_id", "m-7")] == [7]
            redeliver(offline, store, 20, edge - 10)
    result = offline.verified()
    assert (result.faults, result.records) == ([], index.RUN + 300)


def test_verify_reports_an_index_forged_to_hide_records_and_recover_rebuilds_it(offline):
    offline.fill(10)
    for row in range(index.BUCKETS):
        checksum = index.checksum(row, b"", OPENING + 10)
        sql("UPDATE postings SET words = x'', checksum = ? WHERE id = ?", checksum, row)(offline)
    assert "index.sqlite lacks" in offline.cli("verify", code=1).stdout
    offline.cli("recover")
    offline.assert_holds_each_once(10)
