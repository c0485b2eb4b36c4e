from collections.abc import Iterator
from itertools import islice

import click
from msgspec.structs import asdict

from nats_sinks.audit.followers import lags
from nats_sinks.cli.options import with_format, with_store
from nats_sinks.cli.output import print_json, print_table, say
from nats_sinks.common.times import format_time
from nats_sinks.store.cursors import Refusal, cursors_of
from nats_sinks.store.store import Store

_MAX_ROWS = 1000


@click.command()
@with_store
@with_format
def command(store: Store, as_json: bool) -> None:
    """Show each follower's lag, and the records that it passed as refused.

    \b
    Example:
      nats-sink followers nats-sink.toml
    """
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
