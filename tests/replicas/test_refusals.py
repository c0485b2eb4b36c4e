import shutil

import pytest

from nats_sinks.store.plugins import open_store
from tests.audit.offline import snapshot, tracked
from tests.evidence.helpers import WITHOUT_ORACLE, ask, invoke, run, write
from tests.identity.helpers import GROUNDS
from tests.replicas.helpers import assert_refused, assert_same, contents, copy, logs_of
from tests.retention.helpers import apply, artifact_path, doomed, expire, keep_artifacts, manifest

TARGETS = pytest.mark.parametrize("kind", ["file", "postgres"])


def with_own_state(site, *, copied=False):
    if copied:
        shutil.copytree(site.state, site.directory / "state")
    site.state = site.directory / "state"
    site.configure(ledger={"state_directory": str(site.state)})
    return site


@TARGETS
def test_a_target_with_another_store(site, place, kind):
    write(site.config, tracked(3))
    other = with_own_state(place(kind, site))
    write(other.config, tracked(3))
    assert_refused(site, other, "holds another store")


@TARGETS
def test_a_target_that_is_ahead_or_has_diverged(site, place, kind):
    write(site.config, tracked(3))
    copy(site, fork := place(kind, site))
    copy(site, old := place("file", site))
    run(with_own_state(fork, copied=True), "recover", "--moved")
    assert_refused(site, fork, "is no replica")
    write(fork.config, tracked(3, 4), start=4)
    assert_refused(site, fork, "is ahead")
    write(site.config, tracked(6, 4), start=4)
    assert_refused(site, fork, "has diverged")
    copy(site, new := place(kind, site))
    assert_refused(old, new, "is ahead")


@WITHOUT_ORACLE
def test_swapped_configs_and_one_config_twice(any_site, place):
    site = any_site
    write(site.config, tracked(3))
    replica = place("file", site)
    assert_refused(replica, site, "holds no log")
    assert not replica.exists()
    assert_refused(site, site, "Both configs name", code=2)
    copy(site, replica)
    assert_refused(replica, site, "is no replica")
    write(site.config, tracked(3, 4), start=4)
    assert_refused(replica, site, "is ahead")


@pytest.mark.parametrize("kind", ["file", "postgres", "oracle"])
def test_a_target_that_is_being_written(site, place, kind):
    write(site.config, tracked(3))
    copy(site, target := place(kind, site))
    with open_store(target.config) as store, store.make_replica().locked():
        assert_refused(site, target, "is writing to")
        assert "is writing to" in run(target, "recover", "--moved", code=1).output
    run(with_own_state(target, copied=True), "recover", "--moved")
    with open_store(target.config) as daemon:
        daemon.start()
        # With this config, only the daemon's lock says that the place is in use.
        target.configure(ledger={"state_directory": str(site.state)})
        assert_refused(site, target, "is writing to")


@TARGETS
@pytest.mark.parametrize("shares_state", [True, False])
def test_nothing_but_copy_writes_to_a_replica(site, place, kind, shares_state):
    expire(site, "events.>")
    write(site.config, tracked(3))
    replica = place(kind, site) if shares_state else with_own_state(place(kind, site))
    copy(site, replica)
    before = contents(replica), snapshot(site.state)
    assert "is a replica" in replica.cli("run", "--drain", code=1).stderr
    for command in ["recover", "--accept"], ["hold add", "--subject", "a", *GROUNDS], ["retention apply", "--yes"]:
        assert run(replica, *command, code=None).exit_code
    assert (contents(replica), snapshot(site.state)) == before
    write(site.config, tracked(3, 4), start=4)
    run(site, "verify")


@TARGETS
def test_a_replica_whose_end_is_damaged(site, place, kind):
    write(site.config, tracked(6))
    copy(site, replica := place(kind, site))
    replica.delete(5)
    assert_refused(site, replica, "has lost or changed entries")


def test_places_that_are_mistakes(site, place):
    write(site.config, tracked(3))
    target = place("postgres", site)
    target.configure(sink={"auto_create": False})
    assert "sink.auto_create" in copy(site, target, code=1)
    assert "nowhere.toml" in invoke("copy", site.path, site.directory / "nowhere.toml", code=2).output
    inside = place("file", site)
    inside.configure(sink={"directory": str(site.store / "backup")})
    assert "inside the other" in copy(site, inside, code=2)
    assert not (site.store / "backup").exists()
    inside.configure(sink={"directory": str(site.state / "logs")})
    assert "state directory" in copy(site, inside, code=2)


def test_a_source_whose_key_is_unknown_needs_one(site, place):
    write(site.config, tracked(3))
    copy(site, first := with_own_state(place("file", site)))
    second = place("file", site)
    assert "--key" in copy(first, second, code=2)
    copy(first, second, "--key", site.state / "signing.pub")
    assert not first.state.exists()


@pytest.mark.parametrize("part", [b'"n":5', b'"hints":"', b"\xe2\x80\x94 nats-custody"])
def test_a_damaged_batch_is_not_copied(site, place, part):
    write(site.config, tracked(9))
    [segment] = site.segments()
    data = segment.read_bytes()
    at = data.index(part, data.index(b'"stream_sequence":4,')) + len(part)
    if part == b'"n":5':
        site.edit(5, part, b'"n":6')
    else:
        segment.write_bytes(data[: at + 1] + (b"B" if data[at + 1 : at + 2] == b"A" else b"A") + data[at + 2 :])
    replica = place("file", site)
    assert "damaged" in copy(site, replica, code=1)
    assert b'"stream_sequence":4,' not in b"".join(contents(replica).values())


def test_a_tombstone_that_no_receipt_covers_is_not_copied(site, place):
    expire(site)
    write(site.config, doomed(3))
    copy(site, older := place("file", site))
    apply(site)
    site.edit(2, b'"replayed":false', b'"replayed":true')
    for replica in older, place("file", site):
        assert "without a receipt" in copy(site, replica, code=1)
        assert b"nats_sinks.erased" not in b"".join(contents(replica).values())


def test_a_record_that_the_database_refuses_stops_the_copy(site, place):
    write(site.config, tracked(3))
    copy(site, replica := place("postgres", site))
    write(site.config, tracked(9, 4), start=4)
    replica.sql("ALTER TABLE {T} ADD CONSTRAINT no_eight CHECK (MESSAGE_ID <> 'm-8')")
    said = copy(site, replica, code=1)
    assert "cannot hold the batch of entries 8-10" in said and "no_eight" in said
    assert ask(replica, "verify", "--copy")["records"] == 6
    replica.sql("ALTER TABLE {T} DROP CONSTRAINT no_eight")
    copy(site, replica)
    assert_same(site, replica)


def test_a_record_is_not_copied_without_its_artifact(site, place):
    bare = place("file", site)
    keep_artifacts(site)
    write(site.config, [manifest(site, b"data")])
    assert "has no `artifacts`" in copy(site, bare, code=2)
    artifact_path(site, b"data").write_bytes(b"else")
    replica = place("file", site)
    assert "missing or was changed" in copy(site, replica, code=1)
    assert logs_of(bare) == logs_of(replica) == {}
