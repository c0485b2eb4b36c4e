"""A hold keeps all that it may mean, however the record was judged, spelled or encrypted when it came."""

import json

import pytest

from tests.admission.helpers import add_order_profile, add_profile, key, order
from tests.evidence.helpers import WITHOUT_ORACLE, ask, backed_up, run
from tests.retention.helpers import all_bytes, doomed, expire, hold, release, surviving
from tests.selection.helpers import WHY, erasing, exported, found, store
from tests.support.site import message

SENSOR_EVENT = {
    "profile": "sensor-event-custody",
    "profile_version": 1,
    "mission_id": "M-1",
    "correlation_id": "C-1",
    "track_id": "9001",
    "event_id": "E-1",
    "event_time": "2026-01-01T00:00:00Z",
    "source": {"source_system": "gateway", "sensor_family": "radar", "confidence": 0.9},
}


def sensor_event(**fields):
    return message(metadata=SENSOR_EVENT | fields)


def left_after_expiry(site):
    expire(site, ">")
    erasing(site, "retention apply")
    return surviving(site)


def test_a_tenant_is_found_and_held_under_any_profile_or_none(any_site):
    site = any_site
    store(site, [sensor_event(tenant="beta"), sensor_event(tenant="alpha"), message(metadata={"tenant": "beta"})])
    hold(site, "--field", "tenant", "--value", "beta")
    assert left_after_expiry(site) == [1, 3]
    assert found(site, "--where", "tenant=beta") == [1, 3]


@WITHOUT_ORACLE
def test_an_id_is_found_and_held_in_an_invalid_record_an_unknown_version_a_list_and_a_number(any_site):
    site = any_site
    add_order_profile(site, required=("order", "buyer"))
    unknown = message(b'{"order":"9001"}', metadata={"profile": "order", "profile_version": 9})
    orders = [order("9001"), unknown, order(["9002", "9001"], buyer=1), order(9001, buyer=1), order("7", buyer=1)]
    events = [sensor_event(source=1), sensor_event(profile_version=9), sensor_event(track_id=["9001", "9002"])]
    store(site, [*orders, *events, sensor_event(track_id="7")])
    assert exported(site, "--where", "reason=profile_invalid") == [1, 6, 8]
    hold(site, "--where", "order_id=9001")
    hold(site, "--where", "track_id=9001")
    assert left_after_expiry(site) == [1, 2, 3, 4, 6, 7, 8]
    assert found(site, "--where", "order_id=9001") == [1, 2, 3, 4]
    assert found(site, "--where", "track_id=9001") == [6, 7, 8]


@WITHOUT_ORACLE
@pytest.mark.parametrize(("has_key", "left"), [(True, [1, 3]), (False, [1, 3, 4])])
def test_a_hold_covers_what_is_encrypted_later_and_all_of_it_without_the_key(any_site, has_key, left):
    site = any_site
    add_order_profile(site)
    store(site, [order("SHIP-7"), order("SHIP-8")])
    hold(site, "--where", "order_id=SHIP-7")
    site.configure(encryption=key(1))
    store(site, [order("SHIP-7"), order("SHIP-8")], 3)
    site.configure(encryption=key(1 if has_key else 2))
    assert left_after_expiry(site) == left


@pytest.mark.parametrize("encryption", [None, key(1)], ids=["plain", "encrypted"])
def test_a_hold_still_covers_its_records_after_the_profile_moves_the_field(offline, encryption):
    add_order_profile(offline)
    offline.configure(encryption=encryption)
    store(offline, [order("SHIP-7"), order("SHIP-8")])
    hold(offline, "--where", "order_id=ship-7")
    add_profile(offline, "order", lineage={"order_id": "body.number"})
    assert left_after_expiry(offline) == [1]


def test_broken_metadata_is_held_by_its_text_also_if_nothing_read_it_when_it_came(offline):
    broken = [message(metadata='{"tenant":"beta"'), message(metadata='{"tenant":"alpha"')]
    store(offline, broken)
    offline.configure(mission_metadata={"enabled": False})
    store(offline, broken, 3)
    offline.configure(mission_metadata=None)
    hold(offline, "--where", "tenant=beta")
    assert left_after_expiry(offline) == [1, 3]


@WITHOUT_ORACLE
def test_repeated_values_and_subjects_are_all_held_and_all_found(any_site):
    site = any_site
    tracks = [message(metadata={"track_id": f"T{n}"}) for n in (1, 2, 3)]
    store(site, tracks + [message(subject=f"events.{each}") for each in "abc"])
    values = "--field", "track_id", "--value", "T1", "--value", "T2"
    subjects = "--subject", "events.a", "--subject", "events.b"
    hold(site, *values)
    hold(site, *subjects)
    assert left_after_expiry(site) == [1, 2, 4, 5]
    assert found(site, *values) == exported(site, *values) == [1, 2]
    assert found(site, *subjects) == exported(site, *subjects) == [4, 5]


@pytest.mark.parametrize(
    "scope",
    [
        ["--where", "track_id=track-9001"],
        ["--where", "track_id=TRACK-9001 "],
        ["--where", "trackId = TRACK-9001"],
        ["--where", "track_id=\ufeff\uff34RACK-9001\u200b"],
        ["--where", "metadata.TrackID=TRACK-9001"],
        ["--field", "subject", "--value", "events.mission.>"],
        ["--subject", "Events.Mission.*"],
        ["--where", "header.x-case=7"],
        ["--where", "body.items.n=1.50"],
    ],
    ids=ascii,
)
def test_a_hold_in_another_spelling_keeps_the_record(offline, scope):
    meant = message(
        b'{"items":[{"n":1.5}]}', {"X-Case": "6, 7"}, "events.mission.a", metadata={"track_id": "TRACK-9001"}
    )
    store(offline, [meant, message(metadata={"track_id": "TRACK-90011"})])
    hold(offline, *scope)
    assert left_after_expiry(offline) == [1]


@WITHOUT_ORACLE
def test_a_hold_says_how_many_it_covers_and_when_it_ends_and_warns_of_none(any_site):
    site = any_site
    store(site, doomed(3))
    some = run(site, "hold add", "--where", "track_id=DOOMED-link", "--expires", "2099-01-31", *WHY)
    assert "3 records" in some.stdout and "until 2099-01-31" in some.stdout and not some.stderr
    none = run(site, "hold add", "--where", "track_id=doomed-3", *WHY)
    assert "until it is released" in none.stdout and "covers 0 records" in none.stderr
    assert "covers 0 records" in run(site, "hold list").stdout
    release(site, hold(site, "--subject", ">"))
    store(site, doomed(1, 3), 4)
    assert [each["records"] for each in ask(site, "hold list")["holds"]] == [4, 1, None]


def test_a_bare_m_is_refused_wherever_it_decides_what_is_kept(offline):
    store(offline, doomed(1))
    before = all_bytes(offline)
    refusals = [run(offline, "hold add", "--subject", ">", "--expires", "6m", *WHY, code=2)]
    for option in "--since", "--until":
        refusals.append(run(offline, "hold add", option, "6m", *WHY, code=2))
        refusals.append(run(offline, "erase", option, "6m", *WHY, "--yes", code=2))
    assert found(offline, "--until", "6m") == [1]
    offline.configure(retention={"rules": [{"keep": "6m"}]})
    refusals.append(run(offline, "retention apply", "--yes", code=2))
    assert [each.stderr for each in refusals if not ("6min" in each.stderr and "6mo" in each.stderr)] == []
    assert all_bytes(offline) == before


@WITHOUT_ORACLE
def test_after_a_restore_lost_holds_are_entered_again_and_nothing_goes_until_a_review(any_site):
    site = any_site
    expire(site)
    store(site, doomed(3))
    restore = backed_up(site)
    hold_id = hold(site, "--where", "track_id=doomed-1")
    site.state.rename(newest_state := site.directory / "newest-state")
    site.state.mkdir()
    restore()
    site.state.rename(site.directory / "restored-state")
    newest_state.rename(site.state)
    run(site, "retention apply", "--yes", code=1)
    assert hold_id in run(site, "recover", "--accept").stdout
    listed = ask(site, "hold list")
    assert listed["needs_review"] and [(each["id"], each["records"]) for each in listed["holds"]] == [(hold_id, 1)]
    assert "hold review" in run(site, "retention apply", "--yes", code=1).stderr
    assert "hold review" in run(site, "erase", "--subject", ">", *WHY, "--yes", code=1).stderr
    assert surviving(site) == [1, 2, 3]
    run(site, "hold review", *WHY)
    assert left_after_expiry(site) == [2]


@WITHOUT_ORACLE
@pytest.mark.parametrize("path", ["order_id", "body.order"])
def test_a_value_from_an_encrypted_body_is_unreadable_without_the_digest_key(any_site, path):
    site, secret = any_site, "SHIP-7741"
    add_order_profile(site)
    site.configure(encryption=key(1))
    store(site, [order(secret), order("other")])
    quoting = "--authority", f"Owner of {secret}", "--reason", f"About {secret.lower()}"
    release_me = ask(site, "hold add", "--where", f"{path}={secret}", *quoting)["id"]
    run(site, "hold release", release_me, *quoting)
    hold(site, "--where", f"{path}={secret}")
    assert secret.lower().encode() not in all_bytes(site).lower()
    assert secret in run(site, "hold list").stdout
    (site.state / "digest.key").rename(site.directory / "digest.key")
    assert secret not in json.dumps(ask(site, "hold list"))
    assert left_after_expiry(site) == [1, 2]
    (site.directory / "digest.key").rename(site.state / "digest.key")
    assert left_after_expiry(site) == [1]
