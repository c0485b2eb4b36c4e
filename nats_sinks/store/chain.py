"""The growing end of one log: numbers, encodes, hashes and signs each batch."""

import logging
import secrets
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nats_sinks.common.strictjson import encode
from nats_sinks.ledger.commit import Commit
from nats_sinks.ledger.note import Signer
from nats_sinks.ledger.tree import Tree, leaf_hashes
from nats_sinks.records.packed import Packed, stamped
from nats_sinks.records.record import Notice, Record
from nats_sinks.store.contract import Store
from nats_sinks.store.state import SavedCheckpoint

LOG_ID_PATTERN = r"[0-9]{4,9}-[0-9a-f]{12}"
_REMEMBER_SECONDS = 1.0
_GROUP_BYTES = 2**17  # Lines are hashed and copied out while they are still in the processor's cache.

logger = logging.getLogger(__name__)


def new_log_id(existing: Sequence[str]) -> str:
    """Ids sort by age. The random part keeps origins apart between stores, and after a restore."""
    number = max((int(log.partition("-")[0]) for log in existing), default=0) + 1
    return f"{number:04d}-{secrets.token_hex(6)}"


class Sealed(NamedTuple):
    lines: list[bytes]
    commit: Commit


class Chain:
    """Sealing changes nothing here, so a batch that fails to commit can be sealed again."""

    def __init__(self, store: Store, log: str, head: Commit | None, signer: Signer) -> None:
        """`head` must have passed `continuity.writable`."""
        self.log = log
        self.head = head
        self._store = store
        self._signer = signer
        self._remembered: Commit | None = None
        self._remember_at = 0.0
        self._warned = False

    @property
    def size(self) -> int:
        return self.head.size if self.head else 0

    def seal(self, entries: Sequence[Record | Notice]) -> Sealed:
        now = time.time_ns()
        for index, entry in enumerate(entries, self.size):
            entry.log_index = index
            entry.stored_at_ns = now
        lines = list(map(encode, entries))
        return Sealed(lines, self._signed(leaf_hashes(lines)))

    def seal_packed(self, batch: Sequence[Packed], keep: Callable[[list[bytes]], None]) -> Commit:
        """`keep` gets the lines, a few at a time."""
        now, leaves = time.time_ns(), list[bytes]()
        while (start := len(leaves)) < len(batch):
            count = _GROUP_BYTES // len(batch[start].line) + 1
            keep(lines := stamped(batch[start : start + count], self.size + start, now))
            leaves += leaf_hashes(lines)
        return self._signed(leaves)

    def _signed(self, leaves: list[bytes]) -> Commit:
        tree = (self.head.tree() if self.head else Tree()).extended(leaves)
        return Commit.sign(self.log, tree, leaves, self._signer)

    def advance(self, commit: Commit) -> None:
        """Call once the batch is durable."""
        self.head = commit

    def key_change(self) -> list[Notice]:
        """The notice to commit first if another key signed the head."""
        if self.head is None:
            return []
        before, now = (
            str(self.head.verify(self.log, self._store.state.trusted_keys())),
            str(self._signer.verifier),
        )
        return [] if before == now else [Notice.of("key_change", previous_key=before, key=now)]

    def remember(self, *, now: bool = False) -> None:
        """Keep the head in the state directory, at most once a second. It may lag, so a failure only warns."""
        if self.head is None or self.head is self._remembered or not (now or time.monotonic() >= self._remember_at):
            return
        self._remember_at = time.monotonic() + _REMEMBER_SECONDS
        try:
            self._store.state.remember(SavedCheckpoint(self.log, self._store.describe(), self.head.checkpoint))
            self._remembered, self._warned = self.head, False
        except OSError as error:
            if not self._warned:
                logger.warning("Cannot keep the last checkpoint in the state directory: %s", error)
            self._warned = True
