"""The growing end of one log: numbers, hashes and signs each batch."""

import logging
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from nats_sinks.common.strictjson import encode
from nats_sinks.ledger.commit import Commit
from nats_sinks.ledger.tree import Tree, leaf_hashes
from nats_sinks.records.batch import stamped
from nats_sinks.records.record import Notice, Ref
from nats_sinks.store import indexing
from nats_sinks.store.continuity import Continuity
from nats_sinks.store.reader import OnDamage, Reader
from nats_sinks.store.state import SavedCheckpoint

LOG_ID_PATTERN = r"[0-9]{4,9}-[0-9a-f]{12}"
_SAVE_SECONDS = 1.0
_GROUP_BYTES = 2**17  # Lines are hashed and copied out while they are still in the processor's cache.

logger = logging.getLogger(__name__)


def new_log_id(existing: Sequence[str]) -> str:
    """Make an id that sorts after the others. Its random part keeps origins apart, also after a restore."""
    number = max((int(log.partition("-")[0]) for log in existing), default=0) + 1
    return f"{number:04d}-{secrets.token_hex(6)}"


class Signed(NamedTuple):
    commit: Commit
    stored_at_ns: int
    roots: list[bytes]
    """Of the subtrees that the batch completes."""


class Chain:
    """Signing changes nothing here, so a batch that fails to commit can be signed again."""

    def __init__(self, continuity: Continuity, store_id: str, log: str, head: Commit | None) -> None:
        """Call it once `continuity` has found no break in `log`, so that no key is ever made for a used one."""
        self.store_id, self.log, self.head = store_id, log, head
        self._storage, self._state = continuity.storage, continuity.state
        self._signer = self._state.ensure_signer()
        self._locations = self._storage.locations()
        self._indexed_by: dict[str, Any] | None = None
        self._saved: Commit | None = None
        self._save_at = 0.0
        self._warned = False

    @property
    def size(self) -> int:
        return self.head.size if self.head else 0

    @property
    def next_ref(self) -> Ref:
        return Ref(self.log, self.size)

    def sign_batch(self, lines: list[bytes], keep: Callable[[list[bytes]], None]) -> Signed:
        """Stamp and sign the lines of a Batch. `keep` gets the stamped lines, a few at a time."""
        now, leaves = time.time_ns(), list[bytes]()
        for group in self.stamped_groups(lines, now):
            keep(group)
            leaves += leaf_hashes(group)
        return self.sign(leaves, now)

    def stamped_groups(self, lines: list[bytes], now: int) -> Iterator[list[bytes]]:
        start = 0
        while start < len(lines):
            count = _GROUP_BYTES // len(lines[start]) + 1
            yield stamped(lines[start : start + count], self.size + start, now)
            start += count

    def sign_notices(self, notices: Sequence[Notice]) -> tuple[list[bytes], Signed]:
        now = time.time_ns()
        for index, notice in enumerate(notices, self.size):
            notice.log_index, notice.stored_at_ns = index, now
        lines = list(map(encode, notices))
        return lines, self.sign(leaf_hashes(lines), now)

    def sign(self, leaves: list[bytes], now: int) -> Signed:
        before = self.head.tree() if self.head else Tree()
        tree, roots = before.grow(leaves, self._storage.subtree_height)
        return Signed(Commit.sign(self.log, tree, leaves, self._signer), now, roots)

    def advance(self, commit: Commit) -> None:
        """Call it once the batch is durable."""
        self.head = commit

    def opening_notices(self, indexing_rules: dict[str, Any]) -> list[Notice]:
        """Return what to commit first: a new log's indexing rules, or that another key signed the head."""
        if self.head is None:
            return self.indexing_change(indexing_rules)
        before, now = str(self.head.verify(self.log, self._state.trusted_keys())), str(self._signer.verifier)
        return [] if before == now else [Notice.of("key_change", previous_key=before, key=now)]

    def indexing_change(self, current: dict[str, Any]) -> list[Notice]:
        """Return the notice to commit before records, if the log's last ones were indexed by other rules."""
        if self._indexed_by is None and self.head:
            for ref, notice in Reader(self._storage, (), OnDamage.SKIP).notices(indexing.KIND):
                if ref.log == self.log:
                    self._indexed_by = notice.data["rules"]
        if self._indexed_by == current:
            return []
        self._indexed_by = current  # If the commit fails, this chain is dropped.
        return [Notice.of(indexing.KIND, first=self.size, rules=current)]

    def save(self, *, now: bool = False) -> None:
        """Keep the head in the state directory, at most once a second. It may lag, so a failure only warns."""
        if self.head is None or self.head is self._saved or not (now or time.monotonic() >= self._save_at):
            return
        self._save_at = time.monotonic() + _SAVE_SECONDS
        try:
            self._state.save_checkpoint(SavedCheckpoint(self.log, self.store_id, self._locations, self.head.checkpoint))
            self._saved, self._warned = self.head, False
        except OSError as error:
            if not self._warned:
                logger.warning("Cannot keep the last checkpoint in the state directory: %s", error)
            self._warned = True
