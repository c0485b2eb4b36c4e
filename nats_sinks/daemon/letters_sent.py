"""Enters in the log how far dead letters are out, so that retention can wait for the DLQ.

A `letters_sent` notice says: every record of this `stream` and `consumer` that is below the `sizes` of the logs, and
whose stream sequence is at most `through`, has been acknowledged. If `through` is None, all of them have. A rejected
message is acknowledged only after its letter is confirmed.
"""

import asyncio
from contextlib import suppress
from functools import partial

from nats_sinks.common.call_thread import CallThread
from nats_sinks.errors import NatsUnavailable
from nats_sinks.jetstream.consumer import Consumer
from nats_sinks.records.record import Notice, decode_entry
from nats_sinks.store.log import Log

KIND = "letters_sent"

_SETTLE_SECONDS = 0.25
"""For the server to take in the last ACKs."""
_INTERVAL_SECONDS = 1.0


class LettersSent:
    def __init__(self, consumer: Consumer, log: Log, thread: CallThread) -> None:
        self._consumer, self._log, self._thread = consumer, log, thread
        self._about = {"stream": consumer.stream, "consumer": consumer.name}
        # The daemon before us may have sent letters for any of these, and died before its notice.
        self._owed_through = consumer.info.delivered_through
        self._entered_through: int | None = None
        self._due, self._entering = asyncio.Event(), asyncio.Lock()
        self._due.set()

    def acknowledged(self, sequences: list[int]) -> None:
        """Note that these messages' letters are out, so that a notice will cover them."""
        self._owed_through = max(self._owed_through, *sequences)
        self._due.set()

    async def keep_up(self) -> None:
        while True:
            await self._due.wait()
            await asyncio.sleep(_SETTLE_SECONDS)
            await self._try_to_cover()
            await asyncio.sleep(_INTERVAL_SECONDS - _SETTLE_SECONDS)

    async def finish(self) -> None:
        """Enter a last notice, if there is anything new to say. What it cannot cover is left to the next start."""
        await self._try_to_cover()
        if self._due.is_set():
            await asyncio.sleep(_SETTLE_SECONDS)
            await self._try_to_cover()

    async def _try_to_cover(self) -> None:
        async with self._entering:
            self._due.clear()
            with suppress(NatsUnavailable):
                if await self._enter(self._owed_through):
                    return
            self._due.set()

    async def _enter(self, owed_through: int) -> bool:
        """Enter a notice unless it would say nothing new. Returns whether what was owed is covered now."""
        # The sizes first: a record that is added later may not have been acknowledged when the server answers.
        sizes, standing = await self._thread.until_done(self._read_logs)
        info = await self._consumer.refresh()
        through = info.done_through if info.pending or info.unacknowledged else None
        covered = through is None or through >= owed_through
        said = any(notice.data["through"] in (None, through) for notice in standing)
        if not said and (covered or through != self._entered_through):
            notice = Notice.of(KIND, **self._about, sizes=sizes, through=through)
            await self._thread.until_done(partial(self._log.add_notices, [notice]))
            self._entered_through = through
        return covered

    def _read_logs(self) -> tuple[dict[str, int], list[Notice]]:
        """Return the size of each log, and our notices since which the logs have gained nothing but such notices."""
        sizes = self._log.reader().sizes
        last_notices: list[Notice] = []
        sizes_before: dict[str, int] = {}
        for log, size in sizes.items():
            while notice := self._notice_at(log, size - 1):
                last_notices.append(notice)
                size -= 1
            sizes_before[log] = size
        return sizes, [
            notice
            for notice in last_notices
            if self._about.items() <= notice.data.items()
            and all(notice.data["sizes"].get(log, 0) >= size for log, size in sizes_before.items())
        ]

    def _notice_at(self, log: str, index: int) -> Notice | None:
        """Return the last entry of a batch, if it is such a notice. A busy log has too many to list them all."""
        before = self._log.storage.commit_before(log, index)
        if before is None or before.size != index:  # Each is a batch by itself, so no large one need be read.
            return None
        batch = next(self._log.storage.batches(log, index, index + 1), None)
        entry = decode_entry(batch.lines[0]) if batch and batch.lines else None
        return entry if isinstance(entry, Notice) and entry.kind == KIND else None
