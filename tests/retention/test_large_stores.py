"""A large store's run reads only what may have expired. Here a zone has 10 entries."""

import shutil
import time

import pytest

from nats_sinks.audit import memory
from nats_sinks.audit.retention import erasure
from nats_sinks.store.plugins import open_store
from tests.audit.offline import tracked
from tests.evidence.helpers import WITHOUT_ORACLE, ask, run, write
from tests.retention.helpers import apply, doomed, expire, hold, release, surviving
from tests.retention.test_erasing_safely import interrupt_an_erasure

DAY_NS = 86_400 * 10**9


@pytest.fixture(autouse=True)
def small_zones(monkeypatch):
    monkeypatch.setattr(memory, "ZONE", 10)


def applied(site):
    """Return how many records were erased, how many are held, and how many entries were read."""
    read = []
    with open_store(site.config) as store:
        result = erasure.apply(store, None, read.append)
    assert result.ok
    return result.erased, result.left.fates["held"], sum(read)


def keep(site, old, others):
    site.configure(
        retention={"rules": [{"subject": "events.old.>", "keep": old}, {"subject": "events.test", "keep": others}]}
    )


@WITHOUT_ORACLE
def test_what_a_rule_or_a_hold_keeps_is_not_read_again_until_it_may_go(any_site, monkeypatch):
    site, real, days = any_site, time.time_ns, 0
    monkeypatch.setattr(time, "time_ns", lambda: real() + days * DAY_NS)
    write(site.config, tracked(60) + doomed(6) + tracked(60, 67))
    assert applied(site) == (0, 0, 0)  # There is no rule.
    keep(site, "2d", "10d")
    days = 1
    assert applied(site)[0] == 0
    assert applied(site) == (0, 0, 0)
    assert "did not verify" in run(site, "retention apply", "--yes").stdout
    hold_id = hold(site, "--where", "track_id=doomed-1")
    days = 3
    assert applied(site)[:2] == (5, 1)
    erased, held, read = applied(site)
    assert (erased, held, read < 10) == (0, 1, True)
    assert {fate: ask(site, "retention plan")[fate] for fate in ("expired", "held", "kept")} == {
        "expired": 0,
        "held": 1,
        "kept": 120,
    }
    release(site, hold_id)
    answer = apply(site)
    assert (answer["erased"], answer["held"], 0 < answer["entries_verified"] < 40) == (1, 0, True)

    hold(site, "--where", "track_id=T-0")
    ask(site, "verify", "--incremental")
    keep(site, "2d", "1d")
    assert applied(site)[:2] == (80, 40)
    assert (len(surviving(site)), ask(site, "verify")["erased"]) == (40, 86)


def test_no_index_hides_a_hold_that_was_verified_or_one_that_is_newer(postgres_site):
    site = postgres_site
    write(site.config, doomed(30))
    hold(site, "--where", "track_id=doomed-1")
    write(site.config, tracked(30), start=31)
    ask(site, "verify")
    hold(site, "--where", "track_id=doomed-2")
    for path in site.state.glob("holds/*/*"):
        path.unlink()
    expire(site)
    site.sql("UPDATE {T}_COMMITS SET NOTICE_KIND = 'gone' WHERE NOTICE_KIND = 'hold'")
    assert "fails verification" in run(site, "retention apply", "--yes", code=1).stderr
    site.sql("UPDATE {T}_COMMITS SET NOTICE_KIND = 'hold' WHERE NOTICE_KIND = 'gone'")
    assert (apply(site)["held"], surviving(site)[:3]) == (2, [2, 3, 31])


def test_damage_that_is_due_or_known_stops_a_run(offline):
    offline.write(doomed(10), *[tracked(10)] * 3)
    ask(offline, "verify")
    whole = (path := offline.segments()[0]).read_bytes()
    expire(offline)
    path.write_bytes(whole.replace(b'"doomed-3"}', b'"doomed-9"}'))
    assert "fails verification" in run(offline, "retention apply", "--yes", code=1).stderr
    offline.configure(retention=None)
    run(offline, "retention apply", "--yes", code=1)
    path.write_bytes(whole)
    expire(offline)
    assert apply(offline)["erased"] == 10


@pytest.mark.parametrize("since", ["left alone", "verified", "forgotten"])
def test_an_interrupted_erasure_is_finished_though_nothing_is_due(offline, monkeypatch, since):
    offline.write(doomed(4), *[tracked(10)] * 3)
    expire(offline)
    interrupt_an_erasure(offline, monkeypatch)
    offline.fill(10, 10)
    if since == "verified":
        assert [ask(offline, "verify", "--incremental")["erasing"] for _ in range(2)] == [4, 4]
    elif since == "forgotten":
        shutil.rmtree(offline.state / "verified")
    offline.configure(retention=None)
    assert (apply(offline)["erased"], ask(offline, "verify", "--incremental")["erasing"]) == (4, 0)


@WITHOUT_ORACLE
def test_after_a_restore_nothing_that_was_remembered_counts(any_site):
    site = any_site
    write(site.config, tracked(40))
    expire(site)
    apply(site)
    site.truncate(20)
    run(site, "retention apply", "--yes", code=1)
    run(site, "recover", "--accept")
    assert "hold review" in run(site, "retention apply", "--yes", code=1).stderr
    run(site, "hold review", "--authority", "Records", "--reason", "Compared")
    write(site.config, doomed(12), start=100)
    assert apply(site)["erased"] == 12
    assert all(len(ask(site, "verify", "--incremental")["discontinuities"]) == 1 for _ in range(5))


def test_records_that_a_restore_brings_back_are_erased_again(offline, tmp_path):
    offline.write(doomed(12), *[tracked(10)] * 2)
    shutil.copytree(offline.store, tmp_path / "backup")
    expire(offline)
    assert apply(offline)["erased"] == 12
    shutil.rmtree(offline.store)
    shutil.copytree(tmp_path / "backup", offline.store)
    run(offline, "recover", "--accept")
    run(offline, "hold review", "--authority", "Records", "--reason", "Compared")
    assert apply(offline)["erased"] == 12


def test_a_lost_key_and_runs_of_erased_records_leave_later_runs_sound(offline):
    offline.write(*(doomed(100, start) for start in range(0, 1100, 100)), tracked(10))
    ask(offline, "verify")
    expire(offline)
    assert apply(offline)["erased"] == 1100
    assert all(ask(offline, "verify", "--incremental", "--period", "2s")["ok"] for _ in range(4))
    for path in [*offline.state.glob("signing.*"), *offline.state.glob("trusted/*")]:
        path.unlink()
    run(offline, "recover", "--accept")
    offline.write(doomed(12), tracked(10))
    assert [apply(offline)["erased"] for _ in range(2)] == [12, 0]
    assert "its key is unknown" in run(offline, "verify", "--incremental").stdout
