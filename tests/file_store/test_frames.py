"""Compressed bytes read back as they were, from any offset, and damage never reads as sound lines."""

from random import Random

import pytest
import zstandard
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from nats_sinks_file import frames
from nats_sinks_file.folder import Folder
from nats_sinks_file.segment_file import SegmentFile
from nats_sinks_file.segments import COMMIT_PREFIX, LogFiles, first_entry_index

LOG = "0001-0123456789ab"
SHARED_FIXTURES = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture(autouse=True)
def small_frames(monkeypatch):
    monkeypatch.setattr(frames, "FRAME_BYTES", 100)
    monkeypatch.setattr(frames, "_MAX_FRAME_BYTES", 300)


def packed(directory, chunks):
    path = directory / f"{LOG}.{0:012d}.jsonl.zst"
    path.write_bytes(b"".join(frames.compress(chunks, first_entry_index)))
    return path


@SHARED_FIXTURES
@given(st.lists(st.binary(max_size=400) | st.just(b"\n")), st.integers(0, 2000), st.integers(0, 900))
def test_any_bytes_read_back(tmp_path, chunks, offset, size):
    path, plain = packed(tmp_path, chunks), b"".join(chunks)
    with SegmentFile(path) as file:
        assert (file.size, file.read(), file.read_at(size, offset)) == (
            len(plain),
            plain,
            plain[offset : offset + size],
        )
    assert zstandard.ZstdDecompressor().stream_reader(path.read_bytes(), read_across_frames=True).read() == plain


@SHARED_FIXTURES
@given(st.lists(st.tuples(st.integers(0, 700), st.booleans()), min_size=1), st.integers(0, 30), st.integers(0, 30))
def test_any_entries_are_found(tmp_path, shapes, start, count):
    entries = [b'{"schema":"s","log_index":%d,"x":"%b"}\n' % (at, b"x" * size) for at, (size, _) in enumerate(shapes)]
    commits = [COMMIT_PREFIX + b"\n" if ends_batch else b"" for _, ends_batch in shapes]
    packed(tmp_path, [entry + commit for entry, commit in zip(entries, commits, strict=True)])
    assert list(LogFiles(Folder(tmp_path), LOG).lines(start, start + count)) == entries[start : start + count]


def test_a_changed_or_added_byte_changes_nothing_or_reads_as_zeros(tmp_path):
    random = Random(0)
    plain = b"".join(random.randbytes(20).hex().encode() + b"\n" for _ in range(12))
    path = packed(tmp_path, [plain])
    sound = path.read_bytes()
    changed = [sound[:at] + bytes([sound[at] ^ 1 << at % 8]) + sound[at + 1 :] for at in range(len(sound))]
    for data in [*changed, sound[:-1], sound + b"x", zstandard.compress(b"forged\n") + sound, b""]:
        path.write_bytes(data)
        with SegmentFile(path) as file:
            assert (content := file.read()) == plain or (0 in content and b"forged" not in content)
