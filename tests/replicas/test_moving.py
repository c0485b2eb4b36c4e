"""Whole stores, from one kind to another."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from nats_sinks.records.record import Notice
from nats_sinks.store.plugins import open_store
from tests.admission.helpers import deliver_again, event, key
from tests.audit.offline import snapshot, tracked
from tests.evidence.helpers import admitted, ask, run, save, write
from tests.identity.helpers import GROUNDS, drain
from tests.released.test_released_stores import HERE, SAMPLES, site_with
from tests.replicas.helpers import assert_same, copy, logs_of
from tests.retention.helpers import apply, artifact_path, doomed, expire, hold, keep_artifacts, manifest
from tests.support.site import cli, message, numbered


def test_a_store_goes_through_both_databases_and_back_and_then_grows(site, place):
    site.add_stream("OBJ_bulk", ["$O.bulk.>"])
    keep_artifacts(site)
    expire(site)
    site.configure(
        sink={"idempotency": {"strategy": "message_id"}},
        artifacts={"subjects": ["events.kept"]},
        encryption={"rules": [{"subject": "events.sealed", **key(1)}]},
        pre_sink_policy={"rules": [{"subject": "events.small", "max_payload_bytes": 2}]},
    )
    odd = [message(metadata="{"), message(b"secret", subject="events.sealed"), message(b"long", subject="events.small")]
    drain(site, [event("a"), event("a"), *odd, message(b"\0\xff"), manifest(site, b"kept", "events.kept"), *doomed(3)])
    first = save(site, "first.checkpoint", "checkpoint")
    site.configure(pre_sink_policy=None)
    run(site, "quarantine replay")
    hold(site, "--field", "track_id", "--value", "doomed-1")
    apply(site)
    drain(site, numbered(70))
    exported, state = run(site, "export").stdout_bytes, snapshot(site.state)
    for part in b'"quarantined"', b'"duplicate"', b'"encrypted"', b'"replay_of"', b'"erased"', b"doomed-1":
        assert part in exported

    last = site
    for kind in "postgres", "oracle", "file":
        copy(last, last := place(kind, site))
        assert logs_of(last) == logs_of(site)
        assert run(last, "export").stdout_bytes == exported
        assert ask(last, "verify", "--checkpoint", first)["checkpoints_matched"] == 1
        assert ask(last, "hold list") == ask(site, "hold list")
        assert artifact_path(last, b"kept").read_bytes() == b"kept"
        assert "is a replica" in run(last, "recover", code=1).output
    assert snapshot(site.state) == state

    run(last, "recover", "--moved")
    count = ask(last, "verify")["records"]
    deliver_again(last)
    drain(last, [event("a"), event("b")])
    result = ask(last, "verify", "--checkpoint", first)
    assert (result["records"], result["discontinuities"]) == (count + 2, [])
    assert [each["status"] for each in last.records()[-2:]] == ["duplicate", "stored"]
    assert "is a copy" in run(site, "recover", code=1).output


@pytest.mark.parametrize("kind", ["postgres", "oracle"])
def test_a_store_grows_in_a_database_and_its_old_place_follows(site, place, kind):
    drain(site, numbered(5))
    copy(site, moved := place(kind, site))
    run(moved, "recover", "--moved")
    deliver_again(moved)
    drain(moved, numbered(5, 5))
    moved.assert_holds(numbered(10))
    copy(moved, site)
    assert_same(moved, site)
    run(site, "recover", "--moved")
    copy(site, moved)
    assert "is a replica" in run(moved, "recover", code=1).output


@pytest.mark.parametrize("name", SAMPLES)
def test_a_released_store_is_copied_and_moved(request, place, name):
    site = site_with(request, name)
    copy(site, replica := place("file" if name.endswith(("postgres", "oracle")) else "postgres", site))
    assert_same(site, replica)
    run(replica, "recover", "--moved")
    drain(replica, numbered(1))
    assert ask(replica, "verify", "--checkpoint", HERE / name / "checkpoint")["checkpoints_matched"] == 1


def test_the_logs_of_several_workers_carry_over(postgres_site, place):
    site = postgres_site
    records = admitted(site.config, tracked(6))
    with open_store(site.config) as one, open_store(site.config) as other:
        for worker, some in (one, records[:2]), (other, records[2:4]), (one, records[4:]):
            worker.write_batch(some)
    copy(site, replica := place("file", site))
    assert len(logs_of(replica)) == 2
    assert_same(site, replica)
    run(replica, "recover", "--moved")
    write(replica.config, tracked(7))
    assert ask(replica, "verify")["records"] == 7


def test_a_log_that_was_closed_after_a_lost_key_carries_over_and_stays_closed(site, place):
    write(site.config, tracked(4))
    shutil.rmtree(site.state)
    run(site, "recover", "--accept")
    write(site.config, tracked(2, 5), start=5)
    copy(site, replica := place("postgres", site))
    assert_same(site, replica)
    run(replica, "recover", "--moved")
    write(replica.config, tracked(1, 7), start=7)
    closed = min(logs_of(site))
    assert logs_of(replica)[closed] == logs_of(site)[closed]


def test_a_database_finds_and_checks_each_notice_of_a_batch_of_several(site, place):
    write(site.config, tracked(60), batch=60)
    with open_store(site.config) as store:
        store.log.add_notices([Notice.of(f"kind-{n % 250}", n=n) for n in range(600)])
    run(site, "hold add", "--subject", "events.>", *GROUNDS)
    copy(site, replica := place("postgres", site))
    assert_same(site, replica)
    assert replica.notices("kind-1") == site.notices("kind-1")
    assert ask(replica, "query-lineage", "--where", "track_id=T-1") == ask(
        site, "query-lineage", "--where", "track_id=T-1"
    )
    replica.sql("UPDATE {T}_COMMITS SET NOTICE_KIND = 'other' WHERE FIRST_INDEX = 70")
    assert "NOTICE_KIND differs" in run(replica, "verify", code=1).output


def test_a_backup_that_is_behind_is_restored_with_accept_and_healed(site, place):
    drain(site, numbered(3))
    copy(site, backup := place("file", site))
    drain(site, numbered(3, 3))
    shutil.rmtree(site.store)
    assert "is a copy that is behind" in copy(backup, site)
    assert "--accept" in run(site, "recover", "--moved", code=1).output
    assert "is a replica" in run(site, "recover", "--accept", code=1).output
    run(site, "recover", "--moved", "--accept")
    drain(site)
    site.assert_holds(numbered(6))


def test_the_manuals_commands_work_in_order(site, postgres, tmp_path):
    page = (Path(__file__).parents[2] / "docs/backups.md").read_text()
    site.add_stream("MISSION", ["mission.>"])
    site.publish(numbered(20, subject="mission.a"))
    login = postgres.login()
    for name, text in re.findall(r"^```toml\n# (\S+)\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        text = text.replace("[nats]", f'[nats]\nurl = "{site.server.url}"')
        text = re.sub("dsn = .*", f'dsn = "{login["dsn"]}"\npassword = "{login["password"]}"\ntable = "MANUAL"', text)
        (tmp_path / name).write_text(text)
    (tmp_path / "nats-sink.toml").write_text((tmp_path / "backup.toml").read_text().replace('"backup"', '"store"'))
    cli("run", "nats-sink.toml", "--drain", cwd=tmp_path)
    script = "".join(re.findall(r"^```sh\n(.*?)^```", page, re.MULTILINE | re.DOTALL))
    script = re.sub(r"nats-sink run \S+", r"\g<0> --drain", script)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-exc", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "OK: 20 records" in done.stdout
