import sys
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import click
from click.core import ParameterSource

from nats_sinks.audit.export import Rows, decrypted, write_files, write_lines
from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.search import Search
from nats_sinks.audit.selection import Selection
from nats_sinks.audit.spreadsheet import MAX_ROWS, Spreadsheet
from nats_sinks.cli.options import (
    require_place_for,
    with_decrypt,
    with_store_to_read,
)
from nats_sinks.cli.output import binary_stdout, plural, progress_bar, say
from nats_sinks.cli.selecting import with_scan, with_selection
from nats_sinks.common.durable import open_private
from nats_sinks.store.reader import OnDamage
from nats_sinks.store.store import Store
lazy from nats_sinks.audit.parquet import write_parquet  # It needs an extra, and is slow to import.


@click.command()
@with_store_to_read
@click.option(
    "--format",
    "style",
    type=click.Choice(["jsonl", "wire", "files", "csv", "parquet"], case_sensitive=False),
    default="jsonl",
    show_default=True,
    help="Records as stored; the exact bytes in base64; one record a file; a spreadsheet; or Parquet files by day.",
)
@click.option("-o", "--output", type=click.Path(path_type=Path), help="A new file or directory, instead of stdout.")
@click.option(
    "--status",
    "statuses",
    multiple=True,
    type=click.Choice(["stored", "duplicate", "quarantined", "erased"], case_sensitive=False),
    help="Only this status. Repeatable.",
)
@with_selection
@with_scan
@with_decrypt
def command(
    store: Store,
    style: str,
    output: Path | None,
    statuses: tuple[str, ...],
    scan: bool,
    selection: Selection,
    keys: ReaderKeys,
) -> None:
    """Write out records, content included, in log order.

    \b
    Examples:
      nats-sink export nats-sink.toml --status quarantined | jq .reason
      nats-sink export nats-sink.toml --format wire --subject 'mission.*.track' --since 2027-01-01
      nats-sink export nats-sink.toml --where tenant=beta --where body.reading.unit=kPa
      nats-sink export nats-sink.toml --format files --output records/
      nats-sink export nats-sink.toml --format csv --where track_id=TRACK-9001 --output track.csv
      nats-sink export nats-sink.toml --format parquet --since 30d --output lake/
    """
    is_default = click.get_current_context().get_parameter_source("style") is ParameterSource.DEFAULT
    if is_default and output and (named := output.suffix.lower()[1:]) in ("csv", "parquet"):
        raise click.UsageError(f"{output} would get lines of JSON. Add --format {named}.")
    write_directory = _directory_writer(style)
    require_place_for(output, store, makes_parents=write_directory is not None)
    if write_directory and not output:
        raise click.UsageError(f"--format {style} needs --output DIRECTORY.")
    if not write_directory and output and (output.is_file() or output.is_dir()):
        raise click.UsageError(f"{output} exists. Give --output a new file.")
    # What can be read of a damaged store is written too. The end of the block then fails.
    with store.reader(OnDamage.SALVAGE) as reader:
        with progress_bar("Reading", store, hidden=not output and sys.stdout.isatty()) as progress:
            search = Search(reader, keys, progress)
            rows = search.in_log_order(selection.narrowed("status", statuses), use_index=not scan)
            rows = decrypted(rows, keys) if keys.decrypt else rows
            if write_directory and output:
                count = write_directory(rows, output)
            else:
                with open(output, "wb", opener=open_private) if output else binary_stdout() as file:
                    count = _write_csv(rows, file) if style == "csv" else write_lines(rows, file, wire=style == "wire")
        if output:
            say(f"Wrote {plural(count, 'record')} to {output}.", err=True)
    search.require_complete()


def _directory_writer(style: str) -> Callable[[Rows, Path], int] | None:
    if style == "parquet":
        return write_parquet
    return write_files if style == "files" else None


def _write_csv(rows: Rows, file: BinaryIO) -> int:
    sheet = Spreadsheet(file)
    sheet.write(rows)
    if sheet.cut:
        cells = plural(sheet.cut, "cell")
        say(f"Cut {cells} to the length that Excel takes. --format jsonl has it all.", color="yellow", err=True)
    if sheet.count > MAX_ROWS:
        say(f"Excel opens only the first {MAX_ROWS:,} records. Select fewer.", color="yellow", err=True)
    return sheet.count
