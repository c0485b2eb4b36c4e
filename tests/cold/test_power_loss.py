"""The power fails between any two file calls of an upload, a drop, an erasure or a restore."""

import os
from io import BytesIO
from random import Random

import pytest

from nats_sinks_file.cold.bucket import Bucket
from tests.cold.helpers import in_bucket
from tests.power_loss.disk import WAYS, Disk
from tests.power_loss.rig import Rig

SCENARIOS = {
    "upload": ([("write", 1, 2, 3), ("stop",)], [("archive",)]),
    "erasure": ([("write", 1, 2, 3), ("stop",), ("archive",)], [("apply_retention",)]),
}


class History:
    """Keeps what the bucket had at each moment, and puts that back."""

    def __init__(self, bucket, monkeypatch):
        self._bucket, self._known = bucket, {}
        self.now = self._snapshot()
        for name in "put", "delete":
            monkeypatch.setattr(Bucket, name, self._noting(getattr(Bucket, name)))

    def _noting(self, method):
        def call(*arguments):
            result = method(*arguments)
            self.now = self._snapshot()
            return result

        return call

    def _snapshot(self):
        found = [(each["Key"], self._bucket.call("get_object", **each)) for each in self._bucket.versions()]
        return [(key, each["Body"].read(), each["Metadata"]) for key, each in found]

    def restore(self, snapshot):
        if snapshot != self.now:
            for version in self._bucket.versions():
                self._bucket.call("delete_object", **version)
            for key, body, labels in snapshot:
                self._bucket.call("put_object", Key=key, Body=BytesIO(body), Metadata=labels)
            self.now = snapshot


@pytest.mark.parametrize("share", [0.05, pytest.param(1, marks=[pytest.mark.long, pytest.mark.timeout(900)])])
@pytest.mark.parametrize("name", SCENARIOS)
def test_a_power_cut_loses_nothing_and_leaves_no_erased_record_unnoticed(tmp_path, minio, monkeypatch, name, share):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    bucket = minio.new_bucket(lock=False)  # Its objects have no version ids, so they can be put back as they were.
    rig, (before, steps) = Rig(tmp_path, cold=bucket.settings | {"local_for": "0s"}), SCENARIOS[name]
    for step, *arguments in before:
        getattr(rig, step)(*arguments)
    history, disk, buckets = History(bucket, monkeypatch), Disk(rig.root), []
    note = disk.note
    disk.note = lambda call: (buckets.append(history.now), note(call))
    rig.run(disk, steps)

    random, states = Random(0), []
    for moment, objects in zip(disk.moments, buckets, strict=True):
        for way in WAYS:
            if (state := (moment.promised, moment.image(way, random), objects)) not in [each[1] for each in states]:
                states.append((moment, state))
    print(f"{name}: {disk.calls} calls, {len(states)} states")
    assert len(states) > 20
    for moment, (_, image, objects) in random.sample(states, round(share * len(states))):
        history.restore(objects)
        try:
            rig.check(moment, image, random)
            rig.apply_retention()
            rig.archive()
            assert b"doomed" not in in_bucket(bucket) and in_bucket(bucket).count(b'"status":"stored"') == 4
        except Exception as error:
            error.add_note(f"The power failed {moment.call}.")
            raise
