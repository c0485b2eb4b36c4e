import click

from nats_sinks.audit.lineage import store_of
from nats_sinks.audit.witnessing.entries import Attestations
from nats_sinks.cli.options import (
    with_format,
    with_store_to_read,
)
from nats_sinks.cli.output import print_json
from nats_sinks.ledger.attestation import merged, timestamps_in
from nats_sinks.store.store import Store


@click.command()
@with_store_to_read
@with_format
def command(store: Store, as_json: bool) -> None:
    """Print the signed head of each log, to keep somewhere else.

    Later, `verify --checkpoint` proves that the store has only grown since. The last heads that were cosigned or
    timestamped are printed too, with those signatures.

    \b
    Example:
      nats-sink checkpoint nats-sink.toml > 2027-01-31.checkpoint
    """
    with store.reader() as reader:
        heads, known = reader.signed_heads(), Attestations(reader)
    if as_json:
        each = [
            {"log": log, "size": head.size, "root": head.tree().root(), "note": head.checkpoint} | store_of(reader, log)
            for log, head in heads.items()
        ]
        attested = [
            {"by": one.by, "log": one.log, "size": one.size, "note": one.note, "timestamps": timestamps_in(one.note)}
            for one in known.latest.values()
            if one.log in heads
        ]
        print_json({"checkpoints": each} | ({"attested": attested} if attested else {}))
    else:
        notes = merged(note for log, head in heads.items() for note in [*known.notes(log), head.checkpoint])
        click.echo("\n".join(notes).encode(), nl=False)
