"""Drives the product as an operator does: a config file, the command line, and a real server."""

import asyncio
import base64
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from nats_sinks.config.load import load_config
from nats_sinks.config.transport import NatsConfig
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.publisher import Message, header_block, publish
from tests.support import forked

COMMAND = [sys.executable, "-m", "nats_sinks"]
METADATA = "Nats-Sinks-Mission-Metadata"


def shared_data(name):
    """Outside test data, which is not part of the project."""
    path = Path(__file__).resolve().parents[3] / "shared/data" / name
    if not path.exists():
        pytest.skip(f"the outside data set {name} is not beside the checkout")
    return path


def message(body=b"{}", headers=(), subject="events.test", *, id=None, metadata=None):
    """`headers` is a dict, a list of pairs, or a whole block as bytes."""
    if not isinstance(headers, bytes):
        pairs = [("Nats-Msg-Id", id)] if id else []
        pairs += headers.items() if isinstance(headers, dict) else headers
        if metadata is not None:
            pairs.append((METADATA, metadata if isinstance(metadata, str) else json.dumps(metadata)))
        headers = header_block(pairs)
    return Message(subject if isinstance(subject, bytes) else subject.encode(), headers, body)


def numbered(count, start=0, **options):
    return [message(b'{"n":%d}' % n, **options) for n in range(start, start + count)]


def wait_for(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return result


def cli(*arguments, code=0, **options):
    """Run nats-sink, and check its exit code unless `code` is None."""
    words = list(map(str, arguments))
    if options:
        done = subprocess.run([*COMMAND, *words], capture_output=True, text=True, timeout=120, **options)
    else:
        done = forked.run(words, timeout=120)
    assert "Traceback" not in done.stderr, done.stderr
    assert code is None or done.returncode == code, done.stdout + done.stderr
    return done


class Daemon(subprocess.Popen):
    def __init__(self, command, log, **options):
        self._log = log
        with log.open("wb") as output:
            super().__init__(command, stdout=output, stderr=output, **options)

    @property
    def log(self):
        return self._log.read_text()

    def wait_for_log(self, text, seconds=30):
        try:
            wait_for(lambda: self.poll() is not None or text in self.log, seconds)
        finally:
            assert text in self.log, self.log

    def stop(self):
        self.terminate()
        assert self.wait(20) == 0, self.log


class Site:
    def __init__(self, server, directory):
        self.server, self.directory = server, directory
        self.path, self.store, self.state = directory / "config.json", directory / "store", directory / "state"
        self.login = {}
        """Extra `nats` keys for the test's own connections."""
        self.settings = {}
        self._daemons = []
        self.configure(
            nats={"url": server.url, "stream": "EVENTS", "consumer": "custody", "subject": "events.>"},
            sink={"type": "file", "directory": str(self.store)},
            ledger={"state_directory": str(self.state)},
            consumer_management={"ack_wait_seconds": 2},
            delivery={"retry_backoff_ms": 50, "retry_backoff_max_ms": 300},
        )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()

    def configure(self, **sections):
        """Merge keys into sections. None removes a key or a section."""
        for name, keys in sections.items():
            merged = {} if keys is None else {**self.settings.get(name, {}), **keys}
            self.settings[name] = {key: value for key, value in merged.items() if value is not None}
        self.path.write_text(json.dumps(self.settings))

    @property
    def config(self):
        return load_config(self.path)

    # The server

    def connected(self, work):
        async def main():
            async with Connection(
                NatsConfig(url=self.server.url, stream="test", consumer="test", **self.login)
            ) as link:
                return await work(link)

        return asyncio.run(main())

    def api(self, operation, body=None):
        return self.connected(lambda link: link.api(operation, body))

    def add_stream(self, name="EVENTS", subjects=("events.>",), **settings):
        self.api(f"STREAM.CREATE.{name}", {"name": name, "subjects": list(subjects), **settings})

    def add_dlq(self, **settings):
        self.add_stream("REJECTS", ["rejects.>"], **settings)
        self.configure(dead_letter={"subject": "rejects.events"})

    def publish(self, messages):
        return self.connected(lambda link: publish(link, messages))

    def consumer(self):
        return self.api("CONSUMER.INFO.EVENTS.custody")

    def wait_until_acked(self, seconds=30):
        wait_for(lambda: not ((info := self.consumer())["num_pending"] or info["num_ack_pending"]), seconds)

    def stream_messages(self, name):
        async def read(link):
            state = (await link.api(f"STREAM.INFO.{name}"))["state"]
            sequences = range(state["first_seq"], state["last_seq"] + 1) if state["messages"] else []
            return [(await link.api(f"STREAM.MSG.GET.{name}", {"seq": each}))["message"] for each in sequences]

        return [
            Message(each["subject"].encode(), *(base64.b64decode(each.get(key, "")) for key in ("hdrs", "data")))
            for each in self.connected(read)
        ]

    # The product

    def cli(self, command, *arguments, **options):
        return cli(*command.split(), self.path, *arguments, **options)

    def json(self, command, *arguments, **options):
        return json.loads(self.cli(command, *arguments, "--format", "json", **options).stdout)

    def drain(self, messages=(), **options):
        self.publish(messages)
        return self.cli("run", "--drain", **options)

    def start(self, *arguments, wait=True, command=COMMAND, env=None, **options):
        log = self.directory / f"daemon-{len(self._daemons)}.log"
        environment = {**os.environ, **(env or {})}
        self._daemons.append(Daemon([*command, "run", str(self.path), *arguments], log, env=environment, **options))
        if wait:
            self._daemons[-1].wait_for_log("Connected to")
        return self._daemons[-1]

    def records(self, *arguments):
        return [json.loads(line) for line in self.cli("export", *arguments).stdout.split("\n") if line]

    def wire(self, *arguments):
        """What `export --format wire` gives back, comparable with what was published."""
        parts = ("subject_base64", "headers_base64", "payload_base64")
        rows = self.records("--format", "wire", *arguments)
        return [Message(*(base64.b64decode(row[part]) for part in parts)) for row in rows]

    def segments(self):
        return sorted(self.store.glob("*.jsonl"))
