"""How far behind a source is, and how near that brings its oldest waiting message to a limit of the stream. No I/O."""

import time
from collections import deque
from collections.abc import Mapping

from nats_sinks.daemon.observer import SourceState
from nats_sinks.jetstream.consumer import ConsumerInfo
from nats_sinks.jetstream.streams import StreamInfo
from nats_sinks.records.batch import Batch
from nats_sinks.store.contract import Outcome

_SAMPLES = 1024


class Lag:
    def __init__(self) -> None:
        self._written = 0
        self._times: deque[tuple[int, int]] = deque(maxlen=_SAMPLES)
        """Sequences that were committed, each with its JetStream time."""
        self._done_until_ns = 0

    def committed(self, batch: Batch, outcomes: Mapping[int, Outcome]) -> None:
        self._written += len(batch) - sum(outcome.redelivered for outcome in outcomes.values())
        self._times.append((batch.sequences[-1], batch.jetstream_times[-1]))

    def state(self, consumer: ConsumerInfo, stream: StreamInfo) -> SourceState:
        now_ns = time.time_ns()
        if not (backlog := consumer.pending + consumer.unacknowledged):
            self._done_until_ns = now_ns
            return SourceState(0, 0, 0, self._written)
        done = (at_ns for sequence, at_ns in self._times if sequence <= consumer.done_through)
        self._done_until_ns = max(self._done_until_ns, stream.first_at_ns or 0, *done)
        lag_ns = max(0, now_ns - self._done_until_ns) if self._done_until_ns else 0
        # All that is younger than the oldest waiting message counts, whoever it is for.
        younger = min(stream.messages, stream.last - consumer.done_through)
        their_bytes = stream.size_in_bytes * younger / max(1, stream.messages)
        used = {"max_msgs": younger, "max_bytes": their_bytes, "max_age": lag_ns}
        shares = (amount / limit for name, amount in used.items() if (limit := stream.limit(name)))
        return SourceState(backlog, lag_ns / 1e9, max(shares, default=0), self._written)
