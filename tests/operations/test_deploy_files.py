"""What can be checked of the units and manifests without systemd, Docker or a cluster."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from tests.operations.helpers import DEPLOY, ROOT, run
from tests.support.site import cli, numbered

SERVICES = ["nats-custody.service", "nats-custody-verify.service", "nats-custody-retention.service"]
CONFIG_MAP, SERVICE, STATEFUL_SET = yaml.safe_load_all((DEPLOY / "kubernetes/nats-custody.yaml").read_text())
CONFIGS = {
    "systemd": (DEPLOY / "systemd/nats-sink.toml").read_text(),
    "docker": (DEPLOY / "docker/nats-sink.toml").read_text(),
    "kubernetes": CONFIG_MAP["data"]["nats-sink.toml"],
}


def unit(name):
    return (DEPLOY / "systemd" / name).read_text()


def assert_state_and_store_are_kept_apart_in(directories, platform):
    config = tomllib.loads(CONFIGS[platform])
    paths = config["ledger"]["state_directory"], config["sink"]["directory"]
    [state], [store] = ([each for each in directories if Path(path).is_relative_to(each)] for path in paths)
    assert state != store


@pytest.mark.parametrize("platform", CONFIGS)
def test_each_shipped_config_is_valid(platform, tmp_path, monkeypatch):
    monkeypatch.setenv("CUSTODY_PASSWORD", "secret")
    (tmp_path / "nats-password").write_text("secret")
    (tmp_path / "nats-sink.toml").write_text(CONFIGS[platform])
    cli("validate", tmp_path / "nats-sink.toml")


def test_systemd_accepts_the_units_and_rates_them_well_confined(tmp_path):
    paths = [tmp_path / path.name for path in DEPLOY.glob("systemd/nats-custody*")]
    for path in paths:
        path.write_text(unit(path.name).replace("/opt/nats-custody/bin/nats-sink", sys.executable))
    assert "nats-custody" not in run("systemd-analyze", "verify", *paths).stderr  # It only warns of a misspelt key.
    for name in SERVICES:
        run("systemd-analyze", "security", "--offline=true", "--threshold=20", tmp_path / name)


def test_the_jobs_share_the_daemons_user_secrets_and_directories():
    [shared] = {unit(name).partition("are alike.")[2].partition("[Install]")[0].strip() for name in SERVICES}
    assert "User=nats-custody" in shared
    assert "User=nats-custody" in shared
    names = re.search("^StateDirectory=(.*)", shared, re.MULTILINE)[1].split()
    assert_state_and_store_are_kept_apart_in([f"/var/lib/{name}" for name in names], "systemd")


def test_the_jobs_commands_pass_and_erase_nothing_without_a_rule(site, tmp_path):
    site.drain(numbered(2))
    shutil.copy(site.path, tmp_path / "nats-sink.toml")
    for name in SERVICES[1:]:
        command = re.search("^ExecStart=(.*)", unit(name), re.MULTILINE)[1]
        cli(*shlex.split(command.replace("/etc/nats-custody", shlex.quote(str(tmp_path))))[1:])
    assert site.wire() == numbered(2)


def test_the_manifests_fit_the_kubernetes_schema_and_keep_the_state():
    for manifest in CONFIG_MAP, SERVICE, STATEFUL_SET:
        kubernetes_validate.validate(manifest, "1.33", strict=True)
    claims = [claim["metadata"]["name"] for claim in STATEFUL_SET["spec"]["volumeClaimTemplates"]]
    mounts = STATEFUL_SET["spec"]["template"]["spec"]["containers"][0]["volumeMounts"]
    assert_state_and_store_are_kept_apart_in([m["mountPath"] for m in mounts if m["name"] in claims], "kubernetes")


def test_compose_accepts_its_file_and_finds_all_that_it_mounts():
    passwords = {f"{user}_PASSWORD": "secret" for user in ("ADMIN", "AUDITOR", "CUSTODY", "GATEWAY")}
    arguments = "--profile", "tools", "config", "--format", "json"
    done = run("docker-compose", *arguments, cwd=DEPLOY / "docker", env=os.environ | passwords)
    services = json.loads(done.stdout)["services"]
    files = [each["source"] for service in services.values() for each in service["volumes"] if each["type"] == "bind"]
    assert [Path(file).is_file() for file in files] == [True] * 4
    assert Path(services["custody"]["build"]["context"], services["custody"]["build"]["dockerfile"]).is_file()
    volumes = [each["target"] for each in services["custody"]["volumes"] if each["type"] == "volume"]
    assert_state_and_store_are_kept_apart_in(volumes, "docker")


def test_what_the_dockerfile_copies_is_let_in_and_builds_the_whole_wheel(tmp_path):
    lines = re.findall(r"^COPY (?!--from)(.*) \S+$", (DEPLOY / "docker/Dockerfile").read_text(), re.MULTILINE)
    names = " ".join(lines).split()
    assert set(names) == set(re.findall("^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    for name in names:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, tmp_path)
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        packages = {name.partition("/")[0] for name in wheel.namelist()}
    assert packages >= {"nats_sinks", "nats_sinks_file", "nats_sinks_sql", "nats_sinks_profiles"}
