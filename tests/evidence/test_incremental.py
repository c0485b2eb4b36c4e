"""`verify --incremental`, with zones of 10 entries."""

import os
import random
import shutil
import time

import pytest

from nats_sinks.audit import incremental, memory
from nats_sinks.audit.incremental import Stretch
from nats_sinks.common import ranges
from nats_sinks.ledger.note import Signer
from tests.audit.offline import OfflineSite, snapshot, tracked
from tests.evidence.helpers import WITHOUT_ORACLE, ask, run, write
from tests.retention.helpers import apply, doomed, expire, hold

DAY_NS = 86_400 * 10**9


@pytest.fixture(autouse=True)
def small_zones(monkeypatch):
    monkeypatch.setattr(memory, "ZONE", 10)


@pytest.fixture
def offline(tmp_path):
    with OfflineSite(tmp_path) as site:
        yield site


def share(site, *arguments, code=0):
    return ask(site, "verify", "--incremental", *arguments, code=code)


def entries(answer, which="checked"):
    return [n for part in answer["incremental"][which] for n in range(part["first"], part["last"] + 1)]


def until_it_fails(site, runs=12):
    answers = (share(site, code=None) for _ in range(runs))
    return next(answer for answer in answers if not answer["ok"])


def test_each_run_checks_what_is_new_and_a_share_and_a_fault_stays_until_it_is_gone(any_site):
    site = any_site
    write(site.config, tracked(48))
    assert entries(share(site)) == list(range(50))
    write(site.config, tracked(6, 49), start=49)
    seen = set()
    for number in range(6):
        answer = share(site)
        assert sorted(entries(answer) + entries(answer, "not_checked")) == list(range(56))
        assert len(entries(answer)) < 25
        assert number or set(entries(answer)) >= set(range(50, 56))
        seen.update(entries(answer))
    assert seen == set(range(56))
    text = run(site, "verify", "--incremental").stdout
    assert all(words in text for words in ("Checked now in log", "last checked", "The rest was not checked now"))

    site.edit(25, b'{"n":25}', b'{"n":52}')
    faults = until_it_fails(site)["faults"]
    assert [(each["first"], each["last"]) for each in faults] == [(26, 26)]
    for _ in range(3):
        answer = share(site, code=1)
        assert (answer["faults"][0]["first"], len(entries(answer)) < 35) == (26, True)
    site.edit(25, b'{"n":52}', b'{"n":25}')
    assert 26 in entries(share(site))

    site.delete(35)  # What a full run finds, the next incremental one reports too.
    ask(site, "verify", code=1)
    assert [share(site, code=1)["faults"][0]["first"] for _ in range(2)] == [36, 36]


@WITHOUT_ORACLE
def test_the_end_of_the_store_is_checked_in_every_run(any_site):
    site = any_site
    write(site.config, tracked(48))
    ask(site, "verify")
    assert entries(share(site), "not_checked")
    site.insert(48, 99)
    share(site, code=1)
    site.truncate(40)
    answer = share(site, code=1)
    assert ("Everything was checked" in answer["notes"][-1], entries(answer, "not_checked")) == (True, [])


def test_whatever_is_put_between_two_batches_or_taken_out_is_found_within_a_round(offline):
    offline.configure(sink={"segment_bytes": 8000})
    offline.fill(*[4] * 9)
    ask(offline, "verify")
    [remembered] = offline.state.glob("verified/*")
    clean = remembered.read_bytes()
    for path in offline.segments():
        whole = path.read_bytes()
        lines = whole.splitlines(keepends=True)
        ends = [at + 1 for at, line in enumerate(lines) if b'"checkpoint"' in line]
        harms = [[*lines[:at], b"{}\n", *lines[at:]] for at in ends] + [lines[: at - 1] + lines[at:] for at in ends]
        for harmed in [*harms, []] if path != offline.segments()[-1] else harms[: len(ends) - 1]:
            path.write_bytes(b"".join(harmed))
            until_it_fails(offline, runs=4)
            share(offline, code=1)
            remembered.write_bytes(clean)
        path.write_bytes(whole)
    (offline.store / "old.jsonl").write_text("{}\n")
    until_it_fails(offline, runs=4)
    assert "belongs to no log" in share(offline, code=1)["faults"][0]["what"]


def test_old_holds_and_receipts_still_count(offline):
    expire(offline)
    offline.write(doomed(4), tracked(30))
    hold(offline, "--where", "track_id=doomed-1")
    before = offline.segments()[0].read_bytes().splitlines(keepends=True)
    assert apply(offline)["erased"] == 3
    offline.fill(*[5] * 6)
    assert all(share(offline)["erasing"] == 0 for _ in range(8))
    assert b'"erasure' not in next(offline.state.glob("verified/*")).read_bytes()
    lines = (path := offline.segments()[0]).read_bytes().splitlines(keepends=True)
    at = next(at for at, line in enumerate(before) if b"doomed-0" in line)
    path.write_bytes(b"".join([*lines[:at], before[at], *lines[at + 1 :]]))
    is_named = ["a receipt says erased" in str(share(offline, code=None)["faults"]) for _ in range(12)]
    assert is_named[-3:] == [True] * 3


def test_copies_other_keys_and_a_damaged_memory_change_nothing_that_is_known(offline, tmp_path):
    offline.fill(*[5] * 9)
    share(offline)
    known, original = snapshot(offline.state), offline.store
    share(offline, "--key", Signer.generate().verifier, code=1)
    shutil.copytree(original, tmp_path / "copy")
    offline.configure(sink={"directory": str(tmp_path / "copy")})
    assert entries(share(offline, "--copy"), "not_checked") == []
    assert snapshot(offline.state).items() > known.items()
    offline.configure(sink={"directory": str(original)})
    assert entries(share(offline), "not_checked")
    for path in offline.state.glob("verified/*"):
        path.write_bytes(path.read_bytes()[:40])
    assert entries(share(offline), "not_checked") == []


def test_an_auditor_who_cannot_remember_is_told_so(offline, monkeypatch):
    offline.fill(20)
    monkeypatch.setattr(os, "access", lambda path, mode: not mode & os.W_OK)
    assert "leave --incremental out" in run(offline, "verify", "--incremental", code=2).stderr
    assert (run(offline, "verify").stderr, (offline.state / "verified").exists()) == ("", False)
    for wrong in ["--period", "7d"], ["--incremental", "--period", "6m"], ["--incremental", "--period", "0d"]:
        run(offline, "verify", *wrong, code=2)


@pytest.mark.parametrize("hours", [5, 24, 170, 1000])
def test_at_any_pace_everything_has_its_turn_within_the_period(hours):
    chance, now_ns, step_ns, period_ns = random.Random(hours), time.time_ns(), hours * DAY_NS // 24, 30 * DAY_NS
    log = incremental._Log("", 20_000, [Stretch(0, 19_999, now_ns)], [])
    known = incremental._Memory({"log": log}, rotated_at_ns=now_ns)
    for _ in range(max(3, 1600 // hours)):
        now_ns += step_ns
        assert now_ns - min(each.checked_at_ns for each in log.passed) <= max(period_ns, step_ns)
        chosen = incremental._share(known, now_ns, period_ns)["log"]
        assert ranges.count(chosen) <= 2.5 * log.size * step_ns / period_ns + 40
        size, log.size = log.size, log.size + chance.randrange(1, 3 * hours)
        fresh = [Stretch(*each, now_ns) for each in ranges.merge([*chosen, (size, log.size - 1)])]
        log.passed = sorted(incremental._without(log.passed, chosen) + fresh, key=lambda each: each.first)
        known.rotated_at_ns = now_ns
