import shutil

import pytest

from nats_sinks.errors import IntegrityError
from tests.audit.offline import OPENING, tracked


class Crash:
    """Three messages are committed and remembered. Three more were being written."""

    def __init__(self, site):
        self.site, self.saved = site, site.directory / "saved"
        site.fill(3)
        self.segment = site.segments()[0]
        self.committed = self.segment.read_bytes()
        for path in site.store, site.state:
            shutil.copytree(path, self.saved / path.name)
        site.fill(3)
        self.batch = self.segment.read_bytes()[len(self.committed) :]

    def leave(self, tail):
        for path in self.site.store, self.site.state:
            shutil.rmtree(path)
            shutil.copytree(self.saved / path.name, path)
        self.segment.write_bytes(self.committed + tail)

    def redeliver(self):
        with self.site.started() as store:
            outcomes = store.write_batch(self.site.admit(tracked(6), start=1))
        self.site.assert_holds_each_once(6)
        return sorted(outcomes)

    def assert_set_aside(self, tail):
        assert self.redeliver() == [0, 1, 2]
        (kept,) = (self.site.store / "set-aside").iterdir()
        assert kept.read_bytes() == tail
        assert self.site.notices("set_aside") == [{"file": f"set-aside/{kept.name}", "bytes": len(tail)}]


@pytest.fixture
def crash(offline):
    return Crash(offline)


def test_a_tail_torn_anywhere_is_set_aside_and_its_messages_are_stored_when_they_come_again(crash):
    line_ends = [at + 1 for at, byte in enumerate(crash.batch) if byte == ord("\n")]
    cuts = {*range(1, len(crash.batch), 149), *(end + step for end in line_ends for step in (-1, 0, 1, 30))}
    for cut in sorted(cut for cut in cuts if cut < len(crash.batch)):
        crash.leave(crash.batch[:cut])
        crash.assert_set_aside(crash.batch[:cut])


def test_a_last_batch_with_a_zeroed_hole_is_set_aside(crash):
    for at in [*range(0, len(crash.batch) - 200, 300), len(crash.batch) - 110, len(crash.batch) - 100]:
        tail = crash.batch[:at] + bytes(100) + crash.batch[at + 100 :]
        crash.leave(tail)
        crash.assert_set_aside(tail)


def test_a_whole_batch_that_the_state_directory_lags_behind_is_kept(crash):
    crash.leave(crash.batch)
    assert crash.redeliver() == [0, 1, 2, 3, 4, 5]
    assert not (crash.site.store / "set-aside").exists()


def test_zeros_in_a_batch_known_to_be_durable_are_damage_and_stay_in_place(crash):
    damaged = crash.committed + bytes(100) + crash.batch[100:]
    crash.segment.write_bytes(damaged)
    with pytest.raises(IntegrityError):
        crash.redeliver()
    assert crash.segment.read_bytes() == damaged


@pytest.mark.parametrize("written", [0, 200])
def test_a_new_segment_without_a_commit_is_used_for_the_next_batch(crash, written):
    crash.leave(b"")
    new = crash.segment.with_name(crash.segment.name.replace("0.jsonl", f"{OPENING + 3}.jsonl"))
    new.write_bytes(crash.batch[:written])
    assert crash.redeliver() == [0, 1, 2]
    assert crash.site.segments() == [crash.segment, new]
    assert crash.segment.read_bytes() == crash.committed


def test_a_tail_is_recorded_once_even_if_the_start_that_moved_it_failed(crash):
    crash.leave(crash.batch[:50])
    key = crash.site.state / "signing.key"
    away = key.rename(crash.site.directory / "away")
    with pytest.raises(IntegrityError):
        crash.redeliver()
    away.rename(key)
    crash.site.fill()
    crash.assert_set_aside(crash.batch[:50])


def test_readers_leave_out_an_unsigned_tail_and_recover_moves_it(crash):
    crash.leave(crash.batch[:-1])
    assert crash.site.found() == [1, 2, 3]
    assert len(crash.site.records()) == 3
    (crash.site.store / "copy.partial").touch()
    assert "Moved an unfinished batch" in crash.site.cli("recover").stdout
    assert not list(crash.site.store.glob("*.partial"))
    crash.site.assert_holds_each_once(3)
