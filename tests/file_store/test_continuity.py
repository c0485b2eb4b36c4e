import shutil

import pytest

from nats_sinks.errors import IntegrityError
from nats_sinks.ledger.note import Signer
from nats_sinks.store.continuity import Consent
from tests.audit.offline import OPENING, OfflineSite, snapshot, tracked


def edit_last_batch(site):
    segment = site.segments()[-1]
    segment.write_bytes(segment.read_bytes().replace(b'{"n":6}', b'{"n":7}'))


def garble_last_commit(site):
    segment = site.segments()[-1]
    segment.write_bytes(segment.read_bytes()[:-2] + b"!\n")


def restore_older(site):
    segment = site.segments()[-1]
    segment.write_bytes(b"".join(segment.read_bytes().splitlines(keepends=True)[:-4]))  # Three records and a commit.


def restore_a_fork(site):
    logs = snapshot(site.state / "logs")
    restore_older(site)
    shutil.rmtree(site.state / "logs")
    site.fill(3)
    for name, data in logs.items():
        (site.state / "logs" / name).write_bytes(data)


def wipe(site):
    shutil.rmtree(site.store)


def lose_key(site):
    (site.state / "signing.key").unlink()


def lose_state(site):
    shutil.rmtree(site.state)


def misname_last_segment(site):
    segment = site.segments()[-1]
    segment.with_name(segment.name.replace("00.jsonl", "99.jsonl")).touch()


BREAKS = {
    edit_last_batch: "does not match its checkpoint",
    garble_last_commit: "commit line is malformed",
    restore_older: f"has {OPENING + 3} entries, though it had {OPENING + 6}",
    restore_a_fork: "not the ones that were signed",
    wipe: "it is missing",
    lose_key: "signing.key, is missing",
    lose_state: "signing.key, is missing",
    misname_last_segment: "does not follow on",
}


@pytest.mark.parametrize("harm", BREAKS)
def test_a_broken_store_stops_the_daemon_which_names_the_way_on_and_changes_nothing(site, harm):
    offline = OfflineSite(site.directory)
    offline.configure(nats={"url": site.server.url})
    offline.fill(3, 3)
    harm(offline)
    before = snapshot(site.store), snapshot(site.state)
    said = site.drain(tracked(1), code=1).stderr
    assert BREAKS[harm] in said
    assert "recover CONFIG --accept" in said
    assert (snapshot(site.store), snapshot(site.state)) == before


@pytest.mark.parametrize("harm", BREAKS)
def test_an_accepted_break_goes_on_in_a_new_log_and_is_reported_for_ever(offline, harm):
    offline.fill(3, 3)
    log = offline.verified().logs[0].log
    harm(offline)
    before = {path: path.read_bytes() for path in offline.segments()}
    with offline.open() as store:
        with pytest.raises(IntegrityError):
            store.log.recover(Consent(accept=False))
        store.log.recover(Consent(accept=True))
        store.log.recover(Consent(accept=True))
    offline.fill(2)
    result = offline.verified()
    assert [(each["log"], BREAKS[harm] in each["why"]) for each in result.discontinuities] == [(log, True)]
    assert result.logs[-1].log.startswith("0002-")
    assert result.ok == (harm not in (edit_last_batch, garble_last_commit, misname_last_segment))
    with offline.open() as store, store.reader(excused=() if result.ok else [log]) as reader:
        found = [record.stream_sequence for _, record in reader.find("subject", "events.test")]
    assert found[-2:] == [offline.sent - 1, offline.sent]
    if harm in (edit_last_batch, misname_last_segment):  # A garbled commit is beyond where the log was closed.
        with pytest.raises(IntegrityError, match=log):
            offline.found()
    assert {path: path.read_bytes() for path in before} == before


def test_after_a_restore_redeliveries_are_checked_against_the_closed_log(offline):
    offline.fill(3, 3)
    restore_older(offline)
    assert "--accept" in offline.cli("recover", code=1).stderr
    assert "Closed log" in offline.cli("recover", "--accept").stdout
    with offline.started() as store:
        assert sorted(store.write_batch(offline.admit(tracked(6), start=1))) == [0, 1, 2]
    offline.assert_holds_each_once(6)
    assert "DISCONTINUITY" in offline.cli("verify").stdout


def test_a_discontinuity_is_still_reported_after_its_own_key_is_lost(offline):
    offline.fill(3, 3)
    for harm in restore_older, lose_state:
        harm(offline)
        with offline.open() as store:
            store.log.recover(Consent(accept=True))
    result = offline.verified()
    assert result.ok
    assert BREAKS[restore_older] in result.discontinuities[0]["why"]


def test_a_key_is_never_made_for_a_used_log(offline):
    offline.fill(3)
    elsewhere = offline.directory / "mistyped.key"
    offline.configure(ledger={"key_file": str(elsewhere)})
    with pytest.raises(IntegrityError, match="mistyped"):
        offline.fill(1)
    assert not elsewhere.exists()


def test_changing_the_key_file_enters_one_key_change(offline):
    offline.fill(3)
    old, new = (offline.state / "signing.pub").read_text().strip(), Signer.generate()
    (offline.directory / "new.key").write_text(new.secret_text())
    offline.configure(ledger={"key_file": str(offline.directory / "new.key")})
    offline.fill(1)
    offline.fill(1)
    assert offline.notices("key_change") == [{"previous_key": old, "key": str(new.verifier)}]
    offline.assert_holds_each_once(5)
    offline.cli("verify", "--key", new.verifier, code=1)
    offline.cli("verify", "--key", new.verifier, "--key", old)
