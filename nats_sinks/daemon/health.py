"""Tells a stuck daemon from an idle one, and from one that is waiting out an outage."""

import time
from collections import deque
from collections.abc import Mapping
from hashlib import sha256
from typing import Any

from nats_sinks.config.model import Config
from nats_sinks.daemon.observer import Observer, Pulse
from nats_sinks.jetstream.permissions import PermissionsLacking
from nats_sinks.records.batch import Batch
from nats_sinks.store.contract import Outcome

LOOP_STUCK_SECONDS = 30
STORE_SLOW_SECONDS = 10
STORE_STUCK_SECONDS = 600
"""Long enough for an index rebuild. A restart is the cure for `stuck`, and would begin that again."""
STALLED_SECONDS = 120
_RATE_PULSES = 20

PERMISSIONS = "permissions"
"""What the daemon is holding for while it may not pull or acknowledge."""

READY = ("idle", "working")
STATES = (*READY, "starting", "stopping", "store_unavailable", "nats_unavailable", "denied", "stalled", "stuck")


def source_id(config: Config) -> str:
    """Return a digest of the stream's and the consumer's names, to tell one daemon's probes from another's."""
    return sha256(f"{config.nats.stream} {config.nats.consumer}".encode()).hexdigest()[:12]


class Health(Observer):
    """The daemon's state. It is read from other threads, so that it can say when the event loop has stopped."""

    def __init__(self, source_id: str = "") -> None:
        self._source_id = source_id
        self._denied: list[str] = []
        self._pulse = Pulse(connected=False, pending=0, unacknowledged=0, busy_seconds=0)
        self._pulse_at = self._progress_at = time.monotonic()
        self._started = self._stopping = False
        self._faults: frozenset[str] = frozenset()
        self._committed = self._unaccepted_losses = 0
        self._samples = deque([(self._pulse_at, 0)], _RATE_PULSES)

    def started(self, source: str, destination: str) -> None:
        # The last pulse may be from a long index rebuild, which is over.
        self._pulse = self._pulse._replace(connected=True, busy_seconds=0)
        self._started, self._progress_at = True, time.monotonic()

    def stopping(self) -> None:
        self._stopping = True

    def committed(self, batch: Batch, outcomes: Mapping[int, Outcome], seconds: float) -> None:
        self._committed += len(batch)
        self._progress_at = time.monotonic()

    def holding(self, what: str, error: BaseException) -> None:
        self._faults |= {what}
        if isinstance(error, PermissionsLacking):
            self._denied = list(map(str, error.permissions))

    def resumed(self, what: str) -> None:
        self._faults -= {what}
        if what == PERMISSIONS:
            self._denied, self._progress_at = [], time.monotonic()

    def unaccepted_losses(self, count: int) -> None:
        self._unaccepted_losses = count

    def pulse(self, pulse: Pulse) -> None:
        self._pulse, self._pulse_at = pulse, time.monotonic()
        self._samples.append((self._pulse_at, self._committed))
        if not (pulse.pending and pulse.connected) or self._has_store_fault:
            self._progress_at = self._pulse_at  # There was nothing that it could have done.

    @property
    def _has_store_fault(self) -> bool:
        return any(what.partition(" ")[0] == "store" for what in self._faults)

    def state(self) -> str:
        pulse, now = self._pulse, time.monotonic()
        if now - self._pulse_at > LOOP_STUCK_SECONDS or (self._started and pulse.busy_seconds > STORE_STUCK_SECONDS):
            return "stuck"
        if self._stopping:
            return "stopping"
        if self._has_store_fault or (self._started and pulse.busy_seconds > STORE_SLOW_SECONDS):
            return "store_unavailable"
        if not self._started:
            return "starting"
        if not pulse.connected:
            return "nats_unavailable"
        if self._denied:
            return "denied"
        if now - self._progress_at > STALLED_SECONDS:
            return "stalled"
        return "working" if pulse.pending or pulse.unacknowledged else "idle"

    def report(self) -> dict[str, Any]:
        (then, before), (now, count) = self._samples[0], self._samples[-1]
        return {
            "state": self.state(),
            "backlog": self._pulse.pending + self._pulse.unacknowledged,
            "messages_per_second": round((count - before) / (now - then), 1) if now > then else 0,
            "holding": sorted(self._faults),  # The causes name hosts and paths, so they stay in the log.
            "denied": self._denied,
            "unaccepted_losses": self._unaccepted_losses,  # A restart mends none, so they leave it ready.
            "source_id": self._source_id,
        }
