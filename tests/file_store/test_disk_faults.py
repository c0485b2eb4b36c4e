"""Faults are injected into `os`, since modes do not stop root."""

import errno
import itertools
import os
import shutil
from pathlib import Path

import pytest

from nats_sinks.common.durable import write_all
from nats_sinks.errors import StoreUnavailable
from tests.audit.offline import OfflineSite, tracked


def failing(number):
    def call(*arguments):
        raise OSError(number, os.strerror(number))

    return call


def failed_sync(patch):
    patch.setattr(os, "fsync", failing(errno.EIO))


def full_disk(patch):
    pwrite, calls = os.pwrite, itertools.count()
    refuse = failing(errno.ENOSPC)
    patch.setattr(os, "pwrite", lambda file, data, at: refuse() if next(calls) % 2 else pwrite(file, data[:40], at))


def read_only(patch):
    real_open, refuse = os.open, failing(errno.EROFS)
    patch.setattr(os, "pwrite", refuse)
    patch.setattr(os, "open", lambda path, flags, *rest: (refuse if flags & 3 else real_open)(path, flags, *rest))


def assert_holds(store, batch):
    for _ in range(3):
        with pytest.raises(StoreUnavailable):
            store.write_batch(batch)


@pytest.mark.parametrize("earlier", [0, 3])
@pytest.mark.parametrize("fault", [failed_sync, full_disk, read_only])
def test_a_disk_fault_holds_the_batch_and_then_each_message_is_stored_once(offline, fault, earlier):
    with offline.started() as store:
        store.write_batch(offline.admit(tracked(earlier)))
        batch = offline.admit(tracked(3, earlier + 1))
        with pytest.MonkeyPatch.context() as patch:
            fault(patch)
            assert_holds(store, batch)
        store.write_batch(batch)
    offline.assert_holds_each_once(earlier + 3)
    kinds = sorted(path.suffix for path in offline.store.iterdir() if path.suffix != ".lock")
    assert kinds == [".jsonl", ".sqlite"]


def test_a_batch_whose_sync_failed_is_written_again_before_it_counts(offline, monkeypatch):
    written, pwrite = [], os.pwrite
    with offline.started() as store:
        store.write_batch(offline.admit(tracked(1)))
        start, batch = offline.segments()[0].stat().st_size, offline.admit(tracked(3, 2))
        with pytest.MonkeyPatch.context() as patch, pytest.raises(StoreUnavailable):
            failed_sync(patch)
            store.write_batch(batch)
        monkeypatch.setattr(os, "pwrite", lambda *call: (written.append(bytes(call[1])), pwrite(*call))[1])
        store.write_batch(batch)
    assert offline.segments()[0].read_bytes()[start:] in written


@pytest.mark.parametrize("name", ["open", "pwrite", "fsync"])
def test_failing_each_system_call_in_turn_loses_and_doubles_nothing(tmp_path, name):
    real, refuse = getattr(os, name), failing(errno.EIO)
    for turn in itertools.count():
        (tmp_path / str(turn)).mkdir()
        site, calls = OfflineSite(tmp_path / str(turn)), itertools.count()
        site.configure(sink={"segment_bytes": 1})
        batches = [site.admit(tracked(2, first)) for first in (1, 3)]
        with pytest.MonkeyPatch.context() as patch, site.open() as store:
            patch.setattr(os, name, lambda *call, c=calls, t=turn: (refuse if next(c) == t else real)(*call))
            for step, *arguments in (store.start,), *((store.write_batch, batch) for batch in batches):
                try:
                    step(*arguments)
                except StoreUnavailable:
                    step(*arguments)
        site.assert_holds_each_once(4)
        assert len(list(site.store.glob("*.sqlite"))) == 1
        if next(calls) <= turn:
            break
    assert turn > 3


@pytest.mark.parametrize("segment_bytes", [1, 2**20])
@pytest.mark.parametrize("how", ["renamed", "deleted", "unmounted"])
def test_a_vanished_directory_is_never_made_again_and_writing_goes_on_once_it_is_back(offline, how, segment_bytes):
    offline.configure(sink={"segment_bytes": segment_bytes})
    away = offline.directory / "away"
    with offline.started() as store:
        store.write_batch(offline.admit(tracked(3)))
        if how == "deleted":
            shutil.copytree(offline.store, away)
            shutil.rmtree(offline.store)
        else:
            offline.store.rename(away)
        if how == "unmounted":
            offline.store.mkdir()
        batch = offline.admit(tracked(3, 4))
        assert_holds(store, batch)
        if how == "unmounted":
            offline.store.rmdir()  # Fails if anything was written there.
        assert not offline.store.exists()
        away.rename(offline.store)
        store.write_batch(batch)
    offline.assert_holds_each_once(6)


def test_a_failed_write_leaves_the_buffer_free_while_its_error_is_kept():
    buffer = bytearray(b"batch")
    with Path("/dev/full").open("wb") as full, pytest.raises(OSError) as kept:
        write_all(full.fileno(), buffer, 0)
    buffer.clear()
    assert kept.value.errno == errno.ENOSPC
