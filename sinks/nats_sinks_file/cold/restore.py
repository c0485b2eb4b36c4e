"""For `recover`: brings a directory and its bucket together again, after a restore, a loss or damage to either.

A local copy is never given up for what the bucket has, unless that goes on from it.
"""

import logging
import os
from collections.abc import Collection, Iterator
from contextlib import closing, suppress

from msgspec.structs import replace

from nats_sinks.common.durable import open_private, replace_file, sync_directory
from nats_sinks.errors import IntegrityError, StoreUnavailable
from nats_sinks_file import recovery
from nats_sinks_file.cold.bucket import Upload, Version
from nats_sinks_file.cold.stub import END_OF, PURGE, STUB, ColdSegment, Pin, beside, read_pin, require_bucket_of
from nats_sinks_file.cold.tier import FileColdTier, labels_of, outline
from nats_sinks_file.folder import log_and_first, segment_at
from nats_sinks_file.locks import WriterLock
from nats_sinks_file.segment_file import COMPRESSED, Segment, SegmentFile
from nats_sinks_file.segments import LogFiles, commit_in

logger = logging.getLogger(__name__)


class Restorer:
    def __init__(self, tier: FileColdTier, closed: Collection[str]) -> None:
        """Nothing is added to the end of a log that is `closed`."""
        self._tier, self._closed = tier, closed
        self._folder, self._bucket, self._local = tier.folder, tier.bucket, tier.local
        self._taken = self._again = 0

    def run(self) -> Iterator[str]:
        """Yield what was done."""
        self._remove_damaged_stubs()
        with self._tier.turn():
            objects = self._bucket.objects()
            names = {*objects, *(f"{stub.stem}.jsonl{COMPRESSED}" for stub in self._folder.ending_in(STUB))}
            had, diverged = {log: LogFiles(self._folder, log) for log in self._folder.log_ids()}, set[str]()
            for name in sorted(name for name in names if name.endswith(COMPRESSED)):
                if (parts := log_and_first(name)) and parts[0] not in diverged:
                    log, segment = parts[0], Segment(parts[1], self._folder.path / name)
                    if not self._match(log, segment, objects.get(name, []), had.get(log)):
                        diverged.add(log)
        for stub in self._folder.ending_in(STUB):
            if parts := log_and_first(stub.name):
                self._complete(*parts)
        if self._taken:
            yield f"Took {self._taken:,} segments from {self._bucket.url}."
        if self._again:
            yield f"{self._again:,} segments will be uploaded again. `nats-sink archive CONFIG` does that now."

    def _remove_damaged_stubs(self) -> None:
        for stub in self._folder.ending_in(STUB):
            try:
                read_pin(stub)
            except StoreUnavailable:
                self._bucket.stems()  # Not while it cannot be made again.
                stub.unlink()

    def _match(self, log: str, segment: Segment, versions: list[Version], had: LogFiles | None) -> bool:
        """Reconcile one segment with its object. False if the log is not the bucket's from here on."""
        path, pin = segment.path, read_pin(segment.path)
        has_copy = path.exists() or path.with_suffix("").exists()
        if pin:
            require_bucket_of(pin, self._bucket)
        if pin and pin.object in versions:
            if self._bucket.fault(pin.object, pin.sha256, read=has_copy):
                with suppress(IntegrityError):  # There is no sound copy, as `verify` will say.
                    self._local.fetch(segment)
                    self._local.unpin(segment)
                    self._again += 1
            return True
        upload = self._bucket.uploaded(versions)
        if has_copy:
            return self._match_copy(log, segment, upload, was_pinned=pin is not None)
        if upload:
            last = had.firsts[-1] if had else -1
            if segment.first > last and log in self._closed:
                return False
            before = had.segment_of(segment.first) if had and not pin else None
            if had and before and before.first < segment.first < had.stop_of(before):
                return False  # The directory has these entries in other segments.
            self._take(segment, upload, versions)
        return True

    def _match_copy(self, log: str, segment: Segment, upload: Upload | None, *, was_pinned: bool) -> bool:
        with closing(WriterLock(self._folder.path)):
            files = LogFiles(self._folder, log)
            copy, stop = files.segment_of(segment.first), files.stop_of(files.segment_of(segment.first))
            head = files.commit_before(stop)
            is_empty = stop == copy.first
            if upload and upload.sha256 and (is_empty or not labels_of(head).items() <= upload.labels.items()):
                return copy == files.last and log not in self._closed and self._take_longer(copy, upload, files)
            if upload and copy == files.last and not copy.is_compressed and not is_empty:
                os.close(open_private(segment_at(self._folder.path, log, stop).path, os.O_WRONLY | os.O_CREAT))
                sync_directory(self._folder.path)
            if upload or was_pinned:
                # The two may differ by an erasure. If the bucket's is the later, `recover` goes on to repeat it.
                self._local.supersede(segment)
                self._again += was_pinned
        return True

    def _take_longer(self, copy: Segment, upload: Upload, files: LogFiles) -> bool:
        """Replace the last segment of an older backup with the bucket's, if that has grown from it."""
        head, path = files.commit_before(), copy.compressed_path
        if head and head.size > copy.first:
            with SegmentFile(path, source=ColdSegment(path, Pin.of_upload(self._bucket, upload), self._bucket)) as file:
                theirs = commit_in(file, head.size)
            if copy.is_compressed or not (theirs and theirs.checkpoint == head.checkpoint):
                return False
        self._take(copy, upload, self._bucket.versions(path.name))
        if size := copy.path.stat().st_size:
            recovery.set_aside(copy, recovery.Tail(0, 0, size, None, False))
        copy.path.unlink()
        sync_directory(self._folder.path)
        return True

    def _take(self, segment: Segment, upload: Upload, versions: list[Version]) -> None:
        with self._local.locked():
            beside(segment.path, END_OF).unlink(missing_ok=True)
            if upload.revision > 0 and len(versions) > 1:
                replace_file(beside(segment.path, PURGE), [])
            replace_file(beside(segment.path, STUB), Pin.of_upload(self._bucket, upload).stub())
        self._taken += 1

    def _complete(self, log: str, first: int) -> None:
        """Give a stub its outline. The local copy that this takes stays for as long as any other."""
        path = segment_at(self._folder.path, log, first).compressed_path
        if not (pin := read_pin(path)) or ColdSegment(path, pin, self._bucket).outline:
            return
        segment = Segment(first, path)
        try:
            self._local.fetch(segment)
        except IntegrityError as error:
            logger.warning("%s", error)
            return
        with suppress(FileNotFoundError), SegmentFile(path) as file:
            outliner, _ = outline(file)
            whole = replace(pin, stored_at_ns=outliner.newest_ns)
            stub = whole.stub(outliner.finish())
            if self._local.write(beside(path, STUB), lambda: stub, lambda: read_pin(path) == pin):
                self._tier.drop(log, segment, whole)
