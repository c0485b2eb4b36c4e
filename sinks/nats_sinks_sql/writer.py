"""One worker's log: leased, checked, and grown by one transaction a batch."""

import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from nats_sinks.common.strictjson import encode
from nats_sinks.errors import StoreUnavailable
from nats_sinks.records.record import DeliveryId, Notice, Record, Ref
from nats_sinks.store import continuity
from nats_sinks.store.chain import Chain, new_log_id
from nats_sinks.store.contract import Erasure, Outcome, Store
from nats_sinks.store.verdicts import Claim, outcome_of, settle
from nats_sinks_sql.ddl import FORMAT
from nats_sinks_sql.dialect import Conflict, Dialect, RowRefused, Session
from nats_sinks_sql.reader import Reader, is_log_id
from nats_sinks_sql.rows import REFUSED, commit_row, event_row, key_rows
from nats_sinks_sql.schema import MAINTENANCE
from nats_sinks_sql.statements import Statements

_MAINTENANCE_WAIT_SECONDS = 60
_ERASE_ROWS = 2000

Known = tuple[dict[DeliveryId, Outcome], dict[str, Claim]]


class Writer:
    """After any error it must be dropped with its session. The lease only spares conflicts: unique keys decide."""

    def __init__(self, store: Store, dialect: Dialect, session: Session, breaks: list[continuity.Break]) -> None:
        self._dialect, self._session = dialect, session
        self._sql = Statements(dialect)
        self._reader = Reader(dialect, self._sql, session)
        self._expect_repeats = False
        self._dead_letter_subject = store.dead_letter_subject
        names = {name for (name,) in session.select(self._sql.leases)}
        for name in {FORMAT, MAINTENANCE} - names:
            self._register(name)
        if breaks:
            signer, free = store.state.ensure_signer(), list[str]()
        else:
            signer, open_logs = continuity.writable(store)
            # A log that was leased and never written to is free too.
            free = sorted({*open_logs, *filter(is_log_id, names - {*store.logs(), *store.state.remembered()})})
        log = next(filter(session.try_lease, free), None) or self._new_log(names)
        head = self._reader.commit_before(log)
        if head:  # Its last holder may have added to it since the check above.
            continuity.require_sound_head(store, log, head)
        self.chain = Chain(store, log, head, signer)
        self.add_notices(continuity.discontinuities(breaks) + self.chain.key_change())
        self.chain.remember(now=True)

    def _register(self, name: str) -> None:
        with suppress(Conflict):
            self._session.insert((self._dialect.schema.logs, [(name,)]))

    def _new_log(self, names: set[str]) -> str:
        while True:  # Another worker can lease it first.
            self._register(log := new_log_id(list(filter(is_log_id, names))))
            if self._session.try_lease(log):
                return log

    def lock_maintenance(self) -> None:
        deadline = time.monotonic() + _MAINTENANCE_WAIT_SECONDS
        while not self._session.try_lease(MAINTENANCE):
            if time.monotonic() > deadline:
                raise StoreUnavailable("Another maintenance command has held its lock for a minute. Is it stuck?")
            time.sleep(0.02)

    def add_notices(self, notices: Sequence[Notice]) -> list[Ref]:
        for notice in notices:
            self._append([notice])
        return [Ref(self.chain.log, notice.log_index) for notice in notices]

    def erase(self, log: str, erasures: Sequence[Erasure]) -> None:
        columns = self._dialect.schema.events.columns
        rows = [(encode(each.tombstone), log, each.tombstone.log_index) for each in erasures]
        for start in range(0, len(rows), _ERASE_ROWS):
            some = rows[start : start + _ERASE_ROWS]
            self._session.modify(
                (self._sql.erase_keys, columns[:2], [row[1:] for row in some]),
                (self._sql.erase_event, (columns[-1], *columns[:2]), some),
            )

    def write(self, records: Sequence[Record]) -> dict[int, Outcome]:
        """Hope first, since a clean batch then needs no lookup. Roll back, look and sign again if that fails."""
        # No key stops the replay of a record that was erased since it was read.
        careful = self._expect_repeats or any(record.replay_of for record in records)
        known: Known | None = self._look_up(records) if careful else None
        while True:
            fresh, outcomes = settle(
                records, *(known or ({}, {})), Ref(self.chain.log, self.chain.size), self._dead_letter_subject
            )
            try:
                if fresh:
                    self._append(fresh)
            except Conflict as error:
                before, known = known, self._look_up(records)
                if self._reader.commit_before(self.chain.log) != self.chain.head:
                    raise StoreUnavailable(f"Another connection added to log {self.chain.log}.") from None
                if known == (before or ({}, {})):  # Nothing of ours is there, so the key is someone else's.
                    return self._isolate(records, error)
            except RowRefused as error:
                return self._isolate(records, error)
            else:
                self._expect_repeats = any(each.reason != REFUSED for each in outcomes.values())
                return outcomes

    def _look_up(self, records: Sequence[Record]) -> Known:
        return self._reader.earlier(records), self._reader.claims(records)

    def _isolate(self, records: Sequence[Record], error: StoreUnavailable) -> dict[int, Outcome]:
        """Halve the batch until the refused row stands alone. The halves commit in order, as batches."""
        if (half := len(records) // 2) > 0:
            first, second = self.write(records[:half]), self.write(records[half:])
            return first | {half + position: outcome for position, outcome in second.items()}
        if (record := records[0]).reason == REFUSED:
            raise error  # Even its bare row fails, so the fault is not the message's.
        detail = str(error).partition(". ")[0] + (f"; its verdict had been {record.reason}" if record.reason else "")
        (bare := replace(record)).quarantine(REFUSED, detail, self._dead_letter_subject)
        return {0: outcome_of(bare)} | self.write([bare])

    def _append(self, entries: Sequence[Record] | Sequence[Notice]) -> None:
        log, schema = self.chain.log, self._dialect.schema
        sealed = self.chain.seal(entries)
        records = [entry for entry in entries if isinstance(entry, Record)]
        self._session.insert(
            (schema.events, [event_row(log, *pair) for pair in zip(records, sealed.lines, strict=False)]),
            (schema.keys, [row for record in records for row in key_rows(log, record)]),
            (schema.commits, [commit_row(log, sealed.commit, sealed.lines, entries[-1])]),
        )
        self.chain.advance(sealed.commit)
