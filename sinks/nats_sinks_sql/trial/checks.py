"""The checks, in order. Each returns what it found, or raises."""

import re
import secrets
import tempfile
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from msgspec.structs import replace

from nats_sinks.audit.keys import ReaderKeys
from nats_sinks.audit.retention import erasure
from nats_sinks.audit.retention.holds import add_hold
from nats_sinks.audit.search import Search, records_of
from nats_sinks.audit.selection import Selection
from nats_sinks.audit.verify import verify
from nats_sinks.config.model import Config, IdempotencyConfig, LedgerConfig
from nats_sinks.config.retention import RetentionConfig, RetentionRule
from nats_sinks.errors import ConfigError, CustodyError, StoreUnavailable
from nats_sinks.records.record import Record
from nats_sinks.store.plugins import make_sink
from nats_sinks.store.storage import END, Span
from nats_sinks.store.trial import Check, Result, Trial
from nats_sinks_sql import ddl
from nats_sinks_sql.rows import REFUSED
from nats_sinks_sql.schema import DAY_NS, MAINTENANCE, Schema
from nats_sinks_sql.storage import SqlStorage
from nats_sinks_sql.store import SqlStore
from nats_sinks_sql.trial.inspectors import INSPECTORS, Inspector
from nats_sinks_sql.trial.samples import REFUSED_PRIORITY, STREAM, TRACKS, Samples

_ROLES = "writer", "auditor", "retention"
_BY_MESSAGE_ID = {"idempotency": IdempotencyConfig(strategy="message_id")}
_SHORT_DEADLINE_SECONDS = 2
_OWNERS_DEADLINE_SECONDS = 120


class _NotChecked(Exception):
    """The means of checking are missing, so nothing is known."""


@contextmanager
def _as_means_of_checking() -> Iterator[None]:
    try:
        yield
    except (StoreUnavailable, LookupError) as error:
        raise _NotChecked(str(error)) from None


def _require(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise CustodyError(f"{what}: expected {expected}, found {found}")


def _attempt(name: str, check: Callable[[], str]) -> Check:
    try:
        return Check(name, Result.PASS, check())
    except _NotChecked as reason:
        return Check(name, Result.NOT_CHECKED, str(reason))
    except CustodyError as error:
        return Check(name, Result.FAIL, " ".join(str(error).split("\n")))
    except Exception as error:  # A database can answer in a way that nothing here foresees. The other checks go on.
        return Check(name, Result.FAIL, f"{type(error).__name__}: {error}")


class SqlTrial(Trial):
    def __init__(self, owner: Config, logins: Mapping[str, Config], messages: int) -> None:
        """A role without a login of its own is played by the owner."""
        for role, config in logins.items():
            if config.sink.type != owner.sink.type:
                raise ConfigError(f"--{role}: its sink.type must be `{owner.sink.type}`, as in the first config.")
        for config in owner, *logins.values():
            config.sink.check_secrets()
        self._owner, self._logins, self._count = owner, logins, messages
        self._inspect = INSPECTORS[owner.sink.type]
        settings = owner.sink.model_dump(include={"table", "partition_days"})
        self._days: int | None = settings["partition_days"]
        self._schema, self._name = Schema.named(settings["table"]).owner, f"NATS_TRIAL_{secrets.token_hex(4).upper()}"
        self._samples = Samples(Config(nats=owner.nats, sink=owner.sink.model_copy(update=_BY_MESSAGE_ID)))
        self._now_ns = time.time_ns()
        self._long_ago_ns = (self._now_ns // DAY_NS - 2 * (self._days or 1)) * DAY_NS
        self._state_directory = Path()
        self._run: dict[str, Sequence[object]] = {}
        self._users: dict[str, str] = {}
        self._records = 0
        """How many the store must have. Their sequences count from 1."""
        self._dropped: int | None = None
        self._no_plans: str | None = "No rows were written"

    def describe(self) -> str:
        with self._store() as store:
            return f"{store.dialect.describe()}, in scratch tables whose names begin with {self._name}"

    def run(self) -> Generator[Check]:
        needed = {"login": self._log_in, "tables": self._make_tables, "rate": self._write_many}
        others = {
            "storage": self._check_storage,
            "awkward values": self._write_awkward_values,
            "repeats": self._write_repeats,
            "refused row": self._write_a_refused_row,
            "timed-out write": self._time_a_write_out,
            "leases": self._compete_for_a_lease,
            "lookups": self._look_up,
            "view": self._read_the_view,
            "grants": self._exceed_the_grants,
            "retention": self._erase,
            **({"partitions": self._check_the_drop} if self._days else {}),
            "statements": self._run_the_remaining_statements,
            "plans": self._explain,
        }
        with tempfile.TemporaryDirectory() as directory:
            self._state_directory, blocked_by = Path(directory), None
            try:
                for name, check in (needed | others).items():
                    if blocked_by:
                        yield Check(name, Result.NOT_CHECKED, f"Since `{blocked_by}` failed")
                        continue
                    yield (outcome := _attempt(name, check))
                    if name in needed and outcome.result != Result.PASS:
                        blocked_by = name
            finally:
                cleanup = _attempt("cleanup", self._drop_all) if self._users else None
        if cleanup:
            yield cleanup

    # The scratch store

    def _store(self, role: str = "owner", *, seconds: float | None = None) -> SqlStore:
        """Nothing of the user's config but the login reaches it: no real table, key or state."""
        table = ".".join(filter(None, [self._schema, self._name]))
        changes: dict[str, object] = {
            "table": table,
            "partition_days": self._days,
            "auto_create": False,
            **_BY_MESSAGE_ID,
        }
        if seconds:
            changes["timeout_seconds"] = seconds
        config = Config(
            nats=self._owner.nats,
            sink=self._logins.get(role, self._owner).sink.model_copy(update=changes),
            ledger=LedgerConfig(state_directory=self._state_directory),
            retention=RetentionConfig(rules=[RetentionRule(keep="1s")]),
        )
        store = make_sink(config)
        assert isinstance(store, SqlStore)
        store.dialect.statements_run = self._run
        return store

    @contextmanager
    def _inspector(self, role: str = "owner") -> Iterator[Inspector]:
        dialect = self._store(role, seconds=_OWNERS_DEADLINE_SECONDS).dialect
        dialect.statements_run = None
        with closing(dialect.connect(writing=True)) as session:
            yield self._inspect(dialect, session)

    def _write(self, records: list[Record]) -> list[str]:
        """Return the reason, or else the status, that each record got."""
        with self._store("writer") as store:
            store.start()
            outcomes = store.write_batch(records)
        self._records = max(self._records, *(record.stream_sequence for record in records))
        verdicts = [outcomes.get(position, record) for position, record in enumerate(records)]
        return [each.reason or str(each.status) for each in verdicts]

    def _select(self, selection: Selection) -> list[Record]:
        with self._store("auditor") as store, store.reader() as reader:
            return [record for _, record in records_of(Search(reader, ReaderKeys(store.config)).select(selection))]

    def _verify(self) -> None:
        with self._store("auditor") as store:
            result = verify(store)
        _require("Faults that `verify` finds", list(map(str, result.faults[:3])), [])
        _require("Records", result.records, self._records)

    # The checks

    def _log_in(self) -> str:
        users = {}
        for role in "owner", *self._logins:
            with closing(self._store(role).dialect.connect(writing=role != "auditor")) as session:
                [(users[role], schema)] = session.select(self._inspect.who)
            if role == "owner" and self._logins and not self._schema:  # The others must name it.
                self._schema = (schema or "").upper() or None
        self._users = users
        with self._inspector() as inspector:
            return f"{inspector.version()}, as {', '.join(dict.fromkeys(users.values()))}"

    def _other_roles(self) -> list[str]:
        return [role for role in self._logins if self._users[role] != self._users["owner"]]

    def _grants(self, inspector: Inspector, *, on_view: bool) -> list[str]:
        grantees = {role: '"{}"'.format(self._users[role].replace('"', '""')) for role in self._other_roles()}
        grants = [each for role, name in grantees.items() for each in ddl.grants(inspector.dialect, role, name)]
        return [each for each in grants if (f"{inspector.name}_VIEW" in each) == on_view]

    def _make_tables(self) -> str:
        with self._inspector() as inspector:
            statements = ddl.create_statements(inspector.dialect) + self._grants(inspector, on_view=False)
            try:
                inspector.session.create(statements)
            except StoreUnavailable as error:
                raise CustodyError(f"{error} This command needs a login that may create tables.") from None
        with self._store("writer") as store:
            store.probe()
        return f"{len(statements)} statements of the DDL were accepted, and made what the daemon expects"

    def _write_many(self) -> str:
        seconds, size = 0.0, self._owner.delivery.batch_size
        with self._store("writer") as store:
            store.start()
            for first in range(1, self._count + 1, size):
                numbers = range(first, min(first + size, self._count + 1))
                records = [self._samples.ordinary(number, self._long_ago_ns) for number in numbers]
                started = time.perf_counter()
                _require("Messages not simply stored", len(store.write_batch(records)), 0)
                seconds += time.perf_counter() - started
        self._records = self._count
        self._verify()
        try:
            with self._inspector() as inspector:
                inspector.prepare_plans()
            self._no_plans = None
        except StoreUnavailable as error:
            self._no_plans = f"No statistics could be gathered. {error}"
        return (
            f"{self._count / seconds:,.0f} messages a second, for one worker: {self._count:,} of 256 bytes into empty "
            f"tables, up to {size:,} a batch"
        )

    def _check_storage(self) -> str:
        with self._inspector() as inspector, _as_means_of_checking():
            if faults := inspector.storage_faults():
                raise CustodyError("; ".join(faults))
        return inspector.sound_storage

    def _write_awkward_values(self) -> str:
        records = self._samples.awkward(self._records + 1, self._now_ns)
        _require("Verdicts", self._write(records), [each.reason or str(each.status) for each in records])
        found = self._select(Selection(since_ns=self._now_ns, clock="jetstream"))
        lines = [[replace(each, log_index=0, stored_at_ns=0).line() for each in some] for some in (found, records)]
        _require("Records that came back unchanged", sum(line in lines[0] for line in lines[1]), len(records))
        self._verify()
        return "Empty, binary, NUL, long and multi-byte values came back unchanged, up to 300 kB"

    def _write_repeats(self) -> str:
        redelivery = self._samples.ordinary(1, self._long_ago_ns)
        retry = self._samples.ordinary(2, self._now_ns, sequence=self._records + 1)
        _require("Verdicts", self._write([redelivery, retry]), ["stored", "duplicate"])
        self._verify()
        return "A redelivery added nothing, and a publisher's retry is a duplicate"

    def _write_a_refused_row(self) -> str:
        with self._inspector() as inspector:
            rule = f"CONSTRAINT {self._name}_RULE CHECK (PRIORITY <> '{REFUSED_PRIORITY}')"
            inspector.session.create([f"ALTER TABLE {inspector.name} ADD {rule}"])
        priorities = enumerate(["low", REFUSED_PRIORITY, "low"], self._records + 1)
        records = [self._samples.ordinary(number, self._now_ns, priority=each) for number, each in priorities]
        _require("Verdicts", self._write(records), ["stored", REFUSED, "stored"])
        self._verify()
        return "A row that broke a constraint was quarantined alone"

    def _time_a_write_out(self) -> str:
        """The batch's rows go in, and its signed commit waits for a lock until the deadline passes."""
        records = [self._samples.ordinary(self._records + n, self._now_ns) for n in (1, 2)]
        with self._inspector() as inspector, self._store("writer", seconds=_SHORT_DEADLINE_SECONDS) as store:
            with _as_means_of_checking():
                store.start()
            commits = inspector.dialect.schema.commits.name
            with inspector.session.uncommitted(f"LOCK TABLE {commits} IN EXCLUSIVE MODE"):
                try:
                    store.write_batch(records)
                except StoreUnavailable as error:
                    if "did not answer" not in str(error):
                        raise
                else:
                    self._records += len(records)
                    raise _NotChecked("A lock on the table did not hold the write up")
            time.sleep(0.5)  # For the abandoned session to do whatever it still will.
            _require("Rows that no commit signs", store.storage.strays(), [])
        _require("Verdicts", self._write(records), ["stored", "stored"])
        self._verify()
        return "It left no unsigned row, and its retry stored each message once"

    def _compete_for_a_lease(self) -> str:
        dialect = self._store("writer").dialect
        with closing(dialect.connect(writing=True)) as rival:
            with closing(dialect.connect(writing=True)) as holder:
                _require("Taking a free lease", holder.try_lease(MAINTENANCE), True)
                time.sleep(holder.lease_renewal_seconds * 1.2)
                _require("Taking a lease that is held", rival.try_lease(MAINTENANCE), False)
                _require("Keeping a lease", holder.try_lease(MAINTENANCE), True)
            deadline = time.monotonic() + 5
            while not rival.try_lease(MAINTENANCE):
                _require("A lease outlasting its session", time.monotonic() > deadline, False)
                time.sleep(0.05)
        return "A lease kept a second session out until the first one ended"

    def _look_up(self) -> str:
        old = Selection(since_ns=self._long_ago_ns, until_ns=self._long_ago_ns + 101, clock="jetstream")
        expectations = [
            (Selection({"message_id": ("m-7",)}), 1),
            (Selection({"track_id": ("é" * 256,)}), 1),
            (Selection({"mission_id": ("two",)}), 1),
            (Selection({"metadata.unit": ("u-7-",)}), 1),
            (old, 100),
            (old.narrowed("track_id", ["T-1"]), 100 // TRACKS),
            (old.narrowed("tenant", ["trial"]), 100),
        ]
        for selection, count in expectations:
            _require(f"Records with {selection.describe(with_values=False)}", len(self._select(selection)), count)
        with self._store("auditor") as store:
            _require("Records counted", sum(store.storage.counts().values()), self._records)
            _require(
                "Records paged through",
                sum(stop - start for _, start, stop in store.storage.candidates("subject", ["trial.events"], None)),
                self._records,
            )
        return "Ids, time windows, metadata paths, pages and counts gave the right records"

    def _read_the_view(self) -> str:
        with self._inspector() as inspector:
            inspector.session.create(ddl.view_statements(inspector.dialect) + self._grants(inspector, on_view=True))
        with self._store("auditor") as store:
            rows = _storage(store).select(self._inspect.view_query.format(view=f"{inspector.name}_VIEW"), "m-7")
        day = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(self._long_ago_ns // 10**9))
        _require("Its row", list(map(tuple, rows)), [("stored", day, "u-7-")])
        return "It gave a message's status, time and metadata"

    def _exceed_the_grants(self) -> str:
        refused = 0
        for role in self._other_roles():
            with self._inspector(role) as inspector:
                for statement in _forbidden(inspector, role):
                    try:
                        inspector.session.rehearse(statement)
                    except StoreUnavailable as error:
                        if not re.search(inspector.denied, str(error)):
                            raise
                        refused += 1
                    else:
                        raise CustodyError(f"The {role}, {self._users[role]}, may do more than it needs: {statement}")
        if lacking := [f"--{role}" for role in _ROLES if role not in self._other_roles()]:
            tried = f"Those of {' and '.join(self._other_roles())} held. " if refused else ""
            raise _NotChecked(f"{tried}Give {', '.join(lacking)}: a config each, with a login other than the owner's")
        return f"{refused} changes beyond the grants of `ddl` were refused. The other checks use only those grants."

    def _erase(self) -> str:
        with self._store("retention") as store:
            add_hold(store, Selection({"message_id": ("a-1",)}), "trial", "trial", None)
        time.sleep(1)  # The rule keeps records that long.
        with self._store("retention") as store:
            result = erasure.apply(store)
        self._dropped = result.partitions_dropped
        _require("Faults that `verify` finds", list(map(str, result.faults[:3])), [])
        _require("Records kept for a hold", len(self._select(Selection({"message_id": ("a-1",)}))), 1)
        _require("Records erased", result.erased, self._records - 1)
        _require("A redelivery", self._write([self._samples.ordinary(1, self._long_ago_ns)]), ["erased"])
        return f"{result.erased:,} records were erased, a held one was kept, and the store verifies"

    def _check_the_drop(self) -> str:
        if self._dropped is None:
            raise _NotChecked("Since `retention` failed")
        _require("Expired partitions that were dropped", self._dropped, 1)
        return "Partitions were made as needed. An expired one was dropped, and one with a held record was not."

    def _run_the_remaining_statements(self) -> str:
        """Run what only a larger or an older store would, and then look for any statement that has not run."""
        with self._store("auditor") as store:
            storage = _storage(store)
            log = storage.logs()[0]
            storage.zones.saved(log)
            list(storage.notice_candidates(["hold"], Span(log, 0, END)))
            list(storage.notice_candidates_backwards(["hold"]))
            storage.lines(Span(log, 0, 1))
            storage.select(storage.sql.record_time, log, 0)
            _require("Deliveries", len(list(storage.arrivals(STREAM, 1, 100))), 100)
            wanted = storage.sql.fixed(partitioned=bool(self._days))
        if left := sorted({name for name, sql in wanted if sql not in self._run}):
            raise _NotChecked(f"These did not run: {', '.join(left)}")
        return f"All {len(wanted)} fixed queries and changes have run"

    def _explain(self) -> str:
        if self._no_plans:
            raise _NotChecked(self._no_plans)
        ours = {
            sql: binds for sql, binds in self._run.items() if re.match(rf"(SELECT|UPDATE|DELETE) .*{self._name}", sql)
        }
        faults = []
        with self._inspector() as inspector, _as_means_of_checking():
            for sql, binds in ours.items():
                values = [None if isinstance(value, bytes) else value for value in binds]
                if steps := inspector.plan_faults(sql, values):
                    faults.append(f"{', '.join(steps)} in: {re.sub(r'(, [?])+', '', sql)}")
        if faults:
            raise CustodyError("; ".join(faults))
        return f"None of {len(ours)} statements needs to read a whole table"

    def _drop_all(self) -> str:
        try:
            with self._inspector() as inspector:
                for _ in range(3):  # A session that was cut off can keep its locks for a moment.
                    for statement in inspector.drops():
                        with suppress(StoreUnavailable):
                            inspector.session.create([statement])
                    if not (left := inspector.leftovers()):
                        return "Nothing is left"
                    time.sleep(1)
        except StoreUnavailable as error:
            raise CustodyError(f"{error} Drop whatever has a name that begins with {self._name}.") from None
        raise CustodyError(f"Drop these yourself: {', '.join(left)}")


def _storage(store: SqlStore) -> SqlStorage:
    assert isinstance(store.storage, SqlStorage)
    return store.storage


def _forbidden(inspector: Inspector, role: str) -> Iterator[str]:
    """Yield statements that change no row, and that this role must not be allowed."""
    schema = inspector.dialect.schema
    for table in (schema.commits, schema.logs) if role == "retention" else inspector.tables:
        yield f"UPDATE {table.name} SET LOG_ID = LOG_ID WHERE 1 = 0"
        yield f"DELETE FROM {table.name} WHERE 1 = 0"
        if role == "auditor":
            yield f"INSERT INTO {table.name} SELECT * FROM {table.name} WHERE 1 = 0"
