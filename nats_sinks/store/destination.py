"""Where the daemon sends batches: a store's log, or a plain sink."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from nats_sinks.errors import CustodyError
from nats_sinks.ledger.commit import Commit
from nats_sinks.records.batch import Batch
from nats_sinks.records.record import Record, Ref
from nats_sinks.store.contract import Outcome, Sink


class Verdict(StrEnum):
    STORED = "stored"
    DUPLICATE = "duplicate"
    QUARANTINED = "quarantined"
    ERASED = "erased"


class Appended(NamedTuple):
    """What became of a batch. All of it is durable."""

    outcomes: dict[int, Outcome]
    """By position, for every message that was not simply stored. Each status is a Verdict."""
    refs: list[Ref | None]
    """The record of each message; for a redelivery, the earlier one. A plain sink has none."""
    commit: Commit | None
    """None if nothing was added, or if the destination keeps no log."""


class Destination(ABC):
    """Makes batches durable. It cannot ACK: the daemon does, once `append` has returned.

    One thread calls `start` until it succeeds, then `append` and `tick`, then `stop`. After StoreUnavailable,
    or any exception that is no CustodyError, the daemon waits and repeats the call.
    """

    @abstractmethod
    def derive(self, records: Sequence[Record], lines: Sequence[bytes]) -> list[Any]:
        """Return the batch's `derived` column. It runs with admission, in any process, and does no I/O."""

    @abstractmethod
    def start(self) -> None:
        """Connect, lock and recover."""

    @abstractmethod
    def append(self, batch: Batch) -> Appended:
        """Make every message durable, or raise. A delivery that comes again adds nothing."""

    @abstractmethod
    def tick(self) -> None:
        """Do the housekeeping. It is called several times a second, between batches."""

    @abstractmethod
    def stop(self) -> None:
        """Release everything. It also follows a `start` that failed."""


def rejections_of(batch: Batch) -> dict[int, Outcome]:
    """Return the outcomes that admission gave."""
    return {
        position: Outcome(Verdict.QUARANTINED, rejected.reason, rejected.detail)
        for position, rejected in enumerate(batch.rejections)
        if rejected
    }


class SinkDestination(Destination):
    """Writes to a plain sink, and takes no answer from it on trust."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def derive(self, records: Sequence[Record], lines: Sequence[bytes]) -> list[Any]:
        return list(records)

    def start(self) -> None:
        self._sink.start()

    def append(self, batch: Batch) -> Appended:
        # A record cannot come from another process as an object, so those are parsed.
        records = [
            record if isinstance(record, Record) else batch.record(position)
            for position, record in enumerate(batch.derived)
        ]
        batch.derived = [None] * len(batch)  # The sink may change its records, so a repeat parses them anew.
        outcomes = rejections_of(batch)
        for position, outcome in self.write(records).items():
            # Only an earlier delivery's verdict can overrule a rejection.
            duplicate = outcome.status == Verdict.DUPLICATE and position not in outcomes
            if outcome.redelivered or outcome.status == Verdict.QUARANTINED or duplicate:
                outcomes[position] = outcome
        return Appended(outcomes, [None] * len(batch), None)

    def write(self, records: Sequence[Record]) -> dict[int, Outcome]:
        """Write records, and return the sink's own outcomes."""
        count = len(records)
        answer: object = self._sink.write_batch(records)
        if answer is None:
            return {}
        if not isinstance(answer, Mapping):
            raise self._refusal("something other than None or a mapping of positions to outcomes")
        outcomes = {}
        for position, outcome in answer.items():
            if type(position) is not int or not 0 <= position < count or not isinstance(outcome, Outcome):
                raise self._refusal("an item that is no Outcome, or is for no position in the batch")
            if outcome.status not in list(Verdict) or (outcome.status == Verdict.ERASED and not outcome.redelivered):
                raise self._refusal("an Outcome whose status is not stored, duplicate or quarantined")
            if not (isinstance(outcome.reason, str | None) and isinstance(outcome.detail, str | None)):
                raise self._refusal("an Outcome whose reason or detail is no text")
            outcomes[position] = outcome._replace(status=Verdict(outcome.status))
        return outcomes

    def _refusal(self, what: str) -> CustodyError:
        return CustodyError(
            f"The sink {self._sink.describe()} returned {what}, so nothing of its batch was acknowledged. "
            "Fix its write_batch: one that fails must raise."
        )

    def tick(self) -> None:
        self._sink.tick()

    def stop(self) -> None:
        self._sink.stop()
