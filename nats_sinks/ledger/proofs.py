"""RFC 6962 inclusion and consistency proofs, and the C2SP text form. A bad proof raises ValueError."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nats_sinks.ledger.note import base64_bytes, base64_text
from nats_sinks.ledger.tree import HASH_SIZE, node_hash

Span = tuple[int, int]
"""The leaves from the first number up to the second. A proof is the roots of such spans."""

_HEADER = "c2sp.org/tlog-proof@v1"
_PROOF = re.compile(
    rf"{re.escape(_HEADER)}\nindex (0|[1-9][0-9]{{0,18}})\n((?:[^\n]{{44}}\n){{0,64}})\n(.+)", re.DOTALL
)


def _split(start: int, end: int) -> int:
    return start + (1 << (end - start - 1).bit_length() - 1)


def inclusion_spans(index: int, size: int) -> list[Span]:
    spans, start, end = [], 0, size
    while end - start > 1:
        middle = _split(start, end)
        spans.append((middle, end) if index < middle else (start, middle))
        start, end = (start, middle) if index < middle else (middle, end)
    return spans[::-1]


def consistency_spans(old_size: int, size: int) -> list[Span]:
    spans, start, end = [], 0, size
    while old_size != end:
        middle = _split(start, end)
        spans.append((middle, end) if old_size <= middle else (start, middle))
        start, end = (start, middle) if old_size <= middle else (middle, end)
    return [(start, end)] * (start > 0) + spans[::-1]


def _walk(node: int, last: int, hashes: Sequence[bytes]) -> Iterator[tuple[bytes, bool]]:
    """Each hash, and whether it is a left sibling."""
    for sibling in hashes:
        if last == 0 or len(sibling) != HASH_SIZE:
            raise ValueError("the proof is too long, or has a malformed hash")
        is_left = node & 1 == 1 or node == last
        yield sibling, is_left
        while is_left and node and not node & 1:
            node, last = node >> 1, last >> 1
        node, last = node >> 1, last >> 1
    if last:
        raise ValueError("the proof is too short")


def verify_inclusion(leaf: bytes, index: int, size: int, hashes: Sequence[bytes], root: bytes) -> None:
    if not 0 <= index < size or len(leaf) != HASH_SIZE:
        raise ValueError("the entry is outside the tree")
    for sibling, is_left in _walk(index, size - 1, hashes):
        leaf = node_hash(sibling, leaf) if is_left else node_hash(leaf, sibling)
    if leaf != root:
        raise ValueError("the entry is not the one that was signed")


def verify_consistency(old_size: int, size: int, hashes: Sequence[bytes], old_root: bytes, root: bytes) -> None:
    if not 0 < old_size <= size:
        raise ValueError("the earlier tree is empty, or larger than the later one")
    old = new = old_root
    if old_size < size:
        old, *hashes = [old_root] * (old_size.bit_count() == 1) + list(hashes) or [b""]
        if len(old) != HASH_SIZE:
            raise ValueError("the proof is too short, or has a malformed hash")
        new, node, last = old, old_size - 1, size - 1
        while node & 1:
            node, last = node >> 1, last >> 1
        for sibling, is_left in _walk(node, last, hashes):
            old, new = (node_hash(sibling, old), node_hash(sibling, new)) if is_left else (old, node_hash(new, sibling))
    elif hashes:
        raise ValueError("the proof is too long")
    if (old, new) != (old_root, root):
        raise ValueError("the later tree did not grow from the earlier one")


class Proof(NamedTuple):
    index: int  # type: ignore[assignment]
    hashes: list[bytes]
    checkpoint: str

    def text(self) -> str:
        lines = [_HEADER, f"index {self.index}", *map(base64_text, self.hashes), "", self.checkpoint]
        return "\n".join(lines)

    @classmethod
    def parse(cls, text: str) -> Proof:
        if not (parts := _PROOF.fullmatch(text)):
            raise ValueError(f"it is not in the form {_HEADER}")
        return cls(int(parts[1]), list(map(base64_bytes, parts[2].split())), parts[3])
