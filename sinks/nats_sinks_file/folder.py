"""A store's directory, and which segments it has. It is listed again only once it has changed."""

import logging
import os
import re
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from nats_sinks.errors import StoreUnavailable
from nats_sinks.store.chain import LOG_ID_PATTERN
from nats_sinks_file.cold.bucket import Bucket, Version
from nats_sinks_file.cold.stub import ColdSegment, Pin, read_pin, stub_name
from nats_sinks_file.segment_file import COMPRESSED, Segment

_NAME = re.compile(rf"({LOG_ID_PATTERN})\.([0-9]{{12}})\.(?:jsonl|jsonl\.zst|cold)")
_NAMES = re.compile(rf"/{_NAME.pattern}(?=/)")
# Two changes within one tick of the file system's clock leave the same time on the directory.
_TICK_NS = 25 * 10**6
_COARSE_TICK_NS = 2 * 10**9
_OPEN_COLD_SEGMENTS = 8

logger = logging.getLogger(__name__)


def segment_at(directory: Path, log: str, first: int) -> Segment:
    return Segment(first, directory / f"{stem_of(log, first)}.jsonl")


def stem_of(log: str, first: int) -> str:
    return f"{log}.{first:012d}"


def log_and_first(name: str) -> tuple[str, int] | None:
    """Read the name of a segment or of its stub."""
    return (parts[1], int(parts[2])) if (parts := _NAME.fullmatch(name)) else None


def is_segment_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def is_log_id(text: str) -> bool:
    return bool(re.fullmatch(LOG_ID_PATTERN, text))


class Listing(NamedTuple):
    names: frozenset[str]
    """Of all files."""
    firsts: dict[str, list[int]]
    """By log, the first entry of each segment. Both are in order."""

    def updated(self, names: frozenset[str]) -> Listing:
        if self.names and not any(map(_NAME.fullmatch, names ^ self.names)):
            return Listing(names, self.firsts)
        firsts: dict[str, set[int]] = {}
        for log, first in _NAMES.findall(f"/{'/'.join(names)}/"):
            firsts.setdefault(log, set()).add(int(first))
        return Listing(names, {log: sorted(firsts[log]) for log in sorted(firsts)})


_EMPTY = Listing(frozenset(), {})


class Folder:
    def __init__(self, path: Path, bucket: Bucket | None = None) -> None:
        self.path, self.bucket = path, bucket
        self.bucket_may_stand_in = False
        """Whether to read the bucket alone if the directory has no log. That is never so for a writer."""
        self._listing = _EMPTY
        self._listed_at: tuple[int, int, int] | None = None
        self._in_bucket: tuple[Listing, dict[str, list[Version]]] | None = None
        self._cold: dict[Path, ColdSegment] = {}

    @contextmanager
    def faults(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            advice = "Check that it is mounted, has space, and that this user may use it"
            raise StoreUnavailable(f"Cannot use the store {self.path}: {error}. {advice}.") from error

    def exists(self) -> bool:
        return self.path.exists() or self.is_bucket_alone()

    def listing(self) -> Listing:
        return self._bucket_listing()[0] if self.is_bucket_alone() else self._directory_listing()

    def _directory_listing(self) -> Listing:
        if (stamp := self._stamp()) != self._listed_at:
            changed_ns = stamp[-1]
            age_ns = time.clock_gettime_ns(time.CLOCK_REALTIME) - changed_ns
            names = os.listdir(self.path)  # noqa: PTH208
            if self._stamp() != stamp:  # A listing can miss both names of one that is being compressed.
                names += os.listdir(self.path)  # noqa: PTH208
            self._listing = self._listing.updated(frozenset(names))
            self._listed_at = stamp if age_ns > (_TICK_NS if changed_ns % 10**9 else _COARSE_TICK_NS) else None
        return self._listing

    def _stamp(self) -> tuple[int, int, int]:
        status = self.path.stat()
        return status.st_ino, status.st_mtime_ns, status.st_ctime_ns

    def log_ids(self) -> list[str]:
        return list(self.listing().firsts)

    def ending_in(self, suffix: str) -> list[Path]:
        return [self.path / name for name in sorted(name for name in self.listing().names if name.endswith(suffix))]

    def segment(self, listing: Listing, log: str, first: int) -> Segment:
        """Of twins, the plain one counts."""
        name = f"{stem_of(log, first)}.jsonl"
        if name not in listing.names:
            name += COMPRESSED
        return Segment(first, self.path / name, name not in listing.names, self.cold_segment)

    def strays(self) -> list[Path]:
        """Return what looks like a segment, here or below, and belongs to no log."""
        others = (self.path / name for name in self.listing().names if not _NAME.fullmatch(name))
        paths = [path for other in others for path in (other, *(other.rglob("*") if other.is_dir() else ()))]
        return sorted(path for path in paths if path.name.endswith((".jsonl", ".jsonl" + COMPRESSED)))

    # The bucket

    def is_bucket_alone(self) -> bool:
        if not (self.bucket and self.bucket_may_stand_in) or (self.path.exists() and self._directory_listing().firsts):
            return False
        return bool(self._bucket_listing()[0].firsts)

    def _bucket_listing(self) -> tuple[Listing, dict[str, list[Version]]]:
        assert self.bucket
        if self._in_bucket is None:
            objects = {
                name: versions
                for name, versions in self.bucket.objects().items()
                if is_segment_name(name) and name.endswith(COMPRESSED) and any(each.etag for each in versions)
            }
            stubs = frozenset(map(stub_name, objects))
            self._in_bucket = _EMPTY.updated(stubs), objects
            if objects:
                logger.warning("%s has no log, so %s is read, which has no index.", self.path, self.bucket.url)
        return self._in_bucket

    def cold_segment(self, segment: Segment) -> ColdSegment | None:
        """Return the segment as the bucket has it. None if it has no stub."""
        path = segment.compressed_path
        known = self._cold.pop(path, None)
        if self.bucket and self.is_bucket_alone():
            upload = None if known else self.bucket.uploaded(self._bucket_listing()[1].get(path.name, []))
            pin = Pin.of_upload(self.bucket, upload) if upload else known and known.pin
        else:
            pin = read_pin(path)
        if not pin:
            return None
        if len(self._cold) == _OPEN_COLD_SEGMENTS:
            del self._cold[next(iter(self._cold))]
        self._cold[path] = known if known and known.pin == pin else ColdSegment(path, pin, self.bucket)
        return self._cold[path]
