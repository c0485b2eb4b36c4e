"""Names and opens one segment, plain or compressed. Either way it reads as the same lines."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol

lazy from nats_sinks_file.frames import Frames

COMPRESSED = ".zst"

_CHUNK_BYTES = 2**19


class Source(Protocol):
    """The bytes of a compressed segment, wherever they are."""

    size: int

    def read_at(self, size: int, offset: int) -> bytes: ...

    def fileno(self) -> int: ...

    def close(self) -> None: ...


class _LocalSource(io.FileIO):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.size = os.fstat(self.fileno()).st_size

    def read_at(self, size: int, offset: int) -> bytes:
        return os.pread(self.fileno(), size, offset)


class SegmentFile(io.BufferedReader):
    def __init__(
        self,
        path: Path,
        buffer_size: int = io.DEFAULT_BUFFER_SIZE,
        *,
        is_compressed: bool = False,
        source: Source | None = None,
    ) -> None:
        self.path = path
        self.frames: Frames | None = None
        if is_compressed or path.suffix == COMPRESSED:
            self.frames = Frames(source or _LocalSource(path))
        super().__init__(self.frames or io.FileIO(path), buffer_size)

    @property
    def size(self) -> int:
        return self.frames.size if self.frames else os.fstat(self.fileno()).st_size

    def read_at(self, size: int, offset: int) -> bytes:
        return self.frames.read_at(size, offset) if self.frames else os.pread(self.fileno(), size, offset)

    def chunks(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        end = self.size if end is None else end
        for offset in range(start, end, _CHUNK_BYTES):
            yield self.read_at(min(_CHUNK_BYTES, end - offset), offset)

    def bounds(self, index: int) -> tuple[int, int]:
        """Return offsets between which to search for an entry. The lower starts a line."""
        return self.frames.bounds(index) if self.frames else (0, self.size)


class Segment(NamedTuple):
    first: int
    """The index of its first entry."""
    path: Path
    is_cold: bool = False
    """It had no local copy when it was listed."""
    in_bucket: Callable[[Segment], Source | None] | None = None

    @property
    def is_compressed(self) -> bool:
        return self.path.suffix == COMPRESSED

    @property
    def compressed_path(self) -> Path:
        return self.path if self.is_compressed else self.path.with_name(self.path.name + COMPRESSED)

    def open(self, buffer_size: int = io.DEFAULT_BUFFER_SIZE) -> SegmentFile:
        """Open it as it is now. It may have been compressed, dropped or fetched since it was listed."""
        for path in self.path, self.compressed_path:
            with suppress(FileNotFoundError):
                return SegmentFile(path, buffer_size)
        source = self.in_bucket(self) if self.in_bucket else None
        return SegmentFile(self.compressed_path if source else self.path, buffer_size, source=source)


def have_same_content(one: SegmentFile, other: SegmentFile) -> bool:
    return one.size == other.size and all(map(bytes.__eq__, one.chunks(), other.chunks(), strict=False))
