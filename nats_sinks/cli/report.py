import time
from pathlib import Path

import click

from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.report.facts import gather
from nats_sinks.audit.report.page import render
from nats_sinks.audit.report.verdicts import verdicts
from nats_sinks.audit.selection import Selection
from nats_sinks.cli.options import (
    require_place_for,
    require_some_key,
    with_attesters,
    with_checkpoints,
    with_decrypt,
    with_store_to_read,
)
from nats_sinks.cli.output import progress_bar, say, write_new_file
from nats_sinks.cli.selecting import with_selection
from nats_sinks.ledger.attestation import Attester
from nats_sinks.store.store import Store

_COLORS = {"good": "green", "unsure": "yellow", "bad": "red"}


@click.command()
@with_store_to_read
@click.option("--output", "-o", type=click.Path(path_type=Path), help="A new file.  [default: report-TIME.html]")
@with_selection
@with_checkpoints
@with_attesters
@click.option("--offline", is_flag=True, help="Do not ask the server. What is missing is then a lower bound.")
@click.option("--show-values", is_flag=True, help="Name producers, held values, message ids and --value.")
@with_decrypt
def command(
    store: Store,
    *,
    output: Path | None,
    selection: Selection,
    checkpoints: list[str],
    required: list[Attester],
    offline: bool,
    show_values: bool,
    keys: ReaderKeys,
) -> None:
    """Write an audit report: one HTML file that anyone can read.

    A selection adds a timeline of its records, and a graph of their causes and effects.
    The report is written also when the store is damaged or messages are missing. The exit code is then 1.

    \b
    Examples:
      nats-sink report nats-sink.toml --output report.html
      nats-sink report nats-sink.toml --field track_id --value TRACK-9001 --show-values
    """
    output = output or Path(time.strftime("report-%Y%m%dT%H%M%SZ.html", time.gmtime()))
    require_place_for(output, store)
    if output.exists():  # Said now, not after a long read.
        raise click.UsageError(f"{output} exists. Give --output a new file.")
    require_some_key(store)
    with progress_bar("Auditing", store) as progress:
        facts = gather(
            store.config,
            store,
            keys=keys,
            checkpoints=checkpoints,
            required=required,
            selection=None if selection.takes_all else selection,
            offline=offline,
            show_values=show_values,
            progress=progress,
        )
    write_new_file(output, render(facts).encode())
    for verdict in verdicts(facts):
        say(f"{verdict.question} {verdict.answer}.", color=_COLORS[verdict.tone])
    say(f"Wrote {output}.")
    raise SystemExit(0 if facts.ok else 1)
