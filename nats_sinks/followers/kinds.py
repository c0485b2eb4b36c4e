"""Makes and checks the followers that a config names."""

from itertools import combinations
from pathlib import Path

from nats_sinks.common.retry import Retrier
from nats_sinks.common.writable import require_writable_directory
from nats_sinks.config.followers import HttpConfig, ReceiptsConfig, ReplicaConfig
from nats_sinks.config.model import Config
from nats_sinks.errors import ConfigError
from nats_sinks.followers.copying import probe
from nats_sinks.followers.follower import FollowerLoop
from nats_sinks.followers.http import Endpoint, HttpFollower
from nats_sinks.followers.receipts import ReceiptFollower, find_keepers
from nats_sinks.followers.replicas import ReplicaFollower, refuse_vanished
from nats_sinks.followers.sinks import SinkFollower
from nats_sinks.jetstream.connection import Connection
from nats_sinks.store.plugins import make_sink, open_store


def make_follower(name: str, config: Config, retrier: Retrier) -> FollowerLoop:
    options = config.followers[name]
    followed = config.for_store(options.store)
    if isinstance(options, HttpConfig):
        return HttpFollower(name, options, followed, retrier)
    if isinstance(options, ReceiptsConfig):
        return ReceiptFollower(name, options, followed, retrier)
    if isinstance(options, ReplicaConfig):
        return ReplicaFollower(name, followed, retrier)
    return SinkFollower(name, followed, retrier)


def refuse_shared_places(config: Config) -> None:
    """Raise if a replica is in the place of a store or of another replica."""
    names = [*config.store_names, *config.replica_names] if config.replica_names else []
    places = {name: Path(make_sink(config.for_store(name)).describe()) for name in names}
    for (name, place), (replica, its_place) in combinations(places.items(), 2):
        if replica in config.followers and (place.is_relative_to(its_place) or its_place.is_relative_to(place)):
            raise ConfigError(f"followers.{replica}: is in the same place as {name}. Give it one of its own.")


def check_offline(config: Config) -> None:
    refuse_shared_places(config)
    for name, options in config.followers.items():
        if isinstance(options, HttpConfig):
            Endpoint(name, options).prepare()
        elif not isinstance(options, ReceiptsConfig):
            make_sink(config.for_store(name))


async def check_live(name: str, config: Config) -> str:
    """Raise if the follower could not deliver now, else say what was found. It changes and sends nothing."""
    options = config.followers[name]
    if isinstance(options, HttpConfig):
        return Endpoint(name, options).probe()
    if isinstance(options, ReceiptsConfig):
        async with Connection(config.nats, reads_content=True) as connection:
            keepers = await find_keepers(connection, name, options.subject, config)
        kept = f"kept by {', '.join(each.name for each in keepers)}" if keepers else "which no stream keeps"
        return f"may publish to {options.subject}.>, {kept}"
    if isinstance(options, ReplicaConfig):
        if options.artifacts_directory:
            require_writable_directory(options.artifacts_directory, f"followers.{name}.artifacts_directory")
        with open_store(config.for_store(options.store)) as source, open_store(config.for_store(name)) as target:
            refuse_vanished(target)
            return probe(source, target)
    sink = make_sink(config.for_store(name))
    try:
        return sink.probe()
    finally:
        sink.stop()
