import click

from nats_sinks.cli.options import with_format, with_store
from nats_sinks.cli.output import plural, print_json, say
from nats_sinks.errors import CustodyError
from nats_sinks.store.store import Store


@click.command()
@with_store
@with_format
def command(store: Store, as_json: bool) -> None:
    """Seal the open segment, and compress all that are sealed.

    The daemon does this in the background. Use it before a backup, or where no daemon runs.

    \b
    Example:
      nats-sink archive nats-sink.toml
    """
    store.require_logs()
    done = store.log.archive()
    if as_json:
        print_json(done._asdict())
    elif done.segments:
        sizes = f"from {done.bytes_before:,} to {done.bytes_after:,} bytes"
        say(f"Compressed {plural(done.segments, 'segment')}, {sizes}.")
    elif not done.left:
        say("All sealed segments are compressed already.")
    if done.left:
        raise CustodyError(
            f"{plural(done.left, 'sealed segment is', 'sealed segments are')} still plain. Run it again."
        )
