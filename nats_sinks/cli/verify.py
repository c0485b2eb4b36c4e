import click

from nats_sinks.audit.verify import Verification, verify
from nats_sinks.cli.options import (
    require_some_key,
    with_checkpoints,
    with_format,
    with_store_to_read,
)
from nats_sinks.cli.output import plural, print_json, progress_bar, say
from nats_sinks.common.times import format_time
from nats_sinks.store.store import Store


@click.command()
@with_store_to_read
@with_checkpoints
@with_format
def command(store: Store, checkpoints: list[str], as_json: bool) -> None:
    """Check that no record was changed, removed, moved or added.

    Exits 1 and says where if one was. Keys come from --key, else the config and the state directory,
    and never from the store.

    \b
    Examples:
      nats-sink verify nats-sink.toml
      nats-sink verify auditor.toml --key signing.pub --checkpoint 2027-01-31.checkpoint
    """
    require_some_key(store)
    with progress_bar("Verifying", store) as progress:
        result = verify(store, progress=progress, checkpoints=checkpoints)
    if as_json:
        print_json(result)
    else:
        _print(result)
    raise SystemExit(0 if result.ok else 1)


def _print(result: Verification) -> None:
    for fault in result.faults:
        say(f"FAULT  {fault}.", color="red")
    for each in result.discontinuities:
        accepted = format_time(each["accepted_at_ns"], "seconds")
        what = f"Log {each['log']} was closed" if each["log"] else "This store took another's place"
        say(f"DISCONTINUITY  {what} at {accepted}: {each['why']}.", color="yellow")
    for note in result.notes:
        say(f"NOTE  {note}")
    checked = f"{plural(result.records, 'record')} in {plural(len(result.logs), 'log')}"
    if result.ok:
        if result.erased:
            say(f"{plural(result.erased, 'record was', 'records were')} erased, each under a signed receipt.")
        if result.checkpoints_matched:
            say(f"The store has only grown since the {plural(result.checkpoints_matched, 'checkpoint')} given.")
        breaks = plural(len(result.discontinuities), "accepted discontinuity", "accepted discontinuities")
        say(
            f"OK: {checked}, signed and unchanged{f', with {breaks}' if result.discontinuities else ''}.",
            color="green",
        )
    else:
        say(f"FAILED: {plural(len(result.faults) + result.faults_not_listed, 'fault')}.", color="red")
