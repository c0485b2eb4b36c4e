"""Turns the daemon's events into log lines, at a rate that a person can read."""

import logging
import time
from collections import Counter
from collections.abc import Mapping

from nats_sinks.common import ranges
from nats_sinks.daemon.observer import Observer, Pulse
from nats_sinks.errors import CustodyError
from nats_sinks.records.batch import Batch
from nats_sinks.store.contract import Outcome

_SUMMARY_SECONDS = 60
_QUARANTINE_LINES_PER_SUMMARY = 10
_REPEAT_FAULT_SECONDS = 30
_HELD = {"store": "messages", "dlq": "rejected messages", "artifacts": "manifests", "permissions": "messages"}
_NAMES = {
    "checkpoints": "follower for checkpoints",
    "dlq": "dead-letter stream",
    "artifacts": "artifact store",
    "permissions": "access to NATS",
    "uploads": "cold tier",
}

logger = logging.getLogger(__name__)


def describe_error(error: BaseException) -> str:
    """Return the text of our errors and the system's. Of any other only the type, as it may quote a message."""
    return str(error) if isinstance(error, CustodyError | OSError) else f"{type(error).__name__} from the sink."


def _describe_counts(counts: Counter[str]) -> str:
    others = (f"{counts[status]} {status}" for status in ("duplicate", "redelivered") if counts[status])
    return ", ".join([f"{counts['stored']} stored", f"{counts['quarantined']} quarantined", *others])


class Reporter(Observer):
    def __init__(self) -> None:
        self._total: Counter[str] = Counter()
        self._summarized: Counter[str] = Counter()
        self._summary_at = time.monotonic()
        self._quarantine_lines = 0
        self._unlisted: Counter[str | None] = Counter()
        self._faults: dict[str, tuple[str, float]] = {}

    def started(self, source: str, destination: str) -> None:
        logger.info("Connected to %s. Writing to %s.", source, destination)

    def committed(self, batch: Batch, outcomes: Mapping[int, Outcome], seconds: float) -> None:
        logger.debug("Committed %d messages in %.1f ms.", len(batch), seconds * 1000)
        self._total["stored"] += len(batch) - len(outcomes)
        for position, outcome in outcomes.items():
            status = "redelivered" if outcome.redelivered else outcome.status
            self._total[status] += 1
            if status != "quarantined":
                continue
            self._quarantine_lines += 1
            if self._quarantine_lines > _QUARANTINE_LINES_PER_SUMMARY:
                self._unlisted[outcome.reason] += 1
            else:
                stream, sequence = batch.streams[position], batch.sequences[position]
                logger.warning("Quarantined %s #%d: %s: %s.", stream, sequence, outcome.reason, outcome.detail)

    def holding(self, what: str, error: BaseException) -> None:
        cause, now = describe_error(error), time.monotonic()
        told, told_at = self._faults.get(what, ("", 0.0))
        if cause != told or now - told_at > _REPEAT_FAULT_SECONDS:
            held = f"the messages of the {what}" if what.startswith("store ") else _HELD.get(what, what)
            if what.startswith("follower "):
                held = f"the records of the {what}"
            if what.startswith("witness "):
                logger.error("No signature from the %s; retrying, and storing goes on. %s", what, cause)
            else:
                logger.error("Holding %s and retrying. %s", held, cause)
            self._faults[what] = cause, now

    def resumed(self, what: str) -> None:
        if self._faults.pop(what, None):
            logger.info("The %s works again.", _NAMES.get(what, what))

    def gap(self, stream: str, sequences: list[ranges.Range], *, exact: bool) -> None:
        count = f"{ranges.count(sequences)} messages" if exact else f"up to {ranges.count(sequences)} of our messages"
        advice = "Check the stream's limits, and who purges it"
        logger.warning("Gap: %s left %s unread: %s. %s.", count, stream, ranges.describe(sequences), advice)

    def stream_replaced(self, stream: str, why: str) -> None:
        advice = "What it held that we had not read is not known: see `nats-sink coverage CONFIG`"
        logger.warning("The stream %s was recreated or restored: %s. %s.", stream, why, advice)

    def healed(self, stream: str, sequences: list[ranges.Range]) -> None:
        count, which = ranges.count(sequences), ranges.describe(sequences)
        logger.warning("Healed: fetched %d messages of %s that the consumer had passed: %s.", count, stream, which)

    def pulse(self, pulse: Pulse) -> None:
        if time.monotonic() - self._summary_at >= _SUMMARY_SECONDS:
            counts = _describe_counts(self._total - self._summarized)
            state = f"backlog {pulse.pending + pulse.unacknowledged}" if pulse.connected else "not connected to NATS"
            logger.info("Last %d s: %s; %s.", _SUMMARY_SECONDS, counts, state)
            self._start_period()

    def stopped(self) -> None:
        self._start_period()
        logger.info("Stopped. In all: %s.", _describe_counts(self._total))

    def _start_period(self) -> None:
        if self._unlisted:
            reasons = ", ".join(f"{count} {reason}" for reason, count in self._unlisted.most_common())
            logger.warning("Also quarantined: %s.", reasons)
        self._summarized, self._summary_at = self._total.copy(), time.monotonic()
        self._quarantine_lines, self._unlisted = 0, Counter()
