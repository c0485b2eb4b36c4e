"""Fills any store with exact batches, runs commands in this process, and puts a store back as it was."""

import json
import shutil
from contextlib import contextmanager

import pytest
from click.testing import CliRunner

from nats_sinks.admission.admit import Admission
from nats_sinks.cli.main import main
from nats_sinks.records.envelope import Delivery
from nats_sinks.store.digest_key import digest_key_for_writing
from nats_sinks.store.plugins import open_store
from tests.audit.offline import EPOCH_NS
from tests.support.stores import SqlSite

TABLES = "{T}", "{T}_KEYS", "{T}_COMMITS", "{T}_LOGS"
WITHOUT_ORACLE = pytest.mark.parametrize("any_site", ["file", "postgres"], indirect=True)
"""For logic that the two databases share, since the Oracle rig is slow."""


def invoke(*arguments, code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert code is None or result.exit_code == code, result.output
    return result


def run(site, command, *arguments, code=0):
    return invoke(*command.split(), site.path, *arguments, code=code)


def ask(site, command, *arguments, code=0):
    return json.loads(run(site, command, *arguments, "--format", "json", code=code).stdout)


def admitted(config, messages, start=1, epoch_ns=EPOCH_NS):
    admit = Admission(config, digest_key_for_writing(config)).admit
    return [
        admit(Delivery(*each, "EVENTS", n, epoch_ns + n, "custody", n, epoch_ns + n))
        for n, each in enumerate(messages, start)
    ]


def write(config, messages, start=1, batch=3):
    """As the daemon does: start, then commit. `start` is the first stream sequence."""
    records = admitted(config, messages, start)
    with open_store(config) as store:
        store.start()
        for at in range(0, len(records), batch):
            store.write_batch(records[at : at + batch])


def save(site, name, command):
    (path := site.directory / name).write_bytes(run(site, command).stdout_bytes)
    return path


@contextmanager
def as_outsider(site):
    """With no state directory, and none must be made."""
    site.configure(ledger={"state_directory": str(nowhere := site.directory / "nowhere")})
    yield
    site.configure(ledger={"state_directory": str(site.state)})
    assert not nowhere.exists()


def backed_up(site):
    """Returns a function that restores the store, the state directory and the artifacts."""
    folders = [each for each in (site.store, site.state, site.directory / "artifacts") if each.exists()]
    for folder in folders:
        shutil.copytree(folder, f"{folder}.backup")
    tables = TABLES if isinstance(site, SqlSite) else ()
    for table in tables:
        site.sql(f"CREATE TABLE {table}_B AS SELECT * FROM {table}")

    def restore():
        for folder in folders:
            shutil.rmtree(folder)
            shutil.copytree(f"{folder}.backup", folder)
        for table in tables:
            site.sql(f"DELETE FROM {table}")
            site.sql(f"INSERT INTO {table} SELECT * FROM {table}_B")

    return restore
