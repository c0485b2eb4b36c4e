"""Compresses sealed segments. The slow part needs no lock, so it never delays a commit.

    1. Write the compressed copy under a partial name, unpacking each frame to check it. Sync it, and read it back.
    2. Under the writer's lock, unless the segment has changed: give the copy its name, and sync the directory.
    3. Remove the plain segment.

A crash before 2 leaves a partial file, and one before 3 leaves twins. The next writer removes either.
"""

import logging
import os
import secrets
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from hashlib import file_digest, sha256
from pathlib import Path

from nats_sinks.common.durable import PARTIAL_SUFFIX, open_private, sync_directory, write_all
from nats_sinks_file import segments
from nats_sinks_file.folder import Folder, is_segment_name
from nats_sinks_file.segment_file import COMPRESSED, Segment, SegmentFile, have_same_content
lazy from nats_sinks_file import frames

_RETRY_SECONDS = 60

logger = logging.getLogger(__name__)


def compressed(chunks: Iterator[bytes]) -> Iterator[bytes]:
    return frames.compress(chunks, segments.first_entry_index)


def uncompressed_segments(folder: Folder) -> list[Segment]:
    """Return the sealed ones, oldest first. A log's last segment is not sealed, except for a bucket in a closed log."""
    plain, found = _plain_segments(folder), []
    firsts = folder.listing().firsts
    for path in plain:
        log, first, _ = path.name.split(".")
        segment = Segment(int(first), path)
        is_sealed = segment.first < firsts.get(log, [0])[-1]
        if not is_sealed and folder.bucket and log < max(firsts, default=log):
            with suppress(FileNotFoundError):
                is_sealed = path.stat().st_size > 0
        if is_sealed and not segment.compressed_path.exists():
            found.append(segment)
    return found


def _plain_segments(folder: Folder) -> list[Path]:
    return [path for path in folder.ending_in(".jsonl") if is_segment_name(path.name)]


class Copy:
    """A sealed segment's compressed copy, made and checked, that does not have its name yet."""

    def __init__(self, segment: Segment, cancelled: threading.Event | None = None) -> None:
        self._segment = segment
        name = f"{segment.path.stem}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}"
        self._partial = segment.path.with_name(name)
        with ExitStack() as self._resources:
            # This first: an erasure that comes later then removes it, and one that came earlier is in the source.
            descriptor = open_private(self._partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
            self._resources.callback(self._partial.unlink, missing_ok=True)
            self._resources.callback(os.close, descriptor)
            self._source = self._resources.enter_context(SegmentFile(segment.path))
            self.plain_bytes, self.bytes = self._source.size, 0
            written = sha256()
            for frame in compressed(self._source.chunks()):
                if cancelled and cancelled.is_set():
                    raise InterruptedError
                write_all(descriptor, frame, self.bytes)
                written.update(frame)
                self.bytes += len(frame)
            os.fsync(descriptor)
            with SegmentFile(self._partial, is_compressed=True) as copy, self._partial.open("rb") as raw:
                if copy.size != self.plain_bytes or file_digest(raw, sha256).digest() != written.digest():
                    raise OSError(f"The compressed copy of {segment.path} does not read back the same")
            self._resources = self._resources.pop_all()

    def put_in_place(self) -> bool:
        """Call it under the writer's lock. False if an erasure, or someone else's copy, came first."""
        path = self._segment.path
        with suppress(FileNotFoundError):
            status = path.stat()
            if os.path.samestat(status, os.fstat(self._source.fileno())) and status.st_size == self.plain_bytes:
                self._partial.replace(self._segment.compressed_path)
                sync_directory(path.parent)
                path.unlink()
                return True
        return False

    def close(self) -> None:
        """The plain segment's space is freed only now, which can take a while."""
        self._resources.close()


def _twins(folder: Folder) -> Iterator[tuple[Path, Path]]:
    names = folder.listing().names
    for path in _plain_segments(folder):
        if path.name + COMPRESSED in names:
            yield path, path.with_name(path.name + COMPRESSED)


def _are_same(plain: Path, twin: Path) -> bool:
    with SegmentFile(plain) as one, SegmentFile(twin) as other:
        return have_same_content(one, other)


def finish_after_crash(folder: Folder) -> None:
    """Remove each compressed twin that adds nothing. It is made again if compression is still on."""
    for plain, twin in _twins(folder):
        if _are_same(plain, twin):
            with plain.open("rb") as file:
                os.fsync(file.fileno())  # Someone may just have unpacked it.
            sync_directory(folder.path)
            twin.unlink()
            sync_directory(folder.path)


def differing_twins(folder: Folder) -> list[Path]:
    """Return compressed segments that a plain one of other content hides, as after a restore over the store."""
    found = []
    for plain, twin in _twins(folder):
        with suppress(FileNotFoundError):
            if not _are_same(plain, twin):
                found.append(twin)
    return found


class BackgroundCompression:
    """Makes one copy at a time on a thread of its own."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._due: list[Segment] = []
        self._listed_with: Segment | None = None
        self._making: Future[Copy] | None = None
        self._thread: threading.Thread | None = None
        self._cancelled = threading.Event()
        self._retry_at = 0.0

    def step(self, open_segment: Segment | None) -> None:
        """Call it often, under the writer's lock."""
        if self._making and not self._making.done():
            return
        done = None
        try:
            if making := self._making:
                self._making = None
                if not (done := making.result()).put_in_place():
                    self._listed_with = None
        except FileNotFoundError:  # Another writer had a turn, and took the copy for a crash's.
            self._listed_with = None
        except OSError as error:
            logger.warning("Cannot compress a segment, and will try again in %d s: %s.", _RETRY_SECONDS, error)
            self._listed_with, self._retry_at = None, time.monotonic() + _RETRY_SECONDS
        self._start(done, self._next_due(open_segment))

    def _next_due(self, open_segment: Segment | None) -> Segment | None:
        if time.monotonic() < self._retry_at:
            return None
        if not self._due and self._listed_with != open_segment:
            self._due, self._listed_with = uncompressed_segments(self._folder)[::-1], open_segment
        return self._due.pop() if self._due else None

    def _start(self, done: Copy | None, segment: Segment | None) -> None:
        if not (done or segment):
            return
        making = self._making = Future() if segment else None

        def work() -> None:
            with suppress(OSError):
                if done:
                    done.close()
            if making and segment:
                try:
                    making.set_result(Copy(segment, self._cancelled))
                except Exception as error:
                    making.set_exception(error)

        self._thread = threading.Thread(target=work, name="compression", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._cancelled.set()
        if self._thread:
            self._thread.join(1)
        if self._making and self._making.done() and not self._making.exception():
            self._making.result().close()
