"""The Replica contract, over a directory."""

import sqlite3
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import groupby

from nats_sinks.common.durable import make_directory, replace_file, sync_directory, sync_found
from nats_sinks.common.strictjson import encode
from nats_sinks.common.writable import require_writable_directory
from nats_sinks.errors import IntegrityError, StoreInUse
from nats_sinks.ledger.commit import decode_commit
from nats_sinks.store.checks import check_batch, tree_before
from nats_sinks.store.log import Erasure
from nats_sinks.store.replica import CopiedBatch, Replica
from nats_sinks.store.storage import END
from nats_sinks_file import compression, eraser, recovery
from nats_sinks_file.appender import Appender
from nats_sinks_file.cold.stub import PURGE
from nats_sinks_file.folder import log_and_first
from nats_sinks_file.index import Index, index_path
from nats_sinks_file.indexer import Indexer
from nats_sinks_file.locks import Lock, WriterLock, refuse_root_in_others_store
from nats_sinks_file.options import FileOptions
from nats_sinks_file.segments import LogFiles, commits_backwards
from nats_sinks_file.shrinker import shrunk
from nats_sinks_file.storage import REPLICA_MARK, FileStorage

_MARK_TEXT = b"Only `nats-sink copy` writes here, until `nats-sink recover CONFIG --moved`.\n"


class FileReplica(Replica):
    storage: FileStorage

    def __init__(self, options: FileOptions) -> None:
        self._options, self._directory = options, options.directory
        self.storage = FileStorage(options)
        self._folder = self.storage.folder
        self._cuts: dict[str, list[int]] = {}
        self._lock: WriterLock | None = None
        self._appending: tuple[str, Appender] | None = None

    def probe(self) -> str:
        require_writable_directory(self._directory, "directory")
        refuse_root_in_others_store(self._directory)
        return f"{self._directory} can be written"

    @contextmanager
    def _daemon_lock(self) -> Iterator[None]:
        refuse_root_in_others_store(self._directory)
        with closing(Lock(self._directory, "daemon")) as lock:
            if not lock.try_take():
                raise StoreInUse(f"A daemon or another copy is writing to {self._directory}. Wait for it, or stop it.")
            yield

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self.storage.faults():
            make_directory(self._directory)
            with self._daemon_lock(), closing(WriterLock(self._directory)) as self._lock:
                try:
                    yield
                finally:
                    self._close_appender()

    def _mark(self) -> None:
        if self.storage.is_replica():
            sync_found(self._directory / REPLICA_MARK)
        else:
            replace_file(self._directory / REPLICA_MARK, [_MARK_TEXT])

    def begin(self) -> None:
        self._mark()
        recovery.remove_partial_files(self._folder)
        compression.finish_after_crash(self._folder)
        eraser.finish_after_crash(self._folder)
        for log in self.storage.logs():
            self._cut_unfinished_write(log)
        self.finish()
        self._remove_tails()

    def _cut_unfinished_write(self, log: str) -> None:
        """Cut the log back to its last whole batch. One write has many batches, and a power cut can tear any."""
        files = LogFiles(self._folder, log)
        segment, indexed = files.segment_of(END), self._indexed(log)
        tail = recovery.read_tail(segment, indexed)
        if (
            segment.is_compressed
            or tail.size == 0
            or (tail.end == tail.size and tail.head and tail.head.size == indexed)
        ):
            return
        tree, last = tree_before(self.storage, log, segment.first), None
        for batch in files.batches(segment.first):
            if not (batch.commit and (sound := check_batch(tree, batch.lines, decode_commit(batch.commit)))):
                break
            tree, last = sound.commit.tree(), sound.commit
        with segment.open() as file:
            end = next((end for commit, end in commits_backwards(file, file.size) if last and commit == last), 0)
        if tree.size < indexed:
            raise IntegrityError(
                f"The replica in {self._directory} is damaged from entry {tree.size} of log {log} on. "
                "Copy to an empty place."
            )
        if end < tail.size:
            recovery.set_aside(segment, tail._replace(end=end))
        recovery.make_durable(segment, tail._replace(batch_start=0, end=end))

    def _indexed(self, log: str) -> int:
        """Return how many entries the index covers. It is saved only once they are durable."""
        with suppress(sqlite3.Error), Index.open(index_path(self._directory, log)) as index:
            return index.progress().size
        return 0

    def _remove_tails(self) -> None:
        """Delete what was cut off. The source has it, and an erasure there would not reach it here."""
        if tails := recovery.unrecorded_tails(self._directory, self.storage):
            for name in tails:
                (self._directory / name).unlink()
            sync_directory(self._directory / recovery.SET_ASIDE)

    def append(self, log: str, batches: Sequence[CopiedBatch]) -> None:
        if self._appending is None or self._appending[0] != log:
            self._close_appender()
            self._appending = log, Appender(self._options, log, LogFiles(self._folder, log).last)
        _, appender = self._appending
        cuts = self._cuts_in_bucket(log)
        for position, group in groupby(batches, lambda batch: bisect_right(cuts, batch.sound.before.size)):
            sounds = [batch.sound for batch in group]
            lines = [line for sound in sounds for line in (*sound.lines, encode(sound.commit))]
            if any(sound.hashed.tombstones for sound in sounds):
                lines = [line[:-1] for line in shrunk(line + b"\n" for line in lines)]
            first = sounds[0].before.size
            self._check_lock()
            if position and cuts[position - 1] == first and not appender.is_empty:
                appender.roll(first)
            appender.stage(lines)
            appender.append(first, may_roll=position == len(cuts))

    def _cuts_in_bucket(self, log: str) -> list[int]:
        """Return where the bucket's segments of this log begin and end. A restored store must have the same."""
        if log not in self._cuts:
            self._cuts[log] = []
            if (bucket := self._folder.bucket) and (objects := bucket.objects(f"{log}.")):
                last = bucket.uploaded(objects[max(objects)])
                stop = last.labels.get("stop", "") if last else ""
                firsts = [parts[1] for name in sorted(objects) if (parts := log_and_first(name))]
                self._cuts[log] = [*firsts, *([int(stop)] if stop.isdecimal() else [])]
        return self._cuts[log]

    def _check_lock(self) -> None:
        assert self._lock is not None
        self._lock.check_in_place()

    def _close_appender(self) -> None:
        appending, self._appending = self._appending, None
        if appending:
            appending[1].close()

    def erase(self, log: str, erasures: Sequence[Erasure]) -> None:
        self._check_lock()
        self._close_appender()  # Its segment may be replaced.
        with closing(Indexer.current(self._folder, log)) as index:
            eraser.erase(self._folder, log, erasures, index)

    def finish(self) -> None:
        if self._options.compression == "zstd":
            for segment in compression.uncompressed_segments(self._folder):
                with closing(compression.Copy(segment)) as copy:
                    self._check_lock()
                    copy.put_in_place()
        for log in self.storage.logs():
            Indexer.current(self._folder, log).close()

    def traces_of_erasure(self) -> list[str]:
        bucket, marks = self._folder.bucket, self._folder.ending_in(PURGE)
        if bucket and any(bucket.versions(f"{mark.stem}.jsonl.zst") for mark in marks):
            return [f"{bucket.url} may still have erased records: a replica does not change its bucket."]
        return []

    @contextmanager
    def promotion(self) -> Iterator[None]:
        with self.storage.faults():
            make_directory(self._directory)  # The store may be only in its bucket.
        with self.storage.faults(), self._daemon_lock():
            with closing(WriterLock(self._directory)):
                self._mark()
                for log in self.storage.logs():
                    self._cut_unfinished_write(log)
            yield
            (self._directory / REPLICA_MARK).unlink()
            sync_directory(self._directory)
