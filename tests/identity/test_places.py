"""A store is known by its identity, wherever it is and however the config spells that."""

import shutil

import pytest

from nats_sinks.errors import IntegrityError
from tests.audit.offline import snapshot, tracked
from tests.consumer.helpers import running
from tests.evidence.helpers import TABLES, WITHOUT_ORACLE, as_outsider, ask, backed_up, run, write
from tests.identity.helpers import (
    COUNT,
    EVERY_READER,
    GROUNDS,
    assert_all_fail,
    copy_rows,
    drain,
    failures,
    fill,
    logs,
    pointed_at,
    store_id,
)
from tests.support.databases import PASSWORD
from tests.support.site import wait_for
from tests.support.stores import SqlSite

BUT_THE_REPORT = EVERY_READER - {"report"}


def copy_from(site, source):
    if isinstance(site, SqlSite):
        copy_rows(site, source)
    else:
        shutil.copytree(source, site.store, dirs_exist_ok=True)


def make_copy(site):
    source = place(site)
    with pointed_at(site, "copy"):
        copy_from(site, source)


def place(site):
    return site.table if isinstance(site, SqlSite) else site.store


def assert_grows(site, sequence):
    write(site.config, tracked(1, sequence), start=sequence)
    assert ask(site, "verify")["records"] == sequence


@WITHOUT_ORACLE
def test_nothing_done_to_a_copy_touches_the_original(any_site):
    site = any_site
    fill(site)
    make_copy(site)
    known = snapshot(site.state)
    with pointed_at(site, "copy"):
        assert failures(site, among=BUT_THE_REPORT) == {}
        for command, *options in (
            ("retention apply", "--yes"),
            ("erase", "--subject", "events.>", "--yes", *GROUNDS),
            ("hold add", "--subject", "events.>", *GROUNDS),
            ("hold review", *GROUNDS),
            ("recover",),
            ("recover", "--accept"),
            ("test-sink",),
            ("run", "--drain"),
        ):
            assert "--moved" in run(site, command, *options, code=1).output, command
        assert ask(site, "verify")["erased"] == 0
    assert snapshot(site.state) == known
    assert_grows(site, COUNT + 1)


@WITHOUT_ORACLE
def test_an_older_copy_is_read_only_once_it_is_called_a_copy(any_site):
    site = any_site
    fill(site)
    make_copy(site)
    assert_grows(site, COUNT + 1)
    with pointed_at(site, "copy"):
        assert_all_fail(site, "--copy")
        assert failures(site, "--copy", among=BUT_THE_REPORT) == {}
        site.edit(1, b'{"n":1}', b'{"n":8}')
        assert failures(site, "--copy").keys() >= {"verify", "export", "query-lineage"}


@WITHOUT_ORACLE
def test_recover_moved_makes_the_copy_the_store(any_site):
    site = any_site
    fill(site)
    before = store_id(site)
    make_copy(site)
    with pointed_at(site, "copy"):
        assert "no longer in" in run(site, "recover", "--moved").stdout
        assert_grows(site, COUNT + 1)
        assert (store_id(site), ask(site, "verify")["discontinuities"]) == (before, [])
    with pytest.raises(IntegrityError, match="is a copy"):
        write(site.config, tracked(1, 20), start=20)
    assert "--accept" in run(site, "recover", "--moved", code=1).stderr
    with pointed_at(site, "copy"):
        assert_grows(site, COUNT + 2)


@WITHOUT_ORACLE
def test_a_store_is_not_moved_from_under_its_daemon(any_site):
    site = any_site
    fill(site)
    with running(site.config, None):
        wait_for(lambda: site.notices("source"))
        make_copy(site)
        with pointed_at(site, "copy"):
            assert "A daemon still writes" in run(site, "recover", "--moved", "--accept", code=1).stderr
    with pointed_at(site, "copy"):
        assert "no longer in" in run(site, "recover", "--moved", "--accept").stdout


def test_a_moved_folder_keeps_working(site, tmp_path_factory):
    site.configure(sink={"directory": "store"}, ledger={"state_directory": "state"})
    drain(site, tracked(3))
    moved = tmp_path_factory.mktemp("moved")
    for each in site.path, site.store, site.state:
        each.rename(moved / each.name)
    site.path = moved / site.path.name
    assert ask(site, "verify")["records"] == 3
    drain(site, tracked(1, 4))
    found = ask(site, "verify")
    assert (found["records"], len(found["logs"]), found["discontinuities"]) == (4, 1, [])


def test_a_read_only_copy_without_its_index_is_read_and_left_as_it_is(site):
    fill(site)
    make_copy(site)
    with pointed_at(site, "copy") as copy:
        next(copy.glob("*.sqlite")).unlink()
        for path in *copy.iterdir(), copy:
            path.chmod(0o500)
        before = snapshot(copy)
        assert failures(site, among=BUT_THE_REPORT) == {}
        assert ask(site, "query-lineage", "--where", "track_id=T-1")["record_count"] == 3
        assert snapshot(copy) == before
        copy.chmod(0o700)


@WITHOUT_ORACLE
def test_a_log_of_the_same_users_other_store_is_refused(any_site):
    site = any_site
    fill(site)
    with pointed_at(site, "test") as other:
        write(site.config, tracked(2, 50), start=50)
        [foreign] = logs(site)
    copy_from(site, other)
    assert_all_fail(site, f"Log {foreign} belongs to another store")
    run(site, "recover", "--accept", code=1)
    with as_outsider(site):
        assert "another store" in run(site, "verify", "--key", site.state / "signing.pub", code=1).stdout
    with pointed_at(site, "test"):
        assert ask(site, "verify")["records"] == 2


@WITHOUT_ORACLE
def test_two_stores_share_a_state_directory_and_nothing_else(any_site):
    site = any_site
    fill(site)
    with pointed_at(site, "other"):
        write(site.config, tracked(6))
        assert ask(site, "hold list")["holds"] == []
        site.truncate(4)
        run(site, "recover", "--accept")
    assert ask(site, "verify")["discontinuities"] == []
    assert_grows(site, COUNT + 1)
    assert len(logs(site)) == 1


def test_accepting_another_store_in_this_place_leaves_the_first_as_it_was(site):
    fill(site)
    with pointed_at(site, "other") as other:
        write(site.config, tracked(2))
    site.store.rename(site.directory / "first")
    other.rename(site.store)
    run(site, "verify", code=1)
    run(site, "recover", "--accept")
    assert_grows(site, 3)
    with pointed_at(site, "first"):
        assert ask(site, "verify")["records"] == COUNT
        restore = backed_up(site)
        site.truncate(7)
        run(site, "verify", code=1)
        restore()
        assert_grows(site, COUNT + 1)
        assert len(logs(site)) == 1


def test_two_roles_with_their_own_schemas_and_one_table_name_have_two_stores(postgres_site):
    site, roles = postgres_site, [f"{postgres_site.table.lower()}_{each}" for each in "ab"]
    for role in roles:
        site.database.server.sql(f"CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}'; CREATE SCHEMA AUTHORIZATION {role}")
    ids = set()
    for sequence in 1, 2:
        for role in roles:
            site.configure(sink=site.database.login(user=role) | {"table": None})
            assert_grows(site, sequence)
            ids.add(store_id(site))
    assert len(ids) == 2


@WITHOUT_ORACLE
def test_a_restored_store_fails_until_that_is_accepted_and_keeps_its_identity(any_site):
    site = any_site
    fill(site)
    before, restore = store_id(site), backed_up(site)
    assert_grows(site, COUNT + 1)
    shutil.rmtree(f"{site.state}.backup")
    shutil.copytree(site.state, f"{site.state}.backup")
    restore()
    assert "--accept" in run(site, "run", "--drain", code=1).stderr
    run(site, "recover", "--accept")
    assert_grows(site, COUNT + 1)
    assert (store_id(site), failures(site, among=BUT_THE_REPORT)) == (before, {})


@WITHOUT_ORACLE
def test_an_older_state_directory_catches_up(any_site):
    site = any_site
    write(site.config, tracked(1))
    shutil.copytree(site.state, older := site.directory / "older")
    assert_grows(site, 2)
    shutil.rmtree(site.state)
    older.rename(site.state)
    assert_grows(site, 3)
    site.truncate(3)
    run(site, "verify", code=1)


@WITHOUT_ORACLE
def test_a_lost_key_is_accepted_and_every_reader_goes_on(any_site):
    site = any_site
    fill(site)
    shutil.rmtree(site.state)
    assert "--accept" in run(site, "run", "--drain", code=1).stderr
    run(site, "recover", "--accept")
    assert_grows(site, COUNT + 1)
    assert failures(site, among=BUT_THE_REPORT - {"prove"}) == {}
    assert len(ask(site, "hold list")["holds"]) == 1


def start_second_log(site):
    write(site.config, tracked(6))
    site.truncate(4)
    run(site, "recover", "--accept")
    assert_grows(site, 4)
    return logs(site)[0]


@WITHOUT_ORACLE
def test_a_closed_log_stays_closed_for_a_state_directory_that_never_heard_of_it(any_site):
    start_second_log(any_site)
    before = ask(any_site, "verify")["logs"][0]
    shutil.rmtree(any_site.state / "logs")
    assert_grows(any_site, 5)
    assert ask(any_site, "verify")["logs"][0] == before


@WITHOUT_ORACLE
def test_a_whole_log_that_is_gone_shows_without_the_state_directory(any_site):
    site = any_site
    first = start_second_log(site)
    if isinstance(site, SqlSite):
        for table in TABLES:
            site.sql(f"DELETE FROM {table} WHERE LOG_ID = '{first}'")
    for path in site.store.glob(f"{first}.*"):
        path.unlink()
    shutil.rmtree(site.state / "logs")
    assert_all_fail(site, first)
    assert first in run(site, "export", "--copy", code=1).stderr
    run(site, "recover", "--accept")
    assert ask(site, "verify")["records"] == 1
