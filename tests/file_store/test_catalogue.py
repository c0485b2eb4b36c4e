"""The catalogue spares commands the segments that they do not need, and hides nothing."""

import os
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nats_sinks.store.storage import END, Span
from nats_sinks_file import index
from nats_sinks_file.folder import Folder, segment_at
from nats_sinks_file.segment_file import Segment
from tests.audit.offline import OPENING
from tests.evidence.helpers import run
from tests.file_store.test_index import index_of, sql
from tests.support.site import message

GROUNDS = "--authority", "Records office", "--reason", "Request", "--yes"


def stored_before(site, time_ns):
    with site.open() as store:
        [log] = store.storage.logs()
        return [span[1:] for span in store.storage.stored_before(log, time_ns)]


def test_commands_list_the_directory_once_and_open_few_of_many_segments(offline, monkeypatch):
    offline.configure(sink={"segment_bytes": 1})
    offline.fill(*[40] * 100)
    time.sleep(0.05)
    listed, opened, listdir, open_segment = [], set(), os.listdir, Segment.open
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(path) or listdir(path))
    monkeypatch.setattr(Segment, "open", lambda self, *rest: opened.add(self.first) or open_segment(self, *rest))
    for command in "query-lineage", "prove":
        run(offline, command, "--where", "message_id=m-2000")
    assert listed.count(offline.store) == 2
    with offline.started() as store:
        assert store.storage.space().used_bytes == sum(path.stat().st_size for path in offline.store.iterdir())
    assert len(opened) < 35

    (gone := offline.segments()[70]).unlink()
    assert gone.name in run(offline, "query-lineage", "--where", "message_id=m-2000", code=1).stderr


def test_a_listing_shows_each_change_at_once(tmp_path):
    folder, log = Folder(tmp_path), "0001-0123456789ab"
    for first in range(30):
        segment_at(tmp_path, log, first).path.touch()
        assert folder.listing().firsts == {log: list(range(first + 1))}
        time.sleep(0.03 if first % 10 == 0 else 0)
        folder.listing()


def test_stored_before_has_the_old_records_that_are_not_erased_and_little_else(offline):
    times, ends = [time.time_ns()], [OPENING + 2000 * n for n in range(4)]
    for subject in "abc":
        offline.write([message(subject=f"events.{subject}", id=f"{subject}-{n}") for n in range(2000)])
        times.append(time.time_ns())
    assert stored_before(offline, times[0]) == []
    [(start, stop)] = stored_before(offline, times[2])
    assert start == ends[0] and ends[2] <= stop < ends[2] + index.BLOCK
    size = index_of(offline).stat().st_size
    run(offline, "erase", "--subject", "events.a", "--subject", "events.c", *GROUNDS)
    assert stored_before(offline, times[1]) == []
    assert stored_before(offline, 2 * END) == [(ends[1], ends[2])]
    assert index_of(offline).stat().st_size < size

    with offline.started() as store:  # The index is not saved yet.
        store.write_batch(offline.admit([message()]))
        [(log, size)] = store.reader().sizes.items()
        assert store.storage.stored_before(log, END)[-1] == Span(log, size - 1, size)
    run(offline, "recover")
    assert stored_before(offline, times[3]) == [(ends[1], ends[2])]
    index_of(offline).unlink()
    assert stored_before(offline, 0) == [(0, END)]


def without(field):
    def change(site):
        with index.Index.open(index_of(site)) as saved:
            progress = saved.progress()
        getattr(progress, field).popitem()
        data = index.msgspec.json.encode(progress)
        sql("UPDATE progress SET json = ?, checksum = ?", data, index.crc32(data))(site)

    return change


FORGERIES = {
    "times lost": sql("DELETE FROM periods WHERE block = 1"),
    "times later": sql("UPDATE periods SET oldest_ns = oldest_ns + 1"),
    "end later": sql("UPDATE segments SET stop = stop + 1"),
    "sequences": without("sequences"),
    "notices": without("notices"),
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_verify_reports_a_catalogue_that_hides_something_and_recover_rebuilds_it(offline, forgery):
    offline.configure(sink={"segment_bytes": 1})
    offline.fill(300, 300)
    FORGERIES[forgery](offline)
    assert "index.sqlite" in run(offline, "verify", code=1).stdout
    run(offline, "recover")
    offline.assert_holds_each_once(600)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 10**6)), min_size=100, max_size=150))
def test_few_stretches_cover_every_sequence_and_the_last_is_one_run(steps):
    progress, run, noted = index.Progress(), 0, []
    for step, sequence in steps:
        run += step
        progress.note_messages(run * index.RUN_BLOCKS, ["S"], [0], [sequence])
        noted.append((run, sequence))
    stretches = progress.sequences["S"]
    assert len(stretches) <= 48 and stretches[-1][:2] == (run, run)
    for run, sequence in noted:
        assert any(first <= run <= last and low <= sequence <= high for first, last, low, high in stretches)
