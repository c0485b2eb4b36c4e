from itertools import islice
from pathlib import Path

import click
import msgspec

from nats_sinks.audit.bundle import MAX_BUNDLE_BYTES, Prover, lines_to_prove
from nats_sinks.audit.checkpoints import read_checkpoints, without_others_notes
from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.lineage import MAX_LIMIT
from nats_sinks.audit.search import Search, records_of
from nats_sinks.audit.selection import Selection
from nats_sinks.cli.options import (
    REF,
    TEXT,
    require_place_for,
    with_store_to_read,
)
from nats_sinks.cli.output import binary_stdout, plural, progress_bar, say, write_new_file
from nats_sinks.cli.selecting import with_selection
from nats_sinks.cli.witnessing import say_what_is_unwitnessed
from nats_sinks.common.strictjson import encode
from nats_sinks.errors import CustodyError
from nats_sinks.records.record import Ref
from nats_sinks.store.store import Store


@click.command()
@with_store_to_read
@click.option("--message-id", "message_ids", type=TEXT, multiple=True, help="The records with this id. Repeatable.")
@click.option("--record", "records", type=REF, multiple=True, help="This record, even if it is erased. Repeatable.")
@with_selection
@click.option("--checkpoint", type=click.Path(path_type=Path), help="Also prove that the store grew from this file's.")
@click.option("-o", "--output", type=click.Path(path_type=Path), help="A new file, instead of stdout.")
def command(
    store: Store,
    message_ids: tuple[str, ...],
    records: tuple[Ref, ...],
    selection: Selection,
    checkpoint: Path | None,
    output: Path | None,
) -> None:
    """Write a proof that chosen records are in the signed log.

    The bundle holds those records whole, and nothing of any other. For an erased record it holds the receipt.
    `verify-proof` checks it offline.

    \b
    Examples:
      nats-sink prove nats-sink.toml --message-id evt-7 --output evt-7.proof
      nats-sink prove nats-sink.toml --field track_id --value TRACK-9001 --checkpoint 2027-01-31.checkpoint
    """
    if selection.takes_all and not (message_ids or records or checkpoint):
        raise click.UsageError("Say what to prove: --message-id, --record, --where, or --checkpoint.")
    require_place_for(output, store)
    selections = [Selection({"message_id": (each,)}) for each in message_ids]
    if not selection.takes_all:
        selections.append(selection)
    earlier, refs = without_others_notes(store, read_checkpoints(checkpoint)) if checkpoint else [], list(records)
    if checkpoint and not earlier:
        raise click.UsageError("The checkpoints are all of other stores, so they would prove nothing.")
    with store.reader() as reader, progress_bar("Searching", store) as progress:
        search = Search(reader, ReaderKeys(store.config), progress)
        for each in selections:
            found = [ref for ref, _ in islice(records_of(search.select(each)), MAX_LIMIT + 1)]
            search.require_complete()
            if not found:
                about = each.describe(with_values=False).replace(" (redacted)", "")
                raise CustodyError(f"No record has that {about}. If it was erased, name it with --record.")
            refs += found
        if len(refs) > MAX_LIMIT:
            raise click.UsageError(f"A bundle takes up to {MAX_LIMIT} records. Choose fewer, with --record.")
        prover = Prover(reader)
        bundle = prover.bundle(lines_to_prove(reader, refs), earlier)
    text = msgspec.json.format(encode(bundle), indent=2) + b"\n"
    if len(text) > MAX_BUNDLE_BYTES:
        raise click.UsageError(f"A bundle takes up to {MAX_BUNDLE_BYTES} bytes. Choose fewer records, with --record.")
    say_what_is_unwitnessed(store, prover.attested, len(bundle.entries))
    if output:
        write_new_file(output, text)
        say(f"Wrote {output}, with {plural(len(bundle.entries), 'entry', 'entries')}.", err=True)
    else:
        with binary_stdout() as stdout:
            stdout.write(text)
