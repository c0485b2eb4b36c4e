"""A DBA adds, detaches and resizes partitions, and no record is lost or held up by it."""

from tests.evidence.helpers import run
from tests.retention.helpers import apply, doomed, expire, surviving
from tests.retention.test_shrinking import kept
from tests.sql.test_partitions import DAY_NS, DAYS, partitions_of, roles, write_on  # noqa: F401

OWN_ROLES = "--writer=sink", "--auditor=sink", "--retention=sink"


def test_ddl_applied_again_with_another_length_drops_no_live_record(partitioned_site):
    site = partitioned_site
    site.configure(sink={"partition_days": 4})
    write_on(site, DAYS[0], doomed(3), 1)
    write_on(site, DAYS[2], [kept("kept")], 4)
    site.configure(sink={"partition_days": 1})
    site.sql(run(site, "ddl", *OWN_ROLES).stdout)
    write_on(site, DAYS[3] + DAY_NS, [kept("fifth day")], 5)
    site.configure(sink={"partition_days": 4})
    site.sql(run(site, "ddl", *OWN_ROLES).stdout)
    write_on(site, DAYS[3] + 2 * DAY_NS, [kept("sixth day")], 6)
    assert partitions_of(site) == ["20241004", "20241008", "20241009"]
    site.configure(sink={"partition_days": 1})
    site.sql(run(site, "ddl", *OWN_ROLES).stdout)
    expire(site)
    result = apply(site)
    assert (result["erased"], result["partitions_dropped"]) == (3, 0)
    assert surviving(site) == [4, 5, 6]


def test_a_dbas_own_partitions_are_used_and_a_detached_one_is_never_dropped(partitioned_site, roles):  # noqa: F811
    site = partitioned_site
    site.sql(f"CREATE TABLE {{T}}_FUTURE PARTITION OF {{T}} FOR VALUES FROM ({DAYS[3]}) TO (MAXVALUE)")
    roles("writer")
    write_on(site, DAYS[0], doomed(1), 1)
    run(site, "test-sink")
    site.drain(doomed(2, 1))
    retention = roles("retention")
    site.sql("ALTER TABLE {T} DETACH PARTITION {T}_20241004")
    site.sql(f"SELECT {{T}}_DROP({DAYS[0]}, 0)", user=retention)
    run(site, "verify", code=1)
    site.sql(f"ALTER TABLE {{T}} ATTACH PARTITION {{T}}_20241004 FOR VALUES FROM ({DAYS[0]}) TO ({DAYS[1]})")
    expire(site)
    result = apply(site)
    assert (result["erased"], result["partitions_dropped"]) == (3, 1)
    assert site.sql("SELECT COUNT(*) FROM {T}_FUTURE") == [(0,)]


def test_partitioned_ddl_over_a_plain_store_is_named_with_its_cure(postgres_site):
    site = postgres_site
    write_on(site, DAYS[0], doomed(1), 1)
    site.configure(sink={"partition_days": 1})
    site.sql(run(site, "ddl", *OWN_ROLES).stdout)
    site.configure(sink={"partition_days": None})
    assert f"drop {site.table}_ERASED" in run(site, "test-sink", code=1).output
    site.sql("DROP TABLE {T}_ERASED")
    write_on(site, DAYS[0], doomed(1, 1), 2)
    for option in "--writer=public", "--auditor=user", "--tablespace=default":
        assert "meaning of its own" in run(site, "ddl", option, code=2).output
