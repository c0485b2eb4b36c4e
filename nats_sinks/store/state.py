"""The state directory: keys, the last checkpoint of each log, and copies of holds. We trust it over the store."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

import msgspec

from nats_sinks.common.durable import make_directory, open_private, replace_file, sync_found
from nats_sinks.common.strictjson import NOT_JSON, encode
from nats_sinks.common.writable import require_writable_directory, require_writable_file
from nats_sinks.config.base import read_text
from nats_sinks.config.model import LedgerConfig
from nats_sinks.errors import ConfigError, IntegrityError
from nats_sinks.ledger.note import Checkpoint, Signer, Verifier

_MAX_FILE_BYTES = 2**16  # Ours have a few hundred.


class SavedCheckpoint(msgspec.Struct, tag_field="schema", tag="nats_sinks.state.v2", frozen=True):
    log: str
    store: str | None
    """The identity of the log's store. None until the store has one."""
    locations: tuple[str, ...]
    """Names of the place where the store was last written."""
    checkpoint: str | None
    closed: bool = False
    """A discontinuity was accepted for this log, and nothing is added to it again."""


class _SavedCheckpointV1(msgspec.Struct, tag_field="schema", tag="nats_sinks.state.v1"):
    log: str
    store: str
    checkpoint: str | None
    closed: bool = False


class Alarm(msgspec.Struct, tag_field="schema", tag="nats_sinks.alarm.v1", frozen=True):
    """A witness has contradicted a log."""

    log: str
    by: str
    why: str


_decode_saved = msgspec.json.Decoder(SavedCheckpoint | _SavedCheckpointV1).decode


class State:
    def __init__(self, config: LedgerConfig) -> None:
        self.directory = config.state_directory
        self.key_file = config.key_file or self.directory / "signing.key"
        self.public_key_file = self.directory / "signing.pub"
        self._configured_keys = config.trusted_keys

    def signer(self) -> Signer | None:
        if not self.key_file.exists():
            return None
        try:
            return Signer.parse(read_text(self.key_file, "the signing key"))
        except ValueError as error:
            raise ConfigError(f"ledger.key_file: {self.key_file} is no signing key: {error}. Restore it.") from None

    def require_writable(self) -> None:
        """Raise if the daemon could not keep its state here. Changes nothing."""
        setting = "ledger.state_directory"
        require_writable_directory(self.directory, setting)
        for directory in self.directory / "logs", self.directory / "running", *self.directory.glob("followers/*/"):
            require_writable_directory(directory, setting)
        for lock in (
            self.directory / "lock",
            *self.directory.glob("followers/*/lock"),
            *self.directory.glob("running/*"),
        ):
            require_writable_file(lock, setting)
        if not self.key_file.exists():
            require_writable_directory(self.key_file.parent, "ledger.key_file")

    def ensure_signer(self) -> Signer:
        """Make a key if there is none, and keep its public half for as long as its signatures matter."""
        with self._locked():
            if (signer := self.signer()) is None:
                signer = Signer.generate()
                make_directory(self.key_file.parent)
                replace_file(self.key_file, [f"{signer.secret_text()}\n".encode()])
            sync_found(self.key_file)
            public = f"{signer.verifier}\n".encode()
            for path in self.directory / "trusted" / f"{signer.verifier.id.hex()}.pub", self.public_key_file:
                if not path.exists() or _start_of(path) != public:
                    make_directory(path.parent)
                    replace_file(path, [public])
                else:
                    sync_found(path)
        return signer

    def rotate_signer(self) -> Signer:
        if self.signer() is None:
            raise ConfigError(f"There is no key at {self.key_file} to rotate. After a loss, use `recover --accept`.")
        self.ensure_signer()  # So that the old public key is kept before the old key goes.
        with self._locked():
            replace_file(self.key_file, [f"{Signer.generate().secret_text()}\n".encode()])
        return self.ensure_signer()

    def ensure_file(self, name: str, content: bytes) -> None:
        with self._locked():
            if (path := self.directory / name).exists():
                sync_found(path)
            else:
                replace_file(path, [content])

    def trusted_keys(self) -> list[Verifier]:
        keys = [Verifier.parse(text) for text in self._configured_keys]
        keys += (key for path in sorted(self.directory.glob("trusted/*.pub")) for key in read_public_keys(path))
        try:
            if signer := self.signer():
                keys.append(signer.verifier)
        except ConfigError, PermissionError:
            if not keys:  # An auditor need not be able to read the private key.
                raise
        return list({str(key): key for key in keys}.values())

    def saved_checkpoints(self) -> dict[str, SavedCheckpoint]:
        """Return the last known checkpoint of each log, for all stores that use this directory."""
        found = {}
        for path in sorted(self.directory.glob("logs/*.json")):
            try:
                saved = _decode_saved(_start_of(path))
                if saved.checkpoint:
                    Checkpoint.parse(saved.checkpoint)
            except NOT_JSON:
                raise IntegrityError(f"{path} is damaged. Restore it, or delete it to forget that log.") from None
            if isinstance(saved, _SavedCheckpointV1):
                saved = SavedCheckpoint(saved.log, None, (saved.store,), saved.checkpoint, saved.closed)
            found[saved.log] = saved
        return found

    def save_checkpoint(self, saved: SavedCheckpoint) -> None:
        self.save_file(f"logs/{saved.log}.json", encode(saved) + b"\n")

    def alarms(self) -> list[Alarm]:
        found = []
        for path in sorted(self.directory.glob("alarms/*.json")):
            try:
                found.append(msgspec.json.decode(_start_of(path), type=Alarm))
            except FileNotFoundError:
                continue
            except NOT_JSON:
                raise IntegrityError(f"{path} is damaged. Delete it, and restart the daemon.") from None
        return found

    def raise_alarm(self, alarm: Alarm) -> None:
        self.save_file(_alarm_file(alarm.log, alarm.by), encode(alarm) + b"\n")

    def clear_alarm(self, log: str, by: str) -> None:
        (self.directory / _alarm_file(log, by)).unlink(missing_ok=True)

    def save_file(self, name: str, content: bytes) -> None:
        path = self.directory / name
        with self._locked():
            make_directory(path.parent)
            replace_file(path, [content])

    def _running_file(self, store_id: str) -> Path:
        return self.directory / "running" / f"{sha256(store_id.encode()).hexdigest()[:24]}.lock"

    @contextmanager
    def running(self, store_id: str) -> Iterator[None]:
        """Let commands see that a daemon has this store open, in whatever place and of whatever kind it is."""
        make_directory((path := self._running_file(store_id)).parent)
        with open(path, "a+b", opener=open_private) as lock:
            fcntl.flock(lock, fcntl.LOCK_SH)
            yield

    def is_running(self, store_id: str) -> bool:
        try:
            with self._running_file(store_id).open("r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except FileNotFoundError:
            return False
        except BlockingIOError:
            return True
        return False

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Keep other workers out, so that those which start together end up with one key, and no file is torn."""
        make_directory(self.directory)
        with open(self.directory / "lock", "ab", opener=open_private) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield


def _alarm_file(log: str, by: str) -> str:
    return f"alarms/{log}.{by.rpartition('+')[2]}.json"


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_MAX_FILE_BYTES)


def read_public_keys(path: Path) -> list[Verifier]:
    try:
        return [Verifier.parse(line) for line in read_text(path, "the public key").split() or [""]]
    except ValueError as error:
        raise ConfigError(f"{path} is no public key: {error}. Use a copy of signing.pub.") from None
