"""RFC 6962 Merkle trees."""

from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256

HASH_SIZE = 32

# Copying a started hash is cheaper than making one, and spares joining the prefix to each line.
_start_leaf = sha256(b"\x00").copy
_start_node = sha256(b"\x01").copy


def leaf_hashes(lines: Iterable[bytes]) -> list[bytes]:
    hashes = []
    for line in lines:
        state = _start_leaf()
        state.update(line)
        hashes.append(state.digest())
    return hashes


def node_hash(left: bytes, right: bytes) -> bytes:
    """An erased subtree is given as its root and then empty leaves, so an empty right side passes the left up."""
    if not right:
        return left
    state = _start_node()
    state.update(left + right)
    return state.digest()


@dataclass(frozen=True, slots=True)
class Tree:
    """All that growing a tree needs: the roots of its complete subtrees, largest first."""

    size: int = 0
    frontier: tuple[bytes, ...] = ()

    def extended(self, leaves: list[bytes]) -> Tree:
        return self.grow(leaves, 0)[0]

    def grow(self, leaves: list[bytes], height: int) -> tuple[Tree, list[bytes]]:
        """Add leaf hashes. Returns the new tree, and the roots of the subtrees of that height which they complete."""
        older, newer = list(self.frontier), list[bytes]()
        level, before, completed = leaves, self.size, list[bytes]()
        while level:  # A whole level at a time.
            if height == 0:
                completed = level
            if before & 1:
                level = [older.pop(), *level]
            if len(level) & 1:
                newer.append(level[-1])
            level = list(map(node_hash, level[::2], level[1::2], strict=False))
            before, height = before >> 1, height - 1
        return Tree(self.size + len(leaves), (*older, *reversed(newer))), completed

    def levels(self, leaves: list[bytes]) -> list[tuple[int, list[bytes]]]:
        """Return, by height, the number of the first subtree that adding the leaves touches, and the roots from it."""
        older, level, levels = list(self.frontier), leaves, []
        for height in range((self.size + len(leaves)).bit_length()):
            if (before := self.size >> height) & 1:
                level = [older.pop(), *level]
            levels.append((before & ~1, level))
            level = list(map(node_hash, level[::2], level[1::2], strict=False))
        return levels

    def split(self, height: int) -> tuple[Tree, Tree]:
        """Return the tree whose leaves are the complete subtrees of that height, and the tree of the leaves left."""
        whole, rest = divmod(self.size, 1 << height)
        return Tree(whole, self.frontier[: whole.bit_count()]), Tree(rest, self.frontier[whole.bit_count() :])

    def root(self) -> bytes:
        if not self.frontier:
            return sha256().digest()
        root = self.frontier[-1]
        for left in reversed(self.frontier[:-1]):
            root = node_hash(left, root)
        return root
