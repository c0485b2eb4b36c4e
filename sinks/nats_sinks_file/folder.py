"""A store's directory, and which segments it has. It is listed again only once it has changed."""

import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from nats_sinks.store.chain import LOG_ID_PATTERN
from nats_sinks_file.segment_file import COMPRESSED, Segment

_NAME = re.compile(rf"({LOG_ID_PATTERN})\.([0-9]{{12}})\.jsonl(?:\.zst)?")
_NAMES = re.compile(rf"/{_NAME.pattern}(?=/)")
# Two changes within one tick of the file system's clock leave the same time on the directory.
_TICK_NS = 25 * 10**6
_COARSE_TICK_NS = 2 * 10**9


def segment_at(directory: Path, log: str, first: int) -> Segment:
    return Segment(first, directory / plain_name(log, first))


def plain_name(log: str, first: int) -> str:
    return f"{log}.{first:012d}.jsonl"


def is_segment_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


class Listing(NamedTuple):
    names: frozenset[str]
    """Of all files."""
    firsts: dict[str, list[int]]
    """By log, the first entry of each segment. Both are in order."""

    def updated(self, names: frozenset[str]) -> "Listing":
        if self.names and not any(map(_NAME.fullmatch, names ^ self.names)):
            return Listing(names, self.firsts)
        firsts: dict[str, set[int]] = {}
        for log, first in _NAMES.findall(f"/{'/'.join(names)}/"):
            firsts.setdefault(log, set()).add(int(first))
        return Listing(names, {log: sorted(firsts[log]) for log in sorted(firsts)})


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._listing = Listing(frozenset(), {})
        self._listed_at: tuple[int, int, int] | None = None

    def listing(self) -> Listing:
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
        name = plain_name(log, first)
        return Segment(first, self.path / (name if name in listing.names else name + COMPRESSED))

    def strays(self) -> list[Path]:
        """Return what looks like a segment, here or below, and belongs to no log."""
        others = (self.path / name for name in self.listing().names if not _NAME.fullmatch(name))
        paths = [path for other in others for path in (other, *(other.rglob("*") if other.is_dir() else ()))]
        return sorted(path for path in paths if path.name.endswith((".jsonl", ".jsonl" + COMPRESSED)))
