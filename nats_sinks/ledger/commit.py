"""What a store keeps after each batch: a signed checkpoint, and enough to carry on from it."""

from collections.abc import Iterable

import msgspec
from msgspec import Struct

from nats_sinks.common.strictjson import NOT_JSON, encode
from nats_sinks.ledger.note import Checkpoint, Signer, Verifier, verify_note
from nats_sinks.ledger.tree import HASH_SIZE, Tree

COMMIT_PREFIX = b'{"schema":"nats_sinks.commit.'
HINT_SIZE = 4
_ORIGIN_PREFIX = "nats-custody/"


def origin_of(log: str) -> str:
    return _ORIGIN_PREFIX + log


def log_of(origin: str) -> str:
    return origin.removeprefix(_ORIGIN_PREFIX)


def hints_of(leaves: list[bytes]) -> bytes:
    """The first four bytes of each leaf hash."""
    return memoryview(b"".join(leaves)).cast("I")[:: HASH_SIZE // HINT_SIZE].tobytes()


class Commit(Struct, tag_field="schema", tag="nats_sinks.commit.v1", frozen=True):
    size: int
    checkpoint: str
    frontier: bytes
    """The tree's complete subtrees. With these, any batch can be checked or proved without the earlier ones."""
    hints: bytes
    """Unsigned. They serve only to say which line of a damaged batch changed."""

    @classmethod
    def sign(cls, log: str, tree: Tree, leaves: list[bytes], signer: Signer) -> Commit:
        note = signer.sign(Checkpoint(origin_of(log), tree.size, tree.root()).text())
        return cls(tree.size, note, b"".join(tree.frontier), hints_of(leaves))

    @property
    def first(self) -> int:
        """The index of the batch's first entry."""
        return self.size - len(self.hints) // HINT_SIZE

    def tree(self) -> Tree:
        starts = range(0, len(self.frontier), HASH_SIZE)
        return Tree(self.size, tuple(self.frontier[at : at + HASH_SIZE] for at in starts))

    def verify(self, log: str, trusted: Iterable[Verifier]) -> Verifier:
        """Return the trusted key that signed this size and frontier for this log, or raise ValueError."""
        if Checkpoint.parse(self.checkpoint) != Checkpoint(origin_of(log), self.size, self.tree().root()):
            raise ValueError("its checkpoint is for another log, size or tree")
        return verify_note(self.checkpoint, trusted)


_decode = msgspec.json.Decoder(Commit).decode


def decode_commit(line: bytes) -> Commit | None:
    """None unless the line is just what we would have written."""
    try:
        commit = _decode(line)
    except NOT_JSON:
        return None
    well_formed = commit.first >= 0 and len(commit.frontier) == HASH_SIZE * commit.size.bit_count()
    return commit if well_formed and encode(commit) == line else None
