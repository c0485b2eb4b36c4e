"""How commands print. Whatever a publisher wrote is escaped before it reaches a terminal."""

import codecs
import io
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, cast

import click
import msgspec
import orjson

from nats_sinks.common.durable import open_private
from nats_sinks.common.strictjson import encode
from nats_sinks.common.text import escape_unprintable, printable
from nats_sinks.store.store import Store

_MAX_CELL = 120
_WORTH_A_BAR = 100
_JSON_OPTIONS = orjson.OPT_INDENT_2 | orjson.OPT_NON_STR_KEYS | orjson.OPT_UTC_Z


def say(text: str = "", *, color: str | None = None, err: bool = False) -> None:
    line = printable(text)
    click.echo(click.style(line, fg=color) if color and not os.environ.get("NO_COLOR") else line, err=err)


def print_json(value: object) -> None:
    """Print indented JSON in UTF-8, with every unprintable character escaped."""
    click.echo(escape_unprintable(_indented_json(value).decode()).encode())


def _indented_json(value: object) -> bytes:
    try:
        return orjson.dumps(value, default=msgspec.to_builtins, option=_JSON_OPTIONS)
    except orjson.JSONEncodeError:
        # orjson has no integers above 64 bits, and cannot indent a record's Raw JSON with its numbers as written.
        return msgspec.json.format(encode(value), indent=2)


class _EscapingWriter(io.RawIOBase):
    """Passes UTF-8 on with its unprintable characters escaped, and other bytes as \\xNN."""

    def __init__(self, terminal: BinaryIO) -> None:
        self._terminal = terminal
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._show(self._decoder.decode(bytes(data)))
        return len(data)

    def close(self) -> None:
        if not self.closed:
            self._show(self._decoder.decode(b"", final=True))
        super().close()

    def _show(self, text: str) -> None:
        self._terminal.write(escape_unprintable(text).encode())
        self._terminal.flush()


@contextmanager
def binary_stdout() -> Iterator[BinaryIO]:
    """Stdout for bytes: exact to a pipe or a file, and with unprintable characters escaped on a terminal."""
    if sys.stdout.isatty():
        with _EscapingWriter(sys.stdout.buffer) as terminal:
            yield cast(BinaryIO, terminal)
    else:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()  # Here, a closed pipe or a full disk is still the command's error.


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, max_cell: int = _MAX_CELL) -> None:
    cells = [["-" if cell in (None, "") else printable(str(cell), max_cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(headings, *cells, strict=True)]
    for row in [[heading.upper() for heading in headings], *cells]:
        click.echo("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())


def plural(count: int, noun: str, several: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else several or noun + 's'}"


@contextmanager
def progress_bar(label: str, store: Store, *, passes: int = 1, hidden: bool = False) -> Iterator[Callable[[int], None]]:
    """Yield a function to tell of entries read. On a terminal it draws a bar, once there is anything to wait for."""
    if hidden or not sys.stderr.isatty():
        yield lambda entries: None
        return
    with ExitStack() as stack:
        bar, read = None, 0

        def update(entries: int) -> None:
            nonlocal bar, read
            read += entries
            if bar is None and read >= _WORTH_A_BAR:
                total = passes * sum(head.size for head in map(store.storage.head, store.storage.logs()) if head)
                bar, entries = stack.enter_context(click.progressbar(length=total, label=label, file=sys.stderr)), read
            if bar:
                bar.update(entries)

        yield update
        if bar:
            bar.update((bar.length or 0) - bar.pos)


def write_new_file(path: Path, content: bytes) -> None:
    try:
        with open(path, "xb", opener=open_private) as file:
            file.write(content)
    except FileExistsError:
        raise click.UsageError(f"{path} exists. Give --output a new file.") from None
