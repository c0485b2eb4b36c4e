"""The attestations that a store's logs hold. The log's word is taken for them here: `check.py` checks them."""

import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import msgspec

from nats_sinks.audit.followers import stored_at_ns
from nats_sinks.ledger.attestation import merged, timestamps_in
from nats_sinks.ledger.commit import Commit, log_of
from nats_sinks.ledger.note import Checkpoint
from nats_sinks.records.record import Notice, Ref
from nats_sinks.store.checks import contradiction
from nats_sinks.store.reader import OnDamage, Reader
from nats_sinks.store.storage import Span

KIND = "attestation"

_MAX_LOOK_AHEAD = 200
_FIRST_WINDOW = 64


class _Data(msgspec.Struct):
    by: str
    checkpoint: str
    others: list[Ref]
    """The other attestations that were the latest then. With them, a log's last one leads to all that matter."""


class Attestation(NamedTuple):
    by: str
    log: str
    size: int
    note: str
    ref: Ref
    """Where it is entered. Workers may enter those of one another's logs."""


class Standing(NamedTuple):
    """How much of a store one witness or timestamp authority has yet to sign."""

    by: str
    entries: int
    waiting_entries: int
    waiting_seconds: float
    """The age of the oldest of them."""


class Attestations:
    """The latest attestation of each log by each attester. One that is damaged is as if it were not there."""

    def __init__(self, reader: Reader) -> None:
        self._reader = Reader(reader.storage, reader.trusted, OnDamage.SKIP)
        self._reader.heads, self._reader.pinned = reader.heads, reader.pinned
        self.sizes = reader.sizes
        self.latest: dict[tuple[str, str], Attestation] = {}
        """By attester and log."""
        self.contradicted: list[tuple[Attestation, str]] = []
        """Those that the log did not grow from, each with why."""
        for each in sorted(set(self._candidates()), key=lambda each: each.size):
            if why := contradiction(reader.storage, each.log, each.note):
                self.contradicted.append((each, why))
            elif each.size <= self.sizes.get(each.log, 0):
                self.latest[each.by, each.log] = each

    def _candidates(self) -> Iterator[Attestation]:
        reader, others = self._reader, set[Ref]()
        if next(reader.storage.notice_candidates([KIND]), None) is None:
            return
        for log, size in self.sizes.items():
            for attestation, data in _parsed(islice(reader.notices_backwards(KIND, Span(log, 0, size)), 1)):
                others.update(data.others)
                yield attestation
        for ref in others:
            yield from self._within(Span(ref.log, ref.index, ref.index + 1))

    def _notices(self, span: Span) -> Iterator[tuple[Ref, Notice]]:
        """Search in growing windows, since a database lists all the notices of a span at once."""
        start, end, size = span.start, min(span.stop, self.sizes.get(span.log, 0)), _FIRST_WINDOW
        while start < end:
            stop = min(end, start + size)
            found = self._reader.notices(KIND, within=Span(span.log, start, stop))
            yield from (each for each in found if start <= each[0].index < stop)
            start, size = stop, 4 * size

    def _within(self, span: Span) -> Iterator[Attestation]:
        return (attestation for attestation, _ in _parsed(self._notices(span)))

    def notice(self, by: str, log: str, note: str) -> Notice:
        others = [each.ref for key, each in self.latest.items() if key != (by, log)]
        return Notice.of(KIND, by=by, checkpoint=note, others=msgspec.to_builtins(others))

    @property
    def attesters(self) -> list[str]:
        return sorted({by for by, _ in self.latest})

    def size(self, by: str, log: str) -> int:
        return self.latest[by, log].size if (by, log) in self.latest else 0

    def notes(self, log: str, *, timestamps: bool = True) -> list[str]:
        """Return the log's attested checkpoints, each with all its signatures, the newest last."""
        found = sorted((each for each in self.latest.values() if each.log == log), key=lambda each: each.size)
        return merged(each.note for each in found if timestamps or not timestamps_in(each.note))

    def first_timestamp(self, ref: Ref) -> str | None:
        """Return the earliest timestamped note that covers the entry, if it is near it in the entry's own log."""
        if not any(timestamps_in(each.note) for each in self.latest.values()):
            return None
        for each in islice(self._within(Span(ref.log, ref.index, self.sizes[ref.log])), _MAX_LOOK_AHEAD):
            if each.log == ref.log and each.size > ref.index and timestamps_in(each.note):
                return None if contradiction(self._reader.storage, each.log, each.note) else each.note
        return None

    # Attestations themselves never wait for one, or an idle log would grow for ever.

    def first_waiting(self, log: str, attested_size: int) -> int:
        """Return the first entry beyond that size that is no attestation, or the size of the log."""
        index = attested_size
        while True:
            found = {ref.index for ref, _ in self._notices(Span(log, index, index + _FIRST_WINDOW))}
            if index not in found:
                return index
            while index in found:
                index += 1

    def head_to_attest(self, log: str) -> Commit:
        """Return the head from before any attestations at the log's end, so that all attesters sign the same."""
        head = self._reader.heads[log]
        while head.first == head.size - 1 and any(self._notices(Span(log, head.first, head.size))):
            if not (before := self._reader.storage.commit_before(log, head.first)):
                break
            head = before
        return head

    def standing(self, by: str, sizes: dict[str, int] | None = None) -> Standing:
        """`sizes` are how far it has signed each log that is to count. By default the notices tell."""
        now_ns = oldest_ns = time.time_ns()
        waiting = 0
        for log, size in (sizes if sizes is not None else {log: self.size(by, log) for log in self.sizes}).items():
            if (first := self.first_waiting(log, size)) < self.sizes[log]:
                waiting += self.sizes[log] - first
                oldest_ns = min(oldest_ns, stored_at_ns(self._reader.storage, log, first) or now_ns)
        return Standing(by, sum(self.sizes.values()), waiting, round((now_ns - oldest_ns) / 1e9, 1))


def _parsed(notices: Iterator[tuple[Ref, Notice]]) -> Iterator[tuple[Attestation, _Data]]:
    for ref, notice in notices:
        with suppress(ValueError):
            data = msgspec.convert(notice.data, _Data)
            checkpoint = Checkpoint.parse(data.checkpoint)
            yield Attestation(data.by, log_of(checkpoint.origin), checkpoint.size, data.checkpoint, ref), data
