import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.audit.offline import OfflineSite, tracked
from tests.evidence.helpers import run, write
from tests.handover.helpers import members
from tests.released.make import SIGNER

GOPATH = Path("/usr/share/gocode")


@pytest.fixture
def checker(tmp_path):
    if not (shutil.which("go") and (GOPATH / "src/golang.org/x/mod/sumdb").is_dir()):
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("needs Debian's golang-go and golang-golang-x-mod-dev")
    settings = {"GO111MODULE": "off", "GOPATH": str(GOPATH), "GOCACHE": str(tmp_path / "cache"), "CGO_ENABLED": "0"}
    command = ["go", "build", "-o", tmp_path / "check", Path(__file__).with_name("check.go")]
    subprocess.run(command, env=os.environ | settings, check=True)
    return tmp_path / "check"


def test_gos_sumdb_accepts_our_checkpoints_and_both_kinds_of_proof(checker, tmp_path):
    site, notes = OfflineSite(tmp_path), ""
    for start, count in (1, 1), (2, 3), (5, 3), (8, 9), (17, 5):
        write(site.config, tracked(count, start), start)
        notes += run(site, "checkpoint").stdout
    (kept := tmp_path / "kept").write_text(notes)
    bundle = run(site, "prove", "--field", "subject", "--value", "events.test", "--checkpoint", kept).stdout
    key = run(site, "keys show").stdout.strip()

    def check(text):
        return subprocess.run([checker, key], input=text, capture_output=True, text=True)

    assert (done := check(bundle)).stdout == "21 5\n", done.stderr
    assert "invalid transparency proof" in check(bundle.replace("m-7", "m-8")).stderr

    run(site, "package", "--subject", ">", "--checkpoint", kept, "-o", tmp_path / "case.zip")
    bundles = [text for name, text in members(tmp_path / "case.zip").items() if name.startswith("proofs/")]
    assert [check(text.decode()).stdout for text in bundles] == ["0 5\n", "21 0\n"]

    witnessed = Path(__file__).parents[1] / "released/witnessed-v1/proof.json"
    key = str(SIGNER.verifier)
    assert check(witnessed.read_text()).stdout == "1 1\n"
