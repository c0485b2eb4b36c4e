"""Appends batches to a log's segments, with one sync each."""

import errno
import os
import sys
import time
from contextlib import suppress
from io import BytesIO
from pathlib import Path

from nats_sinks.common.durable import open_private, sync_directory, write_all
from nats_sinks.records.record import Tombstone, decode_entry
from nats_sinks_file.folder import segment_at
from nats_sinks_file.options import FileOptions
from nats_sinks_file.segment_file import Segment, SegmentFile
from nats_sinks_file.segments import MAX_LINE_BYTES, read_line

_CACHED_BYTES = 2**20
_KEPT_BUFFER_BYTES = 2**24


class Appender:
    """After any error it must be closed: a sync that failed once cannot be trusted to fail again."""

    def __init__(self, options: FileOptions, log: str, last: Segment | None) -> None:
        self._options = options
        self._log = log
        self._descriptor: int | None = None
        self._buffer = BytesIO()  # Each batch reuses its memory. A bytearray would copy what it is given twice.
        self.segment = last
        """The one that is open."""
        if last and not last.is_compressed:
            self._open(last.path)

    def _open(self, path: Path, flags: int = 0) -> None:
        self._descriptor = open_private(path, os.O_WRONLY | flags)
        status = os.fstat(self._descriptor)
        self._path, self._identity, self._size = str(path), (status.st_dev, status.st_ino), status.st_size
        self._started_ns = time.time_ns()
        if self._size:
            with SegmentFile(path) as file:
                first = decode_entry(read_line(file))
            self._started_ns = 0 if first is None or isinstance(first, Tombstone) else first.stored_at_ns
        # Whoever made the file may have died before this.
        sync_directory(path.parent)

    def stage(self, lines: list[bytes]) -> None:
        """Add to the next batch, in memory."""
        if max(map(len, lines), default=0) >= MAX_LINE_BYTES:
            raise OSError(errno.EFBIG, f"A record is above {MAX_LINE_BYTES} bytes, which no reader would accept")
        pieces = [b"\n"] * (2 * len(lines))
        pieces[::2] = lines
        self._buffer.writelines(pieces)

    def append(self, first: int, *, may_roll: bool = True) -> int:
        """Make the staged batch, whose first entry is `first`, durable. Returns its size."""
        buffer, size = self._buffer, self._buffer.tell()
        self._buffer = BytesIO()  # So that a batch that fails is not staged twice.
        with buffer.getbuffer() as whole, whole[:size] as data:
            self._write(first, data, may_roll)
        if size <= _KEPT_BUFFER_BYTES:
            self._buffer = buffer
            buffer.seek(0)
        return size

    def _write(self, first: int, data: memoryview, may_roll: bool) -> None:
        self.check_in_place()  # Else we could write over another's bytes, or roll into an empty mount point.
        if self._descriptor is None or (may_roll and self.is_full()):
            self.roll(first)
        assert self._descriptor is not None
        if not self._size:
            self._started_ns = time.time_ns()
        try:
            write_all(self._descriptor, data, self._size)
        except OSError:
            # We still hold these messages. Setting each attempt aside would fill the disk further.
            with suppress(OSError):
                os.ftruncate(self._descriptor, self._size)
            raise
        os.fsync(self._descriptor)
        self._size += len(data)
        self.check_in_place()
        if sys.platform == "linux" and len(data) > _CACHED_BYTES and self._size > 2 * _CACHED_BYTES:
            # A backlog would push the server's own data out of the page cache, and reused pages are faster.
            with suppress(OSError):
                os.posix_fadvise(self._descriptor, 0, self._size - _CACHED_BYTES, os.POSIX_FADV_DONTNEED)

    def roll(self, first: int) -> None:
        """Seal the open segment by beginning the next."""
        self.check_in_place()
        self.close()
        self.segment = segment_at(self._options.directory, self._log, first)
        self._open(self.segment.path, os.O_CREAT | os.O_EXCL)

    @property
    def is_empty(self) -> bool:
        return self._descriptor is None or not self._size

    def reopen(self) -> None:
        """After the open segment may have been replaced on purpose."""
        if self._descriptor is not None:
            self.close()
            self._open(Path(self._path))

    def check_in_place(self) -> None:
        """Writing to a file that was deleted, moved or unmounted succeeds, and stores nothing that counts."""
        if self._descriptor is not None:
            status = os.stat(self._path)  # noqa: PTH116
            if (status.st_dev, status.st_ino) != self._identity or status.st_size != self._size:
                raise OSError(errno.ESTALE, "Something else replaced or changed the open segment", self._path)

    def is_full(self) -> bool:
        old = time.time_ns() - self._started_ns > self._options.segment_seconds * 1e9
        return not self.is_empty and (old or self._size >= self._options.segment_bytes)

    def close(self) -> None:
        if self._descriptor is not None:
            descriptor, self._descriptor = self._descriptor, None
            os.close(descriptor)
