"""Runs the manual's commands as they are written, against a private server."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest

from tests.support.site import Site, cli, message

ROOT = Path(__file__).parents[2]
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])
# The other pages' commands run in tests/developers, tests/operations and tests/sql.
RUN_HERE = ["README.md", "docs/operating.md", "docs/admission.md", "docs/auditing.md", "docs/retention.md"]
RUN_HERE += ["docs/selecting.md", "docs/upgrading.md"]


def commands_in(page):
    blocks = re.findall(r"^ *```sh\n(.*?)^ *```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    return [line for block in blocks for line in dedent(block).splitlines() if line.startswith("nats-sink ")]


def add_witnesses(folder, witness, authority):
    config = folder / "nats-sink.toml"
    keys = f'witnesses = [{{ url = "{witness.url}", key = "{witness.key}" }}]\ntimestamp_url = "{authority.url}"\n'
    before, _, after = config.read_text().partition("\n[ledger]\n")
    config.write_text(f"{before}\n[ledger]\n{keys}{after}")
    witness.enrol(cli("witnesses", config).stdout)
    (folder / "witness.pub").write_text(witness.key)
    shutil.copy(authority.root, folder / "tsa-root.pem")


@pytest.mark.parametrize("page", RUN_HERE)
def test_the_commands_of_a_page_work_in_order(page, server, tmp_path, request):
    events = [message(subject="mission.a", id=f"synthetic-{n}", metadata={"track_id": "TRACK-9001"}) for n in range(41)]
    events.append(message(subject="mission.a", id="evt-42", metadata={"profile": "sensor-event-custody"}))
    with Site(server, tmp_path) as site:
        site.add_stream("MISSION", ["mission.>"])
        site.publish(events)
    commands = commands_in(page)
    assert commands
    if not commands[0].startswith("nats-sink init"):
        cli("init", "--url", server.url, cwd=tmp_path)
        cli("run", "nats-sink.toml", "--drain", cwd=tmp_path)
    if page == "docs/auditing.md":
        add_witnesses(tmp_path, request.getfixturevalue("witness"), request.getfixturevalue("authority"))
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    stand_ins = {"nats://127.0.0.1:4222": server.url, "run nats-sink.toml": "run nats-sink.toml --drain"}
    for command in commands:
        for written, real in stand_ins.items():
            command = command.replace(written, real)
        done = subprocess.run(["bash", "-c", command], cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
        if " hold add " in command and page == "docs/auditing.md":  # No daemon is running, to have that witnessed.
            cli("run", "nats-sink.toml", "--drain", cwd=tmp_path)
        if placed := re.search(r"Placed (hold-\w+)", done.stdout):
            stand_ins["hold-1a2b3c4d"] = placed[1]
        if "--count" in command or "verify-proof case-12.zip" in command:
            assert re.search(r"^41$|whole, with 41 records", done.stdout), done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in PAGES[0].read_text()] == []
