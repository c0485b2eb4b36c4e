"""Partitions by JetStream time, and what is derived so that no table is scanned."""

import secrets
from datetime import UTC, datetime

import psycopg
import pytest

from nats_sinks.store.plugins import open_store
from nats_sinks_sql import erased, partitions, zones
from nats_sinks_sql.storage import SqlStorage
from tests.evidence.helpers import admitted, ask, invoke, run, save
from tests.replicas.conftest import place  # noqa: F401
from tests.replicas.helpers import copy
from tests.retention.helpers import apply, doomed, expire, exported, hold, release, surviving
from tests.retention.test_shrinking import all_checkpoints, kept, statuses_on_writing
from tests.support.databases import PASSWORD
from tests.support.site import message

DAY_NS = 86_400 * 10**9
DAYS = [(20_000 + n) * DAY_NS for n in range(4)]  # 4 to 7 October 2024


def write_on(site, epoch_ns, messages, start):
    records = admitted(site.config, messages, start, epoch_ns)
    with open_store(site.config) as store:
        store.start()
        for at in range(0, len(records), 250):
            store.write_batch(records[at : at + 250])


def partitions_of(site):
    query = "SELECT CAST(CAST(inhrelid AS regclass) AS text) FROM pg_inherits WHERE inhparent = to_regclass('{T}')"
    return sorted(name.rpartition("_")[2] for (name,) in site.sql(query) if "_2024" in name)


def counts(site):
    with open_store(site.config) as store:
        return +store.storage.counts()


@pytest.fixture
def roles(partitioned_site):
    """The owner applies `ddl`, and each role gets only its grants. Returns a function that logs in as one."""
    site, suffix = partitioned_site, secrets.token_hex(3)
    names = {role: f"{role}_{suffix}" for role in ("writer", "auditor", "retention")}
    for name in names.values():
        site.database.server.sql(f"CREATE ROLE {name} LOGIN PASSWORD '{PASSWORD}'")
    site.sql(run(site, "ddl", *(f"--{role}={name}" for role, name in names.items())).stdout)

    def log_in(role):
        site.configure(sink=site.database.login(user=names[role]) | {"auto_create": False})
        return names[role]

    return log_in


def test_expired_partitions_are_dropped_under_least_privilege(partitioned_site, roles):
    site = partitioned_site
    writer = roles("writer")
    write_on(site, DAYS[0], doomed(1100), 1)
    write_on(site, DAYS[1], doomed(300, 1100), 1101)
    write_on(site, DAYS[2], [*doomed(100, 1400), kept("kept")], 1401)
    assert partitions_of(site) == ["20241004", "20241005", "20241006"]
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        site.sql(f"SELECT {{T}}_DROP({DAYS[0]}, 0)", user=writer)
    checkpoints, count = all_checkpoints(site)
    run(site, "prove", "--message-id", "doomed-7", "-o", old_proof := site.directory / "old")

    roles("retention")
    expire(site)
    held = hold(site, "--where", "message_id=doomed-1200")
    result = apply(site)
    assert (result["erased"], result["partitions_dropped"]) == (1499, 1)
    assert partitions_of(site) == ["20241005", "20241006"]
    assert site.sql("SELECT STREAM_SEQUENCE FROM {T} ORDER BY 1") == [(1201,), (1501,)]
    assert site.sql("SELECT COUNT(*) FROM {T}_KEYS WHERE FIELD_VALUE LIKE 'doomed%'") == [(1,)]
    release(site, held)
    assert apply(site)["partitions_dropped"] == 1

    roles("auditor")
    assert ask(site, "verify", "--checkpoint", checkpoints)["checkpoints_matched"] == count
    assert [each["stream_sequence"] for each in exported(site)] == list(range(1, 1502))
    assert counts(site) == {"stored": 1, "erased": 1500}
    run(site, "prove", "--message-id", "kept", "--checkpoint", checkpoints, "-o", proof := site.directory / "new")
    for each in old_proof, proof:
        invoke("verify-proof", each, "--key", site.state / "signing.pub")

    roles("writer")
    assert statuses_on_writing(site, doomed(2, 6), 7, DAYS[0]) == ["erased"] * 2
    assert statuses_on_writing(site, doomed(1, 1200), 1201, DAYS[1]) == ["erased"]
    assert statuses_on_writing(site, [kept("late")], 5000, DAYS[0]) == ["stored"]
    assert partitions_of(site) == ["20241004", "20241006"]
    run(site, "verify")


def test_a_row_that_comes_just_before_the_drop_keeps_its_partition(partitioned_site, monkeypatch):
    site, drop = partitioned_site, partitions.PostgresPartitions.drop
    write_on(site, DAYS[0], doomed(1100), 1)
    expire(site)

    def late_then_drop(*arguments):
        write_on(site, DAYS[0], [kept("late")], 2000)
        drop(*arguments)

    monkeypatch.setattr(partitions.PostgresPartitions, "drop", late_then_drop)
    assert apply(site)["partitions_dropped"] == 0
    assert surviving(site) == [2000]
    assert site.sql("SELECT COUNT(*) FROM {T}") == [(1,)]


def test_rows_that_a_crash_left_waiting_go_and_forged_ones_take_nothing(partitioned_site, monkeypatch):
    site = partitioned_site
    write_on(site, DAYS[0], doomed(1100), 1)
    write_on(site, DAYS[1], [kept("a"), kept("b")], 1101)
    expire(site)
    with monkeypatch.context() as patch:
        patch.setattr(erased.Erased, "purge", lambda *_: 0)
        apply(site)
    assert (surviving(site), counts(site)) == ([1101, 1102], {"stored": 2, "erased": 1100})
    site.sql("UPDATE {T}_ERASED SET WAITING_SINCE_EPOCH_NS = 1")
    assert "rows of the erased entries" in run(site, "verify", code=1).output

    site.sql(
        "INSERT INTO {T}_ERASED SELECT LOG_ID, MAX(LOG_INDEX), MIN(LOG_INDEX), 'EVENTS', 1101, 1102, 0, "
        f"{DAYS[2]}, 0, 1, 'x' FROM {{T}} WHERE STREAM_SEQUENCE > 1100 GROUP BY LOG_ID"
    )
    run(site, "retention apply", "--yes", code=1)
    site.sql("DELETE FROM {T}_ERASED WHERE ERASED_JSON = 'x'")
    assert apply(site)["partitions_dropped"] == 1
    assert surviving(site) == [1101, 1102]
    site.sql("UPDATE {T}_ERASED SET LAST_SEQUENCE = 3")
    assert "LAST_SEQUENCE differs" in run(site, "verify", code=1).output


def test_copy_moves_a_table_to_partitions_and_erasures_follow(postgres_site, place):  # noqa: F811
    site = postgres_site
    write_on(site, DAYS[0], doomed(30), 1)
    expire(site)
    apply(site)
    write_on(site, DAYS[1], doomed(30, 30), 31)
    write_on(site, DAYS[3], [kept("kept")], 61)
    first = save(site, "first.checkpoint", "checkpoint")
    site.configure(sink={"partition_days": 2})
    assert "has no partitions" in run(site, "run", "--drain", code=1).output
    site.configure(sink={"partition_days": None})
    (target := place("postgres", site)).configure(sink={"partition_days": 2})
    copy(site, target)
    assert partitions_of(target) == ["20241004", "20241006"]
    apply(site)
    copy(site, target)
    assert partitions_of(target) == ["20241006"]
    target.configure(sink={"partition_days": None})
    assert run(target, "export").stdout == run(site, "export").stdout
    assert ask(target, "verify", "--checkpoint", first)["checkpoints_matched"] == 1


def test_the_oracle_rig_keeps_tombstones_in_their_own_table(oracle_site, monkeypatch):
    """The rig has no partitions, so this leaves them out, and rows are deleted in place of a drop."""
    site = oracle_site
    site.database.require_private()
    site.configure(sink={"partition_days": 1})
    monkeypatch.setattr("nats_sinks_sql.dialect.Dialect.is_to_partition", lambda *_: False)
    monkeypatch.setattr(partitions.OraclePartitions, "routines", lambda *_: [])
    monkeypatch.setattr(partitions.OraclePartitions, "width_ns", lambda *_: None)
    monkeypatch.setattr("nats_sinks.audit.retention.eraser._MANY_RECORDS", 10)
    write_on(site, DAYS[0], [*doomed(40), kept("kept")], 1)
    expire(site)
    assert apply(site)["erased"] == 40
    assert (site.sql("SELECT COUNT(*) FROM {T}"), counts(site)) == ([(1,)], {"stored": 1, "erased": 40})
    assert statuses_on_writing(site, doomed(2, 6), 7, DAYS[0]) == ["erased"] * 2


def test_the_view_has_times_json_and_one_row_for_each_message(partitioned_site, roles):
    site = partitioned_site
    site.configure(mission_metadata={"allowed_profiles": ["intake"]})
    metadata = {"profile": "reading", "source": "s", "event_type": "s", "timestamp": "2026-01-01T00:00:00Z", "value": 1}
    write_on(
        site, DAYS[0], [message(b'{"n":7}', {"Nats-Time-Stamp": "2026-01-02T03:04:05.678Z"}, metadata=metadata)], 1
    )
    query = "SELECT STATUS, CREATED_AT, JETSTREAM_AT, PAYLOAD ->> 'n', MISSION_METADATA ->> 'source' FROM {T}_VIEW"
    assert site.sql(query)[0][0] == "quarantined"
    site.configure(mission_metadata=None)
    run(site, "quarantine replay")
    created, published = datetime(2026, 1, 2, 3, 4, 5, 678_000, UTC), datetime(2024, 10, 4, tzinfo=UTC)
    assert site.sql(query, user=roles("auditor")) == [("stored", created, published, "7", "s")]


def test_a_tablespace_takes_every_table_index_and_partition(partitioned_site):
    site, name = partitioned_site, f"space_{secrets.token_hex(3)}"
    server = site.database.server
    server.sql("ALTER SYSTEM SET allow_in_place_tablespaces = on")
    server.sql("SELECT pg_reload_conf()")
    server.sql(f"CREATE TABLESPACE {name} OWNER sink LOCATION ''")
    site.sql(run(site, "ddl", "--tablespace", name, "--writer=sink", "--auditor=sink", "--retention=sink").stdout)
    write_on(site, DAYS[0], doomed(1), 1)
    ours = f"relname ILIKE '{site.table}%' AND relkind IN ('r', 'i')"
    spaces = site.sql(
        f"SELECT DISTINCT spcname FROM pg_class LEFT JOIN pg_tablespace t ON t.oid = reltablespace WHERE {ours}"
    )
    assert spaces == [(name,)]
    assert "tablespace" in run(site, "ddl", "--tablespace", "a; DROP", code=2).output


@pytest.mark.parametrize("kind", ["postgres", "partitioned", pytest.param("oracle", marks=pytest.mark.long)])
def test_windows_paths_and_counts_read_little_and_miss_nothing(request, kind, monkeypatch):
    site = request.getfixturevalue(f"{kind}_site")
    monkeypatch.setattr(zones, "SIZE", 256)
    for day, epoch_ns in enumerate(DAYS):
        messages = [
            message(
                subject=f"events.old.{n % 100}", metadata={"track_id": "T", "tenant": "t", "a": {"b": f"v{day}.{n}"}}
            )
            for n in range(400)
        ]
        messages[300] = message(metadata='{"track_id":"T","a":{"b":"\\u00761.7"}}')
        write_on(site, epoch_ns, messages, 400 * day + 1)
    run(site, "recover")
    expire(site, "events.old.50")
    apply(site)
    assert counts(site) == {"stored": 1584, "erased": 16}

    read, lines = [], SqlStorage._record_lines
    monkeypatch.setattr(SqlStorage, "_record_lines", lambda self, span: read.append(span) or lines(self, span))
    window = "--since", "2024-10-05", "--until", "2024-10-06"
    for selection, count in [
        (window, 396),
        ((*window, "--where", "track_id=T"), 396),
        ((*window, "--time", "jetstream", "--where", "tenant=t"), 395),
        (("--where", "metadata.a.b=v1.7", "--until", "2024-10-06"), 3),
    ]:
        read.clear()
        found = ask(site, "query-lineage", *selection, "--limit", "1000")["records"]
        assert sum(span.stop - span.start for span in set(read)) < 1000
        assert found == ask(site, "query-lineage", *selection, "--limit", "1000", "--scan")["records"]
        assert len(found) == count

    site.sql("UPDATE {T}_KEYS SET FIELD_VALUE = REPLACE(FIELD_VALUE, '\"stored\":25', '\"stored\":15')")
    assert "tally" in run(site, "verify", code=1).output
    site.sql("DELETE FROM {T}_KEYS WHERE FIELD_NAME = 'zone tally'")
    run(site, "verify")
    site.delete(700)
    run(site, "export", "--where", "metadata.a.b=absent", code=1)
