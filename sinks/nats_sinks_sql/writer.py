"""One worker's log: leased, checked, and grown by one transaction a batch."""

import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from nats_sinks.errors import StoreInUse, StoreUnavailable
from nats_sinks.ledger.tree import leaf_hashes
from nats_sinks.records.batch import Batch
from nats_sinks.records.record import Notice, Ref
from nats_sinks.store.chain import Chain, Signed, new_log_id
from nats_sinks.store.checks import read_batch
from nats_sinks.store.continuity import Consent, Continuity
from nats_sinks.store.destination import Appended
from nats_sinks.store.identity import new_store_id
from nats_sinks.store.log import Erasure, Log
from nats_sinks.store.storage import END
from nats_sinks.store.verdicts import Known, settle
from nats_sinks_sql import lookups, zones
from nats_sinks_sql.ddl import FORMAT, PARTITIONED_FORMAT
from nats_sinks_sql.dialect import Conflict, RowRefused
from nats_sinks_sql.rows import REFUSED, commit_row, record_rows, subtree_rows
from nats_sinks_sql.schema import DAY_NS, FENCE, MAINTENANCE, RANGES, SUBTREE_HEIGHT, Row
from nats_sinks_sql.storage import SqlStorage, is_log_id

_MAINTENANCE_WAIT_SECONDS = 60
_HEAD_CHECK_SECONDS = 1.0
_STORE_ROW = "store-"


class _BatchRows:
    """The rows of the events table, hashed and made as they are read, so that the database works meanwhile.

    Each reading signs the batch anew, and at its end fills in the rows of the other two tables.
    """

    signed: Signed

    def __init__(self, chain: Chain, batch: Batch) -> None:
        self._chain, self._batch = chain, batch
        self.keys: list[Row] = []
        self.commits: list[Row] = []

    def __len__(self) -> int:
        return len(self._batch)

    def __iter__(self) -> Iterator[Row]:
        chain, now = self._chain, time.time_ns()
        lines, leaves, keys = list[bytes](), list[bytes](), list[Row]()
        for group in chain.stamped_groups(self._batch.lines, now):
            derived = self._batch.derived[len(lines) : len(lines) + len(group)]
            events, more_keys = record_rows(chain.log, chain.size + len(lines), now, derived, group)
            lines += group
            leaves += leaf_hashes(group)
            keys += more_keys
            yield from events
        self.signed = chain.sign(leaves, now)
        self.keys[:] = [*keys, *subtree_rows(chain.log, chain.size, self.signed.roots)]
        self.commits[:] = [commit_row(chain.log, self.signed.commit, lines, None)]


class Writer:
    """After any error it must be dropped with its session. The lease only spares conflicts: unique keys decide."""

    def __init__(self, owner: Log, storage: SqlStorage, consent: Consent) -> None:
        self._owner, self._storage, self._session = owner, storage, storage.session
        self._schema, self._sql = storage.dialect.schema, storage.sql
        self._expect_repeats = False
        self._holds_at_lock: int | None = None
        self._head_checked_at = time.monotonic()
        self._untallied: list[tuple[str, int]] | None = None
        self._prepared_day = -1
        continuity = Continuity(storage, owner.state, consent)
        breaks = continuity.breaks()
        for damaged in consent.damaged:
            if not self._session.try_lease(damaged):
                raise StoreInUse(f"A daemon still writes to the damaged log {damaged}. Stop it, and run this again.")
        names = self._names()
        days = (int(name.removeprefix(RANGES)) for name in names if name.startswith(RANGES))
        self._ranges_until_ns = (max(days, default=-1) + 1) * DAY_NS
        for name in {PARTITIONED_FORMAT if storage.is_partitioned else FORMAT, MAINTENANCE, FENCE} - names:
            self._register(name)
        # A log that was leased and never written to is free too.
        free = [] if breaks else sorted(set(filter(is_log_id, names)) - continuity.closed)
        log = next(filter(self._take, free), None) or self._new_log([*names, *continuity.identity.saved])
        if head := storage.head(log):  # Its last holder may have added to it since the checks above.
            continuity.require_sound_head(log, head)
        self.chain = Chain(continuity, continuity.identity.id or self._agreed_store_id(), log, head)
        opening = continuity.opening_notices(log, self.chain.store_id, breaks)
        self.add_notices(opening + self.chain.opening_notices(owner.indexing_rules))
        self.chain.save(now=True)
        self.done = continuity.settle(self.chain.store_id, breaks)

    def _names(self) -> set[str]:
        return {name for (name,) in self._session.select(self._sql.leases)}

    def _register(self, *names: str) -> None:
        with suppress(Conflict):
            self._session.insert((self._schema.logs, [(name,) for name in names]))

    def _take(self, log: str) -> bool:
        return not lookups.has_unsigned_rows(self._storage, log) and self._session.try_lease(log)

    def _new_log(self, names: list[str]) -> str:
        while True:  # Another worker can lease it first.
            self._register(log := new_log_id(list(filter(is_log_id, names))))
            if self._session.try_lease(log):
                return log

    def _agreed_store_id(self) -> str:
        """Give a store its identity. Of workers that start together, only one can insert the row `identity`."""
        self._register("identity", _STORE_ROW + new_store_id())
        agreed = [name.removeprefix(_STORE_ROW) for name in self._names() if name.startswith(_STORE_ROW)]
        return min(agreed, default=new_store_id())

    def tick(self) -> None:
        """Save the head, and notice if the database has lost it, as a restore or a failover can."""
        self.chain.save()
        if time.monotonic() - self._head_checked_at > _HEAD_CHECK_SECONDS:
            self._require_own_head()
            self._make_partitions_ahead()
            self._tally_a_zone()
            self._head_checked_at = time.monotonic()

    def _make_partitions_ahead(self) -> None:
        now_ns = time.time_ns()
        if self._storage.is_partitioned and self._prepared_day != now_ns // DAY_NS:
            self._storage.partitions.make(self._session, [now_ns, now_ns + DAY_NS])
            self._prepared_day = now_ns // DAY_NS

    def _tally_a_zone(self) -> None:
        """Catch up with zones that were filled without a tally, one at a time."""
        if self._untallied is None:
            self._untallied = list(self._storage.zones.unsaved())
        if self._untallied:
            self._storage.zones.save(*self._untallied.pop())

    def _require_own_head(self) -> None:
        if self._storage.head(self.chain.log) != self.chain.head:
            raise StoreUnavailable(f"Something else changed log {self.chain.log}, so it will be checked again.")

    # Appending

    def append(self, batch: Batch) -> Appended:
        """Write first, since a clean batch then needs no lookup. If a unique key objects, look and sign again."""
        owner = self._owner
        self.add_notices(self.chain.indexing_change(owner.indexing_rules))
        # No key stops the replay of a record that was erased since it was read, or a redelivery whose row is gone.
        erased_until_ns = max(self._ranges_until_ns, self._storage.erased.latest_ns() + 1)
        escapes_keys = any(batch.replays) or min(batch.jetstream_times, default=END) < erased_until_ns
        known = lookups.known_of(self._storage, batch) if self._expect_repeats or escapes_keys else Known()
        while True:
            settled = settle(batch, known, self.chain.next_ref, owner)
            try:
                if settled.fresh:
                    self._insert_records(settled.fresh)
            except Conflict as error:
                before, known = known, lookups.known_of(self._storage, batch)
                self._require_own_head()
                if lookups.has_unsigned_rows(self._storage, self.chain.log):
                    raise lookups.unsigned_rows(self._storage, self.chain.log, self.chain.size) from None
                if known == before:  # Nothing of ours is there, so the key is someone else's.
                    return self._isolate(batch, error)
            except RowRefused as error:
                return self._isolate(batch, error)
            else:
                self._expect_repeats = bool(known.deliveries or known.holders)
                return Appended(settled.outcomes, settled.refs, self.chain.head if settled.fresh else None)

    def _isolate(self, batch: Batch, error: StoreUnavailable) -> Appended:
        """Halve the batch until the refused row stands alone. The halves commit in order, as batches."""
        if (half := len(batch) // 2) > 0:
            first, second = self.append(batch[:half]), self.append(batch[half:])
            outcomes = first.outcomes | {half + position: outcome for position, outcome in second.outcomes.items()}
            return Appended(outcomes, first.refs + second.refs, second.commit or first.commit)
        if (record := batch.record(0)).reason == REFUSED:
            raise error  # Even its bare row fails, so the fault is not the message's.
        detail = str(error).partition(". ")[0] + (f"; its verdict had been {record.reason}" if record.reason else "")
        record.quarantine(REFUSED, detail, self._owner.dead_letter_subject)
        return self.append(Batch.of([record], self._owner.derive))

    def _insert_records(self, batch: Batch) -> None:
        schema, rows = self._schema, _BatchRows(self.chain, batch)
        loads = (schema.events, rows), (schema.keys, rows.keys), (schema.commits, rows.commits)
        self._storage.insert(batch.jetstream_times, *loads)
        self._advance(rows.signed)

    def add_notices(self, notices: Sequence[Notice]) -> list[Ref]:
        for notice in notices:
            lines, signed = self.chain.sign_notices([notice])
            if notice.kind == "hold":
                self._session.fence()
            keys = list(subtree_rows(self.chain.log, self.chain.size, signed.roots))
            commit = commit_row(self.chain.log, signed.commit, lines, notice)
            self._storage.insert([], (self._schema.keys, keys), (self._schema.commits, [commit]))
            self._advance(signed)
            if notice.kind == "hold" and self._holds_at_lock is not None:
                self._holds_at_lock += 1
        return [Ref(self.chain.log, notice.log_index) for notice in notices]

    def _advance(self, signed: Signed) -> None:
        self.chain.advance(signed.commit)
        if self._untallied is not None:
            filled = range(signed.commit.first // zones.SIZE, signed.commit.size // zones.SIZE)
            self._untallied += ((self.chain.log, zone) for zone in filled)

    # Upkeep

    def lock_maintenance(self) -> None:
        deadline = time.monotonic() + _MAINTENANCE_WAIT_SECONDS
        while not self._session.try_lease(MAINTENANCE):
            if time.monotonic() > deadline:
                raise StoreUnavailable("Another maintenance command has held its lock for a minute. Is it stuck?")
            time.sleep(0.02)
        self._holds_at_lock = self._count_holds()

    def _count_holds(self) -> int:
        [(count,)] = self._session.select(self._sql.count_holds)
        return int(count)

    def erase(self, log: str, erasures: Sequence[Erasure]) -> None:
        self._storage.erase(log, [each.tombstone for each in erasures], self._fence_against_holds)

    def _fence_against_holds(self) -> None:
        self._session.fence()
        if self._count_holds() != self._holds_at_lock:
            raise StoreUnavailable("The holds changed while records were being erased, so it stopped. Run it again.")

    def add_absent_subtree_roots(self) -> None:
        """Make lookups quick in batches that were stored without them."""
        storage = self._storage
        for log in storage.logs():
            for row in (row for group, _ in storage.commit_groups(log) for row in group):
                completes_one = row.first_index >> SUBTREE_HEIGHT < row.tree_size >> SUBTREE_HEIGHT
                lacks_roots = completes_one and not storage.subtrees(log, row.first_index)
                if lacks_roots and (batch := read_batch(storage, log, row.first_index)):
                    _, roots = batch.before.grow(batch.hashed.leaves, SUBTREE_HEIGHT)
                    roots = roots if all(roots) else []
                    self._session.insert((self._schema.keys, list(subtree_rows(log, row.first_index, roots))))
