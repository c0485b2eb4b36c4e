"""Writes a store's records out."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

from msgspec import Struct
from msgspec.structs import replace

from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.search import DAMAGED_CONTENT, Row, damaged_record
from nats_sinks.common.durable import open_private
from nats_sinks.common.strictjson import encode
from nats_sinks.errors import ConfigError, CustodyError
from nats_sinks.records.record import RangeTombstone, Record, Tombstone

Rows = Iterable[tuple[str, bytes, Record | Tombstone]]

_WRITE_BYTES = 2**16
_FILES_PER_FOLDER = 10_000


class Wire(Struct, gc=False):
    stream: str
    stream_sequence: int
    jetstream_at_ns: int
    status: str
    reason: str | None = None
    subject_base64: bytes = b""
    headers_base64: bytes = b""
    payload_base64: bytes = b""
    payload_format: str | None = None


def in_groups(rows: Rows, most: int, most_bytes: int = 2**22) -> Iterator[list[Row]]:
    """Yield the rows a list at a time. If reading fails, what was read comes first."""
    group: list[Row] = []
    size = 0
    try:
        for row in rows:
            group.append(row)
            size += len(row[1])
            if size >= most_bytes or len(group) >= most:
                yield group
                group, size = [], 0
    except CustodyError, OSError:
        if group:
            yield group
        raise
    if group:
        yield group


def make_empty_directory(directory: Path) -> None:
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise ConfigError(f"{directory} is not an empty directory. Give --output a new directory.")
    directory.mkdir(0o700, parents=True, exist_ok=True)


def wire_of(entry: Record | Tombstone) -> Wire:
    if isinstance(entry, Tombstone):
        return Wire(entry.stream, entry.stream_sequence, entry.jetstream_at_ns, entry.status)
    try:
        wire = entry.delivery()
    except DAMAGED_CONTENT:
        raise damaged_record(entry) from None
    return Wire(
        entry.stream,
        entry.stream_sequence,
        entry.jetstream_at_ns,
        entry.status,
        entry.reason,
        wire.subject,
        wire.headers,
        wire.body,
        entry.payload_format,
    )


def decrypted(rows: Rows, keys: ReaderKeys) -> Iterator[tuple[str, bytes, Record | Tombstone]]:
    for log, line, entry in rows:
        try:
            plain = keys.readable(entry) if isinstance(entry, Record) else entry
        except DAMAGED_CONTENT:
            raise damaged_record(entry) from None
        yield log, line if plain is entry else encode(plain), plain


def _shown(line: bytes, entry: Record | Tombstone) -> bytes:
    """Leave out a range tombstone's hashes, which depend on how far this copy of the store has shrunk."""
    return encode(replace(entry, leaf_hash=b"", subtree_hash=b"")) if type(entry) is RangeTombstone else line


def write_lines(rows: Rows, output: BinaryIO, *, wire: bool) -> int:
    count, pending = 0, bytearray()
    try:
        for count, (_, line, entry) in enumerate(rows, 1):  # noqa: B007
            pending += encode(wire_of(entry)) if wire else line if type(entry) is Record else _shown(line, entry)
            pending += b"\n"
            if len(pending) > _WRITE_BYTES:
                output.write(pending)
                pending.clear()
    finally:  # What could be read is written, also if the rest cannot.
        output.write(pending)
        output.flush()
    return count


def write_files(rows: Rows, directory: Path) -> int:
    """One record a file. No part of a path comes from a publisher."""
    make_empty_directory(directory)
    count, made = 0, None
    for count, (_, line, entry) in enumerate(rows, 1):  # noqa: B007
        stream = quote(entry.stream, safe="").replace(".", "%2E")[:200]
        folder = f"{directory}/{stream}-{entry.stream_sequence // _FILES_PER_FOLDER:06d}"
        if folder != made:
            Path(made := folder).mkdir(0o700, exist_ok=True)
        name = f"{folder}/{entry.stream_sequence:012d}-{entry.jetstream_at_ns}.json"
        with open(name, "wb", opener=open_private) as file:
            file.write(_shown(line, entry) + b"\n")
    return count
