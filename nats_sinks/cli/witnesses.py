import shlex

import click

from nats_sinks.cli.options import require_some_key, with_format, with_store_to_read
from nats_sinks.cli.output import print_json, say
from nats_sinks.errors import ConfigError
from nats_sinks.ledger.commit import origin_of
from nats_sinks.store.store import Store


@click.command()
@with_store_to_read
@with_format
def command(store: Store, as_json: bool) -> None:
    """Print what a witness's operator needs to enrol each log.

    Send it again when a log is added, as for a new worker or after `recover --accept`, and after `keys rotate`.
    `status` says how much is witnessed.

    \b
    Example:
      nats-sink witnesses nats-sink.toml
    """
    require_some_key(store)
    try:
        signer = store.state.signer()
    except ConfigError:  # An auditor may not read it.
        signer = None
    next_keys = [str(signer.verifier)] if signer else []
    with store.reader() as reader:
        logs = {
            origin_of(log): list(dict.fromkeys([str(head.verify(log, reader.trusted)), *next_keys]))
            for log, head in reader.signed_heads().items()
        }
    if as_json:
        print_json({"logs": [{"origin": origin, "keys": keys} for origin, keys in logs.items()]})
        return
    say("# Each log's origin and public keys, as commands for litewitness. Other witnesses need the same values.")
    for origin, keys in logs.items():
        say(shlex.join(["witnessctl", "add-log", "-origin", origin]))
        for key in keys:
            say(shlex.join(["witnessctl", "add-key", "-origin", origin, "-key", key]))
