"""What all followers share: reading the logs from a durable cursor, and delivering at least once."""

import asyncio
import fcntl
from abc import ABC, abstractmethod
from functools import partial

import msgspec

from nats_sinks.common.call_thread import CallThread
from nats_sinks.common.durable import make_directory, open_private, replace_file
from nats_sinks.common.retry import Retrier
from nats_sinks.common.strictjson import NOT_JSON, encode
from nats_sinks.config.model import Config
from nats_sinks.errors import StoreUnavailable
from nats_sinks.ledger.commit import Commit
from nats_sinks.store.plugins import open_store

_POLL_SECONDS = 2.0


class Cursor(msgspec.Struct, tag_field="schema", tag="nats_sinks.cursor.v1"):
    """The first `size` entries of a log have been delivered to `target`."""

    target: str
    size: int


class Follower(ABC):
    """Follows every log of the store, whichever worker holds it, if any does.

    It has its own thread, opened store and retrier, so it never delays an ACK. A cursor moves only after `deliver`
    has returned. An IntegrityError, like any CustodyError that cannot pass, is raised, and stops the daemon.
    """

    def __init__(self, name: str, target: str, config: Config, retrier: Retrier) -> None:
        """`target` says where it delivers, with no secret in it. A follower with a new target starts over."""
        self._target, self._retrier = target, retrier
        self._directory = config.ledger.state_directory / "followers" / name
        self._store = open_store(config)
        self._store.ignore_cold_copy()
        self._thread = CallThread(name, retrier)
        self._delivering = asyncio.Lock()

    @abstractmethod
    async def deliver(self, log: str, start: int, head: Commit) -> None:
        """Deliver a log from the entry `start` up to `head`, or raise. It may be asked for the same again."""

    async def follow(self) -> None:
        while True:
            await self.catch_up()
            await asyncio.sleep(_POLL_SECONDS)

    async def catch_up(self) -> None:
        """Deliver all that the logs have now, however many attempts that takes."""
        await self._retrier(self._deliver_all)

    async def close(self) -> None:
        await self._thread.close(self._store.stop)

    async def _deliver_all(self) -> None:
        async with self._delivering:
            for log, head in (await self._thread.once(self._heads)).items():
                if (start := await self._thread.once(partial(self._cursor, log))) < head.size:
                    await self.deliver(log, start, head)
                    await self._thread.once(partial(self._move_cursor, log, head.size))

    def _heads(self) -> dict[str, Commit]:
        if not self._store.storage.logs():  # The writer holds its messages for the same reason, and so do we.
            raise StoreUnavailable(f"The store {self._store.describe()} is gone. Mount it or move it back.")
        with self._store.heads_reader() as reader:
            return reader.signed_heads()

    def _cursor(self, log: str) -> int:
        try:
            cursor = msgspec.json.decode((self._directory / f"{log}.json").read_bytes(), type=Cursor)
        except (FileNotFoundError, *NOT_JSON):  # Delivering again is always safe.
            return 0
        return cursor.size if cursor.target == self._target else 0

    def _move_cursor(self, log: str, size: int) -> None:
        make_directory(self._directory)
        # Workers may share a state directory.
        with open(self._directory / "lock", "ab", opener=open_private) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if size > self._cursor(log):
                replace_file(self._directory / f"{log}.json", [encode(Cursor(self._target, size)) + b"\n"])
