import click

from nats_sinks.audit.lineage import store_of
from nats_sinks.cli.options import (
    with_format,
    with_store_to_read,
)
from nats_sinks.cli.output import print_json
from nats_sinks.store.store import Store


@click.command()
@with_store_to_read
@with_format
def command(store: Store, as_json: bool) -> None:
    """Print the signed head of each log, to keep somewhere else.

    Later, `verify --checkpoint` proves that the store has only grown since.

    \b
    Example:
      nats-sink checkpoint nats-sink.toml > 2027-01-31.checkpoint
    """
    with store.reader() as reader:
        heads = reader.signed_heads()
    if as_json:
        each = [
            {"log": log, "size": head.size, "root": head.tree().root(), "note": head.checkpoint} | store_of(reader, log)
            for log, head in heads.items()
        ]
        print_json({"checkpoints": each})
    else:
        click.echo("\n".join(head.checkpoint for head in heads.values()).encode(), nl=False)
