"""A profile may give a lineage field the name of a marking or of the verdict."""

import json

import pytest

from nats_sinks import open_store, query_lineage
from nats_sinks.records.record import Notice
from tests.admission.helpers import add_profile, key
from tests.audit.offline import OfflineSite
from tests.evidence.helpers import WITHOUT_ORACLE, ask, run
from tests.retention.helpers import all_bytes, apply, expire, hold, surviving
from tests.selection.helpers import WHY, erase, found, sequences, store
from tests.support.site import message

NAMES = ["status", "reason", "label", "priority", "classification"]


@pytest.fixture
def offline(tmp_path):
    with OfflineSite(tmp_path) as site:
        yield site


def ticket(state, headers=None):
    return message(json.dumps({"state": state}).encode(), headers or {}, metadata={"profile": "ticket"})


def fill(site, name):
    """The profile's field is `Open` in the first message, and every marking is in the second."""
    add_profile(site, "ticket", lineage={name: "body.state"})
    markings = {f"Nats-Sinks-{each}": "Open" for each in ("Labels", "Priority", "Classification")}
    store(site, [ticket("Open"), ticket("Shut", markings)])


@pytest.mark.parametrize("name", NAMES)
def test_field_means_the_profiles_and_where_asks_which_is_meant(offline, name):
    fill(offline, name)
    assert found(offline, "--field", name, "--value", "Open") == [1]
    assert found(offline, "--where", f"lineage.{name}=Open") == [1]
    with open_store(offline.config) as opened:
        assert sequences(query_lineage(opened, name, "Open")["records"]) == [1]
    value, meant = {"status": ("stored", [1, 2]), "reason": ("collision", [])}.get(name, ("Open", [2]))
    assert found(offline, "--where", f"record.{name}={value}") == meant
    for command, *flags in ["export"], ["hold add", *WHY], ["erase", *WHY, "--yes"]:
        refusal = run(offline, command, "--where", f"{name}={value}", *flags, code=2).stderr
        assert f"lineage.{name}" in refusal
        assert f"record.{name}" in refusal


@WITHOUT_ORACLE
def test_a_hold_keeps_and_a_request_erases_by_the_profiles_field(any_site):
    site = any_site
    fill(site, "classification")
    store(site, [ticket("Void")], 3)
    assert erase(site, "--field", "classification", "--value", "Void")["erased"] == 1
    hold(site, "--field", "classification", "--value", "Open")
    expire(site, ">")
    apply(site)
    assert surviving(site) == [1]


@pytest.mark.parametrize("name", NAMES)
def test_a_hold_of_version_1_keeps_its_meaning(offline, name):
    fill(offline, name)
    about = {"id": "hold-00000001", "authority": "Court", "reason": "Inquiry", "placed_at_ns": 1, "expires_at_ns": None}
    with open_store(offline.config) as opened, opened.log.maintenance():
        opened.log.add_notices([Notice.of("hold", scope={"field": name, "values": ["Open"]}, **about)])
    expire(offline, ">")
    apply(offline)
    assert surviving(offline) == [1]


def test_a_held_value_from_an_encrypted_body_stays_hidden(offline):
    offline.configure(encryption=key(1))
    add_profile(offline, "ticket", lineage={"status": "body.state"})
    store(offline, [ticket("Escalated"), ticket("Shut")])
    assert ask(offline, "hold add", "--field", "status", "--value", "Escalated", *WHY)["records"] == 1
    assert b"Escalated" not in all_bytes(offline)


@pytest.mark.parametrize("name", ["Priority", "Tenant"])
def test_a_field_that_differs_from_a_built_in_one_only_in_case_is_the_profiles(offline, name):
    fill(offline, name)
    assert found(offline, "--where", f"{name}=Open") == [1]
    assert found(offline, "--where", "priority=Open") == [2]
