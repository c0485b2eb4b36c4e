"""Judges the sequences beyond a generation's watermark. No I/O.

A jump in sequence proves nothing: workers, filters and redeliveries all cause those. So only sequences that the
consumer has passed are judged, by whether a log has them and whether the stream still does.

    In no log, and        The scope is complete    The filter is narrower
    gone from the stream  an exact gap             a possible gap, unless we saw the consumer keep up meanwhile
    still in the stream   to be healed             not ours, unless the consumer has counted more than we stored

Invariants:

1. The watermark only rises, and only together with the gap notices below it.
2. `known` has only sequences that are in a log, and has all that this worker committed beyond the watermark.
3. While the scope changes, nothing is exact.
"""

from collections import deque

from nats_sinks.accounting.generations import Generation, Mark, Message
from nats_sinks.accounting.look import Look, Scope, same_consumer
from nats_sinks.accounting.losses import Loss
from nats_sinks.accounting.stored import Stored
from nats_sinks.common import ranges
from nats_sinks.common.ranges import Range
from nats_sinks.jetstream.streams import StreamInfo

_RANGES_UNMERGED = 1024


def holes_may_be_losses(stream: StreamInfo) -> bool:
    """Under a narrow filter: whether a hole between the stream's messages is a sign of anything."""
    return stream.has_holes and stream.keeps_acknowledged and not stream.skips_sequences


class Tail:
    def __init__(self, generation: Generation, look: Look, latest: Message | None) -> None:
        self.generation, self.look, self.latest = generation, look, latest
        self.passed = self._forgotten_through = self.floor
        self.unwatched_through = look.consumer.done_through
        """The consumer was past these before we first looked. After a restore, no log need have them."""
        self._changing_through = look.consumer.done_through if look.scope != generation.mark.scope else 0
        self._was_empty = generation.mark.stream_was_empty
        self._looked_at_ns = generation.mark.at_ns
        self._known: list[Range] = []
        self._merge_at = _RANGES_UNMERGED
        self._committed = 0
        self._doubtful: list[Range] = []
        self._ends: deque[Message] = deque()
        """Where the stream ended, and until when."""

    @property
    def floor(self) -> int:
        return self.generation.mark.through

    @property
    def scope(self) -> Scope:
        old, new = self.generation.mark.scope, self.look.scope
        return Scope(False, old.filters or new.filters) if self.floor < self._changing_through else new

    # What happens

    def committed(self, sequences: list[int], times: list[int]) -> None:
        self._known += ranges.from_numbers(sequences)
        if len(self._known) > self._merge_at:  # With routes, one store's batches fill the holes of another's.
            self._known = ranges.merge(self._known)
            self._merge_at = max(_RANGES_UNMERGED, 2 * len(self._known))
        self._committed += len(sequences)
        highest = max(sequences)
        if not self.latest or highest > self.latest.sequence:
            self.latest = Message(highest, times[sequences.index(highest)])

    def found(self, stored: list[Range]) -> None:
        self._known = ranges.without([*self._known, *stored], [(1, self.floor)])
        self._committed, self._merge_at = ranges.count(self._known), _RANGES_UNMERGED

    def see(self, look: Look, removed: list[Range] | None, *, kept_up: bool) -> None:
        """Take in a look. `removed` is what the stream no longer holds, or None if that cannot be listed."""
        if look.scope != self.look.scope:
            self._changing_through = look.consumer.done_through
        self.look = look
        if not (self.scope.complete or kept_up) and self._may_have_dropped(look.stream):
            gone = [(1, look.passed)] if removed is None else removed
            if not holes_may_be_losses(look.stream):
                gone = [(1, look.stream.first - 1)]
            self._doubtful = ranges.merge([*self._doubtful, *ranges.without(gone, [(1, self.passed)])])
        self.passed = max(self.passed, look.passed)
        self._was_empty, self._looked_at_ns = not look.stream.messages, look.at_ns
        if self._ends and self._ends[-1].sequence == look.stream.last:
            self._ends.pop()
        self._ends.append(Message(look.stream.last, look.at_ns))

    def _may_have_dropped(self, stream: StreamInfo) -> bool:
        """It is no sign that other consumers empty a work queue, or that a mirror skips what it filters out."""
        if stream.keeps_acknowledged and not (stream.skips_sequences and self._was_empty):
            return True
        age, most = stream.limit("max_age"), stream.limit("max_msgs")
        if age and self.look.at_ns - self._looked_at_ns >= age:
            return True
        if stream.config.get("discard") == "new":
            return False
        overrun = most and stream.last - self.passed > most
        return bool(overrun or stream.limit("max_bytes") or stream.limit("max_msgs_per_subject"))

    def doubt(self, sequences: list[Range]) -> None:
        self._doubtful = ranges.merge([*self._doubtful, *sequences])

    # What follows

    @property
    def unexplained(self) -> int:
        """How many more deliveries are acknowledged than we know to be stored. Redeliveries raise it too."""
        mark = self.generation.mark
        if mark.acknowledged is None or not same_consumer(mark.created, self.look.consumer.created):
            return 0
        return max(0, self.look.acknowledged - mark.acknowledged - self._committed)

    @property
    def must_search_stream(self) -> bool:
        """Under a narrow filter: whether the consumer may have passed messages of ours that no log has."""
        return self.floor < self.unwatched_through or self.unexplained > 0

    @property
    def has_doubts(self) -> bool:
        return bool(self._doubtful) and self._doubtful[-1][1] > self.floor

    def not_stored(self, sequences: list[Range]) -> list[Range]:
        return ranges.without(sequences, self._known)

    def absent(self, through: int) -> list[Range]:
        """Return the sequences up to `through` that may be ours, and are not known to be in a log."""
        if self.scope.complete or self.must_search_stream:
            return ranges.holes(self.floor + 1, through, self._known)
        doubtful = ranges.within(self._doubtful, [(self.floor + 1, through)])
        return ranges.without(doubtful, self._known) if doubtful else []

    def lost(self, absent: list[Range], removed: list[Range]) -> tuple[list[Range], list[Range]]:
        """Return which of the absent are surely lost, and which possibly."""
        if not self.scope.complete:
            return [], ranges.within(absent, self._doubtful)
        gone = ranges.within(absent, removed)
        unsure = ranges.within(gone, [(1, self.generation.unsure_through)])
        return ranges.without(gone, unsure), unsure

    @property
    def store_seems_restored(self) -> bool:
        return self.floor < self.unwatched_through and self.unexplained > 0

    @property
    def skipped_by_consumer(self) -> list[Range]:
        """Return new sequences that the consumer passes over, as the stream lost its end and the consumer did not."""
        source, first = self.generation.first_source, max(self.floor, self.generation.cuts[-1].above) + 1
        return ranges.merge([(max(first, source["stream_first"]), source.get("consumer_through", 0))])

    @property
    def has_sign_of_passing_over(self) -> bool:
        """Whether more than precaution calls for a search of the stream."""
        return self.scope.complete or self.store_seems_restored or bool(self.skipped_by_consumer)

    def _published_after(self, sequence: int) -> int:
        """Return a time before which no higher sequence was published."""
        known = [each.at_ns for each in (*self._ends, self.latest) if each and each.sequence <= sequence]
        return max([self.generation.mark.at_ns, *known])

    def loss(self, stored: Stored, sequences: list[Range], *, exact: bool) -> Loss:
        """Date lost messages by their neighbours."""
        (first, _), (_, last), stream = sequences[0], sequences[-1], self.look.stream
        after_ns = max([self._published_after(first - 1), *stored.earliest_times(first - 1)])
        later = [stream.first_at_ns if last < stream.first else None, *stored.latest_times(last + 1)]
        before_ns = min(filter(None, later), default=self.look.at_ns)
        times = min(after_ns, before_ns), max(after_ns, before_ns)  # A clock may have stepped back.
        return Loss(self.generation.stream, self.generation.id, sequences, exact, *times)

    def mark(self, through: int) -> Mark:
        look, stream = self.look, self.look.stream
        is_there = stream.last_at_ns and stream.messages and not stream.skips_sequences
        return Mark(
            self.generation.id,
            through,
            self._published_after(through),
            self.generation.mark.sizes,
            *(self.scope if through < self._changing_through else look.scope),
            created=look.consumer.created,
            delivered=look.consumer.delivered,
            acknowledged=look.acknowledged,
            stream_was_empty=not stream.messages,
            latest=self.latest,
            stream_last=Message(stream.last, stream.last_at_ns or 0) if is_there else None,
        )

    def forget_below_mark(self) -> None:
        if self._forgotten_through == self.floor:
            return
        self._forgotten_through = self.floor
        self.found([])
        self._doubtful = ranges.without(self._doubtful, [(1, self.floor)])
        self.passed = max(self.passed, self.floor)
        while self._ends and self._ends[0].sequence < self.floor:
            self._ends.popleft()
