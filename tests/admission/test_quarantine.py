import json

from tests.admission.helpers import (
    SECRET,
    add_order_profile,
    assert_absent,
    deliver_again,
    event,
    files_of,
    found,
    key,
    order,
    traces_of,
    verdicts,
)
from tests.audit.offline import json_lines
from tests.support.site import message, numbered

SMALL_ONLY = {"rules": [{"max_payload_bytes": 2}]}


def counts(site, *arguments, **options):
    result = site.json("quarantine replay", *arguments, **options)
    return result["stored"], result["duplicate"], result["quarantined"]


def test_list_groups_by_reason_and_filters_and_only_show_gives_content_when_asked(site):
    site.configure(pre_sink_policy=SMALL_ONLY)
    hidden = message(SECRET.encode(), {"X": "\x1b[2J"}, "events.b", metadata={"track_id": SECRET})
    site.drain([message(), message(metadata="{"), *numbered(2), hidden])
    listed = site.json("quarantine list", "--limit", 2)
    groups = [(each["reason"], each["count"]) for each in listed["reasons"]]
    assert groups == [("policy_violation", 3), ("mission_metadata_invalid", 1)]
    assert ([each["stream_sequence"] for each in listed["records"]], listed["has_more"]) == ([2, 3], True)
    [record] = site.json("quarantine list", "--reason", "policy_violation", "--subject", "*.b")["records"]
    for text in site.cli("quarantine list").stdout, site.cli("quarantine show", record["record"]).stdout:
        assert ("max_payload_bytes" in text, SECRET in text) == (True, False)
    shown = site.cli("quarantine show", 5, "--include-payload").stdout
    assert (shown.count(SECRET), "\x1b" in shown) == (2, False)
    assert "quarantine list" in site.cli("quarantine show", 1, code=1).stderr
    site.cli("quarantine show", "first", code=2)


def test_a_replay_supersedes_the_record_once_and_a_redelivery_then_adds_nothing(any_site):
    site = any_site
    site.configure(pre_sink_policy=SMALL_ONLY)
    sent = [message(b'{ "n": 1.10 }', id="a"), message(b"\xff\x00\xfe", b"NATS/1.0\r\nX: \xff\r\n\r\n", b"events.\xff")]
    site.drain([*sent, message(metadata="{")])
    [before] = found(site, "message_id", "a")
    site.configure(pre_sink_policy=None)
    assert counts(site) == (2, 0, 1)
    entries = site.json("verify")["records"]
    assert counts(site) == (0, 0, 1)
    deliver_again(site)
    assert site.json("verify")["records"] == entries == 5
    assert verdicts(site) == ["stored", "stored", "mission_metadata_invalid"]
    assert site.wire("--status", "stored") == sent
    assert [(each["status"], each["replay_of"]) for each in found(site, "message_id", "a")] == [
        ("stored", before["record"])
    ]
    assert site.json("quarantine list")["count"] == 1


def test_a_dry_run_and_a_replay_that_fails_again_change_nothing(site):
    site.configure(pre_sink_policy=SMALL_ONLY)
    site.drain(numbered(3))
    before = files_of(site.store, site.state)
    assert counts(site) == (0, 0, 3)
    site.configure(pre_sink_policy=None, encryption=key(1))
    assert counts(site, "--dry-run") == (3, 0, 0)
    assert files_of(site.store, site.state) == before


def test_a_replay_works_while_the_daemon_runs_and_shares_its_identities(any_site):
    site = any_site
    site.configure(pre_sink_policy=SMALL_ONLY, sink={"idempotency": {"strategy": "message_id"}})
    daemon = site.start()
    site.publish([event("a", b"long"), event("a", b"long"), event("b", b"long"), event("b")])
    site.wait_until_acked()
    site.configure(pre_sink_policy=None)
    assert counts(site) == (1, 1, 1)
    site.publish([event("a")])
    site.wait_until_acked()
    daemon.stop()
    assert verdicts(site) == ["stored", "duplicate", "policy_violation", "stored", "collision"]
    site.cli("verify")


def test_a_replay_of_more_than_one_batch_takes_each_message_once(site):
    site.configure(pre_sink_policy=SMALL_ONLY)
    site.drain(numbered(4200))
    site.configure(pre_sink_policy=None)
    assert counts(site) == (4200, 0, 0)
    assert site.wire() == numbered(4200)


def test_a_replay_does_not_sign_an_edited_record(any_site):
    site = any_site
    site.configure(pre_sink_policy=SMALL_ONLY)
    site.drain([message(b'{"pay":100}')])
    site.drain([message(b'{"pay":200}')])
    site.edit(1, b'"pay":100', b'"pay":900')
    site.configure(pre_sink_policy=None)
    result = site.json("quarantine replay", code=1)
    assert (result["stored"], result["duplicate"], result["quarantined"]) == (1, 0, 0)
    [problem] = result["problems"]
    assert "are damaged" in problem
    assert "says more" in site.cli("quarantine replay", code=1).stderr
    exported = json_lines(site.cli("export", "--status", "stored", code=1).stdout)
    assert [record["payload"] for record in exported] == [{"pay": 200}]


def test_an_operator_takes_an_encrypted_reject_from_the_list_to_a_lineage_answer(site):
    add_order_profile(site, required=["order", "customer"])
    site.configure(encryption=key(1))
    site.drain([order(SECRET)])
    [record] = site.json("quarantine list")["records"]
    assert "body.customer" in record["detail"]
    assert site.json("quarantine show", record["record"], "--decrypt")["payload_json"] == {"order": SECRET}
    add_order_profile(site)
    site.configure(encryption=key(2) | {"old_keys": [key(1)]})
    assert "1 would be admitted" in site.cli("quarantine replay", "--reason", "profile_invalid", "--dry-run").stdout
    assert "1 stored" in site.cli("quarantine replay", "--reason", "profile_invalid").stdout
    [stored] = found(site, "order_id", SECRET, "--include-payload", "--decrypt")
    assert (stored["status"], stored["payload_json"]) == ("stored", json.loads(order(SECRET).body))
    assert site.json("quarantine show", 1)["replayed"]
    assert_absent(traces_of(SECRET, order(SECRET).body), files_of(site.store, site.state))
    site.cli("verify")
