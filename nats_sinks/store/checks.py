"""Whether lines are the ones that a commit signs. Every reader and writer asks here."""

from collections.abc import Sequence
from itertools import compress, repeat
from typing import NamedTuple

from nats_sinks.ledger.commit import HINT_SIZE, Commit, decode_commit, hints_of
from nats_sinks.ledger.note import Checkpoint
from nats_sinks.ledger.tree import HASH_SIZE, Tree, leaf_hashes
from nats_sinks.records.record import TOMBSTONE_PREFIX, RangeTombstone, Tombstone, decode_entry
from nats_sinks.store.storage import Storage


class Hashed(NamedTuple):
    leaves: list[bytes]
    tombstones: list[tuple[Tombstone, bytes]]
    """With their lines. No hash covers those, so each still needs its receipt."""
    shrunk: list[int]
    """The positions of those that have no leaf hash of their own."""

    def has_hints(self, hints: bytes, start: int = 0) -> bool:
        """Say whether a commit's hints are those of the leaves from that position on. Shrunk ones have none."""
        leaves = list(self.leaves)
        for position in self.shrunk:
            at = (position - start) * HINT_SIZE
            leaves[position] = hints[at : at + HINT_SIZE].ljust(HASH_SIZE)
        return hints == hints_of(leaves[start:])


class SoundBatch(NamedTuple):
    """Lines that hash to their commit. Who signed that is the caller's to check."""

    before: Tree
    lines: list[bytes]
    hashed: Hashed
    commit: Commit


def hash_lines(lines: Sequence[bytes]) -> Hashed:
    """Return the leaf of each line. An erased record's is the hash that its tombstone keeps."""
    hashed = Hashed(leaf_hashes(lines), [], [])
    for position, line in compress(enumerate(lines), map(bytes.startswith, lines, repeat(TOMBSTONE_PREFIX))):
        if isinstance(entry := decode_entry(line), Tombstone):
            hashed.leaves[position] = _leaf_of(entry)
            if not entry.leaf_hash:
                hashed.shrunk.append(position)
            hashed.tombstones.append((entry, line))
    return hashed


def _leaf_of(tombstone: Tombstone) -> bytes:
    """Whatever is malformed gives a leaf that no tree has."""
    if isinstance(tombstone, RangeTombstone):
        leaf = tombstone.leaf_hash + tombstone.subtree_hash
        return leaf if len(leaf) in (0, HASH_SIZE) else bytes(HASH_SIZE)
    return tombstone.leaf_hash[:HASH_SIZE].ljust(HASH_SIZE, b"\0")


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
    if _is_inside_shrunk_batch(storage, log, known):
        return None
    return f"its first {known.size} entries are not the ones that were signed"


def _is_inside_shrunk_batch(storage: Storage, log: str, known: Checkpoint) -> bool:
    """A run of erased records drops the commits within it, but begins a subtree after each."""
    batch = read_batch(storage, log, known.size)
    if not (batch and batch.hashed.shrunk):
        return False
    leaves, count = batch.hashed.leaves, known.size - batch.before.size
    return bool(leaves[count]) and batch.before.extended(leaves[:count]).root() == known.root
