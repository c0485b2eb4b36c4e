"""Says which lines of a batch changed, once its hashes are known not to match its checkpoint."""

from collections.abc import Iterator
from typing import NamedTuple

from nats_sinks.common import ranges
from nats_sinks.ledger.commit import HINT_SIZE, Commit
from nats_sinks.store.storage import RawBatch


class Damage(NamedTuple):
    place: str
    first: int
    last: int
    what: str


def locate(batch: RawBatch, leaves: list[bytes], commit: Commit, start: int) -> list[Damage]:
    """`start` is the index that the batch should begin at. The result is never empty."""
    found = []
    if commit.first > start + max(0, len(leaves) - len(commit.hints) // HINT_SIZE):
        found.append(Damage(f"before {batch.place(0)}", start, commit.first - 1, "removed"))
    elif commit.first < start:
        found.append(Damage(batch.place(0), commit.first, commit.size - 1, "repeated or out of order"))
    if bytes(2 * HINT_SIZE) not in commit.hints:  # A run of erased records has no hints.
        found += _compare_hints(batch, leaves, commit)
    return found or [Damage(batch.place(0), start, commit.size - 1, "changed, somewhere in this batch")]


def _compare_hints(batch: RawBatch, leaves: list[bytes], commit: Commit) -> Iterator[Damage]:
    hints = [commit.hints[at : at + HINT_SIZE] for at in range(0, len(commit.hints), HINT_SIZE)]
    unseen = {hint: index for index, hint in enumerate(hints, commit.first)}
    indexes = [unseen.pop(leaf[:HINT_SIZE], None) for leaf in leaves]
    absent = set(unseen.values())
    in_order = iter(sorted(index for index in indexes if index is not None))
    expected = commit.first
    for position, index in enumerate(indexes):
        if index is None and expected in absent:
            absent.remove(expected)
            yield Damage(batch.place(position), expected, expected, "edited")
            expected += 1
        elif index is None:
            yield Damage(batch.place(position), expected, expected, "preceded by a line that was added")
        else:
            if index != next(in_order):
                yield Damage(batch.place(position), index, index, "out of order")
            expected = index + 1
    for first, last in ranges.from_numbers(absent):
        yield Damage(batch.place(min(first - commit.first, len(leaves))), first, last, "removed")
