"""`erase`: removal on request."""

import json
import os
import pty
import subprocess

import pytest

from tests.admission.helpers import add_order_profile, key, order
from tests.audit.offline import tracked
from tests.evidence.helpers import WITHOUT_ORACLE, ask, run
from tests.retention.helpers import all_bytes, doomed, hold, surviving
from tests.selection.helpers import WHY, erase, erasing, store
from tests.support.site import COMMAND, message

PERSON = "Ada-Quill"


def about(person, number=0):
    body = json.dumps({"driver": person, "n": number}).encode()
    return message(body, {"X-Driver": person}, f"events.{person}", id=f"{person}-{number}", metadata={"tenant": person})


@WITHOUT_ORACLE
def test_nothing_of_the_person_is_left_in_the_store_or_its_receipt(any_site):
    site = any_site
    site.configure(sink={"idempotency": {"strategy": "message_id"}})
    store(site, [about(PERSON), about("Bo"), about(PERSON), about(PERSON, 1)])
    why = "--authority", f"{PERSON.upper()} herself", "--reason", f"Request 12 by {PERSON}"
    assert erasing(site, "erase", "--where", f"body.driver={PERSON}", *why)["erased"] == 3
    assert PERSON.lower().encode() not in all_bytes(site).lower()
    [receipt] = site.notices("erasure")
    assert (receipt["request"]["reason"], receipt["request"]["paths"]) == ("Request 12 by (redacted)", ["body.driver"])
    assert surviving(site) == [2]


@pytest.mark.parametrize("subject", [f"events.{PERSON}", f"*.{PERSON}"])
def test_the_receipt_does_not_name_a_person_by_subject_either(offline, subject):
    store(offline, [about(PERSON)])
    run(offline, "erase", "--subject", subject, "--authority", "Court", "--reason", f"For {PERSON}", "--yes")
    assert PERSON.encode() not in all_bytes(offline)


@WITHOUT_ORACLE
def test_without_yes_it_shows_its_plan_and_changes_nothing(any_site):
    site = any_site
    store(site, doomed(3) + tracked(1))
    hold(site, "--where", "message_id=doomed-0")
    before = all_bytes(site)
    result = run(site, "erase", "--where", "label=doomed", *WHY, code=2)
    assert "To erase: 2 records" in result.stdout and "Held, and so kept: 1 record" in result.stdout
    assert "--yes" in result.stderr
    assert ask(site, "erase", "--where", "label=doomed", *WHY, code=2)["to_erase"] == 2
    assert all_bytes(site) == before


@pytest.mark.parametrize(("answer", "code", "left"), [(b"y\n", 0, []), (b"\n", 1, [1])])
def test_on_a_terminal_it_asks_and_the_default_is_no(offline, answer, code, left):
    store(offline, doomed(1))
    keyboard, terminal = pty.openpty()
    with os.fdopen(keyboard, "wb", buffering=0) as keys, os.fdopen(terminal, "rb") as stdin:
        keys.write(answer)
        command = [*COMMAND, "erase", offline.path, "--subject", ">", *WHY]
        done = subprocess.run(command, stdin=stdin, capture_output=True, text=True, timeout=60)
    assert (done.returncode, surviving(offline)) == (code, left)
    assert "Erase them for good?" in done.stderr


@WITHOUT_ORACLE
def test_a_rule_yields_only_to_before_expiry_and_a_hold_never_does(any_site):
    site = any_site
    site.configure(retention={"rules": [{"subject": "events.old.>", "keep": "1y"}]})
    store(site, doomed(2) + tracked(1))
    hold(site, "--where", "message_id=DOOMED-0")
    result = erase(site, "--subject", ">", code=1)
    assert (result["ok"], result["erased"], result["held"], result["kept"]) == (False, 1, 1, 1)
    result = erase(site, "--subject", ">", "--before-expiry", code=1)
    assert (result["erased"], result["held"], result["kept"], surviving(site)) == (1, 1, 0, [1])
    assert [each["request"]["before_expiry"] for each in site.notices("erasure")] == [False, True]


@WITHOUT_ORACLE
def test_it_names_what_it_could_not_read_and_record_erases_that(any_site):
    site = any_site
    add_order_profile(site)
    site.configure(encryption=key(1))
    store(site, [order("other")])
    site.configure(encryption=None)
    store(site, [order(PERSON), message(f"driver: {PERSON}".encode()), order(PERSON.lower()), message(b"text")], 2)
    result = erase(site, "--where", f"body.order={PERSON}", code=1)
    assert (result["erased"], result["unreadable"], result["similar"]) == (1, 2, 1)
    said = run(site, "erase", "--where", f"body.order={PERSON}", *WHY, "--yes", code=1).stdout
    assert "NOT COMPLETE" in said and all(name in said for name in result["unreadable_records"])
    named = [f"--record={name}" for name in result["unreadable_records"]]
    assert erase(site, "--where", f"body.order={PERSON}", *named)["erased"] == 2
    assert surviving(site) == [4, 5]
    assert "Kept 1 record with" in run(site, "erase", "--where", f"body.order={PERSON}", *WHY, "--yes").stdout


def test_the_name_of_a_replayed_quarantine_record_erases_its_replay_too(offline):
    offline.configure(pre_sink_policy={"rules": [{"require_priority": True}]})
    store(offline, doomed(1))
    [listed] = ask(offline, "quarantine list")["records"]
    offline.configure(pre_sink_policy=None)
    run(offline, "quarantine replay")
    assert erase(offline, "--record", listed["record"])["erased"] == 1
    assert b"doomed" not in all_bytes(offline)
    assert erase(offline, "--record", listed["record"])["erased"] == 0


def test_a_name_that_is_no_message_is_refused(offline):
    store(offline, doomed(1))
    [log] = [each["log"] for each in ask(offline, "verify")["logs"]]
    for name in f"{log}:0", f"{log}:99", "0001-000000000000:2":
        assert "Check its name" in run(offline, "erase", "--record", name, *WHY, "--yes", code=1).stderr
    assert surviving(offline) == [1]


@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--time", "stored"],
        ["--where", "tenant="],
        ["--where", "tenant=beta", "--where", "tenant= "],
        ["--field", "tenant", "--value", ""],
        ["--where", "tennant=beta"],
        ["--where", "tenant"],
        ["--where", "=beta"],
        ["--where", "body..a=1"],
        ["--subject", ""],
        ["--since", "99999y"],
        ["--subject", os.fsdecode(b"events.\xff")],
        ["--field", os.fsdecode(b"body.\xff"), "--value", "1"],
        ["--where", os.fsdecode(b"tenant=\xff")],
        ["--field", "tenant", "--field", "region", "--value", "beta"],
        ["--until", "1d", "--until", "2d"],
        ["--subject", ">", "--authority", "Another"],
    ],
    ids=ascii,
)
def test_a_careless_selection_neither_erases_nor_holds(offline, flags):
    store(offline, [message(metadata={"tenant": ""}), message(metadata={"tenant": "beta"})])
    before = all_bytes(offline)
    run(offline, "erase", *flags, *WHY, "--yes", code=2)
    run(offline, "hold add", *flags, *WHY, code=2)
    assert all_bytes(offline) == before
