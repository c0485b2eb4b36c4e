import shutil
import time

import pytest

from nats_sinks.audit.retention import erasure
from nats_sinks.audit.retention.eraser import Eraser
from nats_sinks.audit.retention.plan import Fate
from tests.admission.helpers import CLASSIFICATION, add_order_profile, key, order
from tests.audit.offline import tracked
from tests.evidence.helpers import WITHOUT_ORACLE, ask, run, write
from tests.retention.helpers import all_bytes, apply, apply_directly, doomed, expire, hold, release, surviving
from tests.support.site import message

DAY_NS = 86_400 * 10**9


def marked(subject, *classifications):
    return message(headers=[(CLASSIFICATION, each) for each in classifications], subject=subject)


def days_pass(monkeypatch, days):
    now = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: now() + days * DAY_NS)


@WITHOUT_ORACLE
def test_plan_counts_and_changes_nothing_nor_does_apply_without_yes(any_site):
    expire(any_site)
    write(any_site.config, doomed(3) + tracked(2))
    hold(any_site, "--field", "message_id", "--value", "doomed-1")
    before, plan = all_bytes(any_site), ask(any_site, "retention plan")
    assert (plan["expired"], plan["held"], plan["kept"]) == (2, 1, 2)
    assert "2 records to erase" in run(any_site, "retention plan").stdout
    assert "--yes" in run(any_site, "retention apply", code=2).stderr
    assert all_bytes(any_site) == before


@pytest.mark.parametrize("direction", [1, -1])
def test_the_longest_matching_rule_wins_in_any_order_and_no_rule_keeps_for_ever(offline, monkeypatch, direction):
    rules = [
        {"subject": "events.a.>", "keep": "1d"},
        {"subject": "events.a.long", "keep": "10d"},
        {"classification": "Secret", "keep": "5d"},
        {"subject": "events.a.always", "keep": "forever"},
    ]
    offline.configure(retention={"rules": rules[::direction]})
    messages = [marked("events.a.x"), marked("events.a.x", "SECRET"), marked("events.a.x", "open", "secret")]
    messages += [marked("events.a.long", "secret"), marked("events.a.always", "secret"), marked("events.b")]
    write(offline.config, [*messages, marked("events.b", "secret", "unheard-of")])
    for days, first_left in (0, 1), (2, 2), (4, 4), (5000, 5):
        days_pass(monkeypatch, days)
        apply(offline)
        assert surviving(offline) == list(range(first_left, 8))


@pytest.mark.parametrize(
    ("scope", "left"),
    [
        (["--subject", "events.a.*"], [1, 2]),
        (["--classification", "secret"], [2, 3, 4]),
        (["--subject", "events.a.*", "--classification", "secret"], [2]),
        (["--field", "track_id", "--value", "doomed-link"], [5]),
    ],
)
def test_a_hold_keeps_just_its_scope_also_of_later_records(offline, scope, left):
    expire(offline, ">")
    write(offline.config, [marked("events.a.x")])
    hold(offline, *scope)
    later = [marked("events.a.x", "SECRET"), marked("events.b", "secret"), marked("events.b", "open", "secret")]
    write(offline.config, later + doomed(1), 2)
    assert apply(offline)["held"] == len(left)
    assert surviving(offline) == left


def test_a_hold_finds_a_value_in_an_encrypted_body(site):
    add_order_profile(site)
    expire(site, ">")
    site.configure(encryption=key(1))
    site.drain([order("A"), order("B")])
    hold(site, "--field", "order_id", "--value", "B")
    apply(site)
    assert surviving(site) == [2]


@WITHOUT_ORACLE
def test_a_record_goes_once_its_last_hold_is_released_or_has_expired(any_site, monkeypatch):
    site = any_site
    expire(site)
    write(site.config, doomed(2))
    everything = hold(site, "--subject", ">")
    hold(site, "--field", "message_id", "--value", "doomed-1", "--expires", "1d")
    assert apply(site)["erased"] == 0
    assert "Released" in release(site, everything)
    assert "already" in release(site, everything)
    apply(site)
    assert surviving(site) == [2]
    days_pass(monkeypatch, 2)
    assert apply(site)["erased"] == 1
    assert [each["state"] for each in ask(site, "hold list")["holds"]] == ["released", "expired"]


def test_a_hold_that_would_keep_nothing_is_refused(offline):
    write(offline.config, doomed(1))
    why = "--authority", "Court", "--reason", "Inquiry"
    for scope in [], ["--field", "track_id"], ["--field", "trak", "--value", "x"], ["--subject", "a..b"]:
        run(offline, "hold add", *scope, *why, code=2)
    run(offline, "hold add", "--subject", ">", "--expires", "2001-01-01", *why, code=2)
    assert "no hold" in run(offline, "hold release", "hold-0", "--authority", "Court", code=1).stderr
    assert ask(offline, "hold list") == {"holds": [], "needs_review": False}


def between_batches(monkeypatch, action):
    """Once, after the first batch of two records."""
    erase, pending = Eraser.erase, [action]
    monkeypatch.setattr(erasure, "_BATCH_RECORDS", 2)
    monkeypatch.setattr(Eraser, "erase", lambda *args: (erase(*args), pending and pending.pop()())[0])


def test_a_hold_placed_during_an_apply_stops_its_later_batches(any_site, monkeypatch):
    expire(any_site)
    write(any_site.config, doomed(6))
    between_batches(monkeypatch, lambda: hold(any_site, "--field", "track_id", "--value", "doomed-link"))
    result = apply_directly(any_site.config)
    assert (result.ok, result.erased, result.left.fates[Fate.HELD]) == (True, 2, 4)
    assert surviving(any_site) == [3, 4, 5, 6]


def test_a_hold_released_during_an_apply_is_no_failure(offline, monkeypatch):
    expire(offline)
    write(offline.config, doomed(4))
    hold_id = hold(offline, "--field", "message_id", "--value", "doomed-0")
    between_batches(monkeypatch, lambda: release(offline, hold_id))
    result = apply_directly(offline.config)
    assert (result.ok, result.erased) == (True, 4)


def test_damage_in_a_closed_log_may_have_been_a_hold_so_it_must_be_accepted(site):
    expire(site)
    write(site.config, doomed(3))
    hold(site, "--subject", ">")
    write(site.config, tracked(2), 4, batch=1)
    site.truncate(5)
    run(site, "recover", "--accept")
    run(site, "hold review", "--authority", "Court", "--reason", "The list is whole")
    write(site.config, doomed(1, 3), 6)
    first = site.segments()[0]
    first.write_bytes(first.read_bytes().replace(b'"kind":"hold"', b"\0"))
    assert "--accept-damage" in run(site, "retention apply", "--yes", code=1).stderr
    assert b"doomed-3" in all_bytes(site)
    copies = shutil.move(site.state / "holds", site.directory / "copies")
    assert apply(site, "--accept-damage", code=1)["expired_left"] == 3
    assert b"doomed-3" not in all_bytes(site) and b"doomed-0" in all_bytes(site)
    shutil.move(copies, site.state / "holds")  # With its copy in the state directory, the hold outlives the damage.
    write(site.config, doomed(1, 4), 7)
    result = apply(site, "--accept-damage", code=1)
    assert (result["erased"], result["held"]) == (0, 4)
