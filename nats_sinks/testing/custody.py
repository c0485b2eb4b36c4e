"""A private server and a running sink, for a gateway's tests."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from nats_sinks.api import read_records
from nats_sinks.audit.verify import Verification, verify
from nats_sinks.config.followers import ReceiptsConfig
from nats_sinks.config.load import config_from
from nats_sinks.config.model import Config
from nats_sinks.daemon.runner import Runner
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.consumer import Consumer
from nats_sinks.jetstream.messages import Headers, make_message
from nats_sinks.jetstream.publisher import publish
from nats_sinks.records.record import Record, Status
from nats_sinks.store.contract import Sink
from nats_sinks.store.plugins import open_store
from nats_sinks.store.state import State
from nats_sinks.testing.server import NatsServer

STREAM = "MISSION"


class Custody:
    """Its methods block, and work in async tests too, since the sink has a thread of its own."""

    def __init__(self, config: Config, sink: Sink | None = None) -> None:
        self.config, self.url, self._sink = config, config.nats.servers[0], sink
        self._loop = asyncio.new_event_loop()
        self._connection = Connection(config.nats)

    @property
    def public_key(self) -> str:
        """The key that signs the store and its receipts."""
        return State(self.config.ledger).public_key_file.read_text()

    def _call[T](self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    @contextmanager
    def _running(self) -> Iterator[None]:
        with closing(self._loop), ThreadPoolExecutor(1) as thread, ExitStack() as undo:
            thread.submit(self._loop.run_forever)
            undo.callback(self._loop.call_soon_threadsafe, self._loop.stop)
            self._call(self._connection.__aenter__())
            undo.callback(lambda: self._call(self._connection.__aexit__()))
            self._call(self._add_streams())
            runner = Runner(self.config, sink=self._sink)
            self._run = asyncio.run_coroutine_threadsafe(runner.run(), self._loop)
            undo.callback(self._run.result)
            undo.callback(self._loop.call_soon_threadsafe, runner.stop)
            self._until(lambda: all(info and info.waiting for info in self._consumers()), "the sink to start", 60)
            yield

    async def _add_streams(self) -> None:
        config = self.config
        streams: dict[str, list[str]] = {}
        for source in config.by_source():
            whole = "mission.>" if source.nats.stream == config.nats.stream else f"{source.nats.stream.lower()}.>"
            streams.setdefault(source.nats.stream, []).extend(source.filters or [whole])
        if subject := config.dead_letter.active_subject:
            streams["REJECTS"] = [subject]
        for name, follower in config.followers.items():
            if isinstance(follower, ReceiptsConfig):
                streams[f"RECEIPTS_{name}"] = [f"{follower.subject}.>"]
        for name, subjects in streams.items():
            await self._connection.api(f"STREAM.CREATE.{name}", {"name": name, "subjects": subjects})
        if config.artifacts:
            name, subjects = (
                f"OBJ_{config.artifacts.bucket}",
                [f"$O.{config.artifacts.bucket}.{kind}.>" for kind in "CM"],
            )
            settings = {"name": name, "subjects": subjects, "allow_rollup_hdrs": True, "allow_direct": True}
            await self._connection.api(f"STREAM.CREATE.{name}", settings)

    def _consumers(self) -> list[Any]:
        return [self._call(Consumer(self._connection, source).lookup()) for source in self.config.by_source()]

    def _until[T](self, condition: Callable[[], T], what: str, timeout: float) -> T:
        deadline = time.monotonic() + timeout
        while not (result := condition()):
            if self._run.done():
                self._run.result()
            if time.monotonic() > deadline:
                raise AssertionError(
                    f"Waited {timeout} s for {what}. The sink takes {self.config.filters or 'mission.>'}."
                )
            time.sleep(0.005)
        return result

    def publish(
        self,
        subject: str,
        body: object = b"",
        headers: Headers = (),
        *,
        metadata: Mapping[str, Any] | str | None = None,
        message_id: str | None = None,
    ) -> int:
        """Returns the stream sequence. A body that is neither bytes nor text is sent as JSON."""
        header = self.config.mission_metadata.header
        message = make_message(subject, body, headers, metadata=metadata, message_id=message_id, metadata_header=header)
        return self._call(publish(self._connection, [message]))[0]

    def wait(self, timeout: float = 30) -> None:
        """Until all that the stream holds is acknowledged."""
        self._until(
            lambda: not any(each.pending or each.unacknowledged for each in self._consumers()), "the backlog", timeout
        )

    def records(self, *, status: Status | None = None, at_least: int = 0, timeout: float = 30) -> list[Record]:
        """All records so far, decrypted. `at_least` waits for a gateway that does not await its receipts."""

        def enough() -> tuple[list[Record]] | None:
            self.wait(max(timeout, 30))  # A short timeout is for what may never come, not for a busy machine.
            found = list(read_records(self.config, status=status, decrypt=True))
            return (found,) if len(found) >= at_least else None

        return (self._until(enough, f"{at_least} records", timeout) or ([],))[0]

    def record(self, which: str | int, *, timeout: float = 30) -> Record:
        """Wait for the record with this message id or stream sequence. Of several, the last."""

        def found() -> list[Record]:
            return [each for each in self.records(timeout=timeout) if which in (each.message_id, each.stream_sequence)]

        return self._until(found, f"a record of {which!r}", timeout)[-1]

    def verify(self) -> Verification:
        self.wait()
        with open_store(self.config) as store:
            return verify(store)


def _private_store(keys: Mapping[str, Any], directory: Path) -> dict[str, Any]:
    identity = {key: value for key, value in keys.items() if key == "idempotency"}
    return {"type": "file", "directory": str(directory), **identity}


@contextmanager
def running_custody(
    directory: Path, sections: Mapping[str, Any], relative_to: Path | None = None, sink: Sink | None = None
) -> Iterator[Custody]:
    """The server, the stores and the state directory are always private, whatever `sections` say."""
    with NatsServer(directory / "server") as server:
        source = {key: value for key, value in sections.get("nats", {}).items() if key in ("stream", "subject")}
        private = {
            "nats": {"url": server.url, "stream": STREAM, "consumer": "custody", **source},
            "sink": _private_store(sections.get("sink", {}), directory / "store"),
            "stores": {
                name: _private_store(keys, directory / "stores" / name)
                for name, keys in sections.get("stores", {}).items()
            },
            "sources": [keys | {"mode": "create_if_missing"} for keys in sections.get("sources", ())],
            "ledger": {"state_directory": str(directory / "state")},
            "consumer_management": {**sections.get("consumer_management", {}), "mode": "create_if_missing"},
            # Any other follower would take a test's messages to a real destination.
            "followers": {
                name: each for name, each in sections.get("followers", {}).items() if each.get("type") == "receipts"
            },
        }
        if artifacts := sections.get("artifacts"):
            private["artifacts"] = {**artifacts, "directory": str(directory / "artifacts")}
        custody = Custody(config_from({**sections, **private}, relative_to), sink)
        with custody._running():
            yield custody
