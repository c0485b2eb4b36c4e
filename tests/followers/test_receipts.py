import base64
import json
from hashlib import sha256
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from nats_sinks import ConfigError, CustodyError, verify_receipt
from nats_sinks.store.cursors import Cursors
from tests.evidence.helpers import ask, run
from tests.followers.helpers import checks_of, drain, lag_of
from tests.retention.helpers import exported
from tests.support.site import message, numbered

RELEASED = Path(__file__).parents[1] / "released/followers-v1"


def send_receipts(site, subject="receipts"):
    site.configure(followers={"gateways": {"type": "receipts", "subject": subject}})


def receipts_of(site):
    key = (site.state / "signing.pub").read_text()
    return [(each.subject.decode(), verify_receipt(each.body, key)) for each in site.stream_messages("RECEIPTS")]


def test_each_record_gets_one_signed_receipt(site):
    site.add_stream("RECEIPTS", ["receipts.>"], max_msg_size=1000)
    site.add_dlq()
    send_receipts(site)
    site.configure(
        sink={"idempotency": {"strategy": "fingerprint"}},
        encryption={"key_id": "k", "key_b64": base64.b64encode(bytes(32)).decode()},
    )
    drain(site, [message(b"secret", id="sealed")])
    rule = {"subject": "events.marked", "allowed_classifications": ["PUBLIC"]}
    site.configure(encryption=None, pre_sink_policy={"rules": [rule]})
    messages = [
        message(b"1", id="first"),
        message(b"1", id="again"),
        message(b"2", id="bad", metadata="{"),
        message(b"3", {"Nats-Sinks-Classification": "SECRET"}, "events.marked"),
        message(b"4", subject=b"events.\xff"),
        message(b"5", subject="events." + "x" * 700),
    ]
    drain(site, messages)
    found = receipts_of(site)
    assert [subject for subject, _ in found] == ["receipts.events.test"] * 4 + ["receipts._"] * 2
    sealed, first, again, bad, excluded, _ = (receipt for _, receipt in found)
    assert sealed.payload_sha256 is None and sealed.confirms("events.test", "sealed", b"secret")
    assert (first.stream_sequence, first.payload_sha256) == (2, sha256(b"1").hexdigest())
    assert first.record.endswith(f":{exported(site)[1]['log_index']}")
    assert (again.status, again.original) == ("duplicate", first.record) and again.confirms(
        "events.test", "again", b"1"
    )
    assert not first.confirms("events.test", "first", b"2") and not first.confirms("events.test", "again", b"1")
    assert bad.reason and not bad.confirms("events.test", "bad", b"2")
    assert (excluded.status, excluded.payload_sha256) == ("quarantined", None)
    assert [each["stream_sequence"] for each in ask(site, "followers")["refusals"]] == [7]
    next(site.state.glob("followers/gateways/*.json")).unlink()
    drain(site)
    assert receipts_of(site) == found


def test_a_released_receipt_is_signed_as_the_manual_says_and_no_byte_can_change(site):
    data, key = (RELEASED / "receipt.json").read_bytes(), (RELEASED / "signing.pub").read_text()
    public = Ed25519PublicKey.from_public_bytes(base64.b64decode(key.split("+", 2)[2])[1:])
    public.verify(base64.b64decode(json.loads(data)["signature"]), b"nats_sinks.receipt.v1\n" + data[:-104] + b"}")
    assert verify_receipt(data, key).confirms("events.test", "synthetic-1", b"{}")
    for at in range(len(data)):
        with pytest.raises(CustodyError):
            verify_receipt(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :], key)
    with pytest.raises(ConfigError):
        verify_receipt(data, "")
    cursors = Cursors(site.config, "siem", "")
    cursors.directory = RELEASED
    assert [each.stream_sequence for each in cursors.refusals("0001-9f3a1c2b7d4e")] == [1]


def test_receipts_wait_for_a_stream_that_is_full_and_need_none(site, impatient):
    send_receipts(site)
    assert "no stream keeps" in checks_of(site, code=0)["follower gateways"]["detail"]
    drain(site, numbered(1))
    settings = {"name": "RECEIPTS", "subjects": ["receipts.>"], "discard": "new"}
    site.api("STREAM.CREATE.RECEIPTS", settings | {"max_msgs": 1})
    assert "JetStream refused" in drain(site, numbered(3), code=1)
    site.api("STREAM.UPDATE.RECEIPTS", settings)
    drain(site)
    assert [receipt.stream_sequence for _, receipt in receipts_of(site)] == [2, 3, 4]


def test_receipts_never_loop(site):
    send_receipts(site, "events.receipts")
    assert "would loop" in run(site, "validate", code=2).output
    site.configure(nats={"subject": None})
    assert "would receive the receipts" in checks_of(site, code=1)["follower gateways"]["detail"]
    assert "would receive the receipts" in drain(site, numbered(2), code=1)
    assert len(site.stream_messages("EVENTS")) == 2


def test_a_receipt_that_comes_back_gets_none(site):
    site.add_stream("RECEIPTS", ["receipts.>"])
    send_receipts(site)
    drain(site, numbered(1))
    drain(site, [site.stream_messages("RECEIPTS")[0]._replace(subject=b"events.renamed")])
    assert (len(exported(site)), len(receipts_of(site))) == (2, 1)


def test_denied_receipts_are_held(site_with, impatient):
    denied = 'permissions: { publish: { deny: ["receipts.events.test"] } }'
    site = site_with(f"authorization {{ users: [{{ user: u, password: p, {denied} }}] }}", user="u", password="p")
    site.configure(nats={"user": "u", "password": "p"})
    send_receipts(site)
    assert "publish to receipts.events.test: grant that" in drain(site, numbered(2), code=1)
    assert lag_of(site, "gateways")["lag_entries"] >= 2
