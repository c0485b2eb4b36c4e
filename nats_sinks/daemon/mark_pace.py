"""Decides when a watermark is worth an entry in the log. No I/O."""

import time

from nats_sinks.accounting.tail import Tail

_USUAL_SECONDS = 60.0
_SOONEST_SECONDS = 2.0
_MOST_SEQUENCES = 200_000
"""After a crash, all beyond the watermark is looked up again."""
_MOST_SAVED_UP = 30.0


class MarkPace:
    def __init__(self) -> None:
        self._entered_at = self._asked_at = time.monotonic()
        self._saved_up = _MOST_SAVED_UP
        self._passed_before = -1

    def entered(self) -> None:
        self._entered_at = time.monotonic()
        self._saved_up = max(0.0, self._saved_up - 1)

    def is_due(self, tail: Tail, *, is_last: bool) -> bool:
        now = time.monotonic()
        self._saved_up = min(_MOST_SAVED_UP, self._saved_up + (now - self._asked_at) / _USUAL_SECONDS)
        is_quiet, self._passed_before, self._asked_at = tail.passed == self._passed_before, tail.passed, now
        waited = now - self._entered_at
        if tail.scope != tail.generation.mark.scope:  # Until a watermark has the new scope, no loss is exact.
            return True
        if tail.passed == tail.floor:
            return is_last and waited >= _USUAL_SECONDS  # It says until when nothing was published.
        if is_last or waited >= _USUAL_SECONDS or tail.passed - tail.floor >= _MOST_SEQUENCES:
            return True
        if tail.scope.complete:
            return tail.floor < tail.generation.unsure_through
        # Under a narrow filter, only a watermark shows later that what the stream dropped was not ours.
        stream = tail.look.stream
        is_near_the_end = (
            tail.floor < (stream.first + stream.last) / 2 and stream.first > tail.generation.first_sequence
        )
        return (is_quiet and self._saved_up >= 1) or (
            (is_near_the_end or stream.has_holes) and waited >= _SOONEST_SECONDS
        )
