"""A small store, and every way to read one."""

import asyncio
import secrets
from contextlib import contextmanager

from nats_sinks import query_lineage, read_records
from nats_sinks.daemon.runner import Runner
from nats_sinks.errors import CustodyError
from nats_sinks.store.plugins import open_store
from tests.audit.offline import tracked
from tests.evidence.helpers import run, write
from tests.support.site import message
from tests.support.stores import SqlSite

GROUNDS = "--authority", "counsel", "--reason", "case-one"
COUNT = 9
READERS = {
    "verify": (),
    "query-lineage": ("--field", "track_id", "--value", "T-1"),
    "trace": ("--message-id", "m-1"),
    "export": (),
    "prove": ("--message-id", "m-1"),
    "checkpoint": (),
    "status": (),
    "coverage": ("--offline",),
    "report": ("--offline",),
    "hold list": (),
    "retention plan": (),
    "quarantine list": (),
    "quarantine show": ("2",),
}
PYTHON = {"read_records", "query_lineage"}
EVERY_READER = {*READERS, *PYTHON}


def fill(site):
    """Store three batches of three, with a hold after the first. The second message is quarantined."""
    site.configure(retention={"rules": [{"subject": "events.>", "keep": "0s"}]})
    first, _, third = tracked(3)
    write(site.config, [first, message(b'{"n":2}', metadata="{"), third])
    run(site, "hold add", "--field", "track_id", "--value", "T-1", *GROUNDS)
    write(site.config, tracked(COUNT - 3, 4), start=4)


def read(site, command, *options):
    output = ("--output", site.directory / f"{secrets.token_hex(4)}.html") if command == "report" else ()
    return run(site, command, *READERS[command], *output, *options, code=None)


def _read_in_python(site, function):
    if function == "read_records":
        return list(read_records(site.config))
    with open_store(site.config) as store:
        return query_lineage(store, "track_id", "T-1")


def failures(site, *options, among=EVERY_READER):
    """Return what each reader says that fails. Options are for commands alone."""
    said = {}
    for command in sorted(among - PYTHON):
        if (result := read(site, command, *options)).exit_code:
            assert result.exit_code == 1, result.output
            said[command] = result.output
    for function in () if options else among & PYTHON:
        try:
            _read_in_python(site, function)
        except CustodyError as error:
            said[function] = str(error)
    return said


def assert_all_fail(site, naming="", among=EVERY_READER):
    said = failures(site, among=among)
    assert said.keys() == among, f"these passed: {among - said.keys()}"
    for name in among - {"verify", "report"}:  # Those two list faults in their own words.
        assert naming in said[name], f"{name}: {said[name]}"


def drain(site, messages=()):
    """Run the daemon in this process."""
    site.publish(messages)
    asyncio.run(asyncio.wait_for(Runner(site.config).run(drain=True), 30))


def store_id(site):
    with open_store(site.config) as store:
        return store.known_id()


def logs(site):
    with open_store(site.config) as store:
        return store.storage.logs()


@contextmanager
def pointed_at(site, name):
    """Point the config at another directory or table, with the same state directory."""
    if isinstance(site, SqlSite):
        key, attribute, other = "table", "table", f"{site.table}_{name.upper()}"
    else:
        key, attribute, other = "directory", "store", site.directory / name
    before = getattr(site, attribute)
    setattr(site, attribute, other)
    site.configure(sink={key: str(other)})
    yield other
    setattr(site, attribute, before)
    site.configure(sink={key: str(before)})


def copy_rows(site, source):
    """Add all rows of the store in the table `source` to the site's, making its tables if need be."""
    if not site.exists():
        for statement in run(site, "ddl").stdout.split("\n-- The daemon")[0].split(";\n")[:-1]:
            site.sql(statement)
    for suffix in "", "_KEYS", "_COMMITS":
        site.sql(f"INSERT INTO {{T}}{suffix} SELECT * FROM {source}{suffix}")
    site.sql(f"INSERT INTO {{T}}_LOGS SELECT * FROM {source}_LOGS WHERE LOG_ID NOT IN (SELECT LOG_ID FROM {{T}}_LOGS)")
