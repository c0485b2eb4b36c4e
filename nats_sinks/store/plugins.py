"""Makes the sink or store that a config names."""

from itertools import combinations
from pathlib import Path

from nats_sinks.config.model import Config
from nats_sinks.config.sinks import sink_class
from nats_sinks.errors import ConfigError
from nats_sinks.store.contract import Sink
from nats_sinks.store.store import Store
from nats_sinks.store.union import UnionStore


def make_sink(config: Config) -> Sink:
    sink: Sink = sink_class(config.sink.type).from_config(config)
    return sink


def open_store(config: Config, *, copy: bool = False) -> Store:
    """Return the configured store, ready for reading in a `with` block. A `copy` may be behind the original.

    Several stores are read as one.
    """
    if config.stores:
        store: Sink = UnionStore(config, open_stores(config))
    elif not isinstance(store := make_sink(config), Store):
        cause = f"the `{config.sink.type}` sink cannot be read back, which this needs"
        raise ConfigError(f"{config.store_key}.type: {cause}.")
    assert isinstance(store, Store)
    store.is_copy = copy
    return store


def open_stores(config: Config) -> list[Store]:
    """Return each store of the config, `sink` first."""
    stores = [open_store(config.for_store(name)) for name in config.store_names]
    for one, other in combinations(stores, 2):
        place, other_place = Path(one.describe()), Path(other.describe())
        names = f"{one.config.store_name} and {other.config.store_name}"
        if one.cold_place() and one.cold_place() == other.cold_place():
            raise ConfigError(f"stores: {names} have the same cold.url. Give each a prefix of its own.")
        if place.is_relative_to(other_place) or other_place.is_relative_to(place):
            raise ConfigError(f"stores: {names} are in the same place. Give each a directory or table of its own.")
    return stores
