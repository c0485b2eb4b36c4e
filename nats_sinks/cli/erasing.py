"""What `retention apply` and `erase` share: asking first, and saying what was done."""

import sys
from typing import Any

import click

from nats_sinks.audit.retention.book import Book
from nats_sinks.audit.retention.erasure import Result
from nats_sinks.audit.retention.plan import Fate
from nats_sinks.cli.output import plural, say
from nats_sinks.cli.sweep import Sweep
from nats_sinks.store.store import Store

with_yes = click.option("--yes", is_flag=True, help="Do not ask first.")
with_accept_damage = click.option(
    "--accept-damage", is_flag=True, help="Pass over damaged logs that `recover` has closed."
)

WAITING = "until every follower has them, and the DLQ has confirmed any that were rejected"


def confirm() -> None:
    if not sys.stdin.isatty():
        raise click.UsageError("Erasure cannot be undone. If the plan is right, add --yes.")
    click.confirm("Erase them for good?", abort=True, err=True)


def confirm_plans(sweep: Sweep) -> None:
    """Ask once for all stores, unless none has a plan."""
    sweep.print_document()
    if not sweep.sound:
        sweep.end()
    confirm()


def warn_of_review(book: Book) -> None:
    if book.unreviewed:
        advice = "Nothing is erased until `nats-sink hold review CONFIG`"
        say(f"The store lost entries, and holds may be among them. {advice}.", color="yellow", err=True)
    for doubt in book.doubts:
        say(
            f"Nothing is erased while another store may have holds that are not known. {doubt}",
            color="yellow",
            err=True,
        )


def result_as_json(result: Result) -> dict[str, Any]:
    return {
        "erased": result.erased,
        "held": result.left.fates[Fate.HELD],
        "waiting": result.left.fates[Fate.WAITING],
        "expired_left": result.left.fates[Fate.ERASE],
        "artifacts_removed": result.artifacts.removed,
        "artifacts_waiting": result.artifacts.waiting,
        "artifacts_shared": result.artifacts.shared,
        "partitions_dropped": result.partitions_dropped,
        "copies_outside": result.copies_outside,
        "traces": result.traces,
        "faults": result.faults,
    }


def print_result(store: Store, result: Result) -> None:
    for fault in result.faults:
        say(f"FAULT  {fault}.", color="red")
    artifacts, fates = result.artifacts, result.left.fates
    objects = f" and {plural(artifacts.removed, 'artifact')}" if artifacts.removed else ""
    say(f"Erased {plural(result.erased, 'record')}{objects}; {fates[Fate.HELD]:,} more are held.")
    if result.partitions_dropped:
        say(f"Dropped {plural(result.partitions_dropped, 'partition')}.")
    if fates[Fate.WAITING]:
        say(f"Kept {plural(fates[Fate.WAITING], 'record')} {WAITING}.")
    if artifacts.waiting:
        count = plural(artifacts.waiting, "artifact")
        say(f"Kept {count} that a new manifest may be about to name. Run again in a day.")
    if artifacts.shared and store.artifacts:
        say(
            f"Kept {plural(artifacts.shared, 'artifact')} that another store may name. Give each store its own copy "
            f"of the directory, and in {store.artifacts.users} leave only the file {store.known_id()}.",
            color="yellow",
        )
    for copy in result.copies_outside:
        remain = "remains" if copy["count"] == 1 else "remain"
        say(f"Outside the store, {plural(copy['count'], copy['what'])} of them {remain} in {copy['where']}.")
    if result.erased:
        for stream in dict.fromkeys(source.nats.stream for source in store.config.by_source()):
            say(f"The stream {stream} keeps the messages themselves until its limits remove them.")
    for trace in result.traces:
        say(trace, color="yellow")
