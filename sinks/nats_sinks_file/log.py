"""The Log contract, over a directory: holds the daemon's lock, and opens a Writer whenever it has none."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import groupby
from operator import attrgetter

from nats_sinks.common.durable import make_directory
from nats_sinks.common.writable import require_writable_directory, require_writable_file
from nats_sinks.config.model import Config
from nats_sinks.errors import ConfigError, IntegrityError, NothingToArchive, StoreInUse, StoreUnavailable
from nats_sinks.records.batch import Batch
from nats_sinks.records.record import Notice, Record, Ref
from nats_sinks.store.continuity import Consent, Continuity
from nats_sinks.store.destination import Appended
from nats_sinks.store.log import Archived, Erasure, Log
from nats_sinks_file.cold.artifacts import MARK_PREFIX
from nats_sinks_file.cold.local import LocalFiles
from nats_sinks_file.cold.restore import Restorer
from nats_sinks_file.cold.stub import PURGE, STUB, read_pin
from nats_sinks_file.cold.tier import FileColdTier, waiting_segments
from nats_sinks_file.compression import BackgroundCompression, Copy, uncompressed_segments
from nats_sinks_file.index import lookup_keys
from nats_sinks_file.locks import Lock, WriterLock, refuse_root_in_others_store
from nats_sinks_file.options import FileOptions
from nats_sinks_file.segment_file import COMPRESSED, Segment
from nats_sinks_file.segments import LogFiles
from nats_sinks_file.storage import FileStorage
from nats_sinks_file.writer import Writer

_ARCHIVE_ROUNDS = 5


class FileLog(Log):
    storage: FileStorage

    def __init__(self, config: Config, options: FileOptions, storage: FileStorage) -> None:
        super().__init__(config, storage)
        self._options, self._directory, self._folder = options, options.directory, storage.folder
        self._config = config
        self._daemon_lock: Lock | None = None
        self._writer: Writer | None = None
        self._in_use = self._is_daemon = False
        self._compression: BackgroundCompression | None = None

    @property
    def shrinks_runs(self) -> bool:
        return True

    def derive(self, records: Sequence[Record], lines: Sequence[bytes]) -> list[str]:
        return list(map(lookup_keys, records))

    def probe(self) -> str:
        require_writable_directory(self._directory, "sink.directory")
        refuse_root_in_others_store(self._directory)
        self._refuse_absent_bucket()
        continuity = Continuity(self.storage, self.state)
        continuity.breaks()
        bucket = self._probe_bucket()
        if not self._directory.exists():
            return f"{self._directory} will be made on the first run{bucket}"
        written = list(self._directory.glob("*.lock"))
        for log in set(self.storage.logs()) - continuity.closed:
            written += self._directory.glob(f"{log}.index.sqlite*")
            if (last := LogFiles(self._folder, log).last) and not last.is_compressed:
                written.append(last.path)
        for path in written:
            require_writable_file(path, "sink.directory")
        heads = filter(None, map(self.storage.head, self.storage.logs()))
        return f"{self._directory} has {sum(head.size for head in heads)} entries{bucket}"

    def _probe_bucket(self) -> str:
        if not (tier := self._cold_tier()):
            return ""
        if self.storage.logs():
            tier.refuse_other_store()
        else:
            self._refuse_new_store_over_bucket()
        if tier.bucket.options.lock_for and not tier.bucket.has_object_lock():
            raise ConfigError(f"sink.cold.lock_for: {tier.bucket.url} has no object lock. Turn that on for the bucket.")
        return f", and {tier.bucket.url} can be listed"

    def _refuse_absent_bucket(self) -> None:
        """Waiting would not mend this, as it does an outage."""
        if self._folder.bucket or not self._directory.exists():
            return
        names = self._folder.listing().names
        for stub in self._folder.ending_in(STUB):
            if names.isdisjoint([f"{stub.stem}.jsonl", f"{stub.stem}.jsonl{COMPRESSED}"]) and (pin := read_pin(stub)):
                raise ConfigError(
                    f"{self._config.store_key}.cold: some segments are only in {pin.url}. Put that section back. "
                    "To leave the bucket, `nats-sink copy` the store to a new directory."
                )

    def _refuse_new_store_over_bucket(self) -> None:
        if (tier := self._cold_tier()) and tier.logs_in_bucket():
            raise IntegrityError(
                f"{self._directory} has no log, and {tier.bucket.url} holds a store. To restore that here, run "
                "`nats-sink recover CONFIG --moved`. A new store needs a prefix of its own."
            )

    def start(self) -> None:
        with self.storage.faults():
            self._is_daemon = True
            self._refuse_absent_bucket()
            self._prepare_directory(Consent())
            self._take_daemon_lock()
        self.store_id()
        if self._options.compression == "zstd" and not self._compression:
            self._compression = BackgroundCompression(self._folder)

    def _take_daemon_lock(self) -> None:
        if not (self._daemon_lock and self._daemon_lock.in_place()):
            stale, self._daemon_lock = self._daemon_lock, Lock(self._directory, "daemon")
            if stale:
                stale.close()
        if not self._daemon_lock.try_take():
            raise StoreInUse(
                f"Another daemon is writing to {self._directory}. Stop it, or give each its own directory."
            )

    def _prepare_directory(self, consent: Consent) -> None:
        """Make the directory only for a new store. If a used one is gone, its mount or its disk may be."""
        logs = self.storage.logs()
        if self._in_use and not (logs or (self._directory / "writer.lock").exists()):
            raise StoreUnavailable(f"The store {self._directory} is gone. Mount it or move it back.")
        if not logs:
            continuity = Continuity(self.storage, self.state, consent)
            if continuity.identity.saved or not self._is_daemon:  # A first start does not wait for the bucket.
                self._refuse_new_store_over_bucket()
            continuity.breaks()
        if not self._in_use:
            make_directory(self._directory)
        refuse_root_in_others_store(self._directory)

    @contextmanager
    def _writing(self) -> Iterator[Writer]:
        with self.storage.faults():
            if self._writer is None:
                self._prepare_directory(Consent())
                if self._daemon_lock:  # The directory may have been put back from a copy.
                    self._take_daemon_lock()
                self._writer = Writer(self, self.storage, self._options)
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

    def store_id(self) -> str:
        with self._writing() as writer:
            return writer.chain.store_id

    def append(self, batch: Batch) -> Appended:
        with self._writing() as writer:
            return writer.append(batch)

    def add_notices(self, notices: Sequence[Notice]) -> list[Ref]:
        with self._writing() as writer:
            return writer.add_notices(notices)

    def erase(self, log: str, erasures: Sequence[Erasure]) -> None:
        with self._writing() as writer:
            writer.erase(log, erasures)

    def tick(self) -> None:
        with self._writing() as writer:
            writer.tick()
            if self._compression:
                writer.seal(only_if_full=True)  # Or a quiet stream's last segment would stay plain.
                self._compression.step(writer.open_segment)
            if writer.lock.wanted():
                self._close_writer()

    @contextmanager
    def maintenance(self) -> Iterator[None]:
        self.store_id()
        try:
            yield
        finally:
            with self.storage.faults():
                self._close_writer()

    def recover(self, consent: Consent) -> list[str]:
        with self.storage.faults():
            restored = self._restore_from_bucket(consent)
            self._prepare_directory(consent)
            writer = Writer(self, self.storage, self._options, consent, rebuild=True)
            writer.close()
        return [*restored, *writer.done, "Rebuilt the index."]

    def _restore_from_bucket(self, consent: Consent) -> list[str]:
        tier = self._cold_tier()
        if not (tier and self._directory.exists() and (consent.moved or self.storage.logs())):
            return []
        refuse_root_in_others_store(self._directory)
        closed: set[str] = set()
        with suppress(StoreUnavailable):  # A stub may be damaged.
            closed = Continuity(self.storage, self.state, consent).closed
        try:
            return list(Restorer(tier, closed).run())
        except StoreUnavailable as error:
            logs = [LogFiles(self._folder, log) for log in self.storage.logs()]
            if not logs or any(segment.is_cold for files in logs for segment in files.within()):
                raise
            return [f"The bucket was not compared with the store. {error}"]

    def _cold_tier(self) -> FileColdTier | None:
        return FileColdTier.of(self._config, self._options)

    def archive(self) -> Archived:
        if self._options.compression == "none":
            raise NothingToArchive('There is nothing to archive by: set `compression = "zstd"` in the section `sink`.')
        with self.maintenance(), self._writing() as writer:
            writer.seal()
        done, tier = Archived(), self._cold_tier()
        with self.storage.faults():
            # A running daemon may come first, and each new writer takes an unfinished copy for a crash's.
            left = due = {segment.compressed_path for segment in self._not_archived()}
            for _ in range(_ARCHIVE_ROUNDS):
                done = self._compress_sealed(done)
                if tier:
                    tier.catch_up()
                waiting = {segment.compressed_path for segment in self._not_archived()}
                left = waiting & due
                if not waiting:
                    break
            done = done._replace(left=len(left))
            if tier:
                pending = tuple(tier.pending_erasures())
                done = done._replace(uploaded=tier.uploaded, dropped=tier.dropped, purged=tier.purged, pending=pending)
            return done

    def _not_archived(self) -> list[Segment]:
        return waiting_segments(self._folder) if self._folder.bucket else uncompressed_segments(self._folder)

    def _compress_sealed(self, done: Archived) -> Archived:
        for segment in uncompressed_segments(self._folder):
            with suppress(FileNotFoundError), closing(Copy(segment)) as copy, closing(WriterLock(self._directory)):
                if copy.put_in_place():
                    done = done.plus(copy.plain_bytes, copy.bytes)
        return done

    def prepare_erasure(self, places: Iterable[Ref]) -> None:
        if self._folder.bucket:
            with self.storage.faults():
                for log, group in groupby(places, attrgetter("log")):
                    LocalFiles(self._folder).fetch_around(log, (place.index for place in group))

    def traces_of_erasure(self) -> list[str]:
        with self.storage.faults():
            if not (marks := self._folder.ending_in(PURGE)):
                return []
            if not (tier := self._cold_tier()):
                return ["The erasure is pending in the store's bucket. Put `sink.cold` back in the config."]
            self._close_writer()  # The daemon must not wait for the bucket.
        try:
            if any(read_pin(mark) is None for mark in marks if not mark.name.startswith(MARK_PREFIX)):
                return list(self.archive().pending)
            tier.catch_up()
            return tier.pending_erasures()
        except StoreUnavailable as error:
            return [f"The erasure is pending in {tier.bucket.url}, until `nats-sink archive CONFIG` works. {error}"]

    def stop(self) -> None:
        try:
            with self.storage.faults():
                if self._compression:
                    self._compression.stop()
                    self._compression = None
                self._close_writer()
        finally:
            if self._daemon_lock:
                self._daemon_lock.close()
                self._daemon_lock = None
