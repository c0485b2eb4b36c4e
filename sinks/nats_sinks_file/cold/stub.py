"""A segment in the bucket: the stub that pins its version, and reading it by ranges."""

from functools import cached_property
from pathlib import Path

import msgspec

from nats_sinks.common.strictjson import NOT_JSON, encode
from nats_sinks.errors import StoreUnavailable
from nats_sinks_file.cold.bucket import Bucket, Gone, Upload, Version
from nats_sinks_file.cold.outline import Outline

STUB, END_OF, PURGE = ".cold", ".end", ".purge"

_TABLE_BYTES = 2**13
_MAX_AHEAD_BYTES = 2**22
_CACHED_READS = 16


class Pin(msgspec.Struct, tag_field="schema", tag="nats_sinks.cold.v1", frozen=True):
    """The version that was uploaded. Readers read no other."""

    url: str
    name: str
    version: str
    etag: str
    size: int
    sha256: str
    stored_at_ns: int = 0
    """Of the segment's last entry. Its local copy's age counts from then."""

    @classmethod
    def of(cls, bucket: Bucket, version: Version, sha256: str, stored_at_ns: int = 0) -> Pin:
        return cls(bucket.url, *version, sha256, stored_at_ns)

    @classmethod
    def of_upload(cls, bucket: Bucket, upload: Upload) -> Pin:
        return cls.of(bucket, upload.version, upload.sha256)

    @property
    def object(self) -> Version:
        return Version(self.name, self.version, self.etag, self.size)

    def stub(self, outline: bytes = b"") -> list[bytes]:
        return [encode(self), b"\n", outline]


def beside(segment: Path, suffix: str) -> Path:
    """Return the path of a segment's stub, its end or its mark, given any file of that segment."""
    return segment.with_name(".".join(segment.name.split(".")[:2]) + suffix)


def stub_name(segment: str) -> str:
    return segment.partition(".jsonl")[0] + STUB


def read_pin(segment: Path) -> Pin | None:
    """None if the segment has no stub."""
    try:
        with (path := beside(segment, STUB)).open("rb") as file:
            return msgspec.json.decode(file.readline(2**13), type=Pin)
    except FileNotFoundError:
        return None
    except NOT_JSON:
        raise StoreUnavailable(f"{path} is damaged. `nats-sink recover CONFIG` makes it again.") from None


def require_bucket_of(pin: Pin, bucket: Bucket | None) -> Bucket:
    if bucket is None or bucket.url != pin.url:
        raise StoreUnavailable(f"{pin.name} was uploaded to {pin.url}. Set sink.cold.url to that again.")
    return bucket


class ColdSegment:
    """The bytes of a pinned version. If that is gone they read as none, which is damage to a reader."""

    def __init__(self, path: Path, pin: Pin, bucket: Bucket | None) -> None:
        self.path, self.pin, self.size, self._bucket = path, pin, pin.size, bucket
        self._reads: list[tuple[int, bytes]] = []
        self._in_a_row = 0

    @cached_property
    def outline(self) -> Outline | None:
        try:
            return Outline.parse(beside(self.path, STUB).read_bytes().partition(b"\n")[2])
        except FileNotFoundError:
            return None

    @cached_property
    def end(self) -> bytes:
        """The last bytes, if they are kept on disk."""
        try:
            data = beside(self.path, END_OF).read_bytes()
        except FileNotFoundError:
            return b""
        return data if read_pin(self.path) == self.pin else b""

    def read_at(self, size: int, offset: int) -> bytes:
        stop = min(offset + size, self.size)
        if offset >= stop:
            return b""
        for start, data in (self.size - len(self.end), self.end), *self._reads:
            if start <= offset and stop <= start + len(data):
                return data[offset - start : stop - start]
        # A scan reads ahead by as much as it has read, so a lookup fetches at most twice what it needs.
        last_start, last = self._reads[-1] if self._reads else (0, b"")
        self._in_a_row = self._in_a_row + len(last) if last_start < offset <= last_start + len(last) else 0
        start = min(offset, max(0, self.size - _TABLE_BYTES))
        end = min(self.size, stop + min(self._in_a_row, _MAX_AHEAD_BYTES))
        try:
            data = b"".join(require_bucket_of(self.pin, self._bucket).chunks(self.pin.object, start, end))
        except Gone:
            return b""
        small = [read for read in self._reads[-_CACHED_READS:] if len(read[1]) < _MAX_AHEAD_BYTES // 4]
        self._reads = [*small, (start, data)]
        return data[offset - start : stop - start]

    def fileno(self) -> int:
        raise OSError(f"{self.path.name} is only in the bucket")

    def close(self) -> None:
        """What was read stays, for the next reader of this segment."""
