"""Moves a store's sealed segments and artifacts to the bucket. It takes no lock that a commit needs.

1. Upload a segment's artifacts, then the segment, and then write its stub.
2. Delete the versions that a later one has replaced after an erasure, once their locks have ended.
3. After `local_for`, read the upload back, and delete the local copy.

A crash before a stub is written leaves an upload that the next run finds and takes over.
"""

import logging
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from nats_sinks.common.durable import sync_found
from nats_sinks.common.times import format_time
from nats_sinks.config.model import Config
from nats_sinks.errors import StoreUnavailable
from nats_sinks.ledger.commit import Commit
from nats_sinks.records.record import Entry, Record, Ref, decode_entry
from nats_sinks.store.cold import ColdTier
from nats_sinks.store.storage import END
from nats_sinks_file import compression
from nats_sinks_file.cold.artifacts import MARK_PREFIX, ColdArtifacts, object_name
from nats_sinks_file.cold.bucket import Bucket, Upload, Version, require_driver, sha256_of
from nats_sinks_file.cold.local import LocalFiles
from nats_sinks_file.cold.outline import Outliner
from nats_sinks_file.cold.stub import (
    END_OF,
    PURGE,
    STUB,
    ColdSegment,
    Pin,
    beside,
    read_pin,
    require_bucket_of,
    stub_name,
)
from nats_sinks_file.folder import Folder, is_log_id, log_and_first
from nats_sinks_file.index import BLOCK, Index, index_path
from nats_sinks_file.locks import Lock
from nats_sinks_file.options import FileOptions
from nats_sinks_file.segment_file import COMPRESSED, Segment, SegmentFile
from nats_sinks_file.segments import LogFiles, batches_in

_KEPT_ENTRIES = 2 * BLOCK + 64
"""A daemon that starts reads the batches of about so many of a log's last entries."""
_FETCHED_SECONDS = 600
_LOOK_AGAIN_NS = 3600 * 10**9
"""For a legal hold, whose end is not known."""

logger = logging.getLogger(__name__)


class Conflict(StoreUnavailable):
    """The bucket has something else under a segment's name."""


def waiting_segments(folder: Folder) -> list[Segment]:
    """Return the sealed segments that the bucket lacks, or has as they were before an erasure."""
    names = folder.listing().names
    lacking = (name for name in names if name.endswith(COMPRESSED) and stub_name(name) not in names)
    found = [Segment(parts[1], folder.path / name) for name in lacking if (parts := log_and_first(name))]
    plain = (each for each in compression.uncompressed_segments(folder) if stub_name(each.path.name) not in names)
    return sorted([*found, *plain], key=lambda segment: segment.path.name)


def labels_of(last: Commit | None) -> dict[str, str]:
    """Say which entries a segment ends with. An erasure does not change that."""
    return {"stop": str(last.size), "root": last.tree().root().hex()} if last else {}


def _artifacts_in(entries: Iterable[Entry | None]) -> dict[str, int]:
    """Return when the last record that names each was stored."""
    records = (entry for entry in entries if type(entry) is Record and entry.status != "quarantined")
    return {record.artifact.sha256: record.stored_at_ns for record in records if record.artifact}


def _artifacts_between(files: LogFiles, start: int, stop: int) -> dict[str, int]:
    return _artifacts_in(decode_entry(line) for line in files.lines(start, stop) if b'"artifact":{' in line)


def _was_just_fetched(copy: Path) -> bool:
    with suppress(FileNotFoundError):
        return copy.stat().st_mtime > max(beside(copy, STUB).stat().st_mtime, time.time() - _FETCHED_SECONDS)
    return False


class FileColdTier(ColdTier):
    def __init__(self, folder: Folder, bucket: Bucket, artifacts: Path | None) -> None:
        self.folder, self.bucket, self.local = folder, bucket, LocalFiles(folder)
        self._artifacts = ColdArtifacts(artifacts, folder.path, bucket) if artifacts else None
        self.uploaded = self.dropped = self.purged = 0
        self.spares_fetched = False
        """Whether a copy that was just fetched stays for a while, since an erasure is about to change it."""
        self._locked_until: dict[str, int] = {}
        """By purge mark, when it is worth another look."""
        self._artifacts_through: dict[str, int] = {}
        self._is_own_bucket = self._is_stopping = False

    @classmethod
    def of(cls, config: Config, options: FileOptions) -> FileColdTier | None:
        if options.cold is None:
            return None
        require_driver()
        bucket = Bucket(options.cold)
        return cls(Folder(options.directory, bucket), bucket, config.artifacts.directory if config.artifacts else None)

    def stop(self) -> None:
        self._is_stopping = True

    def catch_up(self) -> None:
        with self.folder.faults():
            conflict = self._upload_all()
            self._purge_all()
            self.drop_all()
            if conflict:
                raise conflict

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Keep the daemon and a command from working on the bucket at once."""
        with closing(Lock(self.folder.path, "archive")) as lock:
            lock.take()
            self.refuse_other_store()
            yield

    def logs_in_bucket(self) -> list[str]:
        return list(filter(is_log_id, self.bucket.stems()))

    def refuse_other_store(self) -> None:
        if self._is_own_bucket:
            return
        for stub in self.folder.ending_in(STUB)[-1:]:
            if pin := read_pin(stub):
                require_bucket_of(pin, self.bucket)
        ours, theirs = self.folder.log_ids(), self.logs_in_bucket()
        if ours and theirs and set(ours).isdisjoint(theirs):
            raise Conflict(f"{self.bucket.url} holds another store. Give sink.cold.url a prefix of its own.")
        self._is_own_bucket = bool(ours)

    # Uploading

    def _upload_all(self) -> Conflict | None:
        """A log stops at its first conflict, and the others go on."""
        self._upload_new_artifacts()
        conflicts: dict[str, Conflict] = {}
        waiting = waiting_segments(self.folder)
        for is_replacing in False, True:  # So that the bucket has a receipt before its tombstones.
            stalled = set(conflicts)
            for segment in waiting:
                log = segment.path.name.partition(".")[0]
                if not segment.is_compressed:
                    stalled.add(log)  # Or the bucket would have a hole.
                if log not in stalled and not self._is_stopping:
                    try:
                        self._upload(segment, is_replacing=is_replacing)
                    except Conflict as conflict:
                        conflicts[log] = conflict
                        stalled.add(log)
        return next(iter(conflicts.values()), None)

    def _upload_new_artifacts(self) -> None:
        """Those of the open segment do not wait for it to be sealed."""
        if not self._artifacts:
            return
        for log in self.folder.log_ids()[-1:]:
            files = LogFiles(self.folder, log)
            start = max(self._artifacts_through.get(log, 0), files.firsts[-1])
            if not files.segment_of(END).is_compressed and (head := files.commit_before()) and head.size > start:
                for sha256 in _artifacts_between(files, start, head.size):
                    with self.turn():
                        self._artifacts.upload(sha256)
                self._artifacts_through[log] = head.size

    def _upload(self, segment: Segment, *, is_replacing: bool) -> None:
        path = segment.path
        if read_pin(path) or (is_replacing and not self._has_receipt(beside(path, PURGE))):
            return
        with self.turn(), suppress(FileNotFoundError), SegmentFile(path) as file:
            earlier = self.bucket.uploaded(self.bucket.versions(path.name))
            is_erased_from = beside(path, PURGE).exists()
            if read_pin(path) or path.with_suffix("").exists() or (earlier and is_erased_from and not is_replacing):
                return
            outliner, artifacts = outline(file)
            if self._artifacts:
                for sha256 in artifacts:
                    self._artifacts.upload(sha256)
            pin = self._put(file, outliner, earlier, is_erased_from)

            def is_unchanged() -> bool:
                return os.path.samestat(path.stat(), os.fstat(file.fileno()))

            self.uploaded += self.local.write(beside(path, STUB), lambda: pin.stub(outliner.finish()), is_unchanged)
            self._locked_until.pop(beside(path, PURGE).name, None)

    def _has_receipt(self, mark: Path) -> bool:
        """Say whether the bucket has the receipt that a purge mark waits for, or is about to get it."""
        try:
            receipt = Ref.parse(mark.read_text(errors="replace"))
        except FileNotFoundError, ValueError:
            return True
        files = LogFiles(self.folder, receipt.log)
        if not files.firsts:
            return True
        segment = files.segment_of(receipt.index)
        is_replaced_too = segment.is_compressed and beside(segment.path, PURGE).exists()
        return is_replaced_too or beside(segment.path, STUB).exists()

    def _put(self, file: SegmentFile, outliner: Outliner, earlier: Upload | None, is_erased_from: bool) -> Pin:
        bucket, name, labels = self.bucket, file.path.name, labels_of(outliner.last_commit)
        stored_at_ns = min(outliner.newest_ns, time.time_ns())
        with open(file.fileno(), "rb", closefd=False) as raw:
            sha256 = sha256_of(iter(lambda: raw.read(2**20), b""))
            if earlier and earlier.sha256 == sha256 and not bucket.fault(earlier.version, sha256, read=True):
                return Pin.of(bucket, earlier.version, sha256, stored_at_ns)
            may_differ = earlier and is_erased_from and labels.items() <= earlier.labels.items()
            if earlier and earlier.sha256 not in ("", sha256) and not may_differ:
                raise Conflict(
                    f"{bucket.place(name)} differs from {file.path}. After a restore, run `nats-sink recover "
                    "CONFIG`. If the two have diverged, `nats-sink copy` the store to a new directory and prefix."
                )
            # Uploading an erased record would put it under a new lock.
            if not os.path.samestat(file.path.stat(), os.fstat(file.fileno())):
                raise FileNotFoundError(file.path)
            return Pin.of(bucket, bucket.put(name, raw, sha256, earlier, labels), sha256, stored_at_ns)

    # Erasing

    def _purge_all(self) -> None:
        for mark in self.folder.ending_in(PURGE):
            if self._locked_until.get(mark.name, 0) <= time.time_ns() and not self._is_stopping:
                if mark.name.startswith(MARK_PREFIX):
                    self._purge_artifact(mark)
                elif read_pin(mark):
                    self._purge_segment(mark)

    def _purge_segment(self, mark: Path) -> None:
        with self.turn():
            if not (pin := read_pin(mark)):
                return
            older = [version for version in self.bucket.versions(pin.name) if version != pin.object]
            kept = self.bucket.locked_among(older)
            # The others are the last copy of what was not erased, until this one is known to be sound.
            if len(kept) < len(older) and (fault := self.bucket.fault(pin.object, pin.sha256, read=True)):
                raise StoreUnavailable(f"{self.bucket.place(pin.name)} {fault}. Run `nats-sink recover CONFIG`.")
            if self._delete(mark, older, kept):
                with self.local.locked():
                    if read_pin(mark) == pin:
                        mark.unlink(missing_ok=True)

    def _purge_artifact(self, mark: Path) -> None:
        sha256 = mark.stem.removeprefix(MARK_PREFIX)
        if self._artifacts and not self._artifacts.path(sha256).exists():
            with self.turn():
                versions = self.bucket.versions(object_name(sha256)) if mark.exists() else []
                if self._delete(mark, versions, self.bucket.locked_among(versions)):
                    mark.unlink(missing_ok=True)

    def _delete(self, mark: Path, versions: list[Version], kept: list[Upload]) -> bool:
        """Delete those that are not locked. Returns whether that was all."""
        for version in set(versions).difference(each.version for each in kept):
            self.bucket.delete(version)
            self.purged += 1
        if kept:
            ends = (time.time_ns() + _LOOK_AGAIN_NS if each.is_held else each.locked_until_ns for each in kept)
            self._locked_until[mark.name] = max(ends)
        return not kept

    def pending_erasures(self) -> list[str]:
        """Say what the bucket still had of erased records after `catch_up`."""
        if not (marks := self.folder.ending_in(PURGE)):
            return []
        until_ns = max(self._locked_until.get(mark.name, 0) for mark in marks)
        why = f"locked or under a legal hold until {format_time(until_ns, 'seconds')} at least" if until_ns else "there"
        what = f"The erasure is pending in {self.bucket.url}: earlier versions are still {why}"
        return [f"{what}. The daemon, or `nats-sink archive CONFIG`, deletes them once it can."]

    # Dropping local copies

    def drop_all(self) -> None:
        names, kept_logs = self.folder.listing().names, set[str]()
        for name in sorted(name for name in names if name.endswith(COMPRESSED)):
            if not (parts := log_and_first(name)) or parts[0] in kept_logs or self._is_stopping:
                continue
            log, segment = parts[0], Segment(parts[1], self.folder.path / name)
            if (pin := read_pin(segment.path)) and not self.drop(log, segment, pin):
                kept_logs.add(log)  # Its later segments are younger.

    def drop(self, log: str, segment: Segment, pin: Pin) -> bool:
        """Delete a local copy. False if it is not due."""
        if time.time_ns() - pin.stored_at_ns < self.bucket.options.local_ns:
            return False
        path = segment.path
        if self.spares_fetched and _was_just_fetched(path):
            return True
        with self.turn(), suppress(FileNotFoundError):
            if read_pin(path) != pin or not path.exists():
                return True
            if fault := require_bucket_of(pin, self.bucket).fault(pin.object, pin.sha256, read=True):
                logger.warning("%s %s, and is uploaded again.", self.bucket.place(pin.name), fault)
                self.local.unpin(segment)
                return True
            files = LogFiles(self.folder, log)
            stop = files.stop_of(segment)
            if self._artifacts:
                for sha256, stored_at_ns in _artifacts_between(files, segment.first, stop).items():
                    self._artifacts.drop(sha256, stored_at_ns)
            keep_from = min(self._needed_at_start(files), stop // BLOCK * BLOCK)
            self._keep_end(segment, pin, keep_from)
            with self.local.locked():
                if read_pin(path) == pin:
                    sync_found(path)  # Whoever wrote the stub may have died before its sync.
                    path.unlink()
                    self.dropped += 1
            self._drop_ends(files, min(keep_from, stop))
        return True

    def _needed_at_start(self, files: LogFiles) -> int:
        """Return the first entry that a daemon reads as it starts: the last few, and what the index lacks."""
        size = head.size if (head := files.commit_before()) else 0
        first = max(0, size - _KEPT_ENTRIES)
        with suppress(sqlite3.Error), Index.open(index_path(self.folder.path, files.log)) as index:
            first = min(first, index.progress().size)
        return before.size if (before := files.commit_before(first)) else 0

    def _keep_end(self, segment: Segment, pin: Pin, keep_from: int) -> None:
        """Keep the frames from the commit before that entry on."""
        with SegmentFile(segment.path, source=ColdSegment(segment.path, pin, self.bucket)) as file:
            assert file.frames
            start = file.frames.offset_of(keep_from - 1)
        self.local.write(
            beside(segment.path, END_OF),
            lambda: self.bucket.chunks(pin.object, start, pin.size),
            lambda: read_pin(segment.path) == pin,
        )

    def _drop_ends(self, files: LogFiles, keep_from: int) -> None:
        """Delete the ends of the segments before the one that has the commit before that entry."""
        needed = beside(files.segment_of(keep_from - 1).path, END_OF).name
        for path in self.folder.ending_in(END_OF):
            if files.log < path.name < needed:
                path.unlink(missing_ok=True)


def outline(file: SegmentFile) -> tuple[Outliner, dict[str, int]]:
    """Read a segment for its outline, and for the artifacts that it names."""
    outliner, artifacts = Outliner(), dict[str, int]()
    for batch in batches_in(file, file.path.name, 1, 0):
        artifacts |= _artifacts_in(outliner.take(batch))
    return outliner, artifacts
