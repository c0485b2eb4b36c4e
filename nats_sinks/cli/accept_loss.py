import click

from nats_sinks.audit.account import accept_losses
from nats_sinks.audit.coverage import loss_as_json
from nats_sinks.cli.losses import describe_loss
from nats_sinks.cli.options import WORDS, with_format, with_store
from nats_sinks.cli.output import plural, print_json, say
from nats_sinks.config.routing import DEFAULT_STORE
from nats_sinks.store.several import other_stores
from nats_sinks.store.store import Store
from nats_sinks.store.union import UnionStore

_MAX_LINES = 20


@click.command()
@with_store
@click.option("--authority", required=True, type=WORDS, help="Who accepts the loss.")
@click.option("--reason", required=True, type=WORDS)
@click.option("--offline", is_flag=True, help="Do not ask the server. Only recorded losses are then accepted.")
@click.option("--dry-run", is_flag=True, help="List the losses, and accept none.")
@with_format
def command(store: Store, authority: str, reason: str, offline: bool, dry_run: bool, as_json: bool) -> None:
    """Enter the present losses as known, so that only a new one fails `coverage`.

    They stay listed, with who accepted them and why.

    \b
    Example:
      nats-sink accept-loss nats-sink.toml --authority "Duty officer" --reason "Stream limit, since raised"
    """
    if store.config.store_name != DEFAULT_STORE:
        raise click.BadParameter("a loss is a stream's, and is entered in `default`.", param_hint="--store")
    with other_stores(store) as others:
        whole = UnionStore(store.config.whole, [store, *others]) if others else store
        accepted = accept_losses(whole, authority, reason, offline=offline, dry_run=dry_run)
    losses = [loss_as_json(loss) for loss in accepted]
    if as_json:
        print_json({"dry_run": dry_run, "losses": losses})
        return
    for loss in losses[-_MAX_LINES:]:
        say(f"{describe_loss(loss)}.")
    if not losses:
        say("There is no loss to accept.")
    else:
        say(f"{'Would accept' if dry_run else 'Accepted'} {plural(len(losses), 'loss', 'losses')}.")
