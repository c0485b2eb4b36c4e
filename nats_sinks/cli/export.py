import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import click

from nats_sinks.audit.export import decrypted, write_files, write_lines
from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.selection import Selection, scan
from nats_sinks.cli.options import SUBJECT, with_config, with_decrypt, with_time_range
from nats_sinks.cli.output import plural, say
from nats_sinks.common.durable import open_private
from nats_sinks.config.model import Config
from nats_sinks.store.plugins import open_store


@click.command()
@with_config
@click.option(
    "--format",
    "style",
    type=click.Choice(["jsonl", "wire", "files"], case_sensitive=False),
    default="jsonl",
    show_default=True,
    help="Records as stored; the exact bytes in base64; or one record a file, under --output.",
)
@click.option("-o", "--output", type=click.Path(path_type=Path), help="A new file or directory, instead of stdout.")
@click.option(
    "--status",
    "statuses",
    multiple=True,
    type=click.Choice(["stored", "duplicate", "quarantined", "erased"], case_sensitive=False),
    help="Only this status. Repeatable.",
)
@click.option("--subject", type=SUBJECT, help="Only these subjects, with NATS wildcards.")
@with_time_range
@with_decrypt
def command(
    config: Config,
    style: str,
    output: Path | None,
    statuses: tuple[str, ...],
    subject: str | None,
    selection: Selection,
    keys: ReaderKeys,
) -> None:
    """Write out records, content included, in log order.

    \b
    Examples:
      nats-sink export nats-sink.toml --status quarantined | jq .reason
      nats-sink export nats-sink.toml --format wire --subject 'mission.*.track' --since 2027-01-01
      nats-sink export nats-sink.toml --format files --output records/
    """
    if style == "files" and not output:
        raise click.UsageError("--format files needs --output DIRECTORY.")
    if style != "files" and output and (output.is_file() or output.is_dir()):
        raise click.UsageError(f"{output} exists. Give --output a new file.")
    with open_store(config) as store:
        rows = scan(store, replace(selection, statuses=statuses, subject=subject))
        rows = decrypted(rows, keys) if keys.decrypt else rows
        if style == "files" and output:
            count = write_files(rows, output)
        else:
            with open(output, "wb", opener=open_private) if output else nullcontext(sys.stdout.buffer) as file:
                count = write_lines(rows, file, wire=style == "wire")
    if output:
        say(f"Wrote {plural(count, 'record')} to {output}.", err=True)
