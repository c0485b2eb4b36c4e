from itertools import islice
from pathlib import Path

import click
import msgspec

from nats_sinks.audit.bundle import MAX_BUNDLE_BYTES, make_bundle
from nats_sinks.audit.checkpoints import read_checkpoints
from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.lineage import MAX_LIMIT, matching
from nats_sinks.audit.selection import Selection, require_logs
from nats_sinks.cli.options import REF, TEXT, checked_field, with_config
from nats_sinks.cli.output import plural, say, write_new_file
from nats_sinks.common.strictjson import encode
from nats_sinks.config.model import Config
from nats_sinks.errors import CustodyError
from nats_sinks.records.record import Ref
from nats_sinks.store.plugins import open_store


@click.command()
@with_config
@click.option("--message-id", "message_ids", type=TEXT, multiple=True, help="The records with this id. Repeatable.")
@click.option("--record", "records", type=REF, multiple=True, help="This record, even if it is erased. Repeatable.")
@click.option("--field", help="With --value: the records that `query-lineage` would list.")
@click.option("--value", type=TEXT)
@click.option("--checkpoint", type=click.Path(path_type=Path), help="Also prove that the store grew from this file's.")
@click.option("-o", "--output", type=click.Path(path_type=Path), help="A new file, instead of stdout.")
def command(
    config: Config,
    message_ids: tuple[str, ...],
    records: tuple[Ref, ...],
    field: str | None,
    value: str | None,
    checkpoint: Path | None,
    output: Path | None,
) -> None:
    """Write a proof that chosen records are in the signed log.

    The bundle holds those records whole, and nothing of any other. `verify-proof` checks it offline.

    \b
    Examples:
      nats-sink prove nats-sink.toml --message-id evt-7 --output evt-7.proof
      nats-sink prove nats-sink.toml --field track_id --value TRACK-9001 --checkpoint 2027-01-31.checkpoint
    """
    if (field is None) != (value is None) or not (message_ids or records or field or checkpoint):
        raise click.UsageError("Say what to prove: --message-id, --record, --field with --value, or --checkpoint.")
    searches = [("message_id", each) for each in message_ids]
    searches += [(checked_field(config, field), value)] if field and value is not None else []
    earlier, refs = read_checkpoints(checkpoint) if checkpoint else [], list(records)
    with open_store(config) as store:
        require_logs(store)
        for name, wanted in searches:
            found = matching(store, name, ReaderKeys(config).spellings(wanted), Selection())
            if not (some := [ref for ref, _ in islice(found, MAX_LIMIT + 1)]):
                raise CustodyError(f"No record has that {name}. If it was erased, name it with --record.")
            refs += some
        if len(refs) > MAX_LIMIT:
            raise click.UsageError(f"A bundle takes up to {MAX_LIMIT} records. Choose fewer, with --record.")
        bundle = make_bundle(store, refs, earlier)
    text = msgspec.json.format(encode(bundle), indent=2) + b"\n"
    if len(text) > MAX_BUNDLE_BYTES:
        raise click.UsageError(f"A bundle takes up to {MAX_BUNDLE_BYTES} bytes. Choose fewer records, with --record.")
    if output:
        write_new_file(output, text)
        say(f"Wrote {output}, with {plural(len(bundle.entries), 'entry', 'entries')}.", err=True)
    else:
        click.echo(text, nl=False)
