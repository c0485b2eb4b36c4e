"""One server, one stream and one store, with the truth about all that was published."""

import json
import shutil
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

from campaign.losses.checker import Published
from campaign.waiting import until
from nats_sinks.testing.server import NatsServer
from tests.support.site import message
from tests.support.stores import FileSite, SqlSite

CAPACITY = 400
_SUFFIXES = ("_LOGS", "_COMMITS", "", "_KEYS")
_PATIENCE_SECONDS = 60


class Shape(NamedTuple):
    store: str
    workers: int
    is_narrow: bool
    limit: str
    retention: str

    def __str__(self) -> str:
        scope = "narrow" if self.is_narrow else "complete"
        return f"{self.store} x{self.workers}, {scope}, {self.retention}, {self.limit}"


class Trial:
    def __init__(self, stack: ExitStack, directory: Path, shape: Shape, random: Random, database: Any) -> None:
        self.shape, self.random, self._directory = shape, random, directory
        self.server = stack.enter_context(NatsServer(directory / "server"))
        site = FileSite(self.server, directory) if shape.store == "file" else SqlSite(self.server, directory, database)
        self.site: Any = stack.enter_context(site)
        self.site.configure(nats={"subject": "events.ours" if shape.is_narrow else "events.>"})
        self.site.configure(delivery={"batch_size": 64})  # So that open pulls cannot take in a whole overrun.
        limit = {"max_msgs": CAPACITY} if shape.limit == "max_msgs" else {"max_bytes": 56 * CAPACITY}
        self.site.add_stream(retention=shape.retention, **limit)
        self.published: list[Published] = []
        self.daemons: list[Any] = []
        self.start()

    # The stream

    def publish(self, count: int, share_ours: float = 0.6) -> list[Published]:
        numbers = range(len(self.published), len(self.published) + count)
        subjects = ["events.ours" if self.random.random() < share_ours else "events.else" for _ in numbers]
        last, after_ns = self._state()["last_seq"], time.time_ns()
        self.site.publish([message(b'{"n":%7d}' % n, subject=each) for n, each in zip(numbers, subjects, strict=True)])
        before_ns = time.time_ns()
        assert self._state()["last_seq"] == last + count
        for at, (number, subject) in enumerate(zip(numbers, subjects, strict=True), last + 1):
            is_ours = subject == "events.ours" or not self.shape.is_narrow
            self.published.append(Published(number, at, is_ours, after_ns, before_ns))
        return self.published[numbers.start :]

    def publish_gently(self, count: int) -> None:
        """Let the consumer catch up, and the daemon see that, before the stream can drop any of these."""
        for start in range(0, count, CAPACITY // 4):
            self.wait_until_stored(self.publish(min(CAPACITY // 4, count - start)))
            time.sleep(0.6 if self.shape.is_narrow else 0)

    def _state(self) -> Any:
        return self.site.api("STREAM.INFO.EVENTS")["state"]

    def catch_up(self) -> None:
        self.site.wait_until_acked(_PATIENCE_SECONDS)

    def wait_until_stored(self, messages: list[Published]) -> None:
        """The consumer's word is not enough: one that is ahead of its stream leaves messages to be healed."""
        self.catch_up()
        numbers = {each.number for each in messages if each.is_ours}
        assert until(lambda: numbers <= set(self.read_store()[0]), _PATIENCE_SECONDS, 0.1), "messages are not stored"

    # The daemons

    def start(self) -> None:
        self.daemons = [self.site.start(wait=False) for _ in range(self.shape.workers)]
        for daemon in self.daemons:
            daemon.wait_for_log("Connected to", _PATIENCE_SECONDS)

    @contextmanager
    def down(self, *, killed: bool = False) -> Iterator[None]:
        self.stop(killed=killed)
        yield
        self.start()

    def stop(self, *, killed: bool = False) -> None:
        for daemon in self.daemons:
            daemon.send_signal(signal.SIGKILL if killed else signal.SIGTERM)
        for daemon in self.daemons:
            assert daemon.wait(_PATIENCE_SECONDS) == (-signal.SIGKILL if killed else 0), daemon.log

    @contextmanager
    def frozen(self, count: int | None = None) -> Iterator[None]:
        for daemon in self.daemons[:count]:
            daemon.send_signal(signal.SIGSTOP)
        yield
        for daemon in self.daemons[:count]:
            daemon.send_signal(signal.SIGCONT)

    # Backups

    def back_up_server(self) -> None:
        self.server.stop()
        _copy(self.server.directory / "jetstream", self._directory / "server-backup")
        self.server.start()

    def restore_server(self, *, keep_consumer: bool = False) -> None:
        self.server.stop()
        part = "$G/streams/EVENTS/msgs" if keep_consumer else ""
        _copy(self._directory / "server-backup" / part, self.server.directory / "jetstream" / part)
        self.server.start()

    def back_up_store(self) -> None:
        _copy(self.site.state, self._directory / "state-backup")
        if self.shape.store == "file":
            return _copy(self.site.store, self._directory / "store-backup")
        for suffix in _SUFFIXES:
            self.site.sql(f"DROP TABLE IF EXISTS {{T}}_BACKUP{suffix}")
            self.site.sql(f"CREATE TABLE {{T}}_BACKUP{suffix} AS SELECT * FROM {{T}}{suffix}")
        return None

    def restore_store(self) -> None:
        _copy(self._directory / "state-backup", self.site.state)
        if self.shape.store == "file":
            return _copy(self._directory / "store-backup", self.site.store)
        for suffix in _SUFFIXES:
            self.site.sql(f"DELETE FROM {{T}}{suffix}")
            self.site.sql(f"INSERT INTO {{T}}{suffix} SELECT * FROM {{T}}_BACKUP{suffix}")
        return None

    # The store, read by docs/formats.md

    def read_store(self) -> tuple[list[int], list[dict[str, Any]]]:
        """Return the numbers of the stored messages, and the notices."""
        if self.shape.store == "file":
            lines = [line for path in self.site.segments() for line in path.read_bytes().split(b"\n")[:-1]]
            entries = list(map(json.loads, lines))
            numbers = [entry["payload"]["n"] for entry in entries if "payload" in entry]
            return numbers, [entry for entry in entries if "kind" in entry]
        notices = self.site.sql("SELECT NOTICE_JSON::text FROM {T}_COMMITS WHERE NOTICE_JSON IS NOT NULL")
        numbers = [number for (number,) in self.site.sql("SELECT (PAYLOAD_JSON ->> 'n')::int FROM {T}")]
        return numbers, [json.loads(text) for (text,) in notices]

    def wait_for_watermark(self) -> bool:
        """Wait until the daemons have seen, and entered, that they are caught up."""
        last = self._state()["last_seq"]

        def is_entered() -> bool:
            marks = [each["data"] for each in self.read_store()[1] if each["kind"] == "watermark"]
            return bool(marks) and max(marks, key=lambda mark: mark["at_ns"])["through"] >= last

        return until(is_entered, 10, 0.2)


def _copy(source: Path, target: Path) -> None:
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target)
