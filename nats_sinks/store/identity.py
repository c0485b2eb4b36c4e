"""Which store a set of logs is, and what the state directory knows of it. Paths and DSNs are only locations."""

import re
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from nats_sinks.ledger.note import Checkpoint
from nats_sinks.store.checks import contradiction
from nats_sinks.store.reader import OnDamage, Reader
from nats_sinks.store.state import SavedCheckpoint
from nats_sinks.store.storage import Storage

KIND = "store"

_LOOPBACK = re.compile(r"(?<=[ /])(localhost|127\.0\.0\.1|\[?::1\]?)(?=[:/])")


def new_store_id() -> str:
    return secrets.token_hex(12)


@dataclass(frozen=True)
class Identity:
    id: str | None
    """None for a store that is new, or that was last written before stores had one."""
    named: frozenset[str]
    """The logs that have a `store` notice of their own."""
    foreign: dict[str, str]
    """Logs that are here and belong to another store, each with how that shows."""
    saved: dict[str, SavedCheckpoint]
    """The state directory's checkpoints of this store, and of whichever store was last written at this place."""
    elsewhere: list[SavedCheckpoint]
    """Those of them that were saved at another place: this store is a copy, or was moved."""
    closed: frozenset[str]
    """The logs that a `discontinuity` notice names. Another host's state directory may not know of it."""
    expected: frozenset[str]
    """The logs that a `store` notice found beside it, and whose loss nobody has accepted."""

    def rollbacks(self, storage: Storage, *, copy: bool = False) -> Iterator[tuple[str, str]]:
        """Yield each log that has not grown from its saved checkpoint, and how, and each that is gone.

        A copy may only be behind.
        """
        absent = self.expected.difference(storage.logs()) if self.expected else frozenset()
        for log in sorted(absent):
            yield log, "it is missing, though a later log names it"
        for log, saved in self.saved.items():
            if log not in absent and saved.checkpoint and (why := contradiction(storage, log, saved.checkpoint)):
                head = storage.head(log)
                if not copy or (head and head.size >= Checkpoint.parse(saved.checkpoint).size):
                    yield log, why


def was_written_at(storage: Storage, saved: SavedCheckpoint) -> bool:
    """Say whether the checkpoint was saved for this place."""
    if saved.store is None and _respelled(saved.locations[0]) == _respelled(storage.describe()):
        return True
    return any(map(storage.is_at, saved.locations))


def is_table(location: str) -> bool:
    return ", table " in location


def _respelled(location: str) -> str:
    """Version 1 kept a database's address only as the config spelled it. Drop what cannot make it another."""
    return _LOOPBACK.sub("localhost", location.lower()) if is_table(location) else location


def identify(storage: Storage, all_saved: Mapping[str, SavedCheckpoint]) -> Identity:
    """Read `all_saved` before calling: it only lags the store, also while workers write."""
    # Signatures are for the caller to check. A store keeps its identity when its key is lost.
    reader = Reader(storage, (), OnDamage.SKIP)
    own: dict[str, str] = {}
    adopted: dict[str, str] = {}
    closed: set[str] = set()
    lost: set[str] = set()
    for ref, notice in reader.notices(KIND, "discontinuity"):
        if notice.kind == KIND:
            own[ref.log] = str(notice.data.get("id"))
            adopted |= dict.fromkeys(notice.data.get("adopts", ()), own[ref.log])
        elif log := notice.data.get("log"):
            closed.add(log)
            if not notice.data.get("found"):
                lost.add(log)
    here = {log: saved for log, saved in all_saved.items() if was_written_at(storage, saved)}
    known = {log: saved.store for log, saved in all_saved.items() if saved.store} | adopted | own
    present = {log: known[log] for log in reader.heads if log in known}
    # Among several, ours is the one that was written here. An emptied store is still the one that it was.
    ids = [store for log, store in present.items() if log in here] or [*present.values()]
    store_id = next(iter(ids or [saved.store for saved in here.values() if saved.store]), None)
    foreign = {
        log: f"it names the store {store}, not {store_id}" for log, store in present.items() if store != store_id
    }
    for log in reader.heads.keys() - present.keys() - here.keys() - closed:
        if present and not reader.problems:  # Damage may have taken its notice.
            foreign[log] = f"it names no store, and the store {store_id} does not name it"
        elif (
            (other := all_saved.get(log)) and here.keys() & reader.heads and storage.has_log_at(other.locations[0], log)
        ):
            foreign[log] = f"it was written in {other.locations[0]}"
    saved = {
        log: each
        for log, each in all_saved.items()
        if log not in foreign and (log in here or log in reader.heads or (store_id and each.store == store_id))
    }
    return Identity(
        id=store_id,
        named=frozenset(own),
        foreign=foreign,
        saved=saved,
        elsewhere=[each for log, each in saved.items() if log not in here],
        closed=frozenset(closed),
        expected=frozenset(log for log, store in adopted.items() if store == store_id and log not in lost),
    )


def describe_foreign(log: str, why: str) -> str:
    return f"Log {log} belongs to another store: {why}. Move it out of this one"
