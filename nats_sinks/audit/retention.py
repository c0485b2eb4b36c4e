"""Which records have outlived their rule."""

import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from nats_sinks.audit.holds import Hold, active_holds, may_be_classified
from nats_sinks.audit.logs import LogReader
from nats_sinks.audit.selection import Row, Selection, scan
from nats_sinks.common import subjects
from nats_sinks.config.retention import RetentionConfig, RetentionRule
from nats_sinks.errors import IntegrityError
from nats_sinks.records.record import Record, decode_entry
from nats_sinks.store.contract import Store


class Schedule:
    def __init__(self, config: RetentionConfig) -> None:
        self.rules = sorted(config.rules, key=lambda rule: -rule.keep_ns)
        self.now_ns = time.time_ns()
        self._for_subject = lru_cache(16_384)(
            lambda subject: [rule for rule in self.rules if subjects.matches(rule.subject, subject)]
        )

    def rule_for(self, record: Record) -> RetentionRule | None:
        rules = self._for_subject(record.subject)
        # An ambiguous classification could be one that no rule names, and that is kept for ever.
        if record.reason == "marking_ambiguous" and all(rule.classification for rule in rules):
            return None
        for rule in rules:
            if rule.classification is None or may_be_classified(record, rule.classification):
                return rule
        return None

    def has_expired(self, record: Record, rule: RetentionRule) -> bool:
        return record.stored_at_ns + rule.keep_ns <= self.now_ns


def is_held(holds: Collection[Hold], *records: Record | None) -> bool:
    return any(hold.scope.takes(record) for hold in holds for record in records if record)


def source_of(reader: LogReader, record: Record) -> tuple[bytes, Record] | None:
    """The quarantine record that a replay came from. It has the same content, and shares the replay's fate."""
    if record.replay_of is None:
        return None
    line = reader.line(record.replay_of)
    return (line, source) if isinstance(source := decode_entry(line), Record) else None


def _rows(store: Store, progress: Callable[[int], None], damage_is_known: bool) -> Iterator[Row]:
    with suppress(*[IntegrityError] * damage_is_known):  # It comes only after the last sound row.
        yield from scan(store, Selection(), progress)


def judged(
    store: Store, schedule: Schedule, progress: Callable[[int], None], damaged_logs: Collection[str | None] = ()
) -> Iterator[tuple[str, bytes, Record, RetentionRule | None, str]]:
    """Each record's log, line, rule and fate: `kept`, `held` or `expired`."""
    holds, reader = active_holds(store), LogReader(store)
    for log, line, record in _rows(store, progress, bool(damaged_logs)):
        if isinstance(record, Record):
            fate = "kept"
            if (rule := schedule.rule_for(record)) and schedule.has_expired(record, rule):
                sound = record.replay_of is not None and record.replay_of.log not in damaged_logs
                source = source_of(reader, record) if holds and sound else None
                fate = "held" if holds and is_held(holds, record, source and source[1]) else "expired"
            yield log, line, record, rule, fate


def plan(store: Store, config: RetentionConfig, progress: Callable[[int], None] = lambda count: None) -> dict[str, Any]:
    """Counts, and changes nothing."""
    schedule = Schedule(config)
    counts = Counter((id(rule), fate) for *_, rule, fate in judged(store, schedule, progress))
    fates = ("expired", "held", "kept")
    rules = [
        {"rule": rule.describe() if rule else "no rule: keep for ever"}
        | {fate: counts[id(rule), fate] for fate in fates}
        for rule in (*config.rules, None)
    ]
    return {fate: sum(count for (_, each), count in counts.items() if each == fate) for fate in fates} | {
        "rules": rules
    }
