"""Erasure among crashes, races, wrong clocks, outages and other stores."""

import time

import pytest

from nats_sinks.audit.retention import erasure
from nats_sinks.audit.retention.book import Book
from nats_sinks.audit.retention.eraser import Eraser
from nats_sinks.store.plugins import open_store
from tests.admission.helpers import letters
from tests.audit.offline import OfflineSite, tracked
from tests.evidence.helpers import WITHOUT_ORACLE, ask, run
from tests.retention.helpers import (
    all_bytes,
    apply,
    artifact_path,
    doomed,
    expire,
    hold,
    keep_artifacts,
    manifest,
    release,
    surviving,
)
from tests.selection.helpers import erase, erasing, store
from tests.support.site import message, wait_for

DAY_NS = 86_400 * 10**9


class Crash(BaseException):
    pass


def before_the_tombstones(monkeypatch, action):
    """Act once, when a receipt is committed and its records are still there. `action` gets the store."""
    replace, pending = Eraser._replace, [action]

    def interrupted(eraser, *arguments):
        if pending:
            pending.pop()(eraser._store)
        replace(eraser, *arguments)

    monkeypatch.setattr(Eraser, "_replace", interrupted)


def interrupt_an_erasure(site, monkeypatch):
    def crash(store):
        raise Crash

    before_the_tombstones(monkeypatch, crash)
    with open_store(site.config) as opened, pytest.raises(Crash):
        erasure.apply(opened)


def deletion_verdict(site):
    report = site.directory / f"report-{time.monotonic_ns()}.html"
    lines = run(site, "report", "--offline", "-o", report, code=None).stdout.splitlines()
    return next(line for line in lines if line.startswith("Did deletion")).partition("? ")[2]


def test_a_hold_hidden_from_the_index_during_apply_still_holds(sql_site, monkeypatch):
    site, finish = sql_site, Eraser.finish
    expire(site)
    store(site, doomed(2))
    hold(site, "--where", "track_id=doomed-1")

    def hide_then_finish(*arguments):
        assert site.sql("UPDATE {T}_COMMITS SET NOTICE_KIND = 'gone' WHERE NOTICE_KIND = 'hold'") == 1
        return finish(*arguments)

    monkeypatch.setattr(Eraser, "finish", hide_then_finish)
    run(site, "retention apply", "--yes", code=1)
    site.sql("UPDATE {T}_COMMITS SET NOTICE_KIND = 'hold' WHERE NOTICE_KIND = 'gone'")
    assert surviving(site) == [2]
    run(site, "verify")


def test_a_hold_placed_once_oracle_has_ended_the_lease_stops_the_erasure(oracle_site, monkeypatch):
    site = oracle_site
    expire(site)
    store(site, doomed(2))

    def end_the_lease_and_hold(opened):
        opened.log.storage.session._leases.close()  # Its row locks go, as when its session ends.
        hold(site, "--where", "track_id=doomed-1")

    before_the_tombstones(monkeypatch, end_the_lease_and_hold)
    assert "holds changed" in run(site, "retention apply", "--yes", code=1).stderr
    assert surviving(site) == [1, 2]
    assert erasing(site, "retention apply")["held"] == 1
    assert surviving(site) == [2]


@WITHOUT_ORACLE
def test_a_clock_that_was_behind_while_storing_shortens_nothing(any_site, monkeypatch):
    site, now_ns, real = any_site, time.time_ns(), time.time_ns
    site.configure(retention={"rules": [{"keep": "1y"}]})
    with monkeypatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: real() - 400 * DAY_NS)
        store(site, tracked(1), 1, now_ns - 400 * DAY_NS)
        store(site, tracked(1, 2), 2, now_ns)
    store(site, tracked(1, 3), 3, now_ns - 400 * DAY_NS)
    apply(site)
    assert surviving(site) == [2, 3]


@WITHOUT_ORACLE
def test_an_artifact_in_a_directory_that_another_store_uses_is_kept(any_site):
    site = any_site
    expire(site)
    keep_artifacts(site)
    store(site, [manifest(site, b"shared")])
    (site.directory / "other").mkdir()
    with OfflineSite(site.directory / "other") as other:
        keep_artifacts(other)
        other.configure(artifacts={"directory": str(site.directory / "artifacts")})
        store(other, [manifest(site, b"shared")])
        assert "another store" in run(site, "retention apply", "--yes", code=1).stdout
        assert ask(other, "verify")["artifacts"] == 1


@WITHOUT_ORACLE
def test_a_rejected_message_waits_for_the_dlq_and_its_letter_is_mentioned(any_site):
    site = any_site
    expire(site, ">")
    site.configure(
        pre_sink_policy={"rules": [{"allowed_tenants": ["alpha"]}]},
        consumer_management={"ack_wait_seconds": 1},
    )
    site.add_dlq()
    site.api("STREAM.UPDATE.REJECTS", {"name": "REJECTS", "subjects": ["rejects.>"], "max_bytes": 1, "discard": "new"})
    site.publish([message(b"excluded", metadata={"tenant": "beta"})])
    daemon = site.start()
    wait_for(lambda: "excluded" in run(site, "export", code=None).stdout)
    daemon.kill()
    daemon.wait()
    assert (apply(site)["waiting"], erase(site, "--where", "status=quarantined", code=1)["waiting"]) == (1, 1)
    site.api("STREAM.UPDATE.REJECTS", {"name": "REJECTS", "subjects": ["rejects.>"]})
    site.drain()
    assert len(letters(site)) == 1
    said = run(site, "retention apply", "--yes").stdout
    assert "Erased 1 record" in said and "1 dead letter" in said and "rejects.events" in said


def test_apply_leaves_nothing_in_the_statistics_of_postgresql(postgres_site):
    site = postgres_site
    expire(site)
    store(site, doomed(5))
    for column in "PAYLOAD_JSON", "SUBJECT":  # As in tables that an earlier release made.
        site.sql(f"ALTER TABLE {{T}} ALTER {column} SET STATISTICS -1")
    site.sql("ANALYZE {T}, {T}_KEYS")
    samples = f"SELECT CAST(s AS text) FROM pg_stats s WHERE tablename = '{site.table.lower()}'"
    assert "doomed" in repr(site.sql(samples))
    result = apply(site, code=None)
    assert result["ok"] == (not result["traces"])
    for advice in result["traces"]:  # Some versions let only a superuser clear them.
        site.database.server.sql(advice.rpartition(": ")[2])
    assert "doomed" not in repr(site.sql(samples))


@WITHOUT_ORACLE
def test_the_report_is_not_green_while_records_are_overdue(any_site):
    site = any_site
    expire(site)
    store(site, doomed(3))
    hold(site, "--where", "track_id=doomed-1")
    assert deletion_verdict(site) == "2 records are overdue."
    apply(site)
    assert deletion_verdict(site) == "2 records deleted by the rules."


def put_back_later(site):
    """Return a function that undoes the erasure of the records that are there now, and keeps its receipt."""
    if hasattr(site, "sql"):
        for table in "{T}", "{T}_KEYS":
            site.sql(f"CREATE TABLE {table}_B AS SELECT * FROM {table}")
        return lambda: [
            site.sql(statement)
            for table in ("{T}", "{T}_KEYS")
            for statement in (f"DELETE FROM {table}", f"INSERT INTO {table} SELECT * FROM {table}_B")
        ]
    [segment] = site.segments()
    old = segment.read_bytes().splitlines(keepends=True)
    return lambda: segment.write_bytes(b"".join(old + segment.read_bytes().splitlines(keepends=True)[len(old) :]))


@WITHOUT_ORACLE
def test_verify_names_erased_records_that_were_put_back_and_recover_erases_them(any_site):
    site = any_site
    expire(site)
    store(site, doomed(2) + tracked(1))
    put_back = put_back_later(site)
    apply(site)
    put_back()
    [fault] = [each for each in ask(site, "verify", code=1)["faults"] if "a receipt says erased" in each["what"]]
    assert fault["last"] - fault["first"] == 1
    assert deletion_verdict(site) == "It cannot be said."
    assert "Finished the erasure of 2 records" in run(site, "recover").stdout
    assert ask(site, "verify")["erased"] == 2
    assert b"doomed" not in all_bytes(site)


@WITHOUT_ORACLE
@pytest.mark.parametrize("finish", ["recover", "run --drain"])
def test_an_interrupted_erasure_is_finished_with_its_artifacts(any_site, monkeypatch, finish):
    site = any_site
    expire(site)
    keep_artifacts(site)
    store(site, [*doomed(2), manifest(site, b"doomed"), *tracked(1)])
    interrupt_an_erasure(site, monkeypatch)
    site.configure(retention=None)
    assert ask(site, "verify")["erasing"] == 3
    assert "overdue" in deletion_verdict(site)
    site.add_stream("OBJ_bulk", ["$O.bulk.>"])
    site.cli(finish)
    assert (surviving(site), ask(site, "verify")["erasing"]) == ([4], 0)
    assert not artifact_path(site, b"doomed").exists() and b"doomed" not in all_bytes(site)


@WITHOUT_ORACLE
def test_a_hold_placed_after_an_erasure_was_interrupted_keeps_the_record(any_site, monkeypatch):
    site = any_site
    expire(site)
    store(site, doomed(3))
    interrupt_an_erasure(site, monkeypatch)
    hold_id = hold(site, "--where", "track_id=doomed-1")
    run(site, "recover")
    assert (surviving(site), apply(site)["held"], ask(site, "verify")["erasing"]) == ([2], 1, 0)
    release(site, hold_id)
    run(site, "recover")
    assert surviving(site) == [2]
    assert (apply(site)["erased"], ask(site, "verify")["erased"]) == (1, 3)


@WITHOUT_ORACLE
def test_verify_fails_for_a_receipt_that_left_out_a_hold_in_force(any_site, monkeypatch):
    site = any_site
    expire(site)
    store(site, doomed(2))
    release(site, hold(site, "--subject", ">"))
    in_force = hold(site, "--where", "track_id=doomed-1")
    with monkeypatch.context() as patch:
        patch.setattr(Book, "active_holds", lambda book: [])
        assert apply(site, code=1)["erased"] == 2
    hold(site, "--subject", ">")
    release(site, in_force)
    [fault] = ask(site, "verify", code=1)["faults"]
    assert fault["what"] == f"this erasure left out {in_force}, which was in force"


def test_what_expires_during_a_run_is_left_for_the_next_and_does_not_fail_it(tmp_path, monkeypatch):
    with OfflineSite(tmp_path) as site:
        expire(site)
        site.write(doomed(2))
        erase_batch = Eraser.erase

        def with_traffic(eraser, *arguments):
            erase_batch(eraser, *arguments)
            site.write(doomed(1, site.sent))

        monkeypatch.setattr(Eraser, "erase", with_traffic)
        assert (apply(site)["erased"], surviving(site)) == (2, [3])
