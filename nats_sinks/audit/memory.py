"""Files in the state directory that spare a run from reading a whole store again. Losing one only costs time."""

import os
from collections.abc import Iterable
from hashlib import sha256

import msgspec

from nats_sinks.common.strictjson import NOT_JSON, encode
from nats_sinks.common.writable import require_writable_directory, require_writable_file
from nats_sinks.errors import StoreUnavailable
from nats_sinks.ledger.commit import log_of
from nats_sinks.ledger.note import Checkpoint
from nats_sinks.store.checks import contradiction
from nats_sinks.store.store import Store

ZONE = 65_536
"""Entries are remembered by zones of this many. A store of no more than one zone is simply read."""


def is_large(store: Store) -> bool:
    return sum(head.size for head in map(store.storage.head, store.storage.logs()) if head) > ZONE


def has_grown_from(store: Store, checkpoints: Iterable[str]) -> bool:
    try:
        return not any(
            contradiction(store.storage, log_of(Checkpoint.parse(note).origin), note) for note in checkpoints
        )
    except ValueError:
        return False


class MemoryFile[T]:
    """Each place has its own, so that nothing done to a copy changes what is known of the original."""

    def __init__(self, store: Store, folder: str, kind: type[T]) -> None:
        self._state, self._kind = store.state, kind
        place = sha256(encode(store.storage.locations())).hexdigest()[:16]
        self._name = f"{folder}/{place}.json"
        self.path = store.state.directory / self._name

    def read(self) -> T | None:
        """None if it is absent, damaged, of another version or closed to this user."""
        try:
            return msgspec.json.decode(self.path.read_bytes(), type=self._kind)
        except (OSError, *NOT_JSON):
            return None

    def require_writable(self) -> None:
        directory, setting = self._state.directory, "ledger.state_directory"
        for each in directory, self.path.parent:
            require_writable_directory(each, setting)
        require_writable_file(directory / "lock", setting)
        if os.geteuid() == 0 and directory.exists() and directory.stat().st_uid != 0:
            raise StoreUnavailable(f"{setting}: root would shut the owner of {directory} out. Run as that user.")

    def write(self, content: T) -> None:
        self.require_writable()
        try:
            self._state.save_file(self._name, encode(content) + b"\n")
        except OSError as error:
            raise StoreUnavailable(f"ledger.state_directory: cannot write {self.path}: {error.strerror}.") from error
