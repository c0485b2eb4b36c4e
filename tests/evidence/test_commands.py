import json

import pytest

from nats_sinks.audit.bundle import check_bundle, parse_bundle
from nats_sinks.ledger.note import Checkpoint, Signer
from nats_sinks.store.state import read_public_keys
from tests.audit.offline import OPENING, OfflineSite, tracked
from tests.evidence.helpers import WITHOUT_ORACLE, as_outsider, ask, invoke, run, save, write
from tests.support.site import numbered, wait_for


@pytest.fixture
def small(tmp_path):
    write((site := OfflineSite(tmp_path)).config, tracked(3))
    return site


def proved(bundle, key):
    return json.loads(invoke("verify-proof", bundle, "--key", key, "--format", "json").stdout)


def test_an_outsider_checks_growth_and_records_with_the_public_key_alone(any_site):
    site, bundle = any_site, any_site.directory / "bundle"
    write(site.config, tracked(5))
    kept, key = save(site, "kept", "checkpoint"), save(site, "key", "keys show")
    write(site.config, tracked(6, 6), 6)
    with as_outsider(site):
        assert "Pass --key" in run(site, "verify", "--checkpoint", kept, code=2).stderr
        assert "only grown" in run(site, "verify", "--key", key, "--checkpoint", kept).stdout
        run(site, "prove", "--message-id", "m-2", "--message-id", "m-10", "--checkpoint", kept, "-o", bundle)
    result = proved(bundle, key)
    assert [entry["message_id"] for entry in result["entries"]] == ["m-2", "m-10"]
    assert [(step["from"], step["to"]) for step in result["growth"]] == [(OPENING + 5, OPENING + 11)]
    assert "m-3" not in bundle.read_text()
    site.truncate(4)
    with as_outsider(site):
        assert "would not show" in run(site, "verify", "--key", key).stdout
        said = run(site, "verify", "--key", key, "--checkpoint", kept, code=1).stdout
        assert f"though it had {OPENING + 5}" in said
        assert "did not grow" in run(site, "prove", "--checkpoint", kept, code=1).stderr


def test_no_edit_of_a_bundle_passes(small):
    kept = save(small, "kept", "checkpoint")
    small.configure(retention={"rules": [{"keep": "0s"}]})
    run(small, "retention apply", "--yes")
    write(small.config, tracked(1, 4), 4)
    log, trusted = ask(small, "checkpoint")["checkpoints"][0]["log"], read_public_keys(small.state / "signing.pub")
    text = run(small, "prove", "--record", f"{log}:{OPENING}", "--message-id", "m-4", "--checkpoint", kept).stdout

    def passes(text):
        try:
            return check_bundle(parse_bundle(text), trusted)["ok"]
        except ValueError:
            return False

    assert passes(text)
    edits = [text[:at] + chr(ord(text[at]) + 1) + text[at + 1 :] for at in range(len(text))]
    whole = json.loads(text)
    edits += [
        text.replace('"entry":', '"entry": "forged", "entry":', 1),
        json.dumps(whole | {"remark": "forged"}),
        json.dumps({key: whole[key] for key in ("entries", "growth")}),
        json.dumps(whole | {"entries": whole["entries"][:-1]}),  # The tombstone without its receipt.
    ]
    assert [number for number, edit in enumerate(edits) if passes(edit)] == []


@pytest.mark.parametrize("content", [b"", b"\xff\xfd", b"{}", None])
def test_verify_proof_exits_1_for_junk_and_for_another_key(small, content):
    (bundle := small.directory / "bundle").write_bytes(
        run(small, "prove", "--message-id", "m-1").stdout_bytes if content is None else content
    )
    (key := small.directory / "key").write_text(str(Signer.generate().verifier))
    assert "FAILED" in invoke("verify-proof", bundle, "--key", key, code=1).stdout


def test_prove_says_what_it_cannot_find(small):
    assert "No record has" in run(small, "prove", "--message-id", "m-9", code=1).stderr
    assert "no entry" in run(small, "prove", "--record", "0001-000000000000:1", code=1).stderr
    assert "Say what" in run(small, "prove", code=2).stderr


def test_a_checkpoint_file_is_used_whole_or_refused(small):
    note = (kept := save(small, "kept", "checkpoint")).read_text()
    kept.write_text((note + "\n" + note).replace("\n", "\r\n"))
    assert ask(small, "verify", "--checkpoint", kept)["checkpoints_matched"] == 2
    for text in "", note + note[:40]:
        kept.write_text(text)
        assert "no checkpoint file" in run(small, "verify", "--checkpoint", kept, code=2).stderr
    kept.write_text(Signer.generate().sign(Checkpoint.parse(note).text()))
    assert "not a trusted key" in run(small, "verify", "--checkpoint", kept, code=1).stdout
    assert "not a trusted key" in run(small, "prove", "--checkpoint", kept, code=1).stderr


@WITHOUT_ORACLE
def test_old_evidence_outlives_a_key_rotation(any_site):
    site, bundle = any_site, any_site.directory / "bundle"
    write(site.config, tracked(3))
    kept, old = save(site, "kept", "checkpoint"), save(site, "old", "keys show")
    run(site, "prove", "--message-id", "m-1", "-o", bundle)
    run(site, "keys rotate")
    write(site.config, tracked(3, 4), 4)
    both, new = save(site, "both", "keys show"), site.state / "signing.pub"
    assert site.notices("key_change") == [{"previous_key": old.read_text().strip(), "key": new.read_text().strip()}]
    assert proved(bundle, old)["ok"]
    run(site, "prove", "--message-id", "m-1", "-o", site.directory / "later")
    assert proved(site.directory / "later", new)["ok"]
    with as_outsider(site):
        assert ask(site, "verify", "--key", both, "--checkpoint", kept)["checkpoints_matched"] == 1
        for one in old, new:
            assert "not a trusted key" in run(site, "verify", "--key", one, code=1).stdout


def test_the_daemon_publishes_heads_that_verify_takes(site):
    site.add_stream("HEADS", ["heads"])
    site.configure(ledger={"checkpoint_subject": "heads"})
    site.drain(numbered(3))
    last = run(site, "checkpoint").stdout_bytes
    wait_for(lambda: last in [each.body for each in site.stream_messages("HEADS")])
    site.publish(numbered(2))
    daemon = site.start()
    site.wait_until_acked()
    last = run(site, "checkpoint").stdout_bytes
    wait_for(lambda: last in [each.body for each in site.stream_messages("HEADS")])
    daemon.stop()
    notes = [each.body for each in site.stream_messages("HEADS")]
    (kept := site.directory / "kept").write_bytes(b"".join(notes))
    assert ask(site, "verify", "--checkpoint", kept)["checkpoints_matched"] == len(notes)


def test_heads_may_not_be_published_into_the_consumers_own_filter(site):
    site.configure(ledger={"checkpoint_subject": "events.heads"})
    refused = site.drain(code=None)
    assert refused.returncode and "checkpoint_subject" in refused.stderr
