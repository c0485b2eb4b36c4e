import click

from nats_sinks.cli.options import was_store_named, with_store
from nats_sinks.cli.output import progress_bar, say
from nats_sinks.cli.sweep import Emit, in_each_store
from nats_sinks.daemon.recovery import damaged_logs, recover
from nats_sinks.errors import CustodyError
from nats_sinks.store.continuity import Consent
from nats_sinks.store.store import Store


@click.command()
@with_store
@click.option("--accept", is_flag=True, help="Go on after a restore or a lost key. `verify` reports it for ever.")
@click.option("--accept-damage", is_flag=True, help="Read everything, and close each log that is damaged for good.")
@click.option("--moved", is_flag=True, help="This copy or replica is the store from now on, in place of the old one.")
def command(store: Store, accept: bool, accept_damage: bool, moved: bool) -> None:
    """Put a store in order after a crash, a restore or a lost key.

    Without --accept it sets an unfinished batch aside, finishes an erasure, brings the index up to the present
    profiles, and refuses a broken log. With it, a broken log is closed as it is, and a new log starts by
    recording the discontinuity. --accept-damage does that for old damage which no backup can mend.

    \b
    Examples:
      nats-sink recover nats-sink.toml
      nats-sink recover nats-sink.toml --accept
    """

    def recover_one(store: Store, emit: Emit) -> None:
        # Accepting one store's restore must not write off another whose disk is not mounted.
        is_unnamed = bool(store.config.whole.stores) and not was_store_named()
        if accept and is_unnamed and not (store.storage.exists() and store.storage.logs()):
            advice = f"If it is gone for good, accept that with --store {store.config.store_name}"
            raise CustodyError(f"{store.describe()} holds no log. Check that its disk is mounted. {advice}.")
        with progress_bar("Reading", store) as progress:
            damaged = damaged_logs(store, progress) if accept_damage else frozendict()
            if accept_damage and not damaged:
                say("No open log has a damaged entry.")
            for line in recover(store, Consent(accept=accept, moved=moved, damaged=damaged), progress):
                say(line)

    in_each_store(store, recover_one)
    say("The daemon can go on.", color="green")
