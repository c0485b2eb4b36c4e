import click

from nats_sinks.audit.verify import Verification, verify
from nats_sinks.cli.options import require_some_key, with_checkpoints, with_config, with_format, with_public_keys
from nats_sinks.cli.output import entries_in, plural, print_json, progress_bar, say
from nats_sinks.common.times import format_time
from nats_sinks.config.model import Config
from nats_sinks.ledger.note import Verifier
from nats_sinks.store.artifact_files import ArtifactFiles
from nats_sinks.store.plugins import open_store


@click.command()
@with_config
@with_public_keys()
@with_checkpoints
@with_format
def command(config: Config, trusted: list[Verifier], checkpoints: list[str], as_json: bool) -> None:
    """Check that no record was changed, removed, moved or added.

    Exits 1 and says where if one was. Keys come from --key, else the config and the state directory,
    and never from the store.

    \b
    Examples:
      nats-sink verify nats-sink.toml
      nats-sink verify auditor.toml --key signing.pub --checkpoint 2027-01-31.checkpoint
    """
    artifacts = ArtifactFiles(config.artifacts.directory) if config.artifacts else None
    with open_store(config) as store:
        require_some_key(store, trusted)
        with progress_bar("Verifying", entries_in(store)) as progress:
            result = verify(store, trusted, progress, artifacts, checkpoints)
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
        say(f"DISCONTINUITY  Log {each['log']} was closed at {accepted}: {each['why']}.", color="yellow")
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
