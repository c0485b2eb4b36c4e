"""Bisection and the index, against reading everything."""

import json
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.search import Search, records_of
from nats_sinks.audit.selection import Selection
from nats_sinks.common.strictjson import encode
from nats_sinks.ledger.commit import Commit
from nats_sinks_file.folder import Folder, segment_at
from nats_sinks_file.segments import LogFiles
from tests.audit.offline import OPENING, OfflineSite
from tests.support.site import message

LOG = "0001-0123456789ab"
PADDINGS = st.lists(st.sampled_from([0, 50, 4000, 4096, 9000, 70_000]), min_size=1, max_size=6)
IDS = ["", "a", "ab", 'q"\\', "Troms\u00f8", "\n\x7f\u2028", "events.test", "notice gap"]


@given(st.lists(st.tuples(PADDINGS, st.booleans()), min_size=1, max_size=8), st.integers(0, 50), st.integers(0, 50))
def test_bisection_finds_the_lines_and_the_commit_that_a_scan_does(batches, start, stop):
    lines, commits = [], []
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        path = segment_at(directory, LOG, 0).path
        for paddings, roll in batches:
            first = len(lines)
            path = segment_at(directory, LOG, first).path if roll else path
            for padding in paddings:
                lines.append(b'{"schema":"a.v1","log_index":%d,"x":"%s"}\n' % (len(lines), b"x" * padding))
            commits.append(Commit(len(lines), "", bytes(32 * len(lines).bit_count()), bytes(4 * len(paddings))))
            with path.open("ab") as file:
                file.write(b"".join(lines[first:]) + encode(commits[-1]) + b"\n")
        files = LogFiles(Folder(directory), LOG)
        assert list(files.lines(start, stop)) == lines[start:stop]
        assert [line + b"\n" for batch in files.batches(start) for line in batch.lines] == lines[start:]
        assert files.commit_before() == commits[-1]
        assert files.commit_before(start) == next((each for each in commits[::-1] if each.size <= start), None)


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.sampled_from(IDS), st.sampled_from([1, 2, 255, 257])), min_size=1, max_size=5),
    st.integers(0, 5),
    st.sampled_from([1, 2**20]),
)
def test_find_gives_what_a_scan_does_whether_or_not_the_index_is_saved(batches, saved, segment_bytes):
    messages = [[message(metadata=json.dumps({"track_id": track}))] * count for track, count in batches]
    tracks = [track for track, count in batches for _ in range(count)]
    with tempfile.TemporaryDirectory() as name:
        site = OfflineSite(Path(name))
        site.configure(sink={"segment_bytes": segment_bytes})
        site.write(*messages[:saved])
        with site.started() as writer, site.open() as reader:
            for batch in messages[saved:]:
                writer.write_batch(site.admit(batch))
            for store, track in ((store, track) for store in (writer, reader) for track in IDS):
                refs = [ref for ref, _ in store.reader().find("track_id", track)]
                assert [ref.index for ref in refs] == [at for at, each in enumerate(tracks, OPENING) if each == track]
                if refs:
                    middle = len(refs) // 2
                    search = Search(store.reader(), ReaderKeys(store.config))
                    later = records_of(search.select(Selection({"track_id": (track,)}), refs[middle]))
                    assert [ref for ref, _ in later] == refs[middle + 1 :]
