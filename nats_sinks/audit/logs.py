"""Any line or subtree of a log, at the cost of reading one batch."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from nats_sinks.errors import CustodyError, IntegrityError
from nats_sinks.ledger.commit import Commit, decode_commit
from nats_sinks.ledger.proofs import Span
from nats_sinks.ledger.tree import Tree
from nats_sinks.records.record import Ref
from nats_sinks.store.continuity import leaves_of
from nats_sinks.store.contract import Store


class SoundBatch(NamedTuple):
    """Its lines hash to its commit. Who signed that is the caller's to check."""

    before: Tree
    lines: list[bytes]
    leaves: list[bytes]
    commit: Commit


class LogReader:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._recent: SoundBatch | None = None
        self._recent_log = ""
        self._subtree = lru_cache(4096)(self._compute_subtree)

    def batch_of(self, ref: Ref) -> SoundBatch:
        recent = self._recent
        if recent and self._recent_log == ref.log and recent.before.size <= ref.index < recent.commit.size:
            return recent
        store = self._store
        if ref.log not in store.logs() or not (head := store.head(ref.log)) or not 0 <= ref.index < head.size:
            raise CustodyError(f"There is no entry {ref} in {store.describe()}. Check its name.")
        before = commit.tree() if (commit := store.commit_before(ref.log, ref.index)) else Tree()
        batch = next(store.batches(ref.log, before.size), None)
        commit, leaves = decode_commit((batch and batch.commit) or b""), leaves_of(batch.lines if batch else [])
        if not (batch and commit and ref.index < commit.size and before.extended(leaves) == commit.tree()):
            raise IntegrityError(f"The batch of entry {ref} is damaged. `nats-sink verify CONFIG` says more.")
        self._recent, self._recent_log = SoundBatch(before, batch.lines, leaves, commit), ref.log
        return self._recent

    def line(self, ref: Ref) -> bytes:
        batch = self.batch_of(ref)
        return batch.lines[ref.index - batch.before.size]

    def roots(self, log: str, spans: Sequence[Span]) -> list[bytes]:
        return [self._subtree(log, *span) for span in spans]

    def _compute_subtree(self, log: str, start: int, end: int) -> bytes:
        """A proof's spans are aligned, so all but a span's last leaf is the tail of the frontier at that leaf."""
        batch = self.batch_of(Ref(log, end - 1))
        *earlier, last = batch.leaves[: end - batch.before.size]
        frontier = batch.before.extended(earlier).frontier
        return Tree(end - start, (*frontier[len(frontier) - (end - 1 - start).bit_count() :], last)).root()
