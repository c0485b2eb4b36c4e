"""What the state directory keeps of one follower: how far it has got in each log, and what was refused."""

import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import BinaryIO

import msgspec

from nats_sinks.common.durable import make_directory, open_private, replace_file, sync_directory
from nats_sinks.common.strictjson import NOT_JSON, encode
from nats_sinks.config.model import Config
from nats_sinks.errors import CustodyError
from nats_sinks.ledger.note import Checkpoint

_TAIL_BYTES = 2**20


class Cursor(msgspec.Struct, tag_field="schema", tag="nats_sinks.cursor.v1", omit_defaults=True):
    """The first `size` entries of a log have been delivered to `target`."""

    target: str
    size: int
    checkpoint: str | None = None
    """The head under which they were read, by which a log that was restored and has grown again is known."""


class Refusal(msgspec.Struct, tag_field="schema", tag="nats_sinks.refusal.v1"):
    """A record that a follower has passed. It has nothing of the content, so it may outlive an erasure."""

    record: str
    stream: str | None
    stream_sequence: int | None
    why: str
    at_ns: int


class Cursors:
    def __init__(self, config: Config, name: str, target: str) -> None:
        self.directory, self._target = config.ledger.state_directory / "followers" / name, target

    def read(self, log: str) -> Cursor:
        with suppress(FileNotFoundError, *NOT_JSON):  # Delivering again is always safe.
            cursor = msgspec.json.decode((self.directory / f"{log}.json").read_bytes(), type=Cursor)
            if cursor.checkpoint:
                Checkpoint.parse(cursor.checkpoint)
            if cursor.target == self._target and cursor.size >= 0:
                return cursor
        return Cursor(self._target, 0)

    def size(self, log: str) -> int:
        return self.read(log).size

    def has_moved(self) -> bool:
        return any(self.size(path.stem) for path in self.directory.glob("*.json"))

    def move(self, log: str, size: int, checkpoint: str | None = None, *, also_back: bool = False) -> None:
        if size == self.size(log):
            return
        with self._open("lock") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Workers may share a state directory.
            if also_back or size > self.size(log):
                replace_file(self.directory / f"{log}.json", [encode(Cursor(self._target, size, checkpoint)) + b"\n"])

    def _open(self, name: str) -> BinaryIO:
        if not self.directory.is_dir():
            make_directory(self.directory)
        return open(self.directory / name, "a+b", opener=open_private)

    @contextmanager
    def turn(self, log: str) -> Iterator[bool]:
        """Keep other workers from delivering that log. Yields False if one of them is at it."""
        with self._open(f"{log}.lock") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                is_ours = False
            else:
                is_ours = True
            yield is_ours

    def note_sending(self, log: str, start: int, stop: int) -> None:
        """Note a chunk's bounds, so that it is the same chunk after a crash. Losing them loses no record."""
        with self._open(f"{log}.sending") as file:
            file.truncate(0)
            file.write(b"%d %d\n" % (start, stop))

    def was_sending(self, log: str, start: int) -> int | None:
        """Return the end of the chunk from `start`, if one may have been sent."""
        with suppress(FileNotFoundError, ValueError):
            first, stop = map(int, (self.directory / f"{log}.sending").read_bytes().split())
            return stop if first == start < stop else None
        return None

    # Refusals

    def refusals_left(self) -> int:
        """Return how many more are believed before the far side must take a record. Losing it loses no record."""
        with suppress(FileNotFoundError, ValueError):
            count, target = (self.directory / "refusals-left").read_text().rstrip("\n").split(" ", 1)
            return int(count) if target == self._target else 0
        return 0

    def set_refusals_left(self, count: int) -> None:
        if count != self.refusals_left():
            with self._open("refusals-left") as file:
                file.truncate(0)
                file.write(f"{count} {self._target}\n".encode())

    def _refusals_of(self, log: str) -> Path:
        return self.directory / f"{log}.refused.jsonl"

    def add_refusals(self, log: str, refusals: Sequence[Refusal]) -> None:
        """Call it before the cursor passes them. Those that a crash has left in the list are not added again."""
        with self._open(self._refusals_of(log).name) as file:
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            tail = file.read()
            tail = tail[: tail.rfind(b"\n") + 1]
            file.truncate(start + len(tail))
            file.writelines(encode(each) + b"\n" for each in refusals if encode(each.record) not in tail)
            file.flush()
            os.fsync(file.fileno())
        sync_directory(self.directory)

    def refusals(self, log: str) -> Iterator[Refusal]:
        path = self._refusals_of(log)
        with suppress(FileNotFoundError), path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    if line.endswith(b"\n"):
                        yield msgspec.json.decode(line, type=Refusal)
                except NOT_JSON:
                    raise CustodyError(f"Line {number} of {path} is damaged. Remove that line.") from None

    def refused(self, log: str) -> int:
        with suppress(FileNotFoundError):
            status = (path := self._refusals_of(log)).stat()
            return _count_lines(path, status.st_size, status.st_mtime_ns)
        return 0


@lru_cache(maxsize=256)
def _count_lines(path: Path, size: int, changed_at_ns: int) -> int:
    with path.open("rb") as file:
        return sum(block.count(b"\n") for block in iter(partial(file.read, _TAIL_BYTES), b""))


def cursors_of(config: Config, store: str) -> dict[str, Cursors]:
    """Return those of each follower of a store."""
    return {name: Cursors(config, name, each.target) for name, each in config.followers_of(store).items()}
