"""Whether lines are the ones that a commit signs. Every reader and writer asks here."""

from collections.abc import Sequence
from itertools import compress, repeat
from typing import NamedTuple

from nats_sinks.ledger.commit import Commit, decode_commit
from nats_sinks.ledger.note import Checkpoint
from nats_sinks.ledger.tree import HASH_SIZE, Tree, leaf_hashes
from nats_sinks.records.record import TOMBSTONE_PREFIX, Tombstone, decode_entry
from nats_sinks.store.storage import Storage


class Hashed(NamedTuple):
    leaves: list[bytes]
    tombstones: list[tuple[Tombstone, bytes]]
    """With their lines. No hash covers those, so each still needs its receipt."""


class SoundBatch(NamedTuple):
    """Lines that hash to their commit. Who signed that is the caller's to check."""

    before: Tree
    lines: list[bytes]
    hashed: Hashed
    commit: Commit


def hash_lines(lines: Sequence[bytes]) -> Hashed:
    """Return the leaf of each line. An erased record's is the hash that its tombstone keeps."""
    hashed = Hashed(leaf_hashes(lines), [])
    for position, line in compress(enumerate(lines), map(bytes.startswith, lines, repeat(TOMBSTONE_PREFIX))):
        if isinstance(entry := decode_entry(line), Tombstone):
            hashed.leaves[position] = entry.leaf_hash[:HASH_SIZE].ljust(HASH_SIZE, b"\0")
            hashed.tombstones.append((entry, line))
    return hashed


def check_batch(before: Tree, lines: list[bytes], commit: Commit | None) -> SoundBatch | None:
    """Return the batch if its lines grow the tree `before` into the commit's, else None."""
    hashed = hash_lines(lines)
    if commit and lines and before.extended(hashed.leaves) == commit.tree():
        return SoundBatch(before, lines, hashed, commit)
    return None


def tree_before(storage: Storage, log: str, index: int) -> Tree:
    """Return the log's tree before the batch of that entry."""
    commit = storage.commit_before(log, index) if index else None
    return commit.tree() if commit else Tree()


def read_batch(storage: Storage, log: str, index: int) -> SoundBatch | None:
    """Read and check the batch of one entry. None if it is damaged or absent."""
    before = tree_before(storage, log, index)
    raw = next(storage.batches(log, before.size, index + 1), None)
    batch = check_batch(before, raw.lines, decode_commit(raw.commit or b"")) if raw else None
    return batch if batch and index < batch.commit.size else None


def contradiction(storage: Storage, log: str, note: str) -> str | None:
    """Say how the log fails to have grown from this checkpoint, if it does."""
    known = Checkpoint.parse(note)
    commit = storage.commit_before(log, known.size)
    if commit is not None and (commit.size, commit.tree().root()) == (known.size, known.root):
        return None
    head = storage.head(log)
    if head is None:
        return f"it is missing, though it had {known.size} entries"
    if head.size < known.size:
        return f"it has {head.size} entries, though it had {known.size}"
    return f"its first {known.size} entries are not the ones that were signed"
