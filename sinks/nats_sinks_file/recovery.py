"""Puts the end of a log in order after a crash. It destroys nothing and signs nothing."""

import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from nats_sinks.common.durable import PARTIAL_SUFFIX, make_directory, replace_file, sync_directory, write_all
from nats_sinks.ledger.commit import Commit
from nats_sinks.store.reader import OnDamage, Reader
from nats_sinks.store.storage import Storage
from nats_sinks_file.folder import Folder
from nats_sinks_file.segment_file import Segment
from nats_sinks_file.segments import LogFiles, commits_backwards

SET_ASIDE = "set-aside"

_TAIL_NAME = re.compile(r"[0-9a-f.-]+\.tail")


class Tail(NamedTuple):
    """The end of a log's last segment."""

    batch_start: int
    """Where the last complete batch starts."""
    end: int
    """Where it ends. What follows was never acknowledged."""
    size: int
    head: Commit | None
    damaged: bool
    """The last batch is complete, but its commit line is malformed."""


def read_tail(segment: Segment, known_durable: int) -> Tail:
    """`known_durable` is the log's size in the state directory."""
    with segment.open() as file:
        size = file.size
        commits = commits_backwards(file, size)
        (head, end), (before, start) = next(commits, (None, 0)), next(commits, (None, 0))
        # A power cut can keep a batch's last block and lose an earlier one, which then reads as zeros.
        # We never write a zero byte, and only the very last write can be torn.
        unsure = (
            not segment.is_compressed and end == size and (before.size if before else segment.first) >= known_durable
        )
        if unsure and any(0 in chunk for chunk in file.chunks(start, end)):
            head, end, start = before, start, next(commits, (None, 0))[1]
    # A compressed segment was whole when it was sealed, so whatever follows its last commit is damage.
    is_damaged = (head is None and end > 0) or (segment.is_compressed and end < size)
    return Tail(start, end, size, head, is_damaged)


def misnamed(files: LogFiles, last: Segment) -> str | None:
    """Entries are found by their segment's name, so any that were added under a wrong one would be hidden."""
    earlier = (files.segment_of(first) for first in reversed(files.firsts[:-1]))
    size = next((stop for segment in earlier if (stop := files.stop_of(segment)) != segment.first), 0)
    return None if size == last.first else f"{last.path.name} does not follow on from the {size} entries before it"


def tails_set_aside(directory: Path) -> dict[str, int]:
    """The size of each, by its path in the store."""
    paths = sorted((directory / SET_ASIDE).glob("*.tail"))
    return {f"{SET_ASIDE}/{path.name}": path.stat().st_size for path in paths if _TAIL_NAME.fullmatch(path.name)}


def unrecorded_tails(directory: Path, storage: Storage) -> dict[str, int]:
    """Return those of them that no notice names."""
    if tails := tails_set_aside(directory):
        for _, notice in Reader(storage, (), OnDamage.SKIP).notices("set_aside"):
            tails.pop(notice.data.get("file", ""), None)
    return tails


def set_aside(segment: Segment, tail: Tail) -> Path:
    """Move what follows the last complete batch out of the log. Safe to repeat after a crash."""
    folder = segment.path.parent / SET_ASIDE
    make_directory(folder)
    target = folder / f"{segment.path.stem}.{tail.end}.{time.time_ns()}.tail"
    with segment.open() as source, segment.path.open("r+b") as file:
        replace_file(target, source.chunks(tail.end, tail.size))
        os.ftruncate(file.fileno(), tail.end)
        os.fsync(file.fileno())
    return target


def make_durable(segment: Segment, tail: Tail) -> None:
    """Write the last batch again. After a failed fsync it is in the cache, marked clean, and maybe not on disk."""
    with segment.open() as source, segment.path.open("r+b") as file:
        offset = tail.batch_start
        for chunk in source.chunks(tail.batch_start, tail.end):
            write_all(file.fileno(), chunk, offset)
            offset += len(chunk)
        os.fsync(file.fileno())
    sync_directory(segment.path.parent)


def remove_partial_files(folder: Folder) -> None:
    """These are copies that a crash cut short. Their originals are still in place."""
    for path in *folder.ending_in(PARTIAL_SUFFIX), *(folder.path / SET_ASIDE).glob(f"*{PARTIAL_SUFFIX}"):
        path.unlink(missing_ok=True)
