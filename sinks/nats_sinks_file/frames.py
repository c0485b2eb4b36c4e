"""A compressed segment: zstd frames that can each be read alone, then a table of them that other programs skip."""

import io
import os
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from zlib import crc32

import zstandard

from nats_sinks_file.segment_file import Source

FRAME_BYTES = 2**18
NO_ENTRY = 2**64 - 1

_MAX_FRAME_BYTES = 2**20
"""A frame ends with a line, unless that would take it past this."""
_LEVEL = 1
_SKIPPABLE = 0x184D2A5C
_HEADER = struct.Struct("<II")
"""The magic number of a skippable frame, and its length."""
_ROW = struct.Struct("<IIQ")
"""A frame's size, the size of its content, and the index of its first entry."""
_FOOTER = struct.Struct("<II4s")
"""The number of rows, their CRC-32, and the format's version."""
_VERSION = b"NCZ1"


def _pieces(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        data, start = rest + chunk, 0
        while True:
            end = data.find(b"\n", start + FRAME_BYTES, start + _MAX_FRAME_BYTES) + 1 or start + _MAX_FRAME_BYTES
            if end > len(data):
                break
            yield data[start:end]
            start = end
        rest = data[start:]
    if rest:
        yield rest


def _unpacks_to(decompressor: zstandard.ZstdDecompressor, frame: bytes, piece: bytes) -> bool:
    try:
        return decompressor.decompress(frame) == piece
    except zstandard.ZstdError:
        return False


def compress(chunks: Iterable[bytes], first_entry: Callable[[bytes], int | None]) -> Iterator[bytes]:
    """Yield the compressed form of a segment's bytes. `first_entry` finds the first index in whole lines."""
    compressor, decompressor = zstandard.ZstdCompressor(level=_LEVEL, write_checksum=True), zstandard.ZstdDecompressor()
    table, starts_a_line = bytearray(), True
    for piece in _pieces(chunks):
        frame, first = compressor.compress(piece), first_entry(piece) if starts_a_line else None
        if not _unpacks_to(decompressor, frame, piece):  # Now, while both are in the processor's cache.
            raise OSError("A compressed frame does not read back the same")
        table += _ROW.pack(len(frame), len(piece), NO_ENTRY if first is None else first)
        starts_a_line = piece.endswith(b"\n")
        yield frame
    table += _FOOTER.pack(len(table) // _ROW.size, crc32(table), _VERSION)
    yield _HEADER.pack(_SKIPPABLE, len(table)) + table


def _read_table(source: Source) -> list[tuple[int, int, int]] | None:
    """None unless the table is whole and accounts for every byte, so that `zstdcat` can show nothing that we do not."""
    size = source.size
    if size < _HEADER.size + _FOOTER.size:
        return None
    footer = source.read_at(_FOOTER.size, size - _FOOTER.size)
    count, checksum, version = _FOOTER.unpack(footer.ljust(_FOOTER.size))
    length = count * _ROW.size + _FOOTER.size
    if version != _VERSION or (start := size - length - _HEADER.size) < 0:
        return None
    data = source.read_at(size - start - _FOOTER.size, start)
    header, table = data[: _HEADER.size], data[_HEADER.size :]
    if header != _HEADER.pack(_SKIPPABLE, length) or crc32(table) != checksum:
        return None
    rows = list(_ROW.iter_unpack(table))
    is_sound = sum(row[0] for row in rows) == start and all(0 < row[1] <= _MAX_FRAME_BYTES for row in rows)
    return rows if is_sound else None


class Frames(io.RawIOBase):
    """The content of a compressed segment. What is damaged reads as a line of zeros, which no check passes."""

    def __init__(self, file: Source) -> None:
        self._file, self._position = file, 0
        rows = _read_table(file)
        self.has_table = rows is not None
        rows = [(0, 2, NO_ENTRY)] if rows is None else rows
        self._offsets = [0, *accumulate(row[0] for row in rows)]
        self._starts = [0, *accumulate(row[1] for row in rows)]
        self._firsts = [(row[2], number) for number, row in enumerate(rows) if row[2] != NO_ENTRY]
        self._decompressor = zstandard.ZstdDecompressor()
        self._recent: dict[int, bytes] = {}
        self.size = self._starts[-1]

    def bounds(self, index: int) -> tuple[int, int]:
        """Return offsets between which the first entry from `index` on starts. The lower starts a line."""
        after = bisect_left(self._firsts, (index + 1, 0))
        low = self._starts[self._firsts[after - 1][1]] if after else 0
        return low, self._starts[self._firsts[after][1]] if after < len(self._firsts) else self.size

    def offset_of(self, index: int) -> int:
        """Return where, in the compressed bytes, a frame starts before which nothing is read to find that entry."""
        return self._offsets[max(0, bisect_right(self._starts, self.bounds(index)[0]) - 2)]

    def _frame(self, number: int) -> bytes:
        if number not in self._recent:
            if len(self._recent) == 4:
                del self._recent[next(iter(self._recent))]
            self._recent[number] = self._decompress(number)
        return self._recent[number]

    def _decompress(self, number: int) -> bytes:
        offset, size = self._offsets[number], self._starts[number + 1] - self._starts[number]
        frame = self._file.read_at(min(self._offsets[number + 1] - offset, 2 * _MAX_FRAME_BYTES), offset)
        try:
            if zstandard.frame_content_size(frame) == size:  # A frame that claims more would take that memory.
                return self._decompressor.decompress(frame, allow_extra_data=False)
        except zstandard.ZstdError:
            pass
        return bytes(size - 1) + b"\n"

    def read_at(self, size: int, offset: int) -> bytes:
        parts, end = [], min(offset + size, self.size)
        while offset < end:
            number = bisect_right(self._starts, offset) - 1
            start = self._starts[number]
            parts.append(self._frame(number)[offset - start : end - start])
            offset += len(parts[-1])
        return b"".join(parts)

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self.read_at(len(buffer), self._position)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def fileno(self) -> int:
        return self._file.fileno()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        self._file.close()
        super().close()
