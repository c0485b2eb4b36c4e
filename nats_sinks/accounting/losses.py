"""Losses, and the notices that record and accept them. No I/O."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from nats_sinks.accounting.generations import line_of
from nats_sinks.common import ranges
from nats_sinks.common.ranges import Range
from nats_sinks.records.record import Notice

GAP, ACCEPTED = "gap", "loss_accepted"

_MAX_RANGES_IN_NOTICE = 1000


class Acceptance(NamedTuple):
    authority: str
    reason: str
    at_ns: int


@dataclass(frozen=True)
class Loss:
    stream: str
    generation: str
    sequences: list[Range]
    exact: bool
    """False if some may never have been ours."""
    after_ns: int
    before_ns: int
    """The messages were published between these times."""
    beyond: int | None = None
    """For a stream that was replaced, in place of `sequences`: nobody knows what it held beyond this one."""
    accepted: Acceptance | None = None

    @property
    def count(self) -> int:
        return ranges.count(self.sequences)

    def overlaps(self, since_ns: int, until_ns: int) -> bool:
        return self.after_ns < until_ns and self.before_ns >= since_ns

    def without(self, sequences: list[Range]) -> Loss:
        return replace(self, sequences=ranges.without(self.sequences, sequences))

    def gap_notices(self) -> list[Notice]:
        about = {"version": 2, "stream": self.stream, "generation": self.generation, "exact": self.exact}
        times = {"after_ns": self.after_ns, "before_ns": self.before_ns}
        pieces = in_pieces(self.sequences)
        return [Notice.of(GAP, **about, **times, count=ranges.count(piece), sequences=piece) for piece in pieces]


def in_pieces(sequences: list[Range]) -> list[list[Range]]:
    return [sequences[at : at + _MAX_RANGES_IN_NOTICE] for at in range(0, len(sequences), _MAX_RANGES_IN_NOTICE)]


def ranges_of(data: dict[str, Any]) -> list[Range]:
    return [(first, last) for first, last in data["sequences"]]


def acceptance_notices(losses: list[Loss], authority: str, reason: str) -> Iterator[Notice]:
    """Accept these sequences and no others, so that the next loss counts again."""
    for generation in dict.fromkeys(loss.generation for loss in losses):
        ours = [loss for loss in losses if loss.generation == generation]
        about = {"stream": ours[0].stream, "generation": generation, "authority": authority, "reason": reason}
        end = any(loss.beyond is not None for loss in ours)
        for piece in in_pieces(ranges.merge(span for loss in ours for span in loss.sequences)) or [[]]:
            yield Notice.of(ACCEPTED, **about, sequences=piece, unknown_end=end)


def split_by_acceptance(loss: Loss, notices: Iterable[Notice]) -> Iterator[Loss]:
    """Yield the parts of a loss that were accepted, and then any that was not."""
    for notice in notices:
        if notice.data["generation"] != loss.generation:
            continue
        acceptance = Acceptance(notice.data["authority"], notice.data["reason"], notice.stored_at_ns)
        if loss.beyond is not None:
            if notice.data["unknown_end"]:
                yield replace(loss, accepted=acceptance)
                return
        elif taken := ranges.within(loss.sequences, ranges_of(notice.data)):
            yield replace(loss, sequences=taken, accepted=acceptance)
            loss = loss.without(taken)
            if not loss.sequences:
                return
    yield loss


def count_once(losses: Iterable[Loss]) -> int:
    """Count their messages. Two sources on one stream can each name a sequence, as neither knows whose it was."""
    by_generation: dict[str, list[Loss]] = {}
    for loss in losses:
        by_generation.setdefault(loss.generation, []).append(loss)
    counted: list[Loss] = []
    for own in by_generation.values():
        after_ns, before_ns = min(loss.after_ns for loss in own), max(loss.before_ns for loss in own)
        sequences = ranges.merge(span for loss in own for span in loss.sequences)
        whole = replace(own[0], sequences=sequences, after_ns=after_ns, before_ns=before_ns)
        for other in counted:
            is_other_source = other.stream == whole.stream and line_of(other.generation) != line_of(whole.generation)
            if is_other_source and other.overlaps(after_ns, before_ns):
                whole = whole.without(other.sequences)
        counted.append(whole)
    return sum(loss.count for loss in counted)


def count_possible(losses: list[Loss]) -> int:
    """Count the messages that may be lost, besides those that surely are."""
    return count_once(losses) - count_once(loss for loss in losses if loss.exact)


def unaccepted_count(losses: Iterable[Loss]) -> int:
    """Count the messages that may be lost and that nobody has accepted. An unknown end counts as one."""
    unaccepted = [loss for loss in losses if not loss.accepted]
    return count_once(unaccepted) + sum(not loss.count for loss in unaccepted)
