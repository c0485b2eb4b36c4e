"""Files as people save them, and an auditor who has no config."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.evidence.helpers import ask, invoke, run, save, write
from tests.identity.helpers import drain
from tests.support.site import message

DOCS = Path(__file__).parents[2] / "docs"


def events(count):
    return [message(id=f"evt-{n}", metadata={"track_id": "TRACK-9001"}) for n in range(count)]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_a_file_in_utf16_is_named_as_such_and_not_taken_for_a_forgery(site, encoding):
    write(site.config, events(3))
    proof = site.directory / "proof"
    run(site, "prove", "--where", "track_id=TRACK-9001", "-o", proof)
    checkpoint, key = save(site, "checkpoint", "checkpoint"), site.state / "signing.pub"
    commands = {
        proof: ["verify-proof", proof, "--key", key],
        checkpoint: ["verify", site.path, "--checkpoint", checkpoint],
        site.path: ["validate", site.path],
    }
    for path, command in commands.items():
        invoke(*command)
        path.write_bytes(path.read_text().encode(encoding))
        output = invoke(*command, code=2).output
        assert "UTF-16" in output
        assert "FAILED" not in output


def test_verify_takes_a_checkpoint_that_was_saved_as_json(site):
    write(site.config, events(3))
    backup = shutil.copytree(site.store, site.directory / "backup")
    write(site.config, events(2), start=4)
    (saved := site.directory / "heads.json").write_text(json.dumps(ask(site, "checkpoint")))
    run(site, "verify", "--checkpoint", saved)
    key = site.state / "signing.pub"
    invoke("verify", backup, "--key", key)
    invoke("verify", backup, "--key", key, "--checkpoint", saved, code=1)


def test_an_auditor_needs_only_the_directory_and_the_key(site, tmp_path, monkeypatch):
    drain(site, events(5))
    store, key = shutil.copytree(site.store, tmp_path / "handed over"), ["--key", site.state / "signing.pub"]
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "no state"))
    monkeypatch.chdir(tmp_path)
    track, before = ["--where", "track_id=TRACK-9001"], sorted(store.rglob("*"))

    def answer(*command):
        return json.loads(invoke(*command[:1], store.name, *command[1:], *key, "--format", "json").stdout)

    assert answer("verify")["ok"]
    assert answer("query-lineage", *track) == ask(site, "query-lineage", *track)
    assert answer("coverage") == ask(site, "coverage", "--offline")
    assert invoke("export", store, *key).stdout == run(site, "export").stdout
    invoke("prove", store, *track, *key, "-o", "proof")
    invoke("verify-proof", "proof", *key)
    invoke("report", store, *key, "-o", "report.html")
    assert "handed over" in Path("report.html").read_text()
    invoke("keys", "make", "packager", "-o", "mine.key")
    assert "Not entered" in invoke("package", store, *track, *key, "-o", "case.zip", "--sign-with", "mine.key").output
    for command in "checkpoint", "hold list", "quarantine list":
        invoke(*command.split(), store, *key)

    for command, *rest in ["status"], ["retention plan"], ["export", "--decrypt"], ["republish", *track, "--to", "a"]:
        assert "Name a config file" in invoke(*command.split(), store, *rest, code=2).output
    for command in "run", "validate", "recover":
        assert "needs a config file" in invoke(command, store, code=2).output
    (empty := tmp_path / "empty").mkdir()
    assert "holds no log" in invoke("verify", empty, *key, code=1).output
    assert sorted(store.rglob("*")) == before
    assert not (tmp_path / "no state").exists()

    segment = next(store.rglob("*.jsonl"))
    segment.write_bytes(segment.read_bytes().replace(b"evt-2", b"evt-9"))
    invoke("verify", store, *key, code=1)


@pytest.mark.parametrize("words", ["quarantine show 42", "hold list", "retention plan", "keys show", "verify --copy"])
def test_the_manuals_shell_function_puts_the_config_in_its_place(words):
    function = re.search(r"^custody\(\) \{.*?^\}", (DOCS / "deploying.md").read_text(), re.DOTALL | re.MULTILINE)[0]
    script = f'sudo() {{ echo "${{@:4}}"; }}\n{function}\ncustody {words}'
    called = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True).stdout
    assert "Cannot read the config /etc/nats-custody/nats-sink.toml" in invoke(*called.split(), code=2).output
