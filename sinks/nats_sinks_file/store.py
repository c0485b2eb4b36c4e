"""The Store contract, over a directory."""

import errno
import os
import sqlite3
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Self

from nats_sinks.common import ranges
from nats_sinks.common.durable import make_directory
from nats_sinks.config.model import Config
from nats_sinks.errors import ConfigError, StoreInUse, StoreUnavailable
from nats_sinks.ledger.commit import Commit
from nats_sinks.records.packed import Packed
from nats_sinks.records.record import MARK_FIELDS, Entry, Notice, Record, Ref
from nats_sinks.store import continuity
from nats_sinks.store.contract import Batch, CrossCheck, Erasure, Outcome, Store
from nats_sinks.store.state import State
from nats_sinks_file import search, segments
from nats_sinks_file.crosscheck import IndexCheck
from nats_sinks_file.index import SEQUENCE_GROUP, notice_key
from nats_sinks_file.locks import Lock
from nats_sinks_file.options import FileOptions
from nats_sinks_file.segments import LogFiles
from nats_sinks_file.writer import Writer


class FileStore(Store):
    Options = FileOptions

    def __init__(self, options: FileOptions, state: State) -> None:
        super().__init__(options, state)
        self._directory = options.directory
        self._daemon_lock: Lock | None = None
        self._writer: Writer | None = None
        self._in_use = False

    @classmethod
    def from_config(cls, config: Config) -> Self:
        store = super().from_config(config)
        for key, path in ("state_directory", store.state.directory), ("key_file", store.state.key_file):
            if path.is_relative_to(store._directory):
                raise ConfigError(f"ledger.{key}: is inside sink.directory, which it must vouch for. Move it out.")
        return store

    def describe(self) -> str:
        return str(self._directory)

    def probe(self) -> str:
        nearest = next(path for path in (self._directory, *self._directory.parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise StoreUnavailable(f"{nearest} is not a directory that this user can write to. Fix its mode or owner.")
        continuity.require_unbroken(self)
        if nearest != self._directory:
            return f"{self._directory} will be made on the first run"
        return f"{self._directory} has {sum(head.size for head in map(self.head, self.logs()) if head)} entries"

    # Reading

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            advice = "Check that it is mounted, has space, and that this user may use it"
            raise StoreUnavailable(f"Cannot use the store {self._directory}: {error}. {advice}.") from error

    def logs(self) -> list[str]:
        with self._faults():
            return segments.log_ids(self._directory) if self._directory.exists() else []

    def head(self, log: str) -> Commit | None:
        if log not in self.logs():
            return None
        with self._faults():
            files = LogFiles(self._directory, log)
            head = files.commit_before()
            # The writer may not have synced it yet. Read-only media refuse, and need no sync.
            with files.segments[-1].path.open("rb") as file:
                try:
                    os.fsync(file.fileno())
                except OSError as error:
                    if error.errno not in (errno.EROFS, errno.EINVAL):
                        raise
            return head

    def commit_before(self, log: str, index: int) -> Commit | None:
        with self._faults():
            return LogFiles(self._directory, log).commit_before(index) if self._directory.exists() else None

    def batches(self, log: str, start: int = 0) -> Iterator[Batch]:
        with self._faults():
            yield from LogFiles(self._directory, log).batches(start)

    def cross_check(self, log: str) -> CrossCheck:
        with self._faults():
            return IndexCheck(self._directory, log)

    def counts(self) -> Mapping[str, int]:
        total: Counter[str] = Counter()
        with self._faults():
            for log in self.logs():
                total.update(search.counts(self._directory, log))
        return total

    def strays(self) -> list[str]:
        with self._faults():
            return [str(path) for path in segments.stray_files(self._directory)]

    def find(self, field: str, value: str, after: Ref | None = None) -> Iterator[tuple[Ref, Record]]:
        text = MARK_FIELDS.get(field, value)
        for ref, entry in self._candidates(value, text, after):
            if isinstance(entry, Record) and value in entry.values(field):
                yield ref, entry

    def explain_find(self, field: str) -> str:
        return f"Look up the value's hash in {self._directory}/*.index.sqlite, read those blocks, and compare {field}."

    def notices(self, kind: str, after: Ref | None = None) -> Iterator[tuple[Ref, Notice]]:
        for ref, entry in self._candidates(notice_key(kind), kind, after):
            if isinstance(entry, Notice) and entry.kind == kind:
                yield ref, entry

    def _candidates(self, key: str, text: str, after: Ref | None) -> Iterator[tuple[Ref, Entry]]:
        with self._faults():
            for log in self.logs():
                if after is None or log >= after.log:
                    start = after.index + 1 if after and after.log == log else 0
                    live = self._writer.indexes.get(log) if self._writer else None
                    for entry in search.candidates(self._directory, log, key, text, start, live):
                        yield Ref(log, entry.log_index), entry

    # Writing

    def start(self) -> None:
        with self._faults():
            self._prepare_directory()
            self._take_daemon_lock()
        with self._writing():
            pass

    def _take_daemon_lock(self) -> None:
        if not (self._daemon_lock and self._daemon_lock.in_place()):
            stale, self._daemon_lock = self._daemon_lock, Lock(self._directory, "daemon")
            if stale:
                stale.close()
        if not self._daemon_lock.try_take():
            raise StoreInUse(
                f"Another daemon is writing to {self._directory}. Stop it, or give each its own directory."
            )

    def _prepare_directory(self, *, accept: bool = False) -> None:
        """Make the directory only for a new store. If a used one is gone, its mount or its disk may be."""
        logs = self.logs()
        if self._in_use and not (logs or (self._directory / "writer.lock").exists()):
            raise StoreUnavailable(f"The store {self._directory} is gone. Mount it or move it back.")
        if not logs and not accept:
            continuity.require_unbroken(self)
        if not self._in_use:
            make_directory(self._directory)
        with suppress(FileNotFoundError):
            if (owner := (self._directory / "writer.lock").stat().st_uid) != os.geteuid() == 0:
                raise ConfigError(f"User {owner} owns this store, and could not read root's files. Run as that user.")

    @contextmanager
    def _writing(self) -> Iterator[Writer]:
        with self._faults():
            if self._writer is None:
                self._prepare_directory()
                if self._daemon_lock:  # The directory may have been put back from a copy.
                    self._take_daemon_lock()
                self._writer = Writer(self, self.options)
                self._in_use = True
            try:
                yield self._writer
            except BaseException:
                with suppress(OSError):
                    self._close_writer(failed=True)
                raise

    def _close_writer(self, *, failed: bool = False) -> None:
        writer, self._writer = self._writer, None
        if writer:
            writer.close(failed=failed)

    def write_batch(self, records: Sequence[Record]) -> dict[int, Outcome]:
        with self._writing() as writer:
            return writer.write(records)

    def write_packed(self, batch: Sequence[Packed]) -> dict[int, Outcome]:
        with self._writing() as writer:
            return writer.write_packed(batch)

    def add_notices(self, notices: Sequence[Notice]) -> list[Ref]:
        with self._writing() as writer:
            log = writer.append(notices)
        return [Ref(log, notice.log_index) for notice in notices]

    def erase(self, log: str, erasures: Sequence[Erasure]) -> None:
        with self._writing() as writer:
            writer.erase(log, erasures)

    def latest(self, stream: str) -> tuple[int, int] | None:
        with self._writing() as writer:
            return writer.latest(stream)

    def sequences(self, stream: str, first: int, last: int, since_ns: int) -> list[ranges.Range]:
        with self._writing() as writer:
            last = min(last, (writer.latest(stream) or (0, 0))[1])  # A purge can span billions.
            groups = {(stream, group) for group in range(first // SEQUENCE_GROUP, last // SEQUENCE_GROUP + 1)}
            return ranges.from_numbers(
                entry.stream_sequence
                for entry in writer.deliveries(groups)
                if entry.stream == stream
                and first <= entry.stream_sequence <= last
                and entry.jetstream_at_ns >= since_ns
            )

    def tick(self) -> None:
        with self._writing() as writer:
            writer.tick()
            if writer.turn.wanted():
                self._close_writer()

    @contextmanager
    def maintenance(self) -> Iterator[None]:
        with self._writing():
            pass
        try:
            yield
        finally:
            with self._faults():
                self._close_writer()

    def recover(self, *, accept: bool) -> list[str]:
        with self._faults():
            self._prepare_directory(accept=accept)
            writer = Writer(self, self.options, accept=accept, rebuild=True)
            writer.close()
        return [*writer.done, "Rebuilt the index."]

    def stop(self) -> None:
        try:
            with self._faults():
                self._close_writer()
        finally:
            if self._daemon_lock:
                self._daemon_lock.close()
                self._daemon_lock = None
