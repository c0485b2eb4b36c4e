"""`test-sink` finds the directories, ports and tables that `run` could not use."""

import socket

from tests.admission.helpers import add_profile
from tests.startup.helpers import details, failures, obey_file_modes
from tests.support.site import numbered


def test_each_place_that_the_daemon_writes_to(site):
    site.drain(numbered(1))
    site.cli("test-sink", preexec_fn=obey_file_modes)
    for check, path in [
        ("state", site.state),
        ("state", site.state / "logs"),
        ("store", site.store),
        ("store", site.store / "writer.lock"),
        ("store", site.segments()[-1]),
    ]:
        mode = path.stat().st_mode
        path.chmod(0o500)
        assert f"cannot write to {path}." in failures(site, preexec_fn=obey_file_modes)[check]
        path.chmod(mode)


def test_directories_that_cannot_be_made(site):
    site.connected(lambda link: link.client.jetstream().create_object_store("artifacts"))
    add_profile(site, "blob", artifact={part: f"metadata.{part}" for part in ("name", "digest", "size")})
    (closed := site.directory / "closed").mkdir(0o500)
    site.configure(
        artifacts={"bucket": "artifacts", "directory": str(closed / "artifacts")},
        ledger={"key_file": str(closed / "key")},
        sink={"directory": str(closed / "store")},
    )
    found = {name: detail.partition(":")[0] for name, detail in failures(site, preexec_fn=obey_file_modes).items()}
    assert found == {"artifacts": "artifacts.directory", "state": "ledger.key_file", "store": "sink.directory"}


def test_a_metrics_port_in_use(site):
    with socket.create_server(("127.0.0.1", 0)) as other:
        site.configure(metrics={"listen": f"127.0.0.1:{other.getsockname()[1]}"})
        assert "in use" in failures(site)["metrics"]


def test_only_this_consumers_daemon_may_hold_the_port(site, address):
    site.start()
    assert "is running" in details(site)["metrics"]
    site.configure(nats={"consumer": "second"})
    assert "in use" in failures(site)["metrics"]


def test_a_role_without_create_or_insert(postgres_site):
    site, database = postgres_site, postgres_site.database
    role = f"role_{site.table.lower()}"
    database.server.sql(f"CREATE ROLE {role} LOGIN PASSWORD '{database.password}'")
    database.server.sql("REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    site.configure(sink=database.login(user=role))
    assert "Cannot CREATE" in failures(site)["store"]
    site.configure(sink=database.login())
    site.drain(numbered(1))
    site.configure(sink=database.login(user=role))
    site.sql(f"GRANT SELECT, INSERT ON {{T}}, {{T}}_KEYS, {{T}}_COMMITS, {{T}}_LOGS TO {role}")
    site.cli("test-sink")
    site.sql(f"REVOKE INSERT ON {{T}}_KEYS FROM {role}")
    assert f"INSERT into {site.table}_KEYS" in failures(site)["store"]


def test_checking_a_database_changes_nothing(sql_site):
    for _ in range(2):
        assert "will be made" in details(sql_site)["store"]
    sql_site.drain(numbered(2))
    assert details(sql_site)["store"] == details(sql_site)["store"]
    sql_site.assert_holds(numbered(2))
