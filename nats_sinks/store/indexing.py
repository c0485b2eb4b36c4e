"""Which records the index can find by a field. It knows only what the profiles of the day drew from each message.

An `indexing` notice gives the rules for the records after it in its log. A `survey` notice says that earlier
records were read again under given rules, and lists those for which the index falls short of them.
"""

from collections.abc import Iterator
from typing import Any

from nats_sinks.admission.lineage import FIXED_FIELDS
from nats_sinks.admission.lineage_rules import LineageRules
from nats_sinks.common import ranges
from nats_sinks.config.model import Config
from nats_sinks.records.record import Notice, Ref
from nats_sinks.store.digest_key import fingerprint, read_digest_key
from nats_sinks.store.reader import Reader
from nats_sinks.store.storage import Span

KIND = "indexing"
SURVEY = "survey"


def indexing_rules(config: Config) -> dict[str, Any]:
    """Return what decides under which values a new record is indexed."""
    blinded_by = None
    if config.encryption.enabled:
        key = read_digest_key(config)
        blinded_by = fingerprint(key) if key else "unknown"
    return {"fields": LineageRules(config.mission_metadata).digests(), "digest_key": blinded_by}


class IndexReach:
    """The entries whose index agrees with the present rules, and with the digest key that is at hand."""

    def __init__(self, reader: Reader, rules: LineageRules, digest_key: bytes | None) -> None:
        self._sizes, self._rules = reader.sizes, rules
        self._digests = rules.digests()
        self._fingerprint = fingerprint(digest_key) if digest_key else None
        self._notices = sorted(reader.notices(KIND, SURVEY), key=lambda found: (found[0].log, found[0].index))

    def beyond(self, field: str) -> list[Span]:
        """Return the spans that must be read in full to find a value of this field."""
        if field in FIXED_FIELDS:
            return []
        return [
            Span(log, first, last + 1)
            for log, size in self._sizes.items()
            for first, last in ranges.holes(0, size - 1, self._reached(log, field))
        ]

    def _reached(self, log: str, field: str) -> Iterator[ranges.Range]:
        own: list[tuple[Ref, Notice]] = []
        for ref, notice in self._notices:
            if notice.kind == KIND and ref.log == log:
                own.append((ref, notice))
            elif notice.kind == SURVEY and notice.data["log"] == log and self._agree(notice.data["rules"], field):
                exceptions = [(first, last) for first, last in notice.data["unindexed"].get(field, ())]
                yield from ranges.holes(0, notice.data["size"] - 1, exceptions)
        stops = [ref.index for ref, _ in own[1:]] + [self._sizes[log]]
        for (_, notice), stop in zip(own, stops, strict=False):
            if self._agree(notice.data["rules"], field):
                yield notice.data["first"], stop - 1

    def _agree(self, rules: dict[str, Any], field: str) -> bool:
        can_unblind = rules["digest_key"] in (None, self._fingerprint) or not self._rules.may_read_body(field)
        return can_unblind and rules["fields"].get(field) == self._digests.get(field)
