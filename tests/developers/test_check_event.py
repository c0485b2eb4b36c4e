import base64
import json

import pytest

from nats_sinks import read_records, sign_message
from tests.developers.helpers import FIELDS
from tests.support.site import METADATA, message

KEY = bytes(range(32))
KEY_B64 = base64.b64encode(KEY).decode()
SENSOR = {"profile": "sensor-event-custody", "source": {"source_system": "synthetic"}, "track_id": "T-1"}
PUBLIC = {"Nats-Sinks-Classification": "PUBLIC"}


def check(site, text, *arguments, code=0):
    (path := site.directory / "event.json").write_bytes(text.encode())
    return site.cli("check-event", path, *arguments, code=code)


def test_its_verdicts_are_the_daemons(mission):
    rule = {"subject": "mission.signed", "algorithm": "hmac-sha256", "key_id": "k", "key_b64": KEY_B64}
    mission.add_dlq()
    mission.configure(
        message_authenticity={"unmatched_subject_action": "allow", "rules": [rule | {"signed_fields": FIELDS}]},
        pre_sink_policy={"rules": [{"allowed_classifications": ["PUBLIC"], "max_payload_bytes": 50}]},
        encryption={"rules": [{"subject": "mission.sealed", "key_id": "body-1", "key_b64": KEY_B64}]},
    )
    signed = sign_message("mission.signed", b"\xff", PUBLIC, key=KEY, key_id="k")
    cases = [
        ("mission.a", PUBLIC | {METADATA: json.dumps(SENSOR), "Nats-Msg-Id": "one"}, b"{}", None),
        ("mission.a", PUBLIC | {METADATA: '{"profile":"new"}', "Nats-Time-Stamp": "noon"}, b"", None),
        ("mission.sealed", PUBLIC, b"secret", None),
        ("mission.signed", signed, b"\xff", None),
        ("mission.signed", signed, b"\xfe", "signature_invalid"),
        ("mission.a", PUBLIC | {METADATA: '{"profile":"intake"}'}, b"", "profile_invalid"),
        ("mission.a", PUBLIC | {METADATA: '{"a":1,"a":2}'}, b"", "mission_metadata_invalid"),
        ("mission.a", PUBLIC, b"x" * 51, "policy_violation"),
        ("mission.a", {}, b"", "policy_excluded"),
    ]
    events = [
        {"subject": subject, "headers": headers, "body_base64": base64.b64encode(body).decode()}
        for subject, headers, body, _ in cases
    ]
    verdicts = json.loads(check(mission, json.dumps(events), "--format", "json", code=1).stdout)
    assert [each["reason"] for each in verdicts] == [reason for *_, reason in cases]
    assert not mission.state.exists() and not mission.store.exists()

    mission.drain(message(body, headers, subject) for subject, headers, body, _ in cases)
    names = "status", "reason", "detail", "message_id", "classification", "payload_format", "encryption_key_id"
    for verdict, record in zip(verdicts, read_records(mission.config), strict=True):
        assert {name: verdict[name] for name in names} == {name: getattr(record, name) for name in names}
        assert (verdict["flags"], verdict["findable_by"]) == (list(record.flags), sorted(record.lineage))


def test_it_reads_a_file_as_windows_saves_it(offline):
    text = "\ufeff" + json.dumps({"metadata": SENSOR, "message_id": "tromsø"}, indent=2, ensure_ascii=False)
    output = check(offline, text.replace("\n", "\r\n")).stdout
    assert "It would be stored." in output and "tromsø" in output and "track_id" in output


def test_it_takes_the_parts_as_options(offline):
    parts = "--subject", "mission.a", "-H", "Nats-Sinks-Priority: high", "--metadata", json.dumps(SENSOR, indent=2)
    verdict = offline.json("check-event", *parts, "--body", "-", input="text")
    assert (verdict["priority"], verdict["payload_format"]) == ("high", "text")
    assert verdict["findable_by"] == ["source_system", "track_id"]


def test_repeats_in_headers_and_metadata_reach_the_checks_and_a_foreign_subject_is_ignored(offline):
    lines = [
        '{"headers": {"Nats-Sinks-Priority": ["low", "high"]}}',
        '{"metadata": {"a": 1, "a": 2}}',
        '{"subject": "other.a"}',
    ]
    verdicts = offline.json("check-event", "-", input="\n".join(lines), code=1)
    assert [each["reason"] for each in verdicts] == ["marking_ambiguous", "mission_metadata_invalid", "outside_filter"]


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("", "it is empty"),
        ('{"body": {"celsius": NaN}}', "JSON has no NaN"),
        (json.dumps(SENSOR), "--metadata"),
        ('{"headers": {"A": "1", "A": "2"}}', "`A` appears twice"),
        ('{"body": "a", "body_base64": "Yg=="}', "only one of body and body_base64"),
        ('{"subject": "mission.a"}\n{"subject": "mission.b",}', "line 2"),
    ],
)
def test_a_file_that_is_no_event_or_is_ambiguous_is_refused_with_the_cause(offline, text, advice):
    assert advice in check(offline, text, code=2).stderr
