"""What is in quarantine, and why."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from nats_sinks.audit.lineage import redacted
from nats_sinks.audit.search import Search, records_of
from nats_sinks.audit.selection import Selection
from nats_sinks.records.record import Record, Ref

_MAX_DETAILS = 5


@dataclass(frozen=True)
class Choice:
    """A selection, and perhaps the names or stream sequences of the only records that are meant."""

    selection: Selection = Selection()  # noqa: RUF009
    records: tuple[Ref, ...] = ()
    sequences: tuple[int, ...] = ()

    def names(self, ref: Ref, record: Record) -> bool:
        return not (self.records or self.sequences) or ref in self.records or record.stream_sequence in self.sequences


def quarantined(search: Search, choice: Choice) -> Iterator[tuple[Ref, Record]]:
    if "quarantined" not in choice.selection.where.get("status", ["quarantined"]):
        return
    selection = replace(choice.selection, where=choice.selection.where | {"status": ("quarantined",)})
    for ref, record in records_of(search.select(selection)):
        if choice.names(ref, record):
            yield ref, record


def summarize(search: Search, choice: Choice, limit: int) -> dict[str, Any]:
    """Counts by reason, each with its commonest details, and the oldest `limit` records, redacted."""
    counts: Counter[str | None] = Counter()
    details: dict[str | None, Counter[str | None]] = {}
    records: list[dict[str, Any]] = []
    for ref, record in quarantined(search, choice):
        counts[record.reason] += 1
        seen = details.setdefault(record.reason, Counter())
        if record.detail in seen or len(seen) < 1000:
            seen[record.detail] += 1
        if len(records) < limit:
            records.append(redacted(search.reader, ref, record))
    reasons = [
        {
            "reason": reason,
            "count": count,
            "details": [{"detail": text, "count": n} for text, n in details[reason].most_common(_MAX_DETAILS)],
        }
        for reason, count in counts.most_common()
    ]
    return {"count": counts.total(), "reasons": reasons, "has_more": counts.total() > limit, "records": records}
