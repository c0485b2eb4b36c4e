"""No input but the right one passes for a signature, and none raises anything but ValueError."""

import json
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from nats_sinks.audit.bundle import check_bundle, parse_bundle
from nats_sinks.audit.witnessing import remote
from nats_sinks.config.witnesses import WitnessConfig
from nats_sinks.errors import CustodyError
from nats_sinks.ledger.attestation import WitnessKey, attesters_named_in, merged, timestamps_in, with_timestamp
from nats_sinks.ledger.commit import Commit
from nats_sinks.ledger.note import base64_text, signature_line
from nats_sinks.ledger.timestamp import TimestampAuthority, TimestampRequest
from nats_sinks.ledger.tree import Tree
from tests.evidence.helpers import ask, invoke
from tests.released.make import SIGNER
from tests.released.test_released_stores import install

SAMPLE = Path(__file__).parents[1] / "released/witnessed-v1"
WITNESS = WitnessKey.parse((SAMPLE / "witness.pub").read_text())
AUTHORITY = TimestampAuthority((SAMPLE / "tsa-root.pem").read_bytes())
PROOF = (SAMPLE / "proof.json").read_text()
NOTE = json.loads(PROOF)["growth"][0]["earlier"]
BARE = NOTE[: NOTE.index("\n", NOTE.index("\u2014")) + 1]
[TOKEN] = timestamps_in(NOTE)


@st.composite
def damaged(draw, data):
    at, new = draw(st.integers(0, len(data) - 1)), draw(st.binary(max_size=3))
    return data[:at] + new + data[at + draw(st.sampled_from([len(new), len(new), 1, len(data)])) :]


def test_what_version_1_witnessed_still_checks(site):
    both = "--witness", SAMPLE / "witness.pub", "--tsa-ca", SAMPLE / "tsa-root.pem"
    install(site, SAMPLE)
    assert [each["waiting_entries"] for each in ask(site, "verify", *both)["witnessed"]] == [0, 0]
    ask(site, "verify", "--checkpoint", SAMPLE / "checkpoint")
    for name in "proof.json", "case.zip":
        invoke("verify-proof", SAMPLE / name, "--key", SIGNER.verifier, *both)
    (site.state / "alarms").mkdir()
    (site.state / "alarms/sample.json").write_bytes((SAMPLE / "alarm.json").read_bytes())
    assert "has seen" in ask(site, "verify", code=1)["faults"][0]["what"]


@given(damaged(TOKEN))
def test_a_damaged_token_gives_no_other_time_and_answers_no_request(token):
    assert AUTHORITY.attested_at_ns(with_timestamp(BARE, token)) in (None, AUTHORITY.attested_at_ns(NOTE))
    with pytest.raises(ValueError, match=r"its answer|it refused"):
        TimestampRequest(BARE).stamped_note(token)


@given(damaged(NOTE.encode()[: NOTE.encode().index(b"\n\n")]), damaged(WITNESS.cosignature_in(NOTE)))
def test_a_signature_holds_for_its_own_text_and_time_alone(text, signature):
    with suppress(ValueError):
        other = text.decode() + NOTE[NOTE.index("\n\n") :]
        assert other == NOTE or (WITNESS.attested_at_ns(other), AUTHORITY.attested_at_ns(other)) == (None, None)
    if signature and signature != WITNESS.cosignature_in(NOTE):
        assert WITNESS.attested_at_ns(BARE + signature_line(WITNESS.name, signature)) is None


@given(st.lists(st.binary(max_size=40), max_size=5, unique=True), damaged(str(WITNESS).encode()))
def test_tokens_and_keys_read_back(tokens, key):
    [note] = merged([BARE, *(with_timestamp(BARE, token) for token in tokens)])
    assert timestamps_in(note) == tokens and len(attesters_named_in(note)) == len(tokens)
    with suppress(ValueError):
        assert str(WitnessKey.parse(key.decode())) == str(WITNESS)


@given(
    st.sampled_from([200, 200, 409, 409, 422, 403, 302, 500]),
    st.binary(max_size=5)
    | st.just(b"0\n")
    | damaged(signature_line(WITNESS.name, WITNESS.cosignature_in(NOTE)).encode()),
)
def test_no_answer_of_a_witness_passes_for_a_cosignature_of_another_head(status, body):
    head = Commit.sign("0001-000000000000", Tree().extended([bytes(32)]), [bytes(32)], SIGNER)

    class OneHead:
        def head(self, log):
            return head

    witness = remote.Witness(WitnessConfig(url="http://127.0.0.1", key=str(WITNESS)), OneHead())
    with pytest.MonkeyPatch.context() as patch, pytest.raises(CustodyError):
        patch.setattr(remote, "_post", lambda *request: remote._Answer(status, body))
        witness.cosign("0001-000000000000", head, 0)


def test_a_witnessed_checkpoint_vouches_for_no_entry_of_another_tree():
    """The key's holder proves a forged entry, and adds the real log's witnessed checkpoint to the bundle."""
    bundle = json.loads(PROOF)
    line = json.dumps({"schema": "nats_sinks.notice.v1", "log_index": 0, "kind": "x", "stored_at_ns": 0, "data": {}})
    forged = SIGNER.sign(f"{NOTE.split()[0]}\n1\n{base64_text(sha256(bytes(1) + line.encode()).digest())}\n")
    bundle["entries"] = [{"entry": line, "proof": f"c2sp.org/tlog-proof@v1\nindex 0\n\n{forged}"}]
    assert check_bundle(parse_bundle(json.dumps(bundle)), [SIGNER.verifier])["ok"]
    for attester in WITNESS, AUTHORITY:
        with pytest.raises(ValueError, match="is not signed by"):
            check_bundle(parse_bundle(json.dumps(bundle)), [SIGNER.verifier], [attester])
