"""Which entries retention must read: those that are old enough, unless an earlier run saw that they are not yet due."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256

from msgspec import Struct

from nats_sinks.audit import memory
from nats_sinks.audit.memory import MemoryFile
from nats_sinks.audit.retention.holds import Hold
from nats_sinks.audit.retention.plan import Fate, Judged
from nats_sinks.audit.retention.schedule import expiry_ns
from nats_sinks.common import ranges
from nats_sinks.common.ranges import Range
from nats_sinks.common.strictjson import encode
from nats_sinks.errors import StoreUnavailable
from nats_sinks.store.indexing import indexing_rules
from nats_sinks.store.reader import Reader
from nats_sinks.store.storage import END, Span
from nats_sinks.store.store import Store

_DAY_NS = 86_400 * 10**9
# What a hold covers also depends on which keys are at hand, which no digest shows.
_HELD_FOR_NS = 30 * _DAY_NS

logger = logging.getLogger(__name__)


class Zone(Struct, array_like=True):
    first: int
    last: int
    due_at_ns: int = END
    """Nothing here can be erased earlier."""
    held: int = 0
    """Records that have expired, and that a hold keeps."""
    holds: str = ""
    """If there are any, the digest of the holds under which they were judged."""

    def add(self, judged: Judged) -> None:
        if judged.fate is Fate.HELD:
            self.held += 1
        elif judged.rule:
            self.due_at_ns = int(min(self.due_at_ns, expiry_ns(judged.record, judged.rule)))


class _Log(Struct):
    checkpoint: str
    zones: list[Zone]


class _Memory(Struct, tag_field="schema", tag="nats_sinks.zones.v1"):
    rules: str
    logs: dict[str, _Log]


def _digest(value: object) -> str:
    return sha256(encode(value)).hexdigest()[:16]


def _bridged(entries: Iterable[Range]) -> list[Range]:
    """Join ranges that only notices or a few erased records part, or each would have to be remembered alone."""
    gap = memory.ZONE // 16
    widened = ranges.merge((first, last + gap) for first, last in entries if first <= last)
    return [(first, last - gap) for first, last in widened]


class Zones:
    def __init__(self, store: Store, reader: Reader) -> None:
        self._config, self._storage, self._now_ns = store.config, store.storage, time.time_ns()
        rules = store.config.retention.rules
        self._file = MemoryFile(store, "retention", _Memory)
        self._rules = _digest(sorted(rule.model_dump_json() for rule in rules))
        self._zones: dict[str, list[Zone]] = {log: [] for log in reader.heads}
        self._saved = found = self._file.read()
        if found and found.rules == self._rules:  # noqa: SIM102
            if memory.has_grown_from(store, (each.checkpoint for each in found.logs.values())):
                for log in found.logs.keys() & self._zones:
                    self._zones[log] = [zone for zone in found.logs[log].zones if zone.due_at_ns > self._now_ns]
        self._old_enough: dict[str, list[Range]] = {}
        if (shortest_ns := min((rule.keep_ns for rule in rules), default=END)) <= self._now_ns:
            for log, size in reader.sizes.items():
                not_due = [(zone.first, zone.last) for zone in self._zones[log] if not zone.held]
                unknown = ranges.holes(0, size - 1, not_due)
                spans = store.storage.stored_before(log, self._now_ns - int(shortest_ns), unknown)
                self._old_enough[log] = _bridged((span.start, min(span.stop, size) - 1) for span in spans)

    @property
    def held(self) -> int:
        """Count the expired records that holds keep in the zones that need no reading."""
        return sum(zone.held for zones in self._zones.values() for zone in zones)

    def _digest_of(self, holds: Sequence[Hold]) -> str:
        keys = sorted(each.key_id or "" for each in self._config.encryption.keys)
        return _digest([sorted((hold.id, hold.is_readable) for hold in holds), indexing_rules(self._config), keys])

    def forget_other_holds(self, holds: Sequence[Hold]) -> None:
        """Have the zones read again in which other holds than these kept something."""
        current = self._digest_of(holds)
        for zones in self._zones.values():
            zones[:] = [zone for zone in zones if not zone.held or zone.holds == current]

    def to_read(self) -> dict[str, list[Range]]:
        return {
            log: ranges.without(old, ((zone.first, zone.last) for zone in self._zones[log]))
            for log, old in self._old_enough.items()
        }

    def spans_to_read(self) -> Iterator[Span]:
        """Yield the same, a zone at a time."""
        for log, found in self.to_read().items():
            for first, last in found:
                for start in range(first - first % memory.ZONE, last + 1, memory.ZONE):
                    yield Span(log, max(first, start), min(last + 1, start + memory.ZONE))

    def note(self, read: Iterable[tuple[str, Zone]], holds: Sequence[Hold] = ()) -> None:
        """Take in zones that were read to their end."""
        current = self._digest_of(holds) if holds else ""
        for log, zone in read:
            if zone.held:
                zone.holds, zone.due_at_ns = current, min(zone.due_at_ns, self._now_ns + _HELD_FOR_NS)
            self._zones[log].append(zone)

    def save(self) -> None:
        # The heads as they are now: a restore that takes back this run's receipts must void what it saw.
        heads = {log: head for log in self._storage.logs() if (head := self._storage.head(log))}
        logs = {log: _Log(head.checkpoint, self._joined(self._zones.get(log, []))) for log, head in heads.items()}
        try:
            if self._saved or any(self._zones.values()):
                self._file.write(_Memory(self._rules, logs))
        except StoreUnavailable as error:
            logger.warning("The next run will read the same records again. %s", error)

    def _joined(self, zones: list[Zone]) -> list[Zone]:
        """Join neighbours that are due on the same later day, so that the file does not grow with the store."""
        joined: list[Zone] = []
        for zone in sorted(zones, key=lambda zone: zone.first):
            day, last = zone.due_at_ns // _DAY_NS, joined[-1] if joined else None
            is_alike = last and (last.last + 1, last.due_at_ns // _DAY_NS, last.holds) == (zone.first, day, zone.holds)
            if last and is_alike and day > self._now_ns // _DAY_NS:
                due_at_ns = min(last.due_at_ns, zone.due_at_ns)
                joined[-1] = Zone(last.first, zone.last, due_at_ns, last.held + zone.held, zone.holds)
            else:
                joined.append(zone)
        return joined
