"""The root of any subtree of a log, at the cost of reading one batch."""

from collections.abc import Sequence
from functools import lru_cache

from nats_sinks.errors import IntegrityError
from nats_sinks.ledger.proofs import Span
from nats_sinks.ledger.tree import Tree
from nats_sinks.store.checks import SoundBatch, read_batch
from nats_sinks.store.reader import VERIFY_ADVICE
from nats_sinks.store.storage import Storage


class SubtreeRoots:
    def __init__(self, storage: Storage, log: str) -> None:
        self._storage, self._log = storage, log
        self._recent: SoundBatch | None = None
        self._root = lru_cache(4096)(self._compute_root)

    def of(self, spans: Sequence[Span]) -> list[bytes]:
        return [self._root(*span) for span in spans]

    def _batch_of(self, index: int) -> SoundBatch:
        if not (self._recent and self._recent.before.size <= index < self._recent.commit.size):
            self._recent = read_batch(self._storage, self._log, index)
        if self._recent is None:
            raise IntegrityError(f"The batch of entry {self._log}:{index} is damaged. {VERIFY_ADVICE}.")
        return self._recent

    def _compute_root(self, start: int, end: int) -> bytes:
        """A proof's spans are aligned, so all but a span's last leaf is the tail of the frontier at that leaf."""
        batch = self._batch_of(end - 1)
        *earlier, last = batch.hashed.leaves[: end - batch.before.size]
        frontier = batch.before.extended(earlier).frontier
        return Tree(end - start, (*frontier[len(frontier) - (end - 1 - start).bit_count() :], last)).root()
