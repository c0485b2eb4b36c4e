"""How commands print. Whatever a publisher wrote is escaped before it reaches a terminal."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click
import msgspec

from nats_sinks.common.durable import open_private
from nats_sinks.common.strictjson import encode
from nats_sinks.common.text import printable
from nats_sinks.store.contract import Store

_MAX_CELL = 120


def say(text: str = "", *, color: str | None = None, err: bool = False) -> None:
    line = printable(text)
    click.echo(click.style(line, fg=color) if color and not os.environ.get("NO_COLOR") else line, err=err)


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(encode(value), indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, max_cell: int = _MAX_CELL) -> None:
    cells = [["-" if cell in (None, "") else printable(str(cell), max_cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(headings, *cells, strict=True)]
    for row in [[heading.upper() for heading in headings], *cells]:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def plural(count: int, noun: str, several: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else several or noun + 's'}"


@contextmanager
def progress_bar(label: str, total: int) -> Iterator[Callable[[int], None]]:
    """Shown on a terminal only."""
    with click.progressbar(length=total, label=label, file=sys.stderr, hidden=not sys.stderr.isatty()) as bar:
        yield bar.update


def entries_in(store: Store) -> int:
    """The length of a progress bar over the whole store."""
    return sum(head.size for head in map(store.head, store.logs()) if head)


def write_new_file(path: Path, content: bytes) -> None:
    try:
        with open(path, "xb", opener=open_private) as file:
            file.write(content)
    except FileExistsError:
        raise click.UsageError(f"{path} exists. Give --output a new file.") from None
