"""Answers lookups in one log: from the index as far as it can be trusted, and from the segments for the rest."""

import logging
import sqlite3
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from nats_sinks.common.ranges import merge
from nats_sinks.common.strictjson import encode
from nats_sinks.records.record import Entry, Notice, Record, Tombstone, count_statuses, decode_entry
from nats_sinks_file.index import BLOCK, SEQUENCE_GROUP, Index, Progress, delivery_key, index_path
from nats_sinks_file.indexer import Indexer, matches_log
from nats_sinks_file.segments import LogFiles

logger = logging.getLogger(__name__)


def candidates(directory: Path, log: str, key: str, text: str, start: int, live: Indexer | None) -> Iterator[Entry]:
    """In order, committed entries from `start` on, among them all that are indexed by `key` and hold `text`."""
    blocks, indexed = _blocks(directory, log, key, start, live)
    files = LogFiles(directory, log)  # After the index, so that it lists every segment that the index covers.
    size = head.size if (head := files.commit_before()) else 0
    needle, warned = encode(text)[1:-1], False
    for first, last in merge([*((block * BLOCK, block * BLOCK + BLOCK - 1) for block in blocks), (indexed, size - 1)]):
        for line in files.lines(max(first, start), min(last + 1, size)):
            if needle not in line or not line.endswith(b"\n"):
                continue
            if (entry := decode_entry(line)) is None:
                if not warned:
                    logger.warning("Leaving out damaged lines of log %s. `nats-sink verify CONFIG` says where.", log)
                warned = True
            elif entry.log_index < size:  # A writer may have finished the line after the last commit meanwhile.
                yield entry


def _blocks(directory: Path, log: str, key: str, start: int, live: Indexer | None) -> tuple[list[int], int]:
    """The blocks that may hold `key`, and how many entries the index covers."""
    try:
        if live:
            return list(live.blocks(key, start, live.done.size)), live.done.size
        with Index.open(index_path(directory, log)) as index:
            progress = index.progress()
            if not matches_log(progress, LogFiles(directory, log)):
                raise sqlite3.DatabaseError("it was made from other segments")
            return list(index.blocks(key, start, progress.size)), progress.size
    except sqlite3.Error as error:
        advice = "`nats-sink recover CONFIG` rebuilds it"
        logger.warning("Reading all of log %s, as its index cannot be used: %s. %s.", log, error, advice)
        return [], 0


def counts(directory: Path, log: str) -> Counter[str]:
    progress = Progress()
    with suppress(sqlite3.Error), Index.open(index_path(directory, log)) as index:
        if matches_log(saved := index.progress(), LogFiles(directory, log)):
            progress = saved
    files = LogFiles(directory, log)
    found = count_statuses(files.entries(progress.size, head.size if (head := files.commit_before()) else 0))
    found.update(progress.statuses)
    return found


def deliveries(
    directory: Path, log: str, index: Indexer, groups: Iterable[tuple[str, int]]
) -> Iterator[Record | Tombstone]:
    """In order, the entries of every block that has a message of these streams and groups of sequences."""
    size = index.done.size
    blocks = {block for group in groups for block in index.blocks(delivery_key(*group), 0, size)}
    files = LogFiles(directory, log)
    for first, last in merge((block, block) for block in blocks):
        for entry in map(decode_entry, files.lines(first * BLOCK, min((last + 1) * BLOCK, size))):
            if entry is not None and not isinstance(entry, Notice):
                yield entry


def group_of(stream: str, sequence: int) -> tuple[str, int]:
    return stream, sequence // SEQUENCE_GROUP
