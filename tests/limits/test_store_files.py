"""A store's or a state directory's file that is far too large is damage, and is never read into memory."""

import pytest

from nats_sinks.errors import IntegrityError, StoreUnavailable
from nats_sinks_file import appender, segments
from tests.audit.offline import tracked
from tests.limits.capped import capped, make_huge, needs_cap
from tests.support.site import message


@needs_cap
def test_a_segment_that_ends_in_an_endless_line_fails_verify_and_still_answers(offline):
    offline.fill(3)
    make_huge(offline.segments()[0])
    assert "no checkpoint signs the 1 lines" in capped("verify", offline.path, code=1)
    assert "m-2" in capped("query-lineage", offline.path, "--field", "message_id", "--value", "m-2", code=0)


@needs_cap
def test_an_overlong_line_in_the_last_batch_is_refused_until_it_is_accepted(offline):
    offline.fill(3)
    (segment,) = offline.segments()
    sound = segment.read_bytes()
    end = sound.index(b"\n", sound.index(b'"m-1"'))
    segment.write_bytes(sound[:end])
    with make_huge(segment).open("ab") as file:
        file.write(sound[end:])
    assert "does not match its checkpoint" in capped("recover", offline.path, code=1)
    assert "recorded the discontinuity" in capped("recover", offline.path, "--accept", code=0)


@needs_cap
def test_a_huge_checkpoint_in_the_state_directory_is_named(offline):
    offline.fill(1)
    path = make_huge(next(offline.state.glob("logs/*.json")))
    assert f"{path} is damaged" in capped("verify", offline.path, code=1)


def test_a_deeply_nested_checkpoint_in_the_state_directory_is_named(offline):
    offline.fill(1)
    next(offline.state.glob("logs/*.json")).write_bytes(b'{"other":' + b"[" * 60_000)
    with pytest.raises(IntegrityError, match="is damaged"):
        offline.verified()


def test_a_line_is_written_just_if_it_can_be_read_back(offline, monkeypatch):
    records = offline.admit([*tracked(1), message(b"x" * 100_000), *tracked(1, 3)])
    with offline.started() as store:
        store.write_batch(records)
    longest = max(map(len, offline.segments()[0].read_bytes().splitlines(keepends=True)))
    for module in appender, segments:
        monkeypatch.setattr(module, "MAX_LINE_BYTES", longest)
    with offline.started() as store:
        store.write_batch(offline.admit([message(b"x" * 100_000)]))
        with pytest.raises(StoreUnavailable, match="no reader would accept"):
            store.write_batch(offline.admit([message(b"x" * 100_001)]))
    offline.assert_holds_each_once(4)
    monkeypatch.setattr(segments, "MAX_LINE_BYTES", longest - 1)
    assert not offline.verified().ok
