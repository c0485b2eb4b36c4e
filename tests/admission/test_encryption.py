import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw
from msgspec.structs import replace

from nats_sinks.admission import encryption
from nats_sinks.admission.admit import Admission
from nats_sinks.common.strictjson import encode
from nats_sinks.config.load import config_from
from nats_sinks.errors import ConfigError, IntegrityError
from nats_sinks.records.envelope import Delivery
from nats_sinks.records.payload import wrapper
from nats_sinks.records.record import decode_entry
from nats_sinks.store.digest_key import digest_key_for_writing
from tests.admission.helpers import (
    SECRET,
    add_order_profile,
    assert_absent,
    event,
    files_of,
    found,
    key,
    letters,
    order,
    original,
    refusal,
    traces_of,
    verdicts,
)
from tests.support.admit import MINIMAL
from tests.support.site import message


@pytest.fixture(scope="module")
def admission():
    return Admission(config_from(MINIMAL | {"encryption": key(1)}))


def sealed(admission, body, subject=b"events.a"):
    return decode_entry(encode(admission.admit(Delivery(subject, b"", body, "EVENTS", 1, 1, "custody", 1, 1))))


@given(body=st.binary(), subject=st.binary(min_size=1))
def test_any_body_comes_back_exactly(admission, body, subject):
    record = sealed(admission, body, subject)
    assert (record.payload_format, record.payload_sha256) == ("encrypted", None)
    assert admission.keyring.decrypted(record).delivery().body == body


@pytest.mark.parametrize("place", [{"stream": "B"}, {"stream_sequence": 2}, {"jetstream_at_ns": 2}, {"subject": "b"}])
def test_a_ciphertext_does_not_open_in_another_record(admission, place):
    with pytest.raises(IntegrityError):
        admission.keyring.decrypted(replace(sealed(admission, b"body"), **place))


def test_a_ciphertext_with_any_byte_changed_or_cut_does_not_open(admission):
    record = sealed(admission, b"body")
    data = record.delivery().body
    for at in range(len(data)):
        for changed in data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]:
            with pytest.raises(IntegrityError):
                admission.keyring.decrypted(replace(record, payload=Raw(wrapper("encrypted", changed))))


def test_no_nonce_repeats_under_a_data_key_and_data_keys_are_replaced(monkeypatch):
    monkeypatch.setattr(encryption, "_BYTES_PER_DATA_KEY", 1000)
    processes = [Admission(config_from(MINIMAL | {"encryption": key(1)})) for _ in range(2)]
    bodies = [sealed(each, bytes(200)).delivery().body for each in processes for _ in range(20)]
    assert (len({body[:29] for body in bodies}), len({body[:17] for body in bodies})) == (40, 10)


def test_the_first_rule_for_a_subject_picks_its_key_or_none(site):
    rules = [{"subject": "events.a.open", "enabled": False}, {"subject": "events.a.*", **key(2)}]
    site.configure(encryption=key(1) | {"rules": rules})
    sent = [message(b'{ "n": 1.10 }', subject=f"events.{name}") for name in ("a.open", "a.x", "b")]
    site.drain(sent)
    assert [record.get("encryption_key_id") for record in site.records()] == [None, "k2", "k1"]
    assert site.wire("--decrypt") == sent


def test_after_a_rotation_old_records_open_and_a_retry_is_still_a_duplicate(any_site):
    any_site.configure(encryption=key(1), sink={"idempotency": {"strategy": "message_id"}})
    sent = [event("a", b"one"), event("a", b"one"), event("a", b"two")]
    any_site.drain(sent[:1])
    any_site.configure(encryption=key(2))
    any_site.drain(sent[1:])
    assert "old_keys" in any_site.cli("export", "--decrypt", code=2).stderr
    any_site.configure(encryption={"old_keys": [key(1) | {"key_b64": key(3)["key_b64"]}]})
    assert "Cannot decrypt" in any_site.cli("export", "--decrypt", code=1).stderr
    any_site.configure(encryption={"old_keys": [key(1)]})
    assert any_site.wire("--decrypt") == sent
    seen = [(record["status"], record["encryption_key_id"]) for record in any_site.records()]
    assert seen == [("stored", "k1"), ("duplicate", "k2"), ("quarantined", "k2")]


def test_no_plaintext_or_plain_digest_is_left_anywhere_and_only_decrypt_shows_it(site):
    site.add_dlq()
    add_order_profile(site)
    site.configure(encryption=key(1), logging={"level": "DEBUG"})
    invalid = message(json.dumps({SECRET: SECRET}).encode(), metadata={"profile": "order"})
    sent = [order(SECRET), order(SECRET), order(SECRET, more=1), invalid]
    log = site.drain(sent).stderr
    assert verdicts(site) == ["stored", "duplicate", "collision", "profile_invalid"]
    assert {original(letter, key(1)["key_b64"]) for letter in letters(site)} == set(sent[2:])

    query = "query-lineage", "--field", "order_id", "--value", SECRET, "--include-payload", "--format", "json"
    places = files_of(site.store, site.state) | {"log": log.encode()}
    places |= {at: letter.headers + letter.body for at, letter in enumerate(site.stream_messages("REJECTS"))}
    for command in query, ("export",), ("quarantine show", 4, "--include-payload"):
        places[command] = site.cli(*command).stdout.encode()
        assert SECRET in site.cli(*command, "--decrypt").stdout
    assert json.loads(places[query])["record_count"] == 3
    assert_absent(traces_of(SECRET, *(each.body for each in sent)), places)


def test_digests_from_a_body_differ_under_another_digest_key():
    config = config_from(
        MINIMAL | {"encryption": key(1), "sink": MINIMAL["sink"] | {"idempotency": {"strategy": "fingerprint"}}}
    )
    one, same, other = (sealed(Admission(config, bytes([n]) * 32), b"body") for n in (1, 1, 2))
    assert (one.identities, one.content) == (same.identities, same.content)
    assert one.identities != other.identities
    assert one.content != other.content


def test_verify_needs_neither_the_encryption_key_nor_the_digest_key(site):
    site.configure(encryption={"key_id": "k1", "key_b64_env": "BODY_KEY"})
    site.drain([message()], env=os.environ | {"BODY_KEY": key(1)["key_b64"]})
    (site.state / "digest.key").unlink()
    assert site.json("verify")["records"] == 1
    assert "BODY_KEY" in site.cli("export", "--decrypt", code=2).stderr
    site.edit(1, b'"encryption_key_id":"k1"', b'"encryption_key_id":"k2"')
    site.cli("verify", code=1)


def test_a_lost_digest_key_stops_the_daemon_until_it_is_restored_or_the_loss_accepted(site):
    add_order_profile(site)
    site.configure(encryption=key(1))
    site.drain([order("A")])
    kept = (path := site.state / "digest.key").read_text()
    path.unlink()
    assert [record["stream_sequence"] for record in found(site, "order_id", "A")] == [1]  # By decrypting.
    site.configure(encryption=key(2))
    assert "partial" in site.cli("query-lineage", "--field", "order_id", "--value", "A", code=1).stderr
    site.configure(encryption=key(1))
    assert "recover" in site.drain([order("A")], code=1).stderr
    path.write_text(kept)
    site.drain()
    path.unlink()
    site.cli("recover", "--accept")
    site.drain([order("A")])
    assert verdicts(site) == ["stored", "duplicate", "stored"]
    assert [record["stream_sequence"] for record in found(site, "order_id", "A")] == [1, 2, 3]


def test_a_writer_does_not_go_on_without_a_digest_key_that_it_may_not_read(monkeypatch):
    def denied(path, *arguments, real=Path.open, **options):
        if path.name == "digest.key":
            raise PermissionError(13, "Permission denied")
        return real(path, *arguments, **options)

    config = config_from(MINIMAL | {"encryption": key(1)})
    digest_key_for_writing(config)
    with monkeypatch.context() as patch:  # A file's mode would not stop root.
        patch.setattr(os, "access", lambda *arguments: False)
        patch.setattr(Path, "open", denied)
        with pytest.raises(ConfigError, match=r"digest\.key"):
            digest_key_for_writing(config)


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ({"enabled": True}, "needs key_id and key_b64"),
        ({"key_b64": key(1)["key_b64"]}, "needs a key_id"),
        ({"rules": [{"subject": "a"}]}, "needs key_id and key_b64"),
        (key(1) | {"rules": [{"subject": "a", "key_id": "k9"}]}, "needs key_id and key_b64"),
        (key(1) | {"enabled": False, "rules": [{"subject": "a"}]}, "stored in plain"),
        (key(1) | {"key_b64": SECRET}, "32 bytes"),
        (key(1) | {"old_keys": [key(2) | {"key_b64": SECRET}]}, "32 bytes"),
        (key(1) | {"old_keys": [key(2) | {"key_id": "k1"}]}, "two different keys"),
        (key(1) | {"digest_key_b64": SECRET}, "digest_key_b64"),
        (key(1) | {"digest_key_b64": ""}, "digest_key_b64"),
    ],
)
def test_a_faulty_section_is_refused_without_showing_a_key(section, words):
    text = refusal(encryption=section)
    assert words in text
    assert SECRET not in text
    assert key(1)["key_b64"] not in text
