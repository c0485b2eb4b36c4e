import os

import pytest
from hypothesis import settings

from nats_sinks.testing.server import NatsServer
from tests.support import databases
from tests.support.attesters import Authority, LiteWitness
from tests.support.stores import FileSite, SqlSite

settings.register_profile("quick", derandomize=True, max_examples=150, deadline=None, database=None)
settings.load_profile("quick")


# The Oracle rig is slow, and these test logic that it shares with PostgreSQL.
_LONG_ON_ORACLE = {
    *("accounting", "admission", "cliffs", "coverage", "evidence", "handover", "report"),  # Directories.
    "test_a_restored_store_stops_the_daemon_until_that_is_accepted",
    "test_three_workers_killed_at_random_store_each_message_once",
    "test_a_store_grows_in_a_database_and_its_old_place_follows",
    "test_a_redelivery_brings_nothing_back_and_sends_no_letter",
    "test_an_edit_to_any_column_is_noticed",
    "test_restarts_reuse_free_logs",
    "test_a_target_that_is_being_written",
    "test_blanked_deleted_and_added_rows_are_noticed",
    "test_dropped_tables_are_made_again_only_once_the_loss_is_accepted",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {item.originalname, item.path.parent.name} & _LONG_ON_ORACLE and item.name.endswith("[oracle]"):
            item.add_marker(pytest.mark.long)


@pytest.fixture(autouse=True)
def private_environment(tmp_path, monkeypatch):
    """No test may touch the user's own state directory or server."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg-state"))
    for name in [name for name in os.environ if name.startswith("NATS_SINKS_") or name == "STATE_DIRECTORY"]:
        monkeypatch.delenv(name)


@pytest.fixture
def server(tmp_path):
    with NatsServer(tmp_path / "server") as running:
        yield running


@pytest.fixture
def site(server, tmp_path):
    """A server with the stream EVENTS on `events.>`, and a config for a file store."""
    with FileSite(server, tmp_path) as site:
        site.add_stream()
        yield site


@pytest.fixture
def witness():
    with LiteWitness() as running:
        yield running


@pytest.fixture
def authority(tmp_path):
    with Authority(tmp_path / "authority") as running:
        yield running


@pytest.fixture(scope="session")
def postgres():
    with databases.postgres() as database:
        yield database


@pytest.fixture(scope="session")
def oracle():
    with databases.oracle() as database:
        yield database


@pytest.fixture
def postgres_site(postgres, server, tmp_path):
    with SqlSite(server, tmp_path, postgres) as site:
        site.add_stream()
        yield site


@pytest.fixture
def partitioned_site(postgres_site):
    postgres_site.configure(sink={"partition_days": 1})
    return postgres_site


@pytest.fixture
def oracle_site(oracle, server, tmp_path):
    with SqlSite(server, tmp_path, oracle) as site:
        site.add_stream()
        yield site


@pytest.fixture(params=["postgres", "oracle"])
def sql_site(request):
    """Like `site`, for each database, with a table of its own."""
    return request.getfixturevalue(f"{request.param}_site")


@pytest.fixture(params=["file", "postgres", "oracle"])
def any_site(request):
    """Like `site`, for each store."""
    return request.getfixturevalue("site" if request.param == "file" else f"{request.param}_site")
