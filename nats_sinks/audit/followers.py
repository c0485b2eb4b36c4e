"""How far each follower has got."""

import time
from functools import lru_cache, partial
from typing import NamedTuple

from nats_sinks.config.model import Config
from nats_sinks.records.record import Tombstone, decode_entry
from nats_sinks.store.cursors import cursors_of
from nats_sinks.store.plugins import make_sink
from nats_sinks.store.storage import END, Span, Storage
from nats_sinks.store.store import Store


class Lag(NamedTuple):
    name: str
    type: str
    store: str
    lag_entries: int
    """Records and notices that it has yet to pass."""
    lag_seconds: float
    """The age of the oldest of them."""
    refused: int


class LagMeter:
    """Measures the followers of one store. The figures decide nothing, so the lines behind them are not checked."""

    def __init__(self, store: Store) -> None:
        self._config, self._storage = store.config, store.storage
        self.cursors = cursors_of(store.config, store.config.store_name)
        self._stored_at_ns = lru_cache(maxsize=256)(partial(stored_at_ns, store.storage))

    def lags(self) -> list[Lag]:
        storage = self._storage
        logs = storage.logs() if self.cursors and storage.exists() else []
        sizes = {log: head.size for log in logs if (head := storage.head(log))}
        found = []
        for name, cursors in self.cursors.items():
            behind = {log: at for log, size in sizes.items() if (at := cursors.size(log)) < size}
            now = time.time_ns()
            oldest = min([now, *(self._stored_at_ns(log, at) or now for log, at in behind.items())])
            entries, refused = sum(sizes[log] - at for log, at in behind.items()), sum(map(cursors.refused, sizes))
            follower = self._config.followers[name]
            found.append(Lag(name, follower.type, follower.store, entries, round((now - oldest) / 1e9, 1), refused))
        return found


def stored_at_ns(storage: Storage, log: str, index: int) -> int | None:
    for entry in filter(None, map(decode_entry, storage.lines(Span(log, index, index + 1)))):
        return entry.jetstream_at_ns if isinstance(entry, Tombstone) else entry.stored_at_ns
    return None


def lags(store: Store) -> list[Lag]:
    return [lag for member in store.members for lag in LagMeter(member).lags()]


def followed_size(config: Config, storage: Storage, log: str) -> int:
    """Return how many entries of a log every follower of its store has passed."""
    store = config.store_name
    if config.stores and config.followers:
        place = storage.part_with(log).describe()
        store = next(name for name in config.store_names if make_sink(config.for_store(name)).describe() == place)
    return min((cursors.size(log) for cursors in cursors_of(config, store).values()), default=END)
