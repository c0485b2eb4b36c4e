"""Reads a store by docs/formats.md alone. Like the checker, it imports nothing of the product."""

import io
import json
from base64 import b64decode
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
import psycopg
import zstandard

RECORD = b'{"schema":"nats_sinks.file.message.v1"'
_COMMIT = b'{"schema":"nats_sinks.commit.v1"'
_FORMS = ".jsonl", ".jsonl.zst", ".cold"

Entry = tuple[str, bytes]
"""A log, and a line of it with no line feed."""


def unzstd(file: BinaryIO) -> BinaryIO:
    return io.BufferedReader(zstandard.ZstdDecompressor().stream_reader(file, read_across_frames=True), 2**20)


class Segments(NamedTuple):
    directory: Path
    fetch: Callable[[str, str], bytes] | None = None
    """Gets an object of the store's bucket, by name and version. With it, no local copy of one is read."""

    def entries(self) -> Iterator[Entry]:
        """Only those that a commit line follows: recovery would move the others aside."""
        names = {path.name.removesuffix(form) for form in _FORMS for path in self.directory.glob(f"*{form}")}
        for name in sorted(names):
            log, batch = name.partition(".")[0], list[Entry]()
            with self._open(name) as file:
                for line in file:
                    if not line.startswith(_COMMIT):
                        batch.append((log, line[:-1]))
                    elif line.endswith(b"\n"):
                        yield from batch
                        batch = []

    def _open(self, name: str) -> BinaryIO:
        plain, compressed, stub = (self.directory / (name + form) for form in _FORMS)
        if self.fetch and stub.exists():
            pin = json.loads(stub.read_bytes().partition(b"\n")[0])
            return unzstd(io.BytesIO(self.fetch(pin["name"], pin["version"])))
        return plain.open("rb") if plain.exists() else unzstd(compressed.open("rb"))

    def lines(self) -> Iterator[bytes]:
        return (line for _, line in self.entries() if line.startswith(RECORD))


class Tables(NamedTuple):
    conninfo: str
    table: str

    def entries(self) -> Iterator[Entry]:
        """Only rows that a commit covers."""
        query = f"""
            SELECT log_id, convert_to(record_json, 'UTF8'), convert_to(payload_json::text, 'UTF8'), payload_offset
            FROM {self.table}
            JOIN (SELECT log_id, max(tree_size) AS size FROM {self.table}_commits GROUP BY log_id) heads USING (log_id)
            WHERE log_index < size"""
        others = f"SELECT log_id, notice_json::text FROM {self.table}_commits WHERE notice_json IS NOT NULL"
        with psycopg.connect(self.conninfo) as connection, connection.cursor("rows", binary=True) as cursor:
            cursor.itersize = 5000
            for log, record, payload, offset in cursor.execute(query.encode()):
                yield log, record if offset is None else record[:offset] + payload + record[offset + 4 :]
            if connection.execute("SELECT to_regclass(%s)", [f"{self.table}_erased"]).fetchone() != (None,):
                others += f" UNION ALL SELECT log_id, erased_json::text FROM {self.table}_erased"
            for log, line in connection.execute(others.encode()):
                yield log, line.encode()

    def lines(self) -> Iterator[bytes]:
        return (line for _, line in self.entries() if line.startswith(RECORD))


class Erased(NamedTuple):
    stream: str
    sequence: int
    receipt: tuple[str, int]


def erased_by(entry: dict[str, Any]) -> Iterator[Erased]:
    """The messages that a tombstone or a run stands for."""
    if entry.get("status") == "erased":
        yield Erased(entry["stream"], entry["stream_sequence"], (entry["receipt"]["log"], entry["receipt"]["index"]))
    for part in entry.get("parts", ()):
        position, steps = 0, part["group"]["sequences"]
        for skip, take in zip(steps[::2], steps[1::2], strict=True):
            for sequence in range(position + skip, position := position + skip + take):
                yield Erased(part["group"]["stream"], sequence, (part["receipt"]["log"], part["receipt"]["index"]))


class Record(msgspec.Struct):
    status: str
    stream: str
    stream_sequence: int
    jetstream_at_ns: int
    stored_at_ns: int
    subject: str
    headers: str | None
    payload_format: str
    payload: msgspec.Raw
    subject_base64: str | None = None
    headers_base64: str | None = None
    payload_layout: tuple[str, str, str] | None = None

    def wire(self) -> tuple[bytes, bytes, bytes]:
        subject = b64decode(self.subject_base64) if self.subject_base64 else self.subject.encode()
        headers = b64decode(self.headers_base64 or "") if self.headers is None else self.headers.encode()
        return subject, headers, self._body()

    def _body(self) -> bytes:
        if self.payload_format != "json":
            text = msgspec.json.decode(self.payload, type=_Wrapper).payload
            return text.encode() if self.payload_format == "text" else b64decode(text)
        if self.payload_layout is None:
            return bytes(self.payload)
        before, breaks, after = self.payload_layout
        first, *rest = bytes(self.payload).decode().split("\t")
        return (before + first + "".join(map("".join, zip(breaks, rest, strict=True))) + after).encode()


class _Wrapper(msgspec.Struct):
    payload: str


decode_record = msgspec.json.Decoder(Record).decode
