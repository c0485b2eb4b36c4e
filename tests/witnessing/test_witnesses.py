"""Against a real litewitness and `openssl ts`."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from base64 import b64decode

import pytest

from nats_sinks.audit.witnessing import check as witness_check
from nats_sinks.common.strictjson import encode
from nats_sinks.ledger.commit import Commit, decode_commit
from nats_sinks.ledger.tree import Tree, leaf_hashes
from nats_sinks.store.plugins import open_store
from tests.audit.offline import tracked
from tests.evidence.helpers import as_outsider, ask, backed_up, invoke, run, save, write
from tests.followers.helpers import drain
from tests.handover.helpers import check, members
from tests.operations.helpers import reserved_port, scrape
from tests.report.pages import Page
from tests.routing.test_daemon import add_secret_store, marked
from tests.support.attesters import Authority, LiteWitness
from tests.support.site import message, numbered, wait_for
from tests.witnessing.helpers import enrolled, sizes, waiting

# The test of workers runs on PostgreSQL by default.
_STORES = ["file", *(pytest.param(kind, marks=pytest.mark.long) for kind in ("postgres", "oracle"))]
ON_EVERY_STORE = pytest.mark.parametrize("any_site", _STORES, indirect=True)


def prove(site, *arguments):
    (path := site.directory / "proof").write_text(run(site, "prove", *arguments).stdout)
    return path


@ON_EVERY_STORE
def test_logs_proofs_checkpoints_packages_and_replicas_carry_what_was_signed(any_site, witness, authority, tmp_path):
    site = any_site
    site.configure(followers={"standby": {"type": "file", "directory": str(tmp_path / "standby")}})
    enrolled(site, witness, authority=authority, messages=tracked(5))
    both = "--witness", witness.key, "--tsa-ca", authority.root
    assert waiting(site) == [0, 0]
    assert [each["checked"] for each in ask(site, "verify")["witnessed"]] == [False, False]
    assert [each["checked"] for each in ask(site, "verify", *both)["witnessed"]] == [True, True]
    assert "This is a copy" in run(site, "verify", "--store", "standby", *both).stdout
    with as_outsider(site):
        run(site, "verify", "--key", site.state / "signing.pub", *both)

    run(site, "report", *both, "-o", tmp_path / "report.html")
    assert Page(tmp_path / "report.html")["witnesses"].count(" 0 Checked; the last") == 2

    # OpenSSL accepts the token in a checkpoint file, which still serves as one.
    kept = save(site, "kept", "checkpoint")
    run(site, "verify", "--checkpoint", kept)
    [stamped] = [each for each in ask(site, "checkpoint")["attested"] if each["timestamps"]]
    assert (
        all(line in kept.read_text() for line in stamped["note"].splitlines()) and witness.key[:18] in kept.read_text()
    )
    (tmp_path / "text").write_text(stamped["note"].partition("\n\n")[0] + "\n")
    (tmp_path / "token").write_bytes(b64decode(stamped["timestamps"][0]))
    command = "openssl", "ts", "-verify", "-data", "text", "-in", "token", "-CAfile", authority.root
    subprocess.run(command, cwd=tmp_path, check=True)

    # A proof has the cosignature in its own note, and the earliest timestamp of its record.
    drain(site, tracked(3, 6))
    bundle = json.loads((proof := prove(site, "--message-id", "m-2")).read_text())
    assert "\u2014 witness.example/w1 " in bundle["entries"][0]["proof"]
    stamps = [int(each["earlier"].split("\n")[1]) for each in bundle["growth"] if " rfc3161 " in each["earlier"]]
    assert min(stamps) <= stamped["size"] < max(stamps)
    assert len(json.loads(check(site, proof, *both, "--format", "json"))["witnessed"]) == 2
    assert "Not checked" in check(site, proof) and "Not checked" not in check(site, proof, *both)

    run(site, "package", "--subject", ">", "-o", package := tmp_path / "case.zip")
    assert "8 records" in check(site, package, *both)
    shutil.unpack_archive(package, folder := tmp_path / "unpacked")
    program = textwrap.dedent(members(package)["README.txt"].decode().partition("../signing.pub\n\n")[2])

    def outsiders_check(*files):
        command = [sys.executable, "-I", "-c", program, site.state / "signing.pub", *files]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        return done.stdout + done.stderr

    (witness_file := tmp_path / "witness.pub").write_text(witness.key + "\n")
    assert outsiders_check(witness_file, authority.root) == "OK: 8 records\n"

    # What is newer is said, and fails where a signature is required.
    write(site.config, [message(id="late")], start=100)
    assert waiting(site, code=None) >= [2, 2]
    assert "not yet witnessed" in run(site, "verify").stdout
    shutil.rmtree(folder)
    said = run(site, "package", "--subject", ">", "-o", late := tmp_path / "late.zip").stderr
    assert said.count("Not yet witnessed") == 2 and "1 of 9" in said
    shutil.unpack_archive(late, folder)
    check(site, late)
    for option, file in ("--witness", witness_file), ("--tsa-ca", authority.root):
        assert "not signed by" in run(site, "verify", option, file, code=1).stdout
        assert "not signed by" in check(site, late, option, file, code=1)
        assert "not signed by" in check(site, prove(site, "--message-id", "late"), option, file, code=1)
        assert "not signed by" in outsiders_check(file)
    check(site, prove(site, "--message-id", "m-7"), *both)


def rewrite(site, old, new):
    """Change a record, and sign every commit again with the operator's own key. Returns the log."""
    with open_store(site.config) as store:
        [log], signer = store.storage.logs(), store.state.signer()
    tree, leaves, lines = Tree(), [], []
    [segment] = site.segments()
    for line in segment.read_bytes().splitlines():
        if decode_commit(line):
            tree = tree.extended(leaves)
            lines.append(encode(Commit.sign(log, tree, leaves, signer)))
            leaves = []
        else:
            lines.append(line.replace(old, new))
            leaves += leaf_hashes(lines[-1:])
    segment.write_bytes(b"\n".join([*lines, b""]))
    for path in [*site.store.glob("*.sqlite*"), *site.state.glob("logs/*")]:
        path.unlink()
    run(site, "recover")
    return log


def test_a_store_rewritten_with_the_operators_key_is_refused(site, witness, authority):
    enrolled(site, witness, authority=authority, messages=numbered(4))
    restore = backed_up(site)
    rewrite(site, b'{"n":2}', b'{"n":7}')
    assert "OK: 4 records" in run(site, "verify").stdout
    for option in ("--witness", witness.key), ("--tsa-ca", authority.root):
        assert "are not the ones that were signed" in run(site, "verify", *option, code=1).stdout
    assert "ROLLBACK" in run(site, "status", code=1).stdout
    assert "are not the ones that the witness" in drain(site, numbered(2), code=1)
    assert ask(site, "verify", code=1)["records"] == 6
    assert "not signed by" in check(site, prove(site, "--subject", ">"), "--witness", witness.key, code=1)

    # The alarm outlasts the witness, and ends when the right store is back.
    witness.stop()
    assert "ROLLBACK" in run(site, "status", code=1).stdout
    witness.start()
    alarms = shutil.move(site.state / "alarms", site.directory)
    restore()
    shutil.move(alarms, site.state)
    drain(site)
    run(site, "verify", "--witness", witness.key)


@ON_EVERY_STORE
def test_a_restore_of_store_and_state_raises_the_alarm_until_it_is_accepted(any_site, witness):
    site = any_site
    enrolled(site, witness, messages=numbered(2))
    restore = backed_up(site)
    drain(site, numbered(30))
    restore()
    run(site, "verify")
    assert "has seen" in run(site, "verify", "--witness", witness.key, code=1).stdout
    run(site, "verify", "--witness", witness.key, "--copy")
    assert "ROLLBACK" in run(site, "status", code=1).stderr
    assert "Closed log" in run(site, "recover", "--accept").stdout
    assert "does not know the log" in drain(site, code=1)
    witness.enrol(run(site, "witnesses").stdout)
    drain(site)
    assert waiting(site) == [0]
    assert "1 accepted discontinuity" in run(site, "verify", "--witness", witness.key).stdout


def test_an_outage_delays_no_ack_an_idle_log_rests_and_the_metrics_tell(site, witness, authority, monkeypatch):
    enrolled(site, witness, authority=authority, messages=numbered(1))
    restore = backed_up(site)
    with reserved_port() as address:
        site.configure(metrics={"listen": address}, retention={"rules": [{"subject": ">", "keep": "0s"}]})
        daemon = site.start()

        def gauges(name):
            return [value for key, value in scrape(address).items() if key.startswith(f"{name}:")]

        with authority.hanging():
            os.kill(witness.process.pid, signal.SIGSTOP)
            site.publish(numbered(1))
            wait_for(lambda: [bool(each) for each in gauges("unwitnessed_entries")] == [True, True])
            started_at = time.monotonic()
            site.publish(numbered(200))
            site.wait_until_acked()
            assert time.monotonic() - started_at < 5  # A request is given up after 10 seconds.
            run(site, "retention apply", "--yes")
            assert ask(site, "verify")["erased"] == 202
            os.kill(witness.process.pid, signal.SIGCONT)
        monkeypatch.setattr(witness_check, "QUIET_SECONDS", 30)  # `verify` waits for a daemon that is about to sign.
        run(site, "verify", "--witness", witness.key, "--tsa-ca", authority.root)
        wait_for(lambda: gauges("unwitnessed_entries") == [0, 0])
        at_rest = sizes(site), authority.requests
        time.sleep(2.5)
        assert (sizes(site), authority.requests) == at_rest
        daemon.stop()
        assert waiting(site) == [0, 0]

        restore()
        daemon = site.start()
        daemon.wait_for_log("ROLLBACK of log")
        wait_for(lambda: sorted(gauges("witness_rollback")) == [0, 1])
        site.publish(numbered(1))
        site.wait_until_acked()


@pytest.mark.usefixtures("impatient")
def test_two_stores_two_witnesses_a_new_key_and_a_witness_that_forgets(site, witness, authority, tmp_path):
    add_secret_store(site)
    with LiteWitness("other.example") as other:
        enrolled(site, witness, other, authority=authority, messages=[*marked("PUBLIC", 2), *marked("SECRET", 2)])
        everyone = "--witness", witness.key, "--witness", other.key, "--tsa-ca", authority.root
        assert len(ask(site, "verify", *everyone)["witnessed"]) == 6
        other.stop()
        assert "other.example" in drain(site, marked("SECRET", 1), code=1)
        assert "Cannot reach" in run(site, "status").stdout
        assert "not signed by other.example" in run(site, "verify", *everyone, code=1).stdout
        run(site, "verify", "--witness", witness.key)
        run(site, "test-sink", code=1)
        other.start()

        assert "nats-sink witnesses" in run(site, "keys rotate").stdout
        witness.forget()
        for each in witness, other:
            each.enrol(run(site, "witnesses").stdout)
        drain(site)
        run(site, "verify", *everyone)
        check(site, prove(site, "--subject", ">"), *everyone)

        site.configure(ledger={"witnesses": [{"url": witness.url, "key": other.key}]})
        assert "gave no cosignature" in drain(site, marked("PUBLIC", 1), code=1)
    site.configure(ledger={"witnesses": None, "timestamp_url": witness.url})
    assert "No timestamp from" in drain(site, code=1)
    with Authority(tmp_path / "stranger") as stranger:
        run(site, "verify", "--tsa-ca", stranger.root, code=1)
    for option, value in ("--witness", site.state / "signing.pub"), ("--tsa-ca", site.path), ("--witness", "nowhere"):
        run(site, "verify", option, value, code=2)
    for ledger in [
        {"witnesses": [witness.setting] * 2},
        {"witnesses": [{"url": witness.url, "key": (site.state / "signing.pub").read_text()}]},
        {"witnesses": [{"url": "witness.example", "key": witness.key}]},
    ]:
        site.configure(ledger=ledger)
        assert "ledger.witnesses" in invoke("validate", site.path, code=2).stderr


def test_workers_have_every_log_signed_also_one_that_nobody_holds(postgres_site, witness, authority):
    site = postgres_site
    site.configure(ledger={"witnesses": [witness.setting], "timestamp_url": authority.url})
    workers = [site.start(), site.start()]
    witness.enrol(run(site, "witnesses").stdout)
    site.publish(numbered(300))
    site.wait_until_acked()
    workers[1].kill()
    workers[0].stop()
    drain(site)
    assert not any("ROLLBACK" in each.log for each in workers)
    both = "--witness", witness.key, "--tsa-ca", authority.root
    assert len(ask(site, "verify", *both)["logs"]) == 2
    drain(site, numbered(1))
    check(site, prove(site, "--subject", ">"), *both)
