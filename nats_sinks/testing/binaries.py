"""Finds a nats-server to run: the one on PATH, else Debian's, unpacked without root."""

import fcntl
import getpass
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from nats_sinks.errors import CustodyError

DEFAULT_SUITE = "trixie"
_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_HOW_TO_INSTALL = (
    "Install nats-server and put it on PATH: `brew install nats-server`, your distribution's package, "
    "or a release from https://nats.io/download."
)


def cache_directory() -> Path:
    path = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nats-custody"
    path.mkdir(parents=True, exist_ok=True)
    return path


def find_nats_server() -> Path:
    """NATS_SERVER_SUITE picks a Debian suite's build: bookworm (2.9), trixie (2.10) or sid (newest)."""
    suite = os.environ.get("NATS_SERVER_SUITE")
    # Debian installs it in /usr/sbin, which is not on an ordinary user's PATH.
    found = shutil.which("nats-server") or shutil.which("nats-server", path="/usr/sbin")
    if found and not suite:
        return Path(found)
    return debian_nats_server(suite or DEFAULT_SUITE)


def debian_nats_server(suite: str) -> Path:
    binary = cache_directory() / f"nats-server-{suite}"
    with (cache_directory() / "download.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if binary.exists():
            return binary
        if not (shutil.which("apt-get") and _KEYRING.exists()):
            raise CustodyError(f"nats-server is not on PATH. {_HOW_TO_INSTALL}")
        try:
            with tempfile.TemporaryDirectory(dir=cache_directory()) as work:
                root = unpack_debian("nats-server", suite, Path(work))
                next(path for path in root.glob("**/*bin/nats-server") if not path.is_symlink()).rename(binary)
        except (subprocess.CalledProcessError, StopIteration) as error:
            cause = getattr(error, "stderr", "no Debian mirror is configured").strip()
            raise CustodyError(f"Cannot get Debian's nats-server ({cause}). {_HOW_TO_INSTALL}") from None
    return binary


def unpack_debian(package: str, suite: str, work: Path) -> Path:
    """Return the root of the package's files. It uses a private apt state, and changes nothing else."""

    def run(*command: str) -> str:
        return subprocess.run(command, cwd=work, check=True, capture_output=True, text=True).stdout

    mirrors = run("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)").split()
    mirror = next(uri for uri in mirrors if uri.rstrip("/").endswith(("/debian", "/debian.list")))
    (work / "lists/partial").mkdir(parents=True)
    (work / "sources.list").write_text(f"deb [signed-by={_KEYRING}] {mirror} {suite} main\n")
    settings = {
        "Dir::Etc::SourceList": work / "sources.list",
        "Dir::Etc::SourceParts": "-",
        "Dir::State::Lists": work / "lists",
        "Dir::State::Status": os.devnull,
        "Dir::Cache": work,
        "APT::Sandbox::User": getpass.getuser(),
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    run(*apt, "update")
    run(*apt, "download", package)
    run("dpkg-deb", "-x", str(next(work.glob(f"{package}_*.deb"))), "root")
    return work / "root"
