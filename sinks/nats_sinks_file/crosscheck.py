"""For `verify`: finds an index that readers would trust, but that hides a record."""

import sqlite3
from array import array
from collections.abc import Iterator, Sequence

from nats_sinks.records.record import Entry
from nats_sinks.store.storage import CrossCheck, RawBatch, Span, Storage
from nats_sinks_file import index
from nats_sinks_file.catalogue_check import CatalogueCheck
from nats_sinks_file.cold.check import BucketCheck
from nats_sinks_file.folder import Folder, log_and_first, segment_at
from nats_sinks_file.index import BLOCK, REBUILD_ADVICE, RUN, RUN_BLOCKS, Index, Progress
from nats_sinks_file.indexer import matches_log
from nats_sinks_file.segment_file import COMPRESSED
from nats_sinks_file.segments import LogFiles


class IndexCheck(CrossCheck):
    """An index that is absent, unreadable or for other segments is no fault: nobody would use it."""

    def __init__(self, storage: Storage, folder: Folder, span: Span) -> None:
        log = span.log
        self._storage, self._log, self._span = storage, log, span
        self._path = index.index_path(folder.path, log)
        self._run, self._expected = span.start // RUN, index.empty_buckets()
        self._faults_of_runs: list[str] = []
        self._folder = folder
        try:
            with Index.open(self._path) as saved:
                self._progress = saved.progress()
        except sqlite3.Error:
            self._progress = Progress()
        if not matches_log(self._progress, LogFiles(folder, log)):
            self._progress = Progress()
        self._bucket = BucketCheck(folder, span)
        self._catalogue = CatalogueCheck(folder, span, self._progress)

    def batches(self) -> Iterator[RawBatch]:
        for batch in self._storage.batches(*self._span):
            if (segment := log_and_first(batch.source)) and segment[1] >= self._span.stop:
                return
            yield batch

    def check(self, batch: RawBatch, at: int, entries: Sequence[Entry]) -> Iterator[str]:
        if entries and at == 0 and batch.first_line == 1:
            name = segment_at(self._path.parent, self._log, entries[0].log_index).path.name
            name += COMPRESSED if batch.source.endswith(COMPRESSED) else ""
            if batch.source != name:
                yield f"{batch.source} is named for another entry than its first, which hides records. Rename it {name}"
        self._bucket.take(entries)
        # The index is saved at commits, so it covers a batch whole or not at all.
        if not entries or entries[-1].log_index >= self._progress.size:
            return
        self._catalogue.take(entries)
        for block, group in index.by_block(entries):
            if block // RUN_BLOCKS != self._run:
                self._faults_of_runs += self._compare_run()
                self._run, self._expected = block // RUN_BLOCKS, index.empty_buckets()
            index.post_entries(self._expected, block, group)
        if claims := index.claims_of(entries):
            yield from self._compare_claims(claims)

    def finish(self) -> Iterator[str]:
        yield from self._faults_of_runs
        yield from self._compare_run()
        yield from self._empty_segments()
        yield from self._catalogue.finish()
        yield from self._bucket.finish()

    def _empty_segments(self) -> Iterator[str]:
        """A roll leaves one for a moment, after the last entry. Anywhere else it would hide records."""
        files = LogFiles(self._folder, self._log)
        size = head.size if (head := files.commit_before()) else 0
        for segment in files.within(self._span.start, self._span.stop):
            with segment.open() as file:
                if segment.first != size and not file.size:
                    yield f"{file.path.name} is empty, and not at the end of the log. Restore it, or move it out"
                elif file.frames and not file.frames.has_table:
                    advice = "Restore it, or unpack it with `zstd -d --rm`"
                    yield f"{file.path.name} is cut short or was compressed by another program. {advice}"

    def _compare_run(self) -> Iterator[str]:
        hidden: set[int] = set()
        try:
            with Index.open(self._path) as saved:
                if saved.progress().size < self._progress.size:
                    return  # It is being rebuilt.
                for bucket, expected in enumerate(self._expected):
                    if (words := saved.words(self._run, bucket)) is not None:  # Else readers search the whole run.
                        hidden |= set(expected).difference(array("I", words))
        except sqlite3.Error:
            return
        if hidden:  # Unless retention has erased those records since we read them.
            blocks = {self._run * RUN_BLOCKS + word % RUN_BLOCKS for word in hidden}
            hidden &= set().union(*index.postings_of(LogFiles(self._folder, self._log), blocks))
        if hidden:
            first = self._run * RUN + min(word % RUN_BLOCKS for word in hidden) * BLOCK
            yield f"{self._path.name} lacks {len(hidden)} postings, from about entry {first} on. {REBUILD_ADVICE}"

    def _compare_claims(self, claims: list[tuple[str, int, str | None]]) -> Iterator[str]:
        try:
            with Index.open(self._path) as saved:
                lacking = set(claims).difference(saved.claims([claim[0] for claim in claims]))
        except sqlite3.Error:
            return
        if lacking:
            files, places = LogFiles(self._folder, self._log), [claim[1] for claim in lacking]
            lacking &= set(index.claims_of(files.entries(min(places), max(places) + 1)))
        if lacking:
            first = min(claim[1] for claim in lacking)
            yield f"{self._path.name} lacks {len(lacking)} identities, from entry {first} on. {REBUILD_ADVICE}"
