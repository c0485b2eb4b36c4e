"""Keeps a log's index up to date. The index may lag: whoever uses it reads the rest from the segments."""

import logging
import os
import sqlite3
import time
from array import array
from collections import deque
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
from nats_sinks_file.block_times import Times
from nats_sinks_file.catalogue import Period
from nats_sinks_file.folder import Folder
from nats_sinks_file.index import BLOCK, BLOCK_HEIGHT, BUCKETS, RUN, RUN_BLOCKS, Index, Progress
from nats_sinks_file.segments import LogFiles

# A save rewrites up to a megabyte, so it waits for one of these. Until then readers scan what is unsaved.
_SAVE_SECONDS = 30
_SAVE_BYTES = 4 * 2**20
_MIN_SAVE_SECONDS = 1
_PAGE_BYTES = 4096
_RECENT_NOTICES = 64
# SQLite locks readers out from when it spills changed pages to the file until the commit. So a save comes first.
_MAX_CHANGED_PAGES = 8192
_SPILL_PAGES = 2 * _MAX_CHANGED_PAGES + 1  # SQLite takes a multiple of 256 to mean never.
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
    def __init__(self, folder: Folder, log: str) -> None:
        self._folder, self._log = folder, log
        path = index.index_path(folder.path, log)
        os.close(open_private(path, os.O_WRONLY | os.O_CREAT))
        super().__init__(sqlite3.connect(path, isolation_level=None, timeout=1))
        self._unsaved_bytes = self._unsaved_claims = 0
        self._saved_at = self._catalogued_at = time.monotonic()
        self._catalogued: list[int] | None = None
        try:
            # A rollback journal, not WAL: a read-only copy then opens, and erased rows leave no trace.
            self._db.executescript("PRAGMA secure_delete = ON; PRAGMA cache_size = -8192;")
            self._db.execute(f"PRAGMA cache_spill = {_SPILL_PAGES}")
            if not self._db.execute("SELECT 1 FROM sqlite_schema").fetchone():
                self._db.executescript(f"PRAGMA auto_vacuum = FULL; BEGIN; {index.SCHEMA}")
                self._save_progress(Progress())
                self._db.commit()
            self.done = self.progress()
            files = LogFiles(folder, log)
            if not matches_log(self.done, files):
                raise sqlite3.DatabaseError("it was made from other segments")
            # Counting them would take as long as the log is. Damaged pages fail when they are read.
            query = "SELECT claims, EXISTS (SELECT 1 FROM claims) FROM removals"
            if self._db.execute(query).fetchone() != (self.done.claims_removed, self.done.claims > 0):
                raise sqlite3.DatabaseError("it has lost some identities")
            self._load(self.done.size // RUN)
            if self.catalogue.periods(open_block := self.done.size // BLOCK, open_block):
                self.times.go_on_with(open_block)
            self._catch_up(files)
            self._notices: deque[tuple[int, str]] = deque()
            self._notices_from = self.done.size
        except BaseException:
            self.close()
            raise

    @classmethod
    def current(cls, folder: Folder, log: str) -> Indexer:
        """Open the index and bring it up to date, rebuilding it if need be."""
        try:
            return cls(folder, log)
        except sqlite3.DatabaseError as error:
            if is_passing(error):
                raise
            logger.warning("Rebuilding the index of log %s: %s.", log, error)
            remove_index(folder.path, log)
            return cls(folder, log)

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
        self.update_catalogue(now=True)
        self.save(now=True)

    def update_catalogue(self, *, now: bool = False) -> None:
        """It takes a listing, so it waits as long as a save may. Until then readers open the newer segments."""
        if now or time.monotonic() - self._catalogued_at > _SAVE_SECONDS:
            self._catalogued_at = time.monotonic()
            files = LogFiles(self._folder, self._log)
            if files.firsts is not self._catalogued:
                self.catalogue.update_segments(files)
                self._catalogued = files.firsts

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
        self._notices += ((notice.log_index, notice.kind) for notice in notices)
        while len(self._notices) > _RECENT_NOTICES:
            self._notices_from = self._notices.popleft()[0] + 1

    def recent_notices(self, kinds: Sequence[str], start: int, stop: int) -> list[int] | None:
        """Return their exact places, which spares reading the records around them. None if those are not all known."""
        if start < self._notices_from:
            return None
        return [at for at, kind in self._notices if start <= at < stop and kind in kinds]

    def _post_entries(self, entries: Sequence[Entry]) -> None:
        self._begin()
        for block, group in index.by_block(entries):
            index.post_entries(self._buckets_for(block), block, group)
            self.done.note_entries(block, group)
            self.catalogue.add_period(block, Period.of(group))
            self.times.add(block, Times.of(group))
        self.done.count(count_statuses(entries))

    def add_records(self, settled: Settled, signed: Signed, size_in_bytes: int) -> None:
        batch, commit = settled.fresh, signed.commit
        self._begin()
        for block in range(commit.first // BLOCK, (commit.size - 1) // BLOCK + 1):
            start = block * BLOCK - commit.first
            part = slice(max(0, start), start + BLOCK)
            streams, sequences = batch.streams[part], batch.sequences[part]
            index.post(self._buckets_for(block), block, batch.derived[part], zip(streams, sequences, strict=True))
            self.done.note_messages(block, streams, batch.jetstream_times[part], sequences)
            first, at_ns = commit.first + part.start, signed.stored_at_ns
            self.catalogue.add_period(block, Period(first, first + len(streams) - 1, at_ns, at_ns))
            self.times.add(block, Times.of_columns(batch.created_times[part], batch.jetstream_times[part], [at_ns]))
        self.done.count(settled.statuses)
        holders = [(entry, claim) for entry, claim in enumerate(batch.claims, commit.first) if claim]
        self._add_claims(
            [(identity, entry, claim.content) for entry, claim in holders for identity in claim.identities]
        )
        self._advance(commit, signed.roots, size_in_bytes)
        if self._unsaved_claims >= _MAX_CHANGED_PAGES and self._page_count() >= _MAX_CHANGED_PAGES:
            self.save(now=True)

    def _page_count(self) -> int:
        return int(self._db.execute("PRAGMA page_count").fetchone()[0])

    def _add_claims(self, claims: list[tuple[str, int, str | None]]) -> None:
        # One statement, in which SQLite works while admission has the interpreter.
        if claims:
            self.done.claims += self._db.execute(_ADD_CLAIMS, (encode(claims).decode(),)).rowcount
            self._unsaved_claims += len(claims)  # Each may change a page.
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
            self.done.claims_removed += deleted.rowcount
        self.done.count({status: -count for status, count in count_statuses(records).items()})
        self.done.count({"erased": sum(record.replay_of is None for record in records)})
        active = self._run
        for run, blocks in groupby(
            sorted({record.log_index // BLOCK for record in records}), lambda block: block // RUN_BLOCKS
        ):
            fresh, changed = index.empty_buckets(), list(blocks)
            for block in changed:
                entries = list(files.entries(block * BLOCK, (block + 1) * BLOCK))
                index.post_entries(fresh, block, entries)
                self.catalogue.replace_period(block, Period.of(entries))
                self.times.replace(block, Times.of(entries))
            places = {block % RUN_BLOCKS for block in changed}
            self._load(run)
            for bucket, words in zip(self._buckets, fresh, strict=True):
                bucket[:] = array("I", [word for word in bucket if word % RUN_BLOCKS not in places]) + words
            # Rows that are only replaced would keep their half-empty pages.
            self._db.execute("DELETE FROM postings WHERE id BETWEEN ? AND ?", (run * BUCKETS, (run + 1) * BUCKETS - 1))
            self._write_run(self.done.size)
        self._load(active)
        self.catalogue.forget_segments({files.segment_of(record.log_index).first for record in records})
        self._catalogued = None
        self._db.commit()

    def save(self, *, now: bool = False) -> None:
        age = time.monotonic() - self._saved_at
        due = age > _SAVE_SECONDS or (age > _MIN_SAVE_SECONDS and self._unsaved_bytes > _SAVE_BYTES)
        if self._db.in_transaction and (now or due):
            self._write_run(self.done.size)
            self._saved_at, self._unsaved_claims = time.monotonic(), 0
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
        self.catalogue.save_periods()
        self.times.save()
        self._save_progress(replace(self.done, size=size))

    def _save_progress(self, progress: Progress) -> None:
        data = encode(progress)
        self._db.execute("INSERT OR REPLACE INTO progress VALUES (0, ?, ?, ?)", (progress.size, data, crc32(data)))


def is_passing(error: sqlite3.Error) -> bool:
    """Whether the fault is the disk's or a lock's, so that rebuilding would not help."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL)
