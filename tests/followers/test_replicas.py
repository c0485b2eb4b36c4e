import shutil
import tomllib

import pytest

from nats_sinks import open_store, verify
from tests.developers.helpers import EXAMPLES
from tests.evidence.helpers import ask, run, write
from tests.followers.helpers import checks_of, drain, lag_of
from tests.replicas.helpers import assert_same, contents, copy, logs_of
from tests.retention.helpers import apply, doomed, expire, keep_artifacts, manifest, surviving
from tests.support.site import numbered, wait_for


def follow(site, replica, **keys):
    site.configure(followers={"standby": replica.settings["sink"] | keys})


@pytest.mark.parametrize("kind", ["file", "postgres", pytest.param("oracle", marks=pytest.mark.long)])
def test_a_replica_gets_the_same_lines_and_erasures(site, place, kind):
    expire(site)
    follow(site, replica := place(kind, site))
    assert checks_of(site, code=0)["follower standby"]["ok"] and not replica.exists()
    drain(site, [*doomed(3), *numbered(3)])
    assert_same(site, replica)
    assert checks_of(site, code=0)["follower standby"]["ok"]
    assert "the replica standby" in apply(site)["copies_outside"][0]["where"]
    assert "doomed" in run(replica, "export", "--copy").stdout and lag_of(site, "standby")["lag_entries"]
    drain(site)
    assert surviving(replica) == [4, 5, 6]
    assert_same(site, replica)
    with open_store(site.config.for_store("standby")) as store:
        assert verify(store).ok


def test_a_running_daemon_passes_erasures_on_and_fills_a_vanished_replica_only_when_told(site, place):
    expire(site)
    follow(site, replica := place("file", site))
    daemon = site.start()
    site.publish([*doomed(2), *numbered(1)])
    site.wait_until_acked()
    wait_for(lambda: not lag_of(site, "standby")["lag_entries"])
    assert apply(site)["erased"] == 2
    wait_for(lambda: not any(b"doomed" in path.read_bytes() for path in replica.segments()))
    replica.store.rename(replica.directory / "gone")
    site.publish(numbered(1))
    site.wait_until_acked()
    daemon.wait_for_log("Holding the records of the follower standby")
    assert "Mount it or move it back" in checks_of(site, code=1)["follower standby"]["detail"]
    assert lag_of(site, "standby")["lag_entries"] and not replica.exists()
    (site.state / "followers/standby").rename(site.directory / "cursors")
    wait_for(lambda: replica.exists() and logs_of(replica) == logs_of(site))
    daemon.stop()
    assert_same(site, replica)


def test_an_empty_mount_point_is_not_taken_for_the_replica(site, place, impatient):
    expire(site)
    follow(site, replica := place("file", site))
    drain(site, numbered(1))
    disk = replica.store.rename(replica.directory / "disk")
    replica.store.mkdir()
    assert "is gone" in drain(site, doomed(2), code=1)
    assert (list(replica.store.iterdir()), ask(site, "retention plan")["waiting"]) == ([], 2)
    disk.rename(replica.store)
    drain(site)
    assert_same(site, replica)


def test_damage_in_a_closed_log_ends_that_log_in_the_replica_and_holds_no_other(site, place):
    write(site.config, numbered(9), batch=3)
    site.edit(8, b'"n":7', b'"n":9')
    run(site, "recover", "--accept")
    follow(site, replica := place("file", site))
    site.configure(followers={"gateways": {"type": "receipts", "subject": "receipts"}})
    drain(site, numbered(2))
    found = ask(site, "followers", "--store", "standby")
    assert [(each["name"], each["lag_entries"], each["refused"]) for each in found["followers"]] == [("standby", 0, 1)]
    (closed, new), ours = sorted(logs_of(site)), logs_of(replica)
    assert ours[new] == logs_of(site)[new] and 0 < len(ours[closed]) < len(logs_of(site)[closed])
    assert "lacks it from entry" in copy(site, place("file", site), code=1)


def test_a_replica_can_have_artifacts_of_its_own(site, place):
    keep_artifacts(site)
    expire(site)
    site.add_stream("OBJ_bulk", ["$O.bulk.C.>", "$O.bulk.M.>"])
    follow(site, replica := place("file", site), artifacts_directory=str(replica.directory / "artifacts"))
    drain(site, [manifest(site, b"picture")])
    (copied,) = replica.directory.glob("artifacts/v1/sha256/*/*")
    assert copied.read_bytes() == b"picture"
    apply(site)
    drain(site)
    assert not copied.exists()


def test_a_place_that_is_taken_is_left_alone_and_holds_no_message(site, place, impatient):
    other = place("file", site)
    other.configure(ledger={"state_directory": "state"})
    write(other.config, numbered(2))
    before = contents(other)
    follow(site, other)
    assert "holds another store" in drain(site, numbered(3), code=1)
    assert "holds another store" in checks_of(site, code=1)["follower standby"]["detail"]
    assert (contents(other), surviving(site)) == (before, [1, 2, 3])
    follow(site, site, directory=str(site.store / "inner"))
    assert "same place as default" in run(site, "validate", code=2).output


@pytest.mark.long
def test_two_workers_feed_one_replica(postgres_site, place):
    site = postgres_site
    follow(site, replica := place("file", site))
    first, second = site.start(), site.start()
    for start in range(0, 20, 2):
        site.publish(numbered(2, start))
    site.wait_until_acked()
    first.stop()
    site.publish(numbered(2, 20))
    site.wait_until_acked()
    wait_for(lambda: logs_of(replica) == logs_of(site))
    second.stop()
    assert "ERROR" not in first.log + second.log
    assert len(surviving(replica)) == 22


def test_the_edge_example_stores_through_an_outage_of_its_link(site, place, monkeypatch):
    centre = place("postgres", site)
    shutil.copy(EXAMPLES / "edge/nats-sink.toml", example := site.directory / "edge.toml")
    site.add_stream("MISSION", ["mission.>"])
    with centre.proxied() as link:
        login = centre.settings["sink"]
        monkeypatch.setenv("CUSTODY_DB_PASSWORD", login.get("password") or "unused")
        site.settings = tomllib.loads(example.read_text())
        place_keys = {key: login[key] for key in ("dsn", "user", "table") if key in login}
        site.configure(
            nats={"url": site.server.url},
            delivery={"retry_backoff_max_ms": 300},
            followers={"centre": site.settings["followers"]["centre"] | place_keys},
        )
        daemon = site.start()
        site.publish(numbered(5, subject="mission.a"))
        wait_for(lambda: len(surviving(site)) == 5 and not lag_of(site, "centre")["lag_entries"])
        link.refusing = True
        link.cut()
        site.publish(numbered(5, 5, subject="mission.a"))
        daemon.wait_for_log("Holding the records of the follower centre")
        wait_for(lambda: ask(site, "status")["backlog"] == 0)
        assert lag_of(site, "centre")["lag_entries"] >= 5
        link.refusing = False
        daemon.wait_for_log("The follower centre works again")
        daemon.stop()
        assert_same(site, centre)
        assert len(surviving(centre)) == 10


def test_a_lost_store_is_restored_from_its_follower_and_an_older_backup_leaves_that_alone(site, place, impatient):
    follow(site, replica := place("file", site))
    drain(site, numbered(1))
    older = shutil.copytree(site.store, site.directory / "older")
    drain(site, numbered(1))
    shutil.rmtree(site.store)
    assert "recover --moved" in run(site, "recover", "--moved", "--store", "standby", code=2).output
    copy(site, site, "--store", "standby")
    run(site, "recover", "--moved")
    drain(site, numbered(1))
    assert surviving(site) == surviving(replica) == [1, 2, 3]

    shutil.rmtree(site.store)
    older.rename(site.store)
    run(site, "recover", "--accept")
    before = logs_of(replica)
    assert "give followers.standby an empty place" in drain(site, code=1)
    assert logs_of(replica) == before
