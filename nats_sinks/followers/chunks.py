"""Followers that pass records on: checked lines in bounded chunks, with the cursor moving after each."""

import logging
import re
import time
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from nats_sinks.common.retry import Retrier
from nats_sinks.config.model import Config
from nats_sinks.errors import IntegrityError
from nats_sinks.followers.follower import Follower
from nats_sinks.ledger.commit import Commit
from nats_sinks.records.record import NOTICE_PREFIX, TOMBSTONE_PREFIX, Record, Ref
from nats_sinks.store.cursors import Refusal
from nats_sinks.store.reader import Reader

CHUNK_RECORDS = 1000
CHUNK_BYTES = 2**20
"""A larger record goes alone."""

_READ_BYTES = 4 * 2**20
_WARN_SECONDS = 10
_INDEX = re.compile(rb'\{"schema":"[a-z0-9_.]+","log_index":([0-9]+),')
_DAMAGED = "it is damaged or absent, in a log that `recover --accept` has closed"

logger = logging.getLogger(__name__)


class Refused(Exception):
    """The far side will never take a chunk as it is. The text says why, and quotes nothing."""


class Chunk(NamedTuple):
    """The records among the entries of a log from `start` up to `stop`."""

    log: str
    start: int
    stop: int
    lines: list[bytes]
    is_damaged: bool = False

    def halves(self) -> list["Chunk"]:
        half = len(self.lines) // 2
        middle = _index_of(self.lines[half])
        return [
            Chunk(self.log, self.start, middle, self.lines[:half]),
            Chunk(self.log, middle, self.stop, self.lines[half:]),
        ]


def _index_of(line: bytes) -> int:
    if not (start := _INDEX.match(line)):
        raise IntegrityError("A log has an entry that this version cannot read. Upgrade it.")
    return int(start[1])


def chunks_of(log: str, start: int, stop: int, lines: list[bytes]) -> Iterator[Chunk]:
    """Yield chunks that have each entry from `start` up to `stop` once. One that has no line is damaged."""
    records: list[bytes] = []
    following, size = start, 0
    for line in lines:
        index = _index_of(line)
        if index > following or len(records) == CHUNK_RECORDS or (records and size + len(line) > CHUNK_BYTES):
            if following > start:
                yield Chunk(log, start, following, records)
            yield from _damaged(log, following, index)
            start, records, size = index, [], 0
        following = index + 1
        if not line.startswith((NOTICE_PREFIX, TOMBSTONE_PREFIX)):
            records.append(line)
            size += len(line) + 1
    if following > start:
        yield Chunk(log, start, following, records)
    yield from _damaged(log, following, stop)


def _damaged(log: str, start: int, stop: int) -> Iterator[Chunk]:
    for first in range(start, stop, CHUNK_RECORDS):
        yield Chunk(log, first, min(stop, first + CHUNK_RECORDS), [], is_damaged=True)


class RecordFollower(Follower):
    """A chunk that is refused is halved until one record is left, which is listed and passed."""

    def __init__(self, name: str, config: Config, retrier: Retrier) -> None:
        super().__init__(name, config.followers[name].target, config, retrier)
        self._warned_at = -float("inf")

    @abstractmethod
    async def send(self, chunk: Chunk) -> dict[int, str]:
        """Deliver the chunk's lines, or raise. Returns, by position, why any of them was refused for good."""

    def _heads(self) -> dict[str, Commit]:
        return self._tail.reader().heads

    async def _deliver_log(self, log: str, head: Commit) -> None:
        with ExitStack() as stack:
            if await self._thread.once(lambda: stack.enter_context(self._cursors.turn(log))):
                await super()._deliver_log(log, head)

    async def deliver(self, log: str, start: int, head: Commit) -> None:
        while start < head.size:
            pending = await self._thread.once(partial(self._read, log, start, head.size))
            while pending:
                chunk = pending.pop(0)
                refused = await self._retry(partial(self._attempt, chunk)) if chunk.lines else {}
                if refused is None:
                    pending[:0] = chunk.halves()
                else:
                    await self._in_thread(partial(self._pass, chunk, refused, head))
                    start = chunk.stop

    async def _attempt(self, chunk: Chunk) -> dict[int, str] | None:
        """Return None if the chunk must be halved."""
        await self._thread.once(partial(self._cursors.note_sending, chunk.log, chunk.start, chunk.stop))
        try:
            return await self.send(chunk)
        except Refused as refusal:
            return None if len(chunk.lines) > 1 else {0: str(refusal)}

    def _read(self, log: str, start: int, stop: int) -> list[Chunk]:
        stop = min(stop, self._cursors.was_sending(log, start) or stop)
        try:
            return self._scan(self._tail.reader(), log, start, stop)
        except IntegrityError:
            if log not in self._tail.store.closed_logs():
                raise
        reader = self._tail.reader()
        reader.excused = {log}
        return self._scan(reader, log, start, stop)

    @staticmethod
    def _scan(reader: Reader, log: str, start: int, stop: int) -> list[Chunk]:
        lines: list[bytes] = []
        size, is_cut_short = 0, False
        try:
            for more in reader.scan(log, start, stop):
                lines += more
                size += sum(map(len, more))
                if is_cut_short := size >= _READ_BYTES:
                    break
        except IntegrityError:
            if not lines:
                raise
            is_cut_short = True  # What comes before the damage is delivered first.
        reader.finish()
        if is_cut_short or not reader.excused:
            if not lines:
                raise IntegrityError(f"Log {log} has lost its entries from {start} on. Check the store.")
            stop = _index_of(lines[-1]) + 1
        return list(chunks_of(log, start, stop, lines))

    def _pass(self, chunk: Chunk, refused: dict[int, str], head: Commit) -> None:
        log, now, refusals = chunk.log, time.time_ns(), []
        for position, why in refused.items():
            record = Record.parse(chunk.lines[position])
            refusals.append(Refusal(str(Ref(log, record.log_index)), record.stream, record.stream_sequence, why, now))
        if chunk.is_damaged:
            refusals = [Refusal(str(Ref(log, at)), None, None, _DAMAGED, now) for at in range(chunk.start, chunk.stop)]
        if refusals:
            self._cursors.add_refusals(log, refusals)
            self._warn(refusals[0])
        self._move_cursor(log, chunk.stop, head.checkpoint)

    def _warn(self, refusal: Refusal) -> None:
        if time.monotonic() - self._warned_at >= _WARN_SECONDS:
            self._warned_at = time.monotonic()
            advice = "`nats-sink followers CONFIG` lists all such records"
            logger.warning(
                "The follower %s has passed record %s: %s. %s.", self.name, refusal.record, refusal.why, advice
            )
