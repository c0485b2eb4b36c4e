"""`test-database`, which must fail for a faulty database, and never pass what it did not check."""

import json
import secrets
import signal
import subprocess

import pytest

from nats_sinks_sql import ddl
from nats_sinks_sql.trial import checks
from tests.evidence.helpers import ask, run
from tests.support.site import COMMAND

OBJECTS = """SELECT COUNT(*) FROM (SELECT relname FROM pg_class UNION SELECT proname FROM pg_proc) x
WHERE relname ILIKE 'nats_trial%'"""


def not_passed(report):
    return {each["name"]: each["result"] for each in report["checks"] if each["result"] != "pass"}


def detail(report, name):
    return next(each["detail"] for each in report["checks"] if each["name"] == name)


@pytest.fixture
def logins(postgres_site):
    """Options that name a config for each role, and the roles' names."""
    site, options, names = postgres_site, [], {}
    for role in "writer", "auditor", "retention":
        names[role] = f"{role}_{secrets.token_hex(3)}"
        site.database.server.sql(f"CREATE ROLE {names[role]} LOGIN PASSWORD '{site.database.password}'")
        config = {"nats": site.settings["nats"], "sink": {"type": "postgres", **site.database.login(user=names[role])}}
        (path := site.directory / f"{role}.json").write_text(json.dumps(config))
        options += [f"--{role}", path]
    return options, names


def test_a_sound_database_passes_all_under_least_privilege_and_keeps_nothing(partitioned_site, logins):
    site = partitioned_site
    report = ask(site, "test-database", "--messages", 1100, *logins[0], code=1)
    assert not_passed(report) == {"storage": "FAIL"}, report
    assert "fsync is off" in detail(report, "storage")
    assert {"partitions", "grants", "plans", "statements", "timed-out write"} < {
        each["name"] for each in report["checks"]
    }
    assert site.sql(OBJECTS) == [(0,)]
    assert not site.exists()
    assert not site.state.exists()


def test_a_missing_index_and_a_grant_too_many_fail(postgres_site, logins, monkeypatch):
    def faulty(dialect):
        extra = f"GRANT DELETE ON {dialect.schema.commits.name} TO {logins[1]['writer']}"
        return [*(each for each in create_statements(dialect) if "_K1 " not in each), extra]

    create_statements = ddl.create_statements
    monkeypatch.setattr(ddl, "create_statements", faulty)
    monkeypatch.setattr(checks, "_SHORT_DEADLINE_SECONDS", 0.5)
    report = ask(postgres_site, "test-database", "--messages", 200, *logins[0][:2], code=1)
    assert not_passed(report) == {"storage": "FAIL", "grants": "FAIL", "plans": "FAIL"}, report
    assert "DELETE FROM" in detail(report, "grants")
    assert "_keys" in detail(report, "plans")


def test_nothing_passes_without_tables_and_other_stores_are_refused(postgres_site, logins):
    site = postgres_site
    site.database.server.sql("REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    site.configure(sink=site.database.login(user=logins[1]["writer"]))
    said = run(site, "test-database", code=1).output
    assert "needs a login that may create tables" in said
    assert "2 passed, 1 failed, 13 not checked." in said
    site.configure(sink={"password": "wrong"})
    assert "0 passed, 1 failed" in run(site, "test-database", code=1).output
    site.settings["routes"] = [{"store": "more", "tenant": ["t"]}]
    site.configure(stores={"more": {"type": "file", "directory": "more"}})
    assert "Give --store" in run(site, "test-database", code=2).output
    assert "for databases" in run(site, "test-database", "--store", "more", code=2).output


def test_a_trial_that_is_terminated_drops_its_tables(postgres_site):
    command = [*COMMAND, "test-database", postgres_site.path, "--messages", "1000000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as trial:
        assert any(line.startswith("tables") for line in trial.stdout)
        assert postgres_site.sql(OBJECTS) != [(0,)]
        trial.send_signal(signal.SIGTERM)
        assert trial.wait(30) == 1
    assert postgres_site.sql(OBJECTS) == [(0,)]


@pytest.mark.long
def test_the_oracle_rig_passes_what_it_can_show_and_no_more(oracle_site):
    oracle_site.database.require_private()
    report = ask(oracle_site, "test-database", "--messages", 200, code=None)
    assert not_passed(report) == dict.fromkeys(["storage", "grants", "plans"], "not checked"), report
    assert (report["ok"], report["complete"]) == (True, False)
