import click

from nats_sinks.cli.options import with_format, with_store
from nats_sinks.cli.output import plural, say
from nats_sinks.cli.sweep import Emit, Sweep
from nats_sinks.errors import NothingToArchive
from nats_sinks.store.log import Archived
from nats_sinks.store.store import Store


@click.command()
@with_store
@with_format
def command(store: Store, as_json: bool) -> None:
    """Seal the open segment, compress, upload, and drop local copies that are due.

    The daemon does this in the background. Use it before a backup, or where no daemon runs.

    \b
    Example:
      nats-sink archive nats-sink.toml
    """
    passed_over = []

    def archive_one(member: Store, emit: Emit) -> None:
        try:
            _archive(member, emit, as_json=as_json)
        except NothingToArchive:
            passed_over.append(member)
            if len(store.members) == 1:
                raise
            if not as_json:
                say("Skipped: it is a database, or has no `compression`.")

    sweep = Sweep(store, as_json=as_json)
    sweep.run(archive_one)
    if len(passed_over) == len(store.members):
        raise NothingToArchive('No store has anything to archive by. Set `compression = "zstd"` in a file store.')
    sweep.print_document()
    sweep.end()


def _archive(store: Store, emit: Emit, *, as_json: bool) -> None:
    store.require_logs()
    done = store.log.archive()
    if as_json:
        emit(done._asdict())
    else:
        _print(done)
    done.require_complete()


def _print(done: Archived) -> None:
    if done.segments:
        sizes = f"from {done.bytes_before:,} to {done.bytes_after:,} bytes"
        say(f"Compressed {plural(done.segments, 'segment')}, {sizes}.")
    if done.uploaded:
        say(f"Uploaded {plural(done.uploaded, 'segment')}.")
    if done.dropped:
        say(f"Dropped {plural(done.dropped, 'local copy', 'local copies')}.")
    if done.purged:
        say(f"Deleted {plural(done.purged, 'earlier version')} from the bucket.")
    if done._replace(pending=()) == Archived():
        say("All sealed segments are archived already.")
    for line in done.pending:
        say(line, color="yellow")
