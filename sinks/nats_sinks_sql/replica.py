"""The Replica contract, over a database."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress

from nats_sinks.common import ranges
from nats_sinks.common.strictjson import encode
from nats_sinks.errors import StoreInUse, StoreUnavailable
from nats_sinks.records.record import Entry, Notice, RangeTombstone, Record, Tombstone
from nats_sinks.store.log import Erasure
from nats_sinks.store.replica import BatchRefused, CopiedBatch, Replica
from nats_sinks_sql import ddl, rows
from nats_sinks_sql.dialect import Conflict, Dialect, RowRefused
from nats_sinks_sql.erased import erased_rows
from nats_sinks_sql.log import require_create, require_insert
from nats_sinks_sql.schema import DAY_NS, FENCE, MAINTENANCE, MOVED, RANGES, REPLICA, SUBTREE_HEIGHT, Row
from nats_sinks_sql.storage import SqlStorage, is_log_id

# The database frees the leases of a killed process only once it sees the connection end.
_LEASE_WAIT_SECONDS = 3


class SqlReplica(Replica):
    storage: SqlStorage

    def __init__(self, dialect: Dialect) -> None:
        self.storage, self._dialect, self._schema = SqlStorage(dialect, writing=True), dialect, dialect.schema
        self._registered: set[str] = set()

    def _register(self, name: str) -> None:
        if name not in self._registered:
            with suppress(Conflict):
                self.storage.session.insert((self._schema.logs, [(name,)]))
            self._registered.add(name)

    def _lease(self, names: Iterable[str]) -> None:
        deadline = time.monotonic() + _LEASE_WAIT_SECONDS
        for name in names:
            while not self.storage.session.try_lease(name):
                if time.monotonic() > deadline:
                    place = self.storage.describe()
                    raise StoreInUse(f"A daemon or another command is writing to {place}. Wait for it, or stop it.")
                time.sleep(0.05)

    def _next_turn(self) -> int:
        """Return the number of the mark that is on, or that would be put on now."""
        return sum(name.startswith(MOVED) for name in self.storage.names()) + 1

    def probe(self) -> str:
        with closing(self.storage) as storage:
            if self._dialect.options.auto_create and not storage.exists():
                require_create(storage)
                return f"{storage.describe()} will be made on the first run"
            ddl.check_tables(self._dialect, storage.session)
            ddl.refuse_unknown_format(storage.names(), storage.describe())
            require_insert(storage)
            return f"{storage.describe()} can be written"

    @contextmanager
    def locked(self) -> Iterator[None]:
        with closing(self.storage):
            if not (self._dialect.options.auto_create or self.storage.exists()):
                raise StoreUnavailable(
                    f"{self.storage.describe()} does not exist, or this user cannot see it. Check sink.table. "
                    "For a new replica, set sink.auto_create or have a DBA apply `nats-sink ddl TARGET_CONFIG`."
                )
            ddl.check_tables(self._dialect, self.storage.session, create=self._dialect.options.auto_create)
            self._registered = self.storage.names()
            ddl.refuse_unknown_format(self._registered, self.storage.describe())
            self._lease(filter(is_log_id, sorted(self._registered)))
            self._register(MAINTENANCE)
            self._lease([MAINTENANCE])
            yield

    def begin(self) -> None:
        for name in (
            ddl.PARTITIONED_FORMAT if self.storage.is_partitioned else ddl.FORMAT,
            FENCE,
            f"{REPLICA}{self._next_turn()}",
        ):
            self._register(name)

    def append(self, log: str, batches: Sequence[CopiedBatch]) -> None:
        self._register(log)
        events: list[Row] = []
        keys: list[Row] = []
        commits: list[Row] = []
        for batch in batches:
            self._register_ranges(batch.entries)
            if all(type(entry) is Notice for entry in batch.entries):
                _add_notices(log, batch, keys, commits)
            elif any(type(entry) is Notice for entry in batch.entries):
                raise self._refusal(log, batch, "it has both records and notices.")
            else:
                _add_records(log, batch, events, keys, commits)
        schema, entries = self._schema, [entry for batch in batches for entry in batch.entries]
        loads = [(schema.keys, keys), (schema.commits, commits)]
        tombstones = [entry for entry in entries if isinstance(entry, Tombstone)]
        if self.storage.is_partitioned:
            starts = {batch.sound.before.size for batch in batches}
            loads.append((schema.erased, list(erased_rows(log, tombstones, starts))))
        else:
            events += (rows.tombstone_row(log, each, encode(each)) for each in tombstones)
        times = (entry.jetstream_at_ns for entry in entries if isinstance(entry, Record))
        try:
            self.storage.insert(times, (schema.events, events), *loads)
        except (Conflict, RowRefused) as error:
            if len(batches) == 1:
                raise self._refusal(log, batches[0], str(error)) from None
            half = len(batches) // 2
            self.append(log, batches[:half])
            self.append(log, batches[half:])

    def _refusal(self, log: str, batch: CopiedBatch, why: str) -> BatchRefused:
        entries = ranges.describe([(batch.sound.before.size, batch.sound.commit.size - 1)])
        return BatchRefused(
            f"{self.storage.describe()} cannot hold the batch of entries {entries} of log {log}: {why} "
            "A replica leaves nothing out, so the copy stops before that batch."
        )

    def erase(self, log: str, erasures: Sequence[Erasure]) -> None:
        tombstones = [each.tombstone for each in erasures]
        self._register_ranges(tombstones)
        self.storage.erase(log, tombstones, lambda: None)

    def _register_ranges(self, entries: Iterable[Entry]) -> None:
        if self.storage.is_partitioned:
            return
        for day in {entry.jetstream_at_ns // DAY_NS for entry in entries if type(entry) is RangeTombstone}:
            self._register(f"{RANGES}{day}")

    def finish(self) -> None:
        self.storage.erased.purge(())
        for log, zone in self.storage.zones.unsaved():
            self.storage.zones.save(log, zone)

    def traces_of_erasure(self) -> list[str]:
        return self.storage.session.traces_of_erasure()

    @contextmanager
    def promotion(self) -> Iterator[None]:
        with closing(self.storage):
            self._lease([MAINTENANCE])
            turn = self._next_turn()
            yield
            self._register(f"{MOVED}{turn}")


def _add_records(log: str, batch: CopiedBatch, events: list[Row], keys: list[Row], commits: list[Row]) -> None:
    sound = batch.sound
    for entry, line in zip(batch.entries, sound.lines, strict=True):
        if isinstance(entry, Record):
            derived = rows.derive(entry, line)
            its_events, its_keys = rows.record_rows(log, entry.log_index, entry.stored_at_ns, [derived], [line])
            events += its_events
            keys += its_keys
    if sound.before.size >> SUBTREE_HEIGHT < sound.commit.size >> SUBTREE_HEIGHT:
        _, roots = sound.before.grow(sound.hashed.leaves, SUBTREE_HEIGHT)
        keys += rows.subtree_rows(log, sound.before.size, roots if all(roots) else [])
    commits.append(rows.commit_row(log, sound.commit, sound.lines, None))


def _add_notices(log: str, batch: CopiedBatch, keys: list[Row], commits: list[Row]) -> None:
    sound, tree = batch.sound, batch.sound.before
    notices = [entry for entry in batch.entries if isinstance(entry, Notice)]
    commits += rows.notice_rows(log, sound.commit, sound.lines, notices)
    for notice, leaf in zip(notices, sound.hashed.leaves, strict=True):
        tree, roots = tree.grow([leaf], SUBTREE_HEIGHT)
        keys += rows.subtree_rows(log, notice.log_index, roots)
