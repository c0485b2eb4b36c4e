"""No reader gives a forged or silently partial answer."""

import gzip
import shutil

import pytest

from nats_sinks.common.strictjson import encode
from nats_sinks.ledger.note import Signer
from nats_sinks.ledger.tree import leaf_hashes
from nats_sinks.records.record import Ref, Tombstone, decode_entry
from nats_sinks.store.plugins import open_store
from tests.audit.offline import tracked
from tests.evidence.helpers import WITHOUT_ORACLE, as_outsider, ask, run, write
from tests.identity.helpers import (
    EVERY_READER,
    PYTHON,
    READERS,
    assert_all_fail,
    failures,
    fill,
    logs,
    pointed_at,
    read,
)
from tests.support.stores import SqlSite

READ_THE_FIRST_RECORD = EVERY_READER - {"checkpoint", "status", "hold list", "quarantine list", "quarantine show"}


def test_a_sound_store_passes_every_reader_and_a_cut_tail_fails_each(any_site):
    fill(any_site)
    assert failures(any_site, among=EVERY_READER - {"report"}) == {}
    any_site.truncate(7)
    assert_all_fail(any_site, "rolled back")


@pytest.mark.parametrize("link", ["config", "folder", "store"])
def test_a_store_with_all_records_cut_off_fails_through_a_symlink(site, tmp_path_factory, link):
    site.configure(sink={"directory": "store"}, ledger={"state_directory": str(site.state)})
    fill(site)
    site.truncate(1)
    elsewhere = tmp_path_factory.mktemp("links") / "link"
    if link == "store":
        elsewhere.symlink_to(site.store)
        site.configure(sink={"directory": str(elsewhere)})
    elif link == "folder":
        elsewhere.symlink_to(site.directory)
        site.path = elsewhere / site.path.name
    else:
        (site.path.parent / "link.json").symlink_to(site.path)
        site.path = site.path.parent / "link.json"
    assert_all_fail(site, "rolled back")


def test_a_cut_store_fails_under_another_spelling_of_its_dsn(postgres_site):
    site = postgres_site
    fill(site)
    site.configure(
        sink={"dsn": f"host=localhost port={site.database.port} dbname=postgres user=sink"}
        | {"table": f"public.{site.table.lower()}"}
    )
    write(site.config, tracked(1, 10), start=10)
    assert ask(site, "verify")["records"] == 10
    site.configure(sink=site.database.login() | {"table": site.table})
    for table in "{T}", "{T}_KEYS", "{T}_COMMITS", "{T}_LOGS":
        site.sql(f"DELETE FROM {table}")
    assert_all_fail(site, "rolled back")


@pytest.mark.parametrize(
    ("how", "gone", "index"),
    [("moved", (0, 1), "kept"), ("gzipped", (2, 3), "kept"), ("gzipped", (0,), "deleted"), ("moved", (3,), "deleted")],
)
def test_absent_segments_fail_every_reader(site, how, gone, index):
    site.configure(sink={"segment_bytes": 1})
    fill(site)
    for segment in [site.segments()[each] for each in gone]:
        if how == "gzipped":
            segment.with_suffix(".jsonl.gz").write_bytes(gzip.compress(segment.read_bytes()))
        segment.unlink()
    if index == "deleted":
        next(site.store.glob("*.sqlite")).unlink()
    assert_all_fail(site, logs(site)[0])


def test_a_deleted_line_fails_whatever_would_read_it(site):
    fill(site)
    site.delete(1)
    assert_all_fail(site, among=READ_THE_FIRST_RECORD)


def test_a_deleted_row_fails_whatever_reads_every_record(postgres_site):
    fill(postgres_site)
    postgres_site.delete(4)
    assert_all_fail(postgres_site, among={"verify", "export", "coverage", "retention plan", "read_records"})
    run(postgres_site, "query-lineage", "--where", "track_id=T-1", "--scan", code=1)


def test_an_edited_body_fails_whatever_would_read_it(any_site):
    fill(any_site)
    any_site.edit(1, b'{"n":1}', b'{"n":8}')
    assert_all_fail(any_site, "damaged", among=READ_THE_FIRST_RECORD)
    assert '"stream_sequence":1,' not in read(any_site, "export").stdout


@WITHOUT_ORACLE
def test_an_edited_quarantine_record_is_not_shown(any_site):
    fill(any_site)
    any_site.edit(2, b'{"n":2}', b'{"n":8}')
    assert_all_fail(any_site, "damaged", among={"quarantine list", "quarantine show"})


@WITHOUT_ORACLE
def test_an_edited_hold_is_not_believed(any_site):
    fill(any_site)
    if isinstance(any_site, SqlSite):
        any_site.sql("UPDATE {T}_COMMITS SET NOTICE_JSON = REPLACE(NOTICE_JSON, 'T-1', 'T-7')")
    else:
        [segment] = any_site.segments()
        segment.write_bytes(segment.read_bytes().replace(b'["T-1"]', b'["T-7"]'))
    assert_all_fail(any_site, "damaged", among={"verify", "hold list", "retention plan", "export", "report"})
    run(any_site, "retention apply", "--yes", code=1)
    assert ask(any_site, "verify", code=1)["erased"] == 0


@WITHOUT_ORACLE
@pytest.mark.parametrize("receipt", [0, 10**6], ids=["another notice", "no entry"])
def test_a_forged_tombstone_fails_whatever_would_read_the_record(any_site, receipt):
    fill(any_site)
    with open_store(any_site.config) as store, store.reader() as reader:
        [(ref, _)] = reader.find("message_id", "m-1")
        line = reader.line(ref)
    record = decode_entry(line)
    delivery = record.stream, record.stream_sequence, record.jetstream_at_ns
    forged = encode(Tombstone(ref.index, "erased", *delivery, False, leaf_hashes([line])[0], Ref(ref.log, receipt)))
    if isinstance(any_site, SqlSite):
        changes = "RECORD_JSON = :line, PAYLOAD_JSON = NULL, PAYLOAD_OFFSET = NULL, STATUS = 'erased'"
        any_site.sql(f"UPDATE {{T}} SET {changes} WHERE STREAM_SEQUENCE = 1", {"line": forged.decode()})
    else:
        any_site.edit(1, line, forged)
    assert_all_fail(any_site, "without a receipt", among=READ_THE_FIRST_RECORD)


@WITHOUT_ORACLE
def test_a_store_that_another_key_signed_fails_every_reader(any_site):
    fill(any_site)
    shutil.rmtree(any_site.state / "trusted")
    (any_site.state / "signing.key").write_text(Signer.generate().secret_text())
    assert_all_fail(any_site, "key")


@WITHOUT_ORACLE
def test_without_a_trusted_key_each_command_says_so(any_site):
    fill(any_site)
    with as_outsider(any_site):
        for command in READERS.keys() - {"verify", "report"}:
            unchecked = read(any_site, command)
            assert (command, unchecked.exit_code, unchecked.stderr.count("not checked")) == (command, 0, 1)
            checked = read(any_site, command, "--key", any_site.state / "signing.pub")
            assert (command, checked.exit_code, checked.stderr.count("not checked")) == (command, 0, 0)
        assert "--key" in run(any_site, "verify", code=2).stderr
        assert failures(any_site, "--key", Signer.generate().verifier).keys() == EVERY_READER - PYTHON


@WITHOUT_ORACLE
@pytest.mark.parametrize("selection", [("--where", "track_id=T-1"), ("--subject", "events.>")], ids=["index", "scan"])
def test_a_page_cursor_from_another_store_is_a_usage_error(any_site, selection):
    fill(any_site)
    with pointed_at(any_site, "other"):
        fill(any_site)
        cursor = ask(any_site, "query-lineage", *selection, "--limit", 1)["next"]
        assert ask(any_site, "query-lineage", *selection, "--after", cursor)["records"]
    for each in cursor, f"{logs(any_site)[0]}:999":
        assert "first page" in run(any_site, "query-lineage", *selection, "--after", each, code=2).stderr


@pytest.mark.parametrize(
    ("sql_site", "which"), [("postgres", "> 0"), ("postgres", "< 2"), ("oracle", "> 8")], indirect=["sql_site"]
)
def test_rows_deleted_from_either_end_fail_every_reader(sql_site, which):
    fill(sql_site)
    sql_site.sql(f"DELETE FROM {{T}} WHERE STREAM_SEQUENCE {which}")
    assert_all_fail(sql_site, "lacks rows")
