from pathlib import Path

import click

from nats_sinks.cli.options import chosen, require_some_key, with_public_keys, with_store_name
from nats_sinks.cli.output import plural, progress_bar, say
from nats_sinks.cli.sweep import Emit, in_each_store
from nats_sinks.common.logs import configure_logging
from nats_sinks.config.load import load_config
from nats_sinks.config.model import Config
from nats_sinks.followers.copying import copy
from nats_sinks.ledger.note import Verifier
from nats_sinks.store.plugins import open_store, open_stores
from nats_sinks.store.store import Store


@click.command()
@click.argument("source_config", type=click.Path(path_type=Path, readable=False))
@click.argument("target_config", type=click.Path(path_type=Path, readable=False))
@with_store_name
@with_public_keys()
@click.option("--copy", "is_copy", is_flag=True, help="The source is a copy, so it may be behind the state directory.")
def command(
    source_config: Path, target_config: Path, store_name: str | None, trusted: list[Verifier], is_copy: bool
) -> None:
    """Make the target a replica of the source, or bring it up to date.

    Either may be files or a database, and the source's daemon may be running. Each batch is checked before it is
    written, erasures follow, and an interrupted copy goes on where it stopped. Nothing else writes to a replica
    until `recover --moved`. Of several stores, each goes to the target's store of the same name.

    \b
    Examples:
      nats-sink copy nats-sink.toml backup.toml
      nats-sink copy backup.toml restored.toml --key signing.pub
    """
    ours, theirs = load_config(source_config), load_config(target_config)
    configure_logging(ours.logging.level, ours.logging.format)
    click.get_current_context().meta["json_logs"] = ours.logging.format == "json"
    ours = chosen(ours, store_name)
    targets = _targets(ours, theirs)

    def copy_one(source: Store, emit: Emit) -> None:
        with open_store(targets[source.config.store_name]) as target:
            _copy(source, target)

    with open_store(ours, copy=is_copy or ours.is_replica) as source:
        source.keys = trusted
        in_each_store(source, copy_one)


def _targets(ours: Config, theirs: Config) -> dict[str, Config]:
    """Return, by the name of each store that is meant, where it goes."""
    if not (ours.stores or theirs.stores):
        return {ours.store_name: theirs}
    open_stores(theirs)  # It refuses two in one place.
    names = {name: name for name in ours.store_names} if ours.stores else {ours.store_name: ours.stands_for}
    if lacking := [name for name in names.values() if name not in theirs.store_names]:
        raise click.UsageError(
            f"The target has no store named {', '.join(lacking)}. Add that under `stores`, or copy one store with "
            "--store to a config that has only `sink`."
        )
    return {source: theirs.for_store(target) for source, target in names.items()}


def _copy(source: Store, target: Store) -> None:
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
    for log, end in result.cut_short.items():
        say(f"The source's closed log {log} is damaged, so the replica lacks it from entry {end} on.", color="red")
    for line in result.unfinished:
        say(line, color="red")
    if result.unfinished or result.cut_short:
        raise SystemExit(1)
    size = plural(result.size, "entry", "entries")
    say(f"OK: {target.describe()} is a replica of {source.describe()}, with {size}.", color="green")
