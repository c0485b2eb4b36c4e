"""The root of any subtree of a log. It costs reading about one batch, and next to nothing for its neighbours."""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from nats_sinks.errors import IntegrityError
from nats_sinks.ledger.commit import decode_commit
from nats_sinks.ledger.proofs import Span
from nats_sinks.ledger.tree import node_hash
from nats_sinks.store.checks import check_batch, tree_before
from nats_sinks.store.reader import VERIFY_ADVICE
from nats_sinks.store.storage import Storage

# A trickle makes a batch of each message, and finding a batch costs more than reading on.
_READ_AHEAD = 64
_RECENT_STRETCHES = 8


class _Stretch(NamedTuple):
    """The complete subtrees that end within some consecutive batches, or that the tree had before them."""

    levels: list[tuple[int, list[bytes]]]

    def root(self, height: int, number: int) -> bytes | None:
        first, roots = self.levels[height] if height < len(self.levels) else (0, [])
        return roots[number - first] if first <= number < first + len(roots) else None


class SubtreeRoots:
    def __init__(self, storage: Storage, log: str) -> None:
        self._storage, self._log = storage, log
        self._recent: deque[_Stretch] = deque(maxlen=_RECENT_STRETCHES)
        self._root = lru_cache(4096)(self._compute_root)

    def of(self, spans: Sequence[Span]) -> list[bytes]:
        return [self._root(*span) for span in spans]

    def _compute_root(self, start: int, end: int) -> bytes:
        """A proof's spans are aligned, so each is a row of complete subtrees, largest first."""
        height = (end - start).bit_length() - 1
        middle = start + (1 << height)
        left = self._complete_root(height, start >> height)
        return left if middle == end else node_hash(left, self._root(middle, end))

    def _complete_root(self, height: int, number: int) -> bytes:
        for stretch in self._recent:
            if (root := stretch.root(height, number)) is not None:
                return root
        last = ((number + 1) << height) - 1
        self._recent.appendleft(self._read_around(last))
        if (root := self._recent[0].root(height, number)) is None:
            raise IntegrityError(f"The batch of entry {self._log}:{last} is damaged. {VERIFY_ADVICE}.")
        return root

    def _read_around(self, index: int) -> _Stretch:
        start = index - index % _READ_AHEAD
        stretch = self._read(start, start + _READ_AHEAD)
        return stretch if stretch.root(0, index) is not None else self._read(index, index + 1)

    def _read(self, start: int, stop: int) -> _Stretch:
        """Read the batches of these entries, up to the first that is not sound."""
        before = tree = tree_before(self._storage, self._log, start)
        leaves: list[bytes] = []
        for raw in self._storage.batches(self._log, before.size, stop):
            if not (batch := check_batch(tree, raw.lines, decode_commit(raw.commit or b""))):
                break
            leaves += batch.hashed.leaves
            if (tree := batch.commit.tree()).size >= stop:
                break
        return _Stretch(before.levels(leaves))
