"""Keeps a log's index up to date. The index may lag: whoever uses it reads the rest from the segments."""

import logging
import os
import sqlite3
import time
from array import array
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from zlib import crc32

from msgspec.structs import replace

from nats_sinks.common.durable import open_private
from nats_sinks.common.strictjson import encode
from nats_sinks.ledger.commit import Commit, decode_commit
from nats_sinks.ledger.tree import Tree
from nats_sinks.records.record import Entry, Notice, Record, count_statuses, decode_entry
from nats_sinks.store.chain import Signed
from nats_sinks.store.checks import hash_lines
from nats_sinks.store.storage import in_parts
from nats_sinks.store.verdicts import Settled
from nats_sinks_file import index
from nats_sinks_file.index import BLOCK, BLOCK_HEIGHT, BUCKETS, RUN, RUN_BLOCKS, Index, Progress
from nats_sinks_file.segments import LogFiles

# A save rewrites up to a megabyte, so it waits for one of these. Until then readers scan what is unsaved.
_SAVE_SECONDS = 30
_SAVE_BYTES = 4 * 2**20
_MIN_SAVE_SECONDS = 1
_PAGE_BYTES = 4096
# A rebuild inserts this many identities at once, so that several share each visit to a page.
_CLAIMS_AT_ONCE = 20_000
_ADD_CLAIMS = (
    "INSERT OR IGNORE INTO claims SELECT json_extract(value, '$[0]'), json_extract(value, '$[1]'), "
    "json_extract(value, '$[2]') FROM json_each(?) ORDER BY 1, 2"
)

logger = logging.getLogger(__name__)


def remove_index(directory: Path, log: str) -> None:
    path = index.index_path(directory, log)
    for file in path, path.with_name(path.name + "-journal"):
        file.unlink(missing_ok=True)


def matches_log(progress: Progress, files: LogFiles) -> bool:
    commit = files.commit_before(progress.size) if progress.size else None
    return (progress.size, progress.root) == ((commit.size, commit.tree().root()) if commit else (0, b""))


class Indexer(Index):
    """The writer's view, which includes what is not saved yet."""

    @index.garbled_text()
    def __init__(self, directory: Path, log: str) -> None:
        path = index.index_path(directory, log)
        os.close(open_private(path, os.O_WRONLY | os.O_CREAT))
        super().__init__(sqlite3.connect(path, isolation_level=None, timeout=1))
        self._unsaved_bytes = 0
        self._saved_at = time.monotonic()
        try:
            # A rollback journal, not WAL: a read-only copy then opens, and erased rows leave no trace.
            self._db.executescript("PRAGMA secure_delete = ON; PRAGMA cache_size = -8192;")
            if not self._db.execute("SELECT 1 FROM sqlite_schema").fetchone():
                self._db.executescript(f"BEGIN; {index.SCHEMA}")
                self._save_progress(Progress())
                self._db.commit()
            self.done = self.progress()
            files = LogFiles(directory, log)
            if not matches_log(self.done, files):
                raise sqlite3.DatabaseError("it was made from other segments")
            if self._db.execute("SELECT count(*) FROM claims").fetchone()[0] != self.done.claims:
                raise sqlite3.DatabaseError("it has lost some identities")
            self._load(self.done.size // RUN)
            self._catch_up(files)
        except BaseException:
            self.close()
            raise

    @classmethod
    def current(cls, directory: Path, log: str) -> "Indexer":
        """Open the index and bring it up to date, rebuilding it if need be."""
        try:
            return cls(directory, log)
        except sqlite3.DatabaseError as error:
            if is_passing(error):
                raise
            logger.warning("Rebuilding the index of log %s: %s.", log, error)
            remove_index(directory, log)
            return cls(directory, log)

    def _load(self, run: int) -> None:
        self._run, self._buckets = run, index.empty_buckets()
        if self.done.size > run * RUN:
            for number, bucket in enumerate(self._buckets):
                bucket.frombytes(self._saved_words(run, number))

    def _catch_up(self, files: LogFiles) -> None:
        claims: list[tuple[str, int, str | None]] = []
        tree = commit.tree() if (commit := files.commit_before(self.done.size)) else Tree()
        for batch in files.batches(self.done.size):
            if (commit := decode_commit(batch.commit or b"")) and commit.size > (start := self.done.size):
                for _, lines in in_parts(batch.lines):
                    decoded = filter(None, map(decode_entry, lines))
                    # In a damaged log a line can claim any index. `verify` reports those.
                    entries = [entry for entry in decoded if start <= entry.log_index < commit.size]
                    self._post_entries(entries)
                    claims += index.claims_of(entries)
                completes_block = start // BLOCK < commit.size // BLOCK
                roots = tree.grow(hash_lines(batch.lines).leaves, BLOCK_HEIGHT)[1] if completes_block else []
                self._advance(commit, roots, 0)
                tree = commit.tree()
            if len(claims) >= _CLAIMS_AT_ONCE:
                self._add_claims(claims)
                claims = []
        self._add_claims(claims)
        self._note_segments(files)
        self.save(now=True)

    def _note_segments(self, files: LogFiles) -> None:
        """Vouch for the segments' names only while none is absent, so that readers go on finding a hole."""
        firsts = [segment.first for segment in files.segments]
        if firsts != self.done.segments and not any(files.holes(self.done.segments)):
            self._begin()
            self.done.segments = firsts

    def words(self, run: int, bucket: int) -> bytes | None:
        if run == self._run:
            return self._buckets[bucket].tobytes()
        # A later run exists only where a damaged log lost all its entries. Rebuilding would not bring them back.
        return self._saved_words(run, bucket) if run < self._run else b""

    def _saved_words(self, run: int, bucket: int) -> bytes:
        if (words := super().words(run, bucket)) is None:
            raise sqlite3.DatabaseError("some of its postings are damaged")
        return words

    def add_notices(self, notices: Sequence[Notice], signed: Signed, size_in_bytes: int) -> None:
        self._post_entries(notices)
        self._advance(signed.commit, signed.roots, size_in_bytes)

    def _post_entries(self, entries: Sequence[Entry]) -> None:
        self._begin()
        for block, group in index.by_block(entries):
            index.post_entries(self._buckets_for(block), block, group)
        self.done.note_latest_of(entries)
        self.done.count(count_statuses(entries))

    def add_records(self, settled: Settled, signed: Signed, size_in_bytes: int) -> None:
        batch, commit = settled.fresh, signed.commit
        self._begin()
        for block in range(commit.first // BLOCK, (commit.size - 1) // BLOCK + 1):
            start = block * BLOCK - commit.first
            part = slice(max(0, start), start + BLOCK)
            messages = zip(batch.streams[part], batch.sequences[part], strict=True)
            index.post(self._buckets_for(block), block, batch.derived[part], messages)
        self.done.note_latest(batch.streams, batch.jetstream_times, batch.sequences)
        self.done.count(settled.statuses)
        holders = [(entry, claim) for entry, claim in enumerate(batch.claims, commit.first) if claim]
        self._add_claims(
            [(identity, entry, claim.content) for entry, claim in holders for identity in claim.identities]
        )
        self._advance(commit, signed.roots, size_in_bytes)

    def add_segment(self, first: int, previous: int | None) -> None:
        if self.done.segments and self.done.segments[-1] == previous:
            self.done.segments.append(first)

    def _add_claims(self, claims: list[tuple[str, int, str | None]]) -> None:
        # One statement, in which SQLite works while admission has the interpreter.
        if claims:
            self.done.claims += self._db.execute(_ADD_CLAIMS, (encode(claims).decode(),)).rowcount
            # Each may dirty a page, and once those outgrow the cache, SQLite locks readers out until the save.
            self._unsaved_bytes += _PAGE_BYTES * len(claims)

    def _begin(self) -> None:
        if not self._db.in_transaction:
            self._db.execute("BEGIN")

    def _buckets_for(self, block: int) -> index.Buckets:
        while self._run < block // RUN_BLOCKS:
            self._write_run((self._run + 1) * RUN)
            self._run, self._buckets = self._run + 1, index.empty_buckets()
        return self._buckets

    def _advance(self, commit: Commit, roots: list[bytes], size_in_bytes: int) -> None:
        self._begin()
        if roots:
            row = commit.size, self.done.size, b"".join(roots)
            self._db.execute("INSERT OR REPLACE INTO subtrees VALUES (?, ?, ?)", row)
        self.done.size, self.done.root = commit.size, commit.tree().root()
        self._unsaved_bytes += size_in_bytes

    def forget(self, records: Sequence[Record], files: LogFiles) -> None:
        """Index anew the blocks of records that were erased: even a short hash could confirm a guess."""
        self.save(now=True)
        self._begin()
        for identity, entry, _ in index.claims_of(records):
            deleted = self._db.execute("DELETE FROM claims WHERE identity = ? AND entry = ?", (identity, entry))
            self.done.claims -= deleted.rowcount
        self.done.count({status: -count for status, count in count_statuses(records).items()})
        self.done.count({"erased": sum(record.replay_of is None for record in records)})
        active = self._run
        for run, blocks in groupby(
            sorted({record.log_index // BLOCK for record in records}), lambda block: block // RUN_BLOCKS
        ):
            fresh = index.postings_of(files, changed := list(blocks))
            places = {block % RUN_BLOCKS for block in changed}
            self._load(run)
            for bucket, words in zip(self._buckets, fresh, strict=True):
                bucket[:] = array("I", [word for word in bucket if word % RUN_BLOCKS not in places]) + words
            self._write_run(self.done.size)
        self._load(active)
        self._db.commit()

    def save(self, *, now: bool = False) -> None:
        age = time.monotonic() - self._saved_at
        due = age > _SAVE_SECONDS or (age > _MIN_SAVE_SECONDS and self._unsaved_bytes > _SAVE_BYTES)
        if self._db.in_transaction and (now or due):
            self._write_run(self.done.size)
            self._saved_at = time.monotonic()
            try:
                self._db.commit()
                self._unsaved_bytes = 0
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:  # A stalled reader must not stop the writer.
                    raise

    def _write_run(self, size: int) -> None:
        rows = enumerate((bucket.tobytes() for bucket in self._buckets), self._run * BUCKETS)
        values = [(row, words, index.checksum(row, words, size)) for row, words in rows]
        self._db.executemany("INSERT OR REPLACE INTO postings VALUES (?, ?, ?)", values)
        self._save_progress(replace(self.done, size=size))

    def _save_progress(self, progress: Progress) -> None:
        data = encode(progress)
        self._db.execute("INSERT OR REPLACE INTO progress VALUES (0, ?, ?)", (data, crc32(data)))


def is_passing(error: sqlite3.Error) -> bool:
    """Whether the fault is the disk's or a lock's, so that rebuilding would not help."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL)
