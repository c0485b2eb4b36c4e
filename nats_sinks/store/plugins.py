"""Makes the sink or store that a config names."""

from nats_sinks.config.model import Config
from nats_sinks.config.sinks import sink_class
from nats_sinks.errors import ConfigError
from nats_sinks.store.contract import Sink
from nats_sinks.store.store import Store


def make_sink(config: Config) -> Sink:
    sink: Sink = sink_class(config.sink.type).from_config(config)
    return sink


def open_store(config: Config, *, copy: bool = False) -> Store:
    """Return the configured store, ready for reading in a `with` block. A `copy` may be behind the original."""
    sink = make_sink(config)
    if not isinstance(sink, Store):
        raise ConfigError(f"sink.type: the `{config.sink.type}` sink cannot be read back, which this needs.")
    sink.is_copy = copy
    return sink
