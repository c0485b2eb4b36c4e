"""What a released version stored must open, whole, in every later one."""

import shutil
from pathlib import Path

import pytest

from tests.audit.offline import json_lines
from tests.evidence.helpers import ask, invoke, run
from tests.identity.helpers import drain, pointed_at, store_id
from tests.released import tables
from tests.released.make import LATER_MESSAGES, MESSAGES, SIGNER, STATUSES, use_sample_key
from tests.support.site import message
from tests.support.stores import SqlSite

HERE = Path(__file__).parent
SAMPLES = sorted(path.name for path in HERE.glob("v[0-9]*"))
ERASED = b"", b"", b""


def install(site, sample):
    use_sample_key(site)
    places = {"{DIRECTORY}": site.store}
    if isinstance(site, SqlSite):
        site.database.require_private()
        tables.load(site, (sample / "tables.sql").read_text(), (sample / "rows.jsonl").read_text())
        places = {"{PORT}": site.database.port, "{T}": site.table}
    else:
        shutil.copytree(sample / "store", site.store)
    kept = {path: path.relative_to(sample / "state") for path in sample.glob("state/**/*.json")}
    for path, name in (kept or {path: Path("logs", path.name) for path in sample.glob("0*.json")}).items():
        text = path.read_text()
        for placeholder, value in places.items():
            text = text.replace(placeholder, str(value))
        (site.state / name).parent.mkdir(parents=True, exist_ok=True)
        (site.state / name).write_text(text)


def site_with(request, name):
    kind = name.partition("-")[2]
    site = request.getfixturevalue(f"{kind}_site" if kind in ("postgres", "oracle") else "site")
    install(site, HERE / name)
    return site


def found(site, condition):
    return [each["stream_sequence"] for each in ask(site, "query-lineage", "--where", condition)["records"]]


def assert_finds_what_version_1_did_not_index(site):
    assert (found(site, "tenant=beta"), found(site, "track_id=9002")) == ([9], [10])


@pytest.mark.parametrize("name", SAMPLES)
def test_a_released_store_reads_back_verifies_and_grows(request, name):
    site, sample, is_version_1 = site_with(request, name), HERE / name, name.startswith("v1")
    later = [] if name == "v1" else LATER_MESSAGES
    on_request = [] if is_version_1 else [ERASED]

    rows = sorted(json_lines(run(site, "export", "--format", "wire").stdout), key=lambda row: row["stream_sequence"])
    assert [row["status"] for row in rows] == STATUSES + ["stored"] * len(later) + ["erased"] * len(on_request)
    assert sorted(site.wire("--decrypt")) == sorted([*MESSAGES[:-1], ERASED, *later, *on_request])
    assert found(site, "track_id=TRACK-9001") == [1, 2]
    if later:
        assert_finds_what_version_1_did_not_index(site)
    holds = ask(site, "hold list")["holds"]
    assert len(holds) == {"v1": 1}.get(name, 2 if is_version_1 else 3)
    assert ask(site, "verify", "--checkpoint", sample / "checkpoint")["checkpoints_matched"] == 1
    invoke("verify-proof", sample / "proof.json", "--key", SIGNER.verifier)
    assert (store_id(site) is None) == is_version_1

    drain(site, [MESSAGES[0], message(b"other", {"ce-id": "plain"}), message(b'{"driver":"D-17"}')])
    assert [(each["status"], each.get("reason")) for each in json_lines(run(site, "export").stdout)[-3:]] == [
        ("duplicate", None),
        ("quarantined", "collision"),
        ("stored", None),
    ]
    assert [each["id"] for each in site.notices("store")] == [store_id(site)]
    if later:
        assert_finds_what_version_1_did_not_index(site)
    grown = site.directory / "grown.json"
    run(site, "prove", "--message-id", "plain", "--checkpoint", sample / "checkpoint", "--output", grown)
    invoke("verify-proof", grown, "--key", SIGNER.verifier)

    site.configure(retention={"rules": [{"subject": "events.>", "keep": "0s"}]})
    run(site, "retention apply", "--yes")
    kept = [each for each in json_lines(run(site, "export").stdout) if each["status"] != "erased"]
    assert [each["subject"] for each in kept].count("events.sealed") == 1
    assert sum(each["message_id"] == "plain" for each in kept) == (0 if name == "v1" else 4)
    assert sum(each["payload"] == {"driver": "D-17"} for each in kept) == (0 if is_version_1 else 1)
    assert ask(site, "verify", "--checkpoint", sample / "checkpoint")["checkpoints_matched"] == 1


@pytest.mark.parametrize("name", ["v1-file", "v1-postgres"])
def test_recover_indexes_an_old_store_and_a_cut_one_is_refused(request, name):
    site = site_with(request, name)
    run(site, "recover")
    assert_finds_what_version_1_did_not_index(site)
    site.truncate(9)
    assert "rolled back" in run(site, "export", code=1).stderr


@pytest.mark.parametrize("name", ["v1-file", "v1-postgres"])
def test_an_old_store_that_was_cut_fails_under_another_spelling_before_its_first_write(request, name):
    site = site_with(request, name)
    site.truncate(1)
    if isinstance(site, SqlSite):
        site.configure(sink={"dsn": site.settings["sink"]["dsn"].replace("127.0.0.1", "localhost")})
    else:
        (link := site.directory / "link").symlink_to(site.store)
        site.configure(sink={"directory": str(link)})
    for command in "verify", "checkpoint", "export", "recover":
        run(site, command, code=1)
    if isinstance(site, SqlSite):
        site.sql("DELETE FROM {T}_COMMITS")
        assert "--accept" in run(site, "run", "--drain", code=1).stderr


def test_a_copy_of_an_old_store_is_not_written_and_a_moved_one_is(request):
    site = site_with(request, "v1-file")
    shutil.copytree(site.store, site.directory / "copy")
    with pointed_at(site, "copy"):
        assert "--moved" in run(site, "recover", code=1).stderr
        (site.directory / "store").rename(site.directory / "gone")
        run(site, "recover")
        assert ask(site, "verify")["discontinuities"] == []


def test_a_copy_of_an_old_database_store_is_not_written(request):
    site = site_with(request, "v1-postgres")
    sample = HERE / "v1-postgres"
    with pointed_at(site, "copy"):
        tables.load(site, (sample / "tables.sql").read_text(), (sample / "rows.jsonl").read_text())
        assert "--moved" in run(site, "recover", code=1).stderr
    run(site, "recover")
    assert ask(site, "verify")["discontinuities"] == []


def test_an_old_database_store_is_written_under_another_spelling_of_its_host(request):
    site = site_with(request, "v1-postgres")
    site.configure(sink={"dsn": site.settings["sink"]["dsn"].replace("127.0.0.1", "localhost")})
    run(site, "recover")
    assert store_id(site)


def test_an_old_log_of_another_store_is_refused(request):
    site = site_with(request, "v2")
    shutil.copytree(HERE / "v1/store", site.store, dirs_exist_ok=True)
    for command in "verify", "export", "recover":
        assert "belongs to another store" in run(site, command, code=1).output


def test_a_released_store_keeps_its_accepted_loss(request):
    site = site_with(request, "v3")
    assert list(site.store.glob("*.jsonl.zst"))
    [loss] = ask(site, "coverage", "--offline")["losses"]
    assert (loss["sequences"], loss["exact"], loss["accepted"]["authority"]) == ([[12, 12]], True, "sample")


def test_a_released_store_keeps_its_runs_of_erased_records(request):
    site = site_with(request, "runs-v1")
    assert b"nats_sinks.erased_run.v1" in site.segments()[0].read_bytes()
    result = ask(site, "verify", "--checkpoint", HERE / "runs-v1/checkpoint")
    assert (result["records"], result["erased"], result["checkpoints_matched"]) == (1201, 1200, 1)
    assert [each["stream_sequence"] for each in json_lines(run(site, "export").stdout)] == list(range(1, 1202))
