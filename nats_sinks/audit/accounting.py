"""Says of each sequence that is in no log why it is not. No I/O."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from nats_sinks.audit.generations import StreamGeneration
from nats_sinks.common import ranges
from nats_sinks.common.ranges import Range

_MAX_RANGES_SHOWN = 100


class StreamSnapshot(NamedTuple):
    """What the server says of a stream, taken before the store is read. A deleted stream is an empty one."""

    first: int = 1
    last: int = 0
    first_at_ns: int | None = None
    deleted: Sequence[Range] = ()
    done_through: int = 0
    backlog: int = 0
    narrower: bool = False
    """The consumer's filter does not cover the stream now, whatever it did when the daemon last looked."""
    consumer_created: str | None = None
    may_be_new_since: Callable[[int, int], bool] = lambda at_ns, sequence: False


def _within(spans: Sequence[Range], others: Sequence[Range]) -> list[Range]:
    return _without(spans, _without(spans, others))


def _without(spans: Sequence[Range], others: Sequence[Range]) -> list[Range]:
    end = max((last for _, last in spans), default=0)
    return ranges.holes(1, end, [*ranges.holes(1, end, spans), *others])


def _answerable(generation: StreamGeneration, present: list[Range], last: int, was_complete: bool) -> list[Range]:
    """From the first start on, and while the consumer's filter covered the whole stream."""
    # A restored stream begins a generation with no notice of its own.
    starts = sorted(((each["first_sequence"], each["complete"]) for each in generation.sources), key=itemgetter(0))
    starts = starts or [(first, was_complete) for first, _ in present[:1]]
    ends = [first - 1 for first, _ in starts[1:]] + [last]
    return ranges.merge((first, end) for (first, complete), end in zip(starts, ends, strict=False) if complete)


def _maybe_recreated(generation: StreamGeneration, snapshot: StreamSnapshot | None) -> bool:
    if any(source.get("maybe_recreated") for source in generation.sources):
        return True
    if snapshot is None or not snapshot.may_be_new_since(generation.last_ns, generation.last):
        return False
    # A consumer does not outlive its stream, so one that the daemon has used vouches for it.
    return all(source["created"] != snapshot.consumer_created for source in generation.sources)


def account(
    generations: list[StreamGeneration], gaps: list[dict[str, Any]], snapshot: StreamSnapshot | None
) -> dict[str, Any]:
    """`gaps` are the stream's gap notices. Without `snapshot`, only they can tell missing from pending."""
    newest = generations[-1]
    if snapshot and (snapshot.last < newest.last or newest.ends_before(snapshot.first, snapshot.first_at_ns or 0)):
        generations = [*generations, StreamGeneration(first_ns=newest.last_ns + 1)]
    counts = dict.fromkeys(("pending", "passed_over", "filtered_out", "missing", "unknown"), 0)
    missing: list[Range] = []
    complete = False
    for generation, following in zip(generations, [*generations[1:], None], strict=True):
        ours = [
            gap for gap in gaps if generation.first_ns <= gap["since_ns"] < (following.first_ns if following else 2**63)
        ]
        noticed = [(first, last) for gap in ours for first, last in gap["sequences"]]
        now = StreamSnapshot() if following else snapshot
        last = max(generation.last, now.last if now else 0, *(last for _, last in noticed))
        present = generation.present()
        absent = ranges.holes(1, last, present)
        if not generation.sources and generation is not generations[0]:
            # Those are in the generation before the restore.
            absent = _without(absent, [(1, present[0][0] if present else now.done_through if now else 0)])
        answerable = _answerable(generation, present, last, complete)
        complete = generation.sources[-1]["complete"] if generation.sources else complete
        if now and now.narrower and complete:
            proven = [span for gap in ours if gap["exact"] for span in gap["sequences"]]
            answerable = _within(answerable, [(1, max([generation.last, *(end for _, end in proven)]))])
            complete = False
        in_stream = _without(_within(absent, [(now.first, now.last)]), now.deleted) if now else []
        gone = _without(absent, in_stream) if now else _within(absent, noticed)
        lost = _within(gone, answerable)
        missing += lost
        counts["missing"] += ranges.count(lost)
        counts["unknown"] += ranges.count(absent) - ranges.count(in_stream) - ranges.count(lost)
        if now and in_stream:
            ahead = ranges.count(_without(in_stream, [(1, now.done_through)]))
            pending = ahead if complete or not generation.sources else min(ahead, now.backlog)
            behind = ranges.count(_within(_within(in_stream, [(1, now.done_through)]), answerable))
            counts["pending"] += pending
            counts["passed_over"] += behind
            counts["filtered_out"] += ranges.count(in_stream) - pending - behind
    return {
        **counts,
        "missing_ranges": missing[:_MAX_RANGES_SHOWN],
        "missing_range_count": len(missing),
        "lives": len(generations),
        "maybe_recreated": _maybe_recreated(generations[-1], snapshot),
        "filter_covers_stream": complete,
    }
