"""A package is whole or it fails, and outsiders can check it without us."""

import csv
import io
import json
import shutil
import subprocess
import sys
import textwrap
import tracemalloc
from base64 import b64decode
from hashlib import sha256
from pathlib import Path

import pytest

from nats_sinks.audit.actions import who
from nats_sinks.audit.package import layout
from nats_sinks.audit.package.archive import Archive
from nats_sinks.ledger.note import Signer
from tests.admission.helpers import SECRET, key
from tests.audit.offline import OfflineSite, snapshot, tracked
from tests.evidence.helpers import ask, invoke, run, save, write
from tests.handover.helpers import actions, check, members, zipped
from tests.released.make import SIGNER
from tests.retention.helpers import artifact_path, keep_artifacts, manifest
from tests.routing.test_daemon import add_secret_store, drain, marked
from tests.sql.test_schema import statements
from tests.support.site import cli, message

OBJECT = b"\x00 the raw capture"
EVERYTHING = "--subject", ">"


@pytest.fixture
def case(tmp_path, monkeypatch):
    """Twelve plain records, an encrypted one, one with an artifact and a quarantined one, in bundles of four."""
    monkeypatch.setattr("nats_sinks.audit.package.make._BUNDLE_RECORDS", 4)
    site = OfflineSite(tmp_path)
    keep_artifacts(site)
    rules = [{"subject": "events.secret", **key(1)}, {"subject": ">", "enabled": False}]
    site.configure(artifacts={"subjects": ["events.blob"]}, encryption=key(1) | {"rules": rules})
    odd = [message(SECRET.encode(), subject="events.secret"), manifest(site, OBJECT, "events.blob")]
    write(site.config, [*tracked(12), *odd, message(b"=1+1", id="<script>\u202e", metadata="{")])
    return site


def package(site, *arguments, name="case.zip", code=0):
    run(site, "package", *arguments, "-o", site.directory / name, code=code)
    return site.directory / name


def resigned(site, files):
    """What someone with the packager's key could make of a package."""
    files = {name: content for name, content in files.items() if name not in (layout.DIGESTS, layout.SIGNATURE)}
    digests = "".join(f"{sha256(content).hexdigest()}  {name}\n" for name, content in files.items()).encode()
    note = Signer.parse((site.state / "signing.key").read_text()).sign(layout.statement(sha256(digests).hexdigest()))
    return zipped(site.directory / "new.zip", (files | {layout.DIGESTS: digests, layout.SIGNATURE: note}).items())


def test_it_holds_what_was_asked_and_the_readme_checks_it_without_us(case):
    earlier, lines = save(case, "earlier", "checkpoint"), run(case, "export").stdout.splitlines()
    path = package(case, *EVERYTHING, "--decrypt", "--checkpoint", earlier, "--reason", "Case 12")
    files = members(path)
    bundles = [json.loads(text) for name, text in files.items() if name.startswith("proofs/")]
    assert [each["entry"] for bundle in bundles for each in bundle["entries"]] == lines
    assert files[f"artifacts/{sha256(OBJECT).hexdigest()}"] == OBJECT
    assert json.loads(files["decrypted/000004.jsonl"])["payload"]["payload"] == SECRET
    rows = list(csv.DictReader(io.StringIO(files["records.csv"].decode("utf-8-sig"))))
    assert [row["payload"] for row in rows[-3:]] == [SECRET, "{}", "'=1+1"]
    for secret in key(1)["key_b64"].encode(), b64decode(key(1)["key_b64"]), b"PRIVATE+KEY":
        assert not any(secret in content for content in files.values())
    report = files["report.html"].decode()
    assert "Case 12" in report and "&lt;script&gt;\\u202e" in report and "Only the packager" in report
    assert path.stat().st_mode & 0o777 == 0o600
    assert "Only the package's signature vouches for 1 decrypted body" in check(case, path)
    result = json.loads(check(case, path, "--format", "json"))
    assert (result["statuses"], result["artifacts"], len(result["growth"])) == ({"stored": 14, "quarantined": 1}, 1, 1)
    assert not any(SECRET.encode() in each for each in members(package(case, *EVERYTHING, name="shut.zip")).values())

    shutil.unpack_archive(path, folder := case.directory / "unpacked")
    program = textwrap.dedent(files["README.txt"].decode().partition("../signing.pub\n\n")[2])

    def outsiders_check():
        command = [sys.executable, "-I", "-c", program, case.state / "signing.pub"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        return done.stdout + done.stderr

    assert outsiders_check() == "OK: 15 records\n"
    subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=folder, check=True)
    check(case, shutil.make_archive(case.directory / "again", "zip", folder))
    (folder / "proofs/000002.json").unlink()
    assert outsiders_check() == "FAILED: files\n"


@pytest.mark.filterwarnings("ignore:Duplicate name")
def test_removing_changing_or_adding_anything_fails(case):
    path = package(case, *EVERYTHING, "--decrypt")
    files, changed = members(path), case.directory / "changed.zip"
    other = members(package(case, "--where", "track_id=T-1", name="other.zip"))
    assert "OK" in check(case, zipped(changed, files.items()))
    for name, content in files.items():
        without = {each: files[each] for each in files if each != name}
        assert f"{name} is missing" in check(case, zipped(changed, without.items()), code=1)
        for new in content[:-2] + bytes([content[-2] ^ 1]) + content[-1:], content + b"\n", other.get(name, b""):
            if new != content:
                assert "FAILED" in check(case, zipped(changed, (files | {name: new}).items()), code=1)
    assert "was added" in check(case, zipped(changed, [*files.items(), ("note.txt", b"")]), code=1)
    assert "inside a folder" in check(case, zipped(changed, [(f"case/{name}", files[name]) for name in files]), code=1)
    assert "twice" in check(case, zipped(changed, [("report.html", b"forged"), *files.items()]), code=1)
    assert "comment" in check(case, zipped(changed, files.items(), b"Approved"), code=1)
    whole = path.read_bytes()
    assert "pipe" in cli("verify-proof", "/dev/stdin", "--key", case.state / "signing.pub", input="PK", code=2).stderr
    for broken in b"", whole[: len(whole) // 2], whole[:100] + bytes(50) + whole[150:]:
        changed.write_bytes(broken)
        assert "FAILED" in check(case, changed, code=1)
    assert "not a trusted key" in invoke("verify-proof", path, "--key", Signer.generate().verifier, code=1).stdout

    # Not even the packager can alter a record or an artifact, or leave the counts wrong.
    artifact, bodies = f"artifacts/{sha256(OBJECT).hexdigest()}", "decrypted/000004.jsonl"
    for name, content, fault in [
        ("proofs/000001.json", files["proofs/000001.json"].replace(b"m-2", b"m-9"), "not the one that was signed"),
        ("proofs/000001.json", other["proofs/000001.json"], "a checkpoint that the manifest does not have"),
        ("proofs/000009.json", files["proofs/000001.json"], "counts"),
        (artifact, b"other", "artifact"),
        ("artifacts/" + "0" * 64, b"", "belongs to no record"),
        (bodies, files[bodies].replace(b"4711", b"47"), "fits no encrypted record"),
    ]:
        assert fault in check(case, resigned(case, files | {name: content}), code=1)


def test_no_package_is_left_of_an_answer_that_is_partial_or_damaged(case):
    def refused(*arguments, code=1):
        said = run(case, "package", *arguments, "-o", case.directory / "no.zip", code=code).stderr
        assert not (case.directory / "no.zip").exists() and not actions(case)
        return said

    assert "Say what" in refused(code=2)
    assert "No record matches" in refused("--where", "track_id=none")
    (taken := case.directory / "taken.zip").write_text("mine")
    assert "exists" in run(case, "package", *EVERYTHING, "-o", taken, code=2).stderr and taken.read_text() == "mine"
    artifact_path(case, OBJECT).write_bytes(b"other")
    assert "was changed" in refused(*EVERYTHING)
    artifact_path(case, OBJECT).unlink()
    assert "is missing" in refused(*EVERYTHING)
    case.configure(encryption=None)
    assert "could not be judged" in refused("--where", "body.n=1")
    assert "k1" in refused("--subject", "events.secret", "--decrypt", code=2)
    [segment] = case.segments()
    segment.write_bytes(segment.read_bytes().replace(b'{"n":5}', b'{"n":6}'))
    assert "damaged" in run(case, "package", *EVERYTHING, "-o", case.directory / "no.zip", code=1).stderr


def test_the_zip_keeps_nothing_of_each_file_in_memory(tmp_path):
    with (tmp_path / "many.zip").open("wb") as file, Archive(file, tmp_path) as archive:
        tracemalloc.start()
        for number in range(1000):
            archive.add_stream(f"artifacts/{number:064}", [b"x"])
        kept, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        archive.sign(SIGNER)
    assert kept < 50_000 and members(tmp_path / "many.zip")["SHA256SUMS"].count(b"\n") == 1000


def test_the_log_says_who_did_what_and_names_nobody_else(case):
    grounds = "--authority", "Court", "--reason", "About Jane-Roe, on events.jane"
    selection = "--where", "track_id=T-1", "--where", "track_id=Jane-Roe", "--subject", "*.test", "--subject", "*.jane"
    made = ask(case, "package", *selection, *grounds, "-o", case.directory / "case.zip")
    run(case, "erase", *selection, *grounds, "--yes")
    packaged, erased = actions(case)
    common = {"by": who(), "authority": "Court", "paths": ["track_id", "subject"], "count": 4}
    assert packaged.items() >= (common | {"command": "package", "package": made["package"]}).items()
    assert erased.items() >= (common | {"command": "erase"}).items()
    assert b"jane" not in b"".join(snapshot(case.store).values()).lower()
    assert json.loads(check(case, made["file"], "--format", "json"))["package"] == made["package"]
    assert json.loads(members(package(case, *EVERYTHING, name="rest.zip"))["manifest.json"])["erased_in_window"]
    run(case, "verify")


def test_an_auditor_signs_with_a_key_of_their_own_and_writes_nothing(case):
    before, public = snapshot(case.store), ("--key", case.state / "signing.pub")
    assert "Not entered" in run(case, "package", *EVERYTHING, "--copy", "-o", case.directory / "copy.zip").stderr
    case.configure(ledger={"state_directory": str(nowhere := case.directory / "nowhere")})
    path, own = case.directory / "case.zip", case.directory / "own.key"
    assert "--sign-with" in run(case, "package", *EVERYTHING, *public, "-o", path, code=2).stderr
    packager = invoke("keys", "make", "packager", "-o", own).stderr.split()[-1]
    assert "Not entered" in run(case, "package", *EVERYTHING, *public, "-o", path, "--sign-with", own).stderr
    assert snapshot(case.store) == before and not nowhere.exists()
    assert "the package's signature fails" in check(case, path, code=1)
    assert "signed by packager+" in check(case, path, "--packager-key", packager)
    assert "not a trusted key" in invoke("verify-proof", path, "--key", packager, code=1).stdout


def test_a_login_that_only_reads_is_told_that_nothing_was_entered(postgres_site):
    site, role = postgres_site, f"auditor_{postgres_site.table.lower()}"
    for name in role, f"{role}_w", f"{role}_r":
        site.database.server.sql(f"CREATE ROLE {name} LOGIN PASSWORD '{site.database.password}'")
    for statement in statements(site, f"--auditor={role}", f"--writer={role}_w", f"--retention={role}_r"):
        site.sql(statement)
    write(site.config, tracked(70))
    assert ask(site, "package", *EVERYTHING, "-o", site.directory / "owner.zip")["entered"]
    site.configure(sink=site.database.login(user=role))
    state = snapshot(site.state)
    assert "Not entered" in run(site, "package", *EVERYTHING, "-o", site.directory / "case.zip").stderr
    assert "70 records" in check(site, site.directory / "case.zip")
    assert len(actions(site)) == 1 and snapshot(site.state) == state


def test_it_covers_every_store_or_is_refused(site):
    add_secret_store(site)
    drain(site, [*marked("PUBLIC", 2), *marked("SECRET", 3)])
    assert "5 records" in check(site, package(site, *EVERYTHING))
    assert [actions(site, name)[0]["count"] for name in ("default", "secret")] == [2, 3]
    shutil.rmtree(site.config.stores["secret"].directory)
    assert not package(site, *EVERYTHING, name="part.zip", code=1).exists()
    assert "2 records" in check(site, package(site, *EVERYTHING, "--store", "default", name="part.zip"))


def test_a_package_of_version_1_still_checks():
    sample = Path(__file__).parents[1] / "released/package-v1/case.zip"
    result = json.loads(invoke("verify-proof", sample, "--key", SIGNER.verifier, "--format", "json").stdout)
    assert (result["records"], result["artifacts"], result["decrypted"], len(result["growth"])) == (4, 1, 1, 1)


def test_a_database_gives_proofs_while_it_is_being_searched(sql_site, monkeypatch):
    monkeypatch.setattr("nats_sinks.audit.package.make._BUNDLE_RECORDS", 100)
    write(sql_site.config, tracked(700), batch=90)
    assert "700 records" in check(sql_site, package(sql_site, "--since", "2020-01-01"))
    assert "234 records" in check(sql_site, package(sql_site, "--where", "track_id=T-1", name="track.zip"))
