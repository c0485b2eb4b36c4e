from collections.abc import Iterator
from itertools import islice

import click
from msgspec.structs import asdict

from nats_sinks.audit.followers import lags
from nats_sinks.cli.options import chosen, with_config, with_format, with_store_name
from nats_sinks.cli.output import print_json, print_table, say
from nats_sinks.common.times import format_time
from nats_sinks.config.model import Config
from nats_sinks.store.cursors import Refusal, cursors_of
from nats_sinks.store.plugins import open_store
from nats_sinks.store.store import Store

_MAX_ROWS = 1000


@click.command()
@with_config
@with_store_name
@with_format
def command(config: Config, store_name: str | None, as_json: bool) -> None:
    """Show each follower's lag, and the records that it passed as refused.

    \b
    Example:
      nats-sink followers nats-sink.toml
    """
    if (narrowed := chosen(config, store_name)).is_replica:  # Its lag is measured in the store that it follows.
        alone = {narrowed.store_name: config.followers[narrowed.store_name]}
        narrowed = config.for_store(narrowed.stands_for).model_copy(update={"followers": alone})
    with open_store(narrowed) as store:
        _show(store, as_json=as_json)


def _show(store: Store, *, as_json: bool) -> None:
    found = lags(store)
    if as_json:
        refusals = [{"follower": name, **asdict(each)} for name, each in _refusals(store)]
        print_json({"followers": [lag._asdict() for lag in found], "refusals": refusals})
        return
    if not found:
        say("The config has no followers.")
        return
    print_table(["follower", "type", "store", "entries behind", "seconds behind", "refused"], found)
    if rows := [
        (name, each.record, each.stream, each.stream_sequence, format_time(each.at_ns, "seconds"), each.why)
        for name, each in islice(_refusals(store), _MAX_ROWS)
    ]:
        say("")
        print_table(["follower", "refused record", "stream", "sequence", "when", "why"], rows, max_cell=200)
    if sum(lag.refused for lag in found) > _MAX_ROWS:
        say(f"These are the first {_MAX_ROWS:,}. `--format json` has all.")


def _refusals(store: Store) -> Iterator[tuple[str, Refusal]]:
    for member in store.members:
        for name, cursors in cursors_of(member.config, member.config.store_name).items():
            for log in member.storage.logs() if member.storage.exists() else ():
                yield from ((name, each) for each in cursors.refusals(log))
