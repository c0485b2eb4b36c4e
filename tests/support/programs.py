"""Finds or installs the programs that the database tests run."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from nats_sinks.testing.binaries import cache_directory, unpack_debian

# PostgreSQL refuses to run as root.
SERVER_USER = "nobody" if os.geteuid() == 0 else None


def unavailable(reason):
    """A user's machine may lack a database. CI may not."""
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def _directory():
    if SERVER_USER is None:
        return cache_directory()
    # Root's home is closed to the server's user.
    path = Path(tempfile.gettempdir()) / "nats-custody-tests-0"
    path.mkdir(mode=0o755, exist_ok=True)
    if (found := path.lstat()).st_uid != 0 or found.st_mode & 0o022:
        unavailable(f"someone else can write to {path}, so its programs cannot be trusted")
    return path


def _installed(name, commands):
    """The directory that `commands(directory)` fill, once for all test processes."""
    target = _directory() / name
    with target.with_name(f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (target / "installed").exists():
            shutil.rmtree(target, ignore_errors=True)
            for command in commands(target):
                done = subprocess.run(command, capture_output=True, text=True, umask=0o022)
                if done.returncode:
                    unavailable(f"cannot install {name}: {done.stderr.strip()[-300:]}")
            (target / "installed").touch()
    return target


def _major_version(postgres):
    """0 if the server's user cannot run it."""
    try:
        said = subprocess.run([postgres, "--version"], capture_output=True, text=True, user=SERVER_USER, cwd="/").stdout
    except OSError:
        return 0
    return int(found[1]) if (found := re.search(r"\) (\d+)", said)) else 0


def postgres_binaries(at_least):
    """The directory of `initdb` and `postgres`: the system's, else conda-forge's."""
    on_path = [Path(found).resolve()] if (found := shutil.which("postgres")) else []
    for postgres in [*sorted(Path("/usr/lib/postgresql").glob("*/bin/postgres"), reverse=True), *on_path]:
        if _major_version(postgres) >= at_least:
            return postgres.parent

    def commands(target):
        if not shutil.which("micromamba"):
            unavailable(f"needs PostgreSQL {at_least} or later, or micromamba to install it from conda-forge")
        return [
            ["micromamba", "create", "-qy", "-p", target, "--override-channels", "-c", "conda-forge", "postgresql=18"]
        ]

    return _installed("postgresql-18", commands) / "bin"


def minio():
    """The path of MinIO's server: the system's, else conda-forge's."""

    def commands(target):
        if not shutil.which("micromamba"):
            unavailable("needs minio, or micromamba to install it from conda-forge")
        return [
            ["micromamba", "create", "-qy", "-p", target, "--override-channels", "-c", "conda-forge", "minio-server"]
        ]

    return shutil.which("minio") or _installed("minio", commands) / "bin/minio"


def torchwood():
    """The directory of `litewitness` and `witnessctl`, from Debian sid. Trixie's build of them panics."""
    target = cache_directory() / "torchwood-sid"
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            try:
                with tempfile.TemporaryDirectory(dir=cache_directory()) as work:
                    (unpack_debian("torchwood", "sid", Path(work)) / "usr/bin").rename(target)
            except (OSError, subprocess.CalledProcessError, StopIteration) as error:
                unavailable(f"cannot get Debian's torchwood: {getattr(error, 'stderr', error)}")
    return target


def mirror_python():
    """A Python that has seerdb-mirror, whose dependencies must stay out of the product's environment."""

    def commands(target):
        install = [target / "bin/python", "-m", "pip", "-q", "install", "seerdb[mirror]==3.3.0"]
        return [[sys.executable, "-m", "venv", target], install]

    return _installed("seerdb-3.3.0", commands) / "bin/python"
