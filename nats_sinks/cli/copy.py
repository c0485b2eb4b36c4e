from pathlib import Path

import click

from nats_sinks.cli.options import require_some_key, with_public_keys
from nats_sinks.cli.output import plural, progress_bar, say
from nats_sinks.common.logs import configure_logging
from nats_sinks.config.load import load_config
from nats_sinks.followers.copying import copy
from nats_sinks.ledger.note import Verifier
from nats_sinks.store.plugins import open_store


@click.command()
@click.argument("source_config", type=click.Path(path_type=Path, readable=False))
@click.argument("target_config", type=click.Path(path_type=Path, readable=False))
@with_public_keys()
@click.option("--copy", "is_copy", is_flag=True, help="The source is a copy, so it may be behind the state directory.")
def command(source_config: Path, target_config: Path, trusted: list[Verifier], is_copy: bool) -> None:
    """Make the target a replica of the source, or bring it up to date.

    Either may be files or a database, and the source's daemon may be running. Each batch is checked before it is
    written, erasures follow, and an interrupted copy goes on where it stopped. Nothing else writes to a replica
    until `recover --moved`.

    \b
    Examples:
      nats-sink copy nats-sink.toml backup.toml
      nats-sink copy backup.toml restored.toml --key signing.pub
    """
    ours, theirs = load_config(source_config), load_config(target_config)
    configure_logging(ours.logging.level, ours.logging.format)
    click.get_current_context().meta["json_logs"] = ours.logging.format == "json"
    with open_store(ours, copy=is_copy) as source, open_store(theirs) as target:
        source.keys = trusted
        source.require_logs()
        require_some_key(source)
        with progress_bar("Copying", source) as progress:
            result = copy(source, target, progress)
        if result.is_new:
            say(f"Made a new replica in {target.describe()}.")
        artifacts = f" and {plural(result.artifacts, 'artifact')}" if result.artifacts else ""
        say(f"Copied {plural(result.entries, 'entry', 'entries')}{artifacts}.")
        if result.erased:
            say(f"Erased {plural(result.erased, 'record')} that the source has erased.")
        for log, why in source.identity().rollbacks(source.storage) if source.is_copy else ():
            say(f"NOTE  The source is a copy that is behind. In log {log}, {why}.")
        for line in result.unfinished:
            say(line, color="red")
        if result.unfinished:
            raise SystemExit(1)
        size = plural(result.size, "entry", "entries")
        say(f"OK: {target.describe()} is a replica of {source.describe()}, with {size}.", color="green")
