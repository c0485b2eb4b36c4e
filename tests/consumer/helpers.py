import asyncio
import json
import threading
from contextlib import contextmanager

import pytest

from nats_sinks.daemon.runner import Runner
from nats_sinks.errors import CustodyError
from nats_sinks_file import FileStore
from tests.support.site import message


def bad(body=b"{}", **options):
    return message(body, metadata="{not json", **options)


def add_consumer(site, **settings):
    config = {"durable_name": "custody", "ack_policy": "explicit", "filter_subject": "events.>", **settings}
    site.api("CONSUMER.CREATE.EVENTS.custody", {"stream_name": "EVENTS", "config": config})


def recreate_stream(site, **settings):
    site.api("STREAM.DELETE.EVENTS")
    site.add_stream(**settings)


def needs_server(site, version):
    async def ask(link):
        return link.server_version

    if site.connected(ask) < version:
        pytest.skip(f"needs nats-server {version}")


def error_line(site, command="run --drain", code=1):
    """The only thing that a failing command says."""
    name, *flags = command.split()
    lines = site.cli(name, *flags, code=code).stderr.splitlines()
    assert len(lines) == 1, lines
    return lines[0]


def gaps(site):
    lines = (line for path in site.segments() for line in path.read_bytes().splitlines())
    return [entry["data"] for entry in map(json.loads, lines) if entry.get("kind") == "gap"]


def assert_holds_exactly(site, messages):
    """In any order, since redeliveries change it."""
    assert sorted(site.wire()) == sorted(messages)
    site.cli("verify")


class GatedStore(FileStore):
    """A file store whose writes wait until the test opens `gate`."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.entered, self.gate = threading.Event(), threading.Event()
        append = self.log.append

        def gated(batch):
            self.entered.set()
            assert self.gate.wait(60)
            return append(batch)

        self.log.append = gated


@contextmanager
def running(config, sink):
    """Runs the daemon on a thread. Yields a list, which gets the error that ends it."""
    errors, stop = [], threading.Event()

    async def main():
        runner = Runner(config, sink=sink)
        task = asyncio.create_task(runner.run())
        while not (stop.is_set() or task.done()):
            await asyncio.sleep(0.01)
        runner.stop()
        try:
            await task
        except CustodyError as error:
            errors.append(error)

    thread = threading.Thread(target=asyncio.run, args=[main()], daemon=True)
    thread.start()
    try:
        yield errors
    finally:
        stop.set()
        thread.join(30)
        assert not thread.is_alive()
