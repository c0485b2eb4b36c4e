"""Reads records that were indexed by other rules than today's, and enters in the log for which of them that matters."""

from nats_sinks.admission.encryption import blind_value
from nats_sinks.audit.keys import Locked, ReaderKeys
from nats_sinks.audit.search import Progress, Search
from nats_sinks.common import ranges
from nats_sinks.records.record import Notice, Record
from nats_sinks.store.digest_key import fingerprint
from nats_sinks.store.indexing import SURVEY
from nats_sinks.store.reader import OnDamage
from nats_sinks.store.store import Store

_MAX_RANGES = 1000


def survey(store: Store, progress: Progress) -> list[str]:
    """Let lookups use the index again for all older records that it serves rightly. Returns what was done."""
    keys, reader = ReaderKeys(store.config), store.deciding_reader(OnDamage.SKIP)
    search, digests, done = Search(reader, keys), keys.rules.digests(), []
    surveyed = {
        (notice.data["log"], *notice.data["rules"]["fields"].items()): notice for _, notice in reader.notices(SURVEY)
    }
    for log in reader.heads:
        size = max(
            (span.stop for field in digests for span in search.beyond_index(field) if span.log == log), default=0
        )
        rules = {"fields": digests, "digest_key": keys.digest_key and fingerprint(keys.digest_key)}
        before = surveyed.get((log, *digests.items()))
        if not size or (before and before.data["size"] >= size and before.data["rules"] == rules):
            continue
        unindexed: dict[str, _Spans] = {}
        for lines in reader.scan(log, 0, size):
            progress(len(lines))
            for _, entry in reader.decode(log, lines):
                for field in _fields_not_indexed(entry, keys) if type(entry) is Record else ():
                    unindexed.setdefault(field, _Spans()).add(entry.log_index)
        if reader.problems:  # What is damaged was not read, so nothing can be said of it.
            break
        spans = {field: each.spans for field, each in unindexed.items()}
        with store.log.maintenance():
            store.log.add_notices([Notice.of(SURVEY, log=log, size=size, rules=rules, unindexed=spans)])
        still = f", but not for all values of {', '.join(sorted(spans))}" if spans else ""
        done.append(f"Lookups now use the index for the first {size:,} entries of log {log}{still}.")
    return done


def _fields_not_indexed(record: Record, keys: ReaderKeys) -> set[str]:
    contents = keys.contents(record)
    try:
        drawn = keys.rules.draw(contents)
    except Locked:
        return set(keys.rules.digests())
    fields = set()
    for field, value, in_body in drawn:
        if in_body and record.payload_format == "encrypted":
            value = blind_value(keys.digest_key, value) if keys.digest_key else ""
        if value not in record.values(field):
            fields.add(field)
    return fields


class _Spans:
    """Rising indexes as a bounded list of ranges, which grow coarser as need be."""

    def __init__(self) -> None:
        self.spans: list[ranges.Range] = []
        self._slack = 1

    def add(self, index: int) -> None:
        self._join((index, index))
        while len(self.spans) > _MAX_RANGES:
            finer, self.spans, self._slack = self.spans, [], 2 * self._slack
            for span in finer:
                self._join(span)

    def _join(self, span: ranges.Range) -> None:
        if self.spans and span[0] - self.spans[-1][1] <= self._slack:
            self.spans[-1] = self.spans[-1][0], span[1]
        else:
            self.spans.append(span)
