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
from nats_sinks.followers.follower import Follower, LogHeld
from nats_sinks.ledger.commit import Commit
from nats_sinks.records.record import NOTICE_PREFIX, TOMBSTONE_PREFIX, Record, Ref
from nats_sinks.store.cursors import Refusal
from nats_sinks.store.reader import Reader

CHUNK_RECORDS = 1000
CHUNK_BYTES = 2**20
"""A larger record goes alone."""

_READ_BYTES = 4 * 2**20
_WARN_SECONDS = 10
_REFUSALS_ON_TRUST = 3
_TRIED_AHEAD = 100
_INDEX = re.compile(rb'\{"schema":"[a-z0-9_.]+","log_index":([0-9]+),')
_DAMAGED = "it is damaged or absent, in a log that `recover --accept` has closed"

logger = logging.getLogger(__name__)


class Refused(Exception):
    """The far side says that it will never take a chunk as it is. The text says why, and quotes nothing."""


class Chunk(NamedTuple):
    """The records among the entries of a log from `start` up to `stop`."""

    log: str
    start: int
    stop: int
    lines: list[bytes]
    is_damaged: bool = False

    def without(self, index: int) -> Chunk:
        if not self.start <= index < self.stop:
            return self
        return self._replace(lines=[line for line in self.lines if _index_of(line) != index])

    def halves(self) -> list[Chunk]:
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
    """A chunk that is refused is halved until one record is left, which is listed and passed.

    A far side that refuses everything is at fault itself. So a refusal is believed only just after a record was taken,
    or once a later one has been.
    """

    def __init__(self, name: str, config: Config, retrier: Retrier) -> None:
        super().__init__(name, config.followers[name].target, config, retrier)
        self._warned_at = -float("inf")
        self._tried_through: dict[str, int] = {}
        self._taken_ahead: dict[str, int] = {}
        """By log, the index of the last record that was sent ahead of a refused one, and of the last that was taken."""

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
                chunk = pending.pop(0).without(self._taken_ahead.get(log, -1))
                answer = await self._retry(partial(self._attempt, chunk)) if chunk.lines else {}
                if isinstance(answer, Refused) and len(chunk.lines) > 1:
                    pending[:0] = chunk.halves()
                elif isinstance(answer, Refused) and not await self._in_thread(partial(self._believe, chunk)):
                    await self._send_ahead(chunk, head, answer)
                    pending.insert(0, chunk)  # The far side may have been mended meanwhile.
                else:
                    refused = {0: str(answer)} if isinstance(answer, Refused) else answer
                    await self._in_thread(partial(self._pass, chunk, refused, head))
                    start = chunk.stop

    async def _attempt(self, chunk: Chunk) -> dict[int, str] | Refused:
        await self._thread.once(partial(self._cursors.note_sending, chunk.log, chunk.start, chunk.stop))
        return await self._answer_to(chunk)

    async def _answer_to(self, chunk: Chunk) -> dict[int, str] | Refused:
        try:
            refused = await self.send(chunk)
        except Refused as refusal:
            return refusal
        await self._thread.once(partial(self._cursors.set_refusals_left, _REFUSALS_ON_TRUST))
        return refused

    def _believe(self, refused: Chunk) -> bool:
        if refused.start < self._taken_ahead.get(refused.log, -1):
            return True
        if (left := self._cursors.refusals_left()) > 0:
            self._cursors.set_refusals_left(left - 1)
        return left > 0

    async def _send_ahead(self, refused: Chunk, head: Commit, why: Refused) -> None:
        """Send later records singly until one is taken, or raise. The next call goes on where this one stopped."""
        log, tried = refused.log, 0
        while (start := max(refused.stop, self._tried_through.get(log, -1) + 1)) < head.size and tried < _TRIED_AHEAD:
            chunks = await self._thread.once(partial(self._read, log, start, min(head.size, start + _TRIED_AHEAD)))
            for line in (line for chunk in chunks for line in chunk.lines):
                index, tried = _index_of(line), tried + 1
                if not isinstance(await self._answer_to(Chunk(log, index, index + 1, [line])), Refused):
                    self._taken_ahead[log] = index
                    return
            self._tried_through[log] = chunks[-1].stop - 1
        if start >= head.size:
            self._tried_through.pop(log, None)
        record = Ref(log, _index_of(refused.lines[0]))
        raise LogHeld(
            f"The far side refuses record {record} ({why}) and has taken no later one, so the fault may be its own. "
            "Check it, and this follower's keys. The record is listed and passed once a later one is taken."
        )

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
