"""The power fails between any two calls, also after a call failed or the process was killed.

POWER_LOSS_ROUNDS=10 tears each write in more ways, and cuts the power at more points after each fault.
"""

import itertools
import os
from random import Random
from typing import NamedTuple

import pytest

from nats_sinks.errors import IntegrityError
from tests.power_loss.disk import WAYS, Disk, image_of, restore
from tests.power_loss.rig import Rig

ROUNDS = int(os.environ.get("POWER_LOSS_ROUNDS", "1"))
LONG = pytest.mark.long, pytest.mark.timeout(900)


class Scenario(NamedTuple):
    before: list
    steps: list
    segment_bytes: int = 2**20


STOP = ("stop",)
SCENARIOS = {
    "first start": Scenario([], [("write", 1, 2), ("keep_secret",), STOP]),
    "commit": Scenario([("write", 1), STOP], [("write", 2, 3), ("write", 3, 4), ("write", 5), STOP]),
    "roll": Scenario([("write", 1), STOP], [("write", 2, 3), ("write", 4), STOP], segment_bytes=1),
    "recovery": Scenario([("write", 1), STOP, ("tear", 2, 3)], [("write", 2, 3), STOP]),
    "key rotation": Scenario([("write", 1), STOP], [("rotate_key",), ("write", 2), STOP]),
    "retention": Scenario(
        [("write", 1, 2), STOP, ("tear", 3, 4), ("write", 3, 4), STOP], [("apply_retention",)], segment_bytes=1
    ),
    "compression": Scenario([("write", 1, 2), STOP], [("archive",), ("write", 3), STOP]),
    "compressed retention": Scenario([("write", 1, 2, 3), STOP, ("archive",)], [("apply_retention",)]),
}


@pytest.fixture(autouse=True)
def no_real_syncs(monkeypatch):
    """Only the model's syncs count, and real ones would take most of the time."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def prepared(directory, scenario):
    rig = Rig(directory, segment_bytes=scenario.segment_bytes, compression="zstd")
    for name, *arguments in scenario.before:
        getattr(rig, name)(*arguments)
    return rig


def cut_power(rig, cuts, random):
    """Check each different state that these moments and ways lead to. Returns how many there were."""
    seen = []
    for moment, way in cuts:
        if (state := (moment.promised, moment.image(way, random))) not in seen:
            seen.append(state)
            try:
                rig.check(moment, state[1], random)
            except Exception as error:
                error.add_note(f"The power failed {moment.call}: {way}.")
                raise
    return len(seen)


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_power_cut_at_any_point_loses_and_doubles_nothing(tmp_path, name):
    rig = prepared(tmp_path, SCENARIOS[name])
    rig.run(disk := Disk(rig.root), SCENARIOS[name].steps)
    ways = [*WAYS, *["prefix", "holes"] * (3 * ROUNDS - 1)]
    states = cut_power(rig, itertools.product(disk.moments, ways), Random(0))
    print(f"{name}: {disk.calls} calls, {states} states")
    assert min(disk.calls, states) > 8


@pytest.mark.parametrize("fault", ["failed call", "kill"])
@pytest.mark.parametrize(
    "name",
    [name if name == "roll" else pytest.param(name, marks=LONG) for name in SCENARIOS],
)
def test_a_retry_after_a_fault_at_any_point_promises_only_what_outlasts_a_power_cut(tmp_path, name, fault):
    """The retry finds the first try's work in the cache, and must not take it for durable."""
    rig, states = prepared(tmp_path, SCENARIOS[name]), 0
    start, promised = image_of(rig.root), rig.promised
    for turn in itertools.count():
        restore(rig.root, start)
        rig.promised, random = promised, Random(turn)
        rig.run(disk := Disk(rig.root, fault_at=turn, kill=fault == "kill"), SCENARIOS[name].steps)
        if disk.calls <= turn:
            break
        failed = next(at for at, each in enumerate(disk.moments) if each.call.startswith(f"before call {turn},"))
        later = disk.moments[failed + 1 :]
        pairs = itertools.pairwise(disk.moments[failed:])
        cuts = [(now, "all dropped") for then, now in pairs if then.promised != now.promised]
        cuts += [(random.choice(later), random.choice(WAYS)) for _ in range(ROUNDS)]
        try:
            states += cut_power(rig, cuts, random)
        except Exception as error:
            error.add_note(f"The fault came {disk.moments[failed].call}.")
            raise
    print(f"{name}, {fault}: {turn} faults, {states} states")
    assert turn > 8


@pytest.mark.parametrize(
    ("name", "sync", "complaint"),
    [
        ("commit", "data", "message is lost"),
        ("roll", "directory", "message is lost"),
        ("first start", "directory", "it is missing"),
        ("compression", "data", "it is missing"),
        ("retention", "directory", "erased, but back"),
    ],
)
def test_the_check_fails_without_the_stores_syncs(tmp_path, name, sync, complaint):
    rig, steps = prepared(tmp_path, SCENARIOS[name]), [step for step in SCENARIOS[name].steps if step != STOP]
    rig.run(
        disk := Disk(rig.root, ignores=lambda kind, path: kind == sync and path.is_relative_to(rig.directory)), steps
    )
    rig.stop()
    last = disk.moments[-1]
    with pytest.raises((AssertionError, IntegrityError), match=complaint):
        cut_power(rig, [(last, "all dropped")], Random(0))


def test_an_index_from_before_an_erasure_still_passes_verify(tmp_path):
    """It is what a cut between rewriting a segment and the index leaves, and retention verifies before it resumes."""
    rig = prepared(tmp_path, SCENARIOS["retention"])
    (index,) = rig.directory.glob("*.sqlite")
    before = index.read_bytes()
    rig.apply_retention()
    index.write_bytes(before)
    rig.apply_retention()
