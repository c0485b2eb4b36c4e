"""How long the config's rules keep a record."""

import time
from functools import lru_cache

from nats_sinks.common import subjects
from nats_sinks.config.retention import RetentionConfig, RetentionRule
from nats_sinks.records.record import Record


class Schedule:
    def __init__(self, config: RetentionConfig, now_ns: int | None = None) -> None:
        rules = sorted(config.rules, key=lambda rule: -rule.keep_ns)
        self._now_ns = now_ns or time.time_ns()
        self._for_subject = lru_cache(16_384)(
            lambda subject: [rule for rule in rules if subjects.matches(rule.subject, subject)]
        )

    def longest_rule(self, record: Record) -> RetentionRule | None:
        """Return the matching rule that keeps the record longest. Ambiguous markings match every classification."""
        for rule in self._for_subject(record.subject):
            if rule.classification is None or record.reason == "marking_ambiguous":
                return rule
            if (record.classification or "").casefold() == rule.classification.casefold():
                return rule
        return None

    def rule_for(self, record: Record) -> RetentionRule | None:
        """Return the rule under which the record expires. None if it never does."""
        # An ambiguous classification could be one that no rule names, and that is kept for ever.
        if record.reason == "marking_ambiguous" and all(
            rule.classification for rule in self._for_subject(record.subject)
        ):
            return None
        return self.longest_rule(record)

    def has_expired(self, record: Record, rule: RetentionRule) -> bool:
        return expiry_ns(record, rule) <= self._now_ns


def expiry_ns(record: Record, rule: RetentionRule) -> float:
    """Age counts from the later of two clocks, so that one which was behind shortens nothing."""
    return max(record.stored_at_ns, record.jetstream_at_ns) + rule.keep_ns
