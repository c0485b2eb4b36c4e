"""What is in quarantine, and why."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nats_sinks.audit.lineage import redacted
from nats_sinks.audit.selection import Selection, require_logs
from nats_sinks.records.record import ANY_QUARANTINE, ANY_REPLAY, Record, Ref
from nats_sinks.store.contract import Store

_MAX_DETAILS = 5


@dataclass(frozen=True)
class Choice:
    reasons: tuple[str, ...] = ()
    records: tuple[Ref, ...] = ()
    sequences: tuple[int, ...] = ()
    selection: Selection = Selection()  # noqa: RUF009

    def takes(self, ref: Ref, record: Record) -> bool:
        named = not (self.records or self.sequences) or ref in self.records or record.stream_sequence in self.sequences
        return named and (not self.reasons or record.reason in self.reasons) and self.selection.takes(record)


def replayed(store: Store) -> set[Ref | None]:
    return {record.replay_of for _, record in store.find("replay_of", ANY_REPLAY)}


def quarantined(
    store: Store, choice: Choice, superseded: set[Ref | None], after: Ref | None = None
) -> Iterator[tuple[Ref, Record]]:
    require_logs(store)
    for ref, record in store.find("quarantine", ANY_QUARANTINE, after):
        if ref not in superseded and choice.takes(ref, record):
            yield ref, record


def summarize(store: Store, choice: Choice, limit: int) -> dict[str, Any]:
    """Counts by reason, each with its commonest details, and the oldest `limit` records, redacted."""
    counts: Counter[str | None] = Counter()
    details: dict[str | None, Counter[str | None]] = {}
    records: list[dict[str, Any]] = []
    for ref, record in quarantined(store, choice, replayed(store)):
        counts[record.reason] += 1
        seen = details.setdefault(record.reason, Counter())
        if record.detail in seen or len(seen) < 1000:
            seen[record.detail] += 1
        if len(records) < limit:
            records.append(redacted(ref, record))
    reasons = [
        {
            "reason": reason,
            "count": count,
            "details": [{"detail": text, "count": n} for text, n in details[reason].most_common(_MAX_DETAILS)],
        }
        for reason, count in counts.most_common()
    ]
    return {"count": counts.total(), "reasons": reasons, "has_more": counts.total() > limit, "records": records}
