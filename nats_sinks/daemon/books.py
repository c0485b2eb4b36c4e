"""The daemon's way to the accounting notices: it reads and enters them on the store's thread."""

from collections.abc import Callable
from functools import partial
from typing import Self

from nats_sinks.accounting.generations import Generation, Mark
from nats_sinks.accounting.history import HEALING, History
from nats_sinks.accounting.losses import Loss, in_pieces, unaccepted_count
from nats_sinks.accounting.stored import Stored
from nats_sinks.common import ranges
from nats_sinks.common.ranges import Range
from nats_sinks.daemon.observer import Observer
from nats_sinks.daemon.outlet import Journal
from nats_sinks.records.record import Notice
from nats_sinks.store.reader import Reader

_SEQUENCES_AT_ONCE = 20_000
"""In one lookup, behind which commits wait."""


class Books:
    def __init__(self, journal: Journal, observer: Observer, history: History) -> None:
        self._journal, self._observer, self.history = journal, observer, history
        self._unaccepted: list[Loss] = []
        self._counted = 0, 0

    @classmethod
    async def open(cls, journal: Journal, observer: Observer) -> Self:
        return cls(journal, observer, await journal.thread.until_done(lambda: History(journal.reader())))

    def worker_logs(self) -> list[str]:
        return list(filter(self._journal.is_of_a_worker, self.history.sizes))

    @property
    def has_peers(self) -> bool:
        return self._journal.is_shared and len(self.worker_logs()) > 1

    @property
    def may_get_news(self) -> bool:
        """Whether someone else may enter something that matters here: a worker, or `accept-loss`."""
        return self._journal.is_shared or bool(self._unaccepted)

    async def on_store[T](self, call: Callable[[], T]) -> T:
        return await self._journal.thread.until_done(call)

    async def ask[T](self, generation: Generation, question: Callable[[Stored], T]) -> T:
        return await self.on_store(lambda: question(Stored(self._journal.reader(), generation)))

    async def stored(self, generation: Generation, first: int, last: int, *, likely_through: int) -> list[Range]:
        found: list[Range] = []
        while first <= last:
            end = min(last, first + _SEQUENCES_AT_ONCE) if first < likely_through else last
            found += (more := await self.ask(generation, partial(Stored.between, first=first, last=end)))
            first = end + 1
            if not more and first <= last:  # A purge can span billions.
                lowest = await self.ask(generation, partial(Stored.lowest, first=first, last=last))
                first = lowest or last + 1
        return found

    # Reading

    def _catch_up(self) -> Reader:
        reader = self._journal.reader()
        self.history.catch_up(reader)
        return reader

    async def read_news(self) -> Reader:
        reader = await self.on_store(self._catch_up)
        if (len(self.history.gaps), len(self.history.acceptances)) != self._counted:
            self._report([*self._unaccepted, *self.history.gaps[self._counted[0] :]])
        return reader

    async def count_losses(self) -> None:
        self._report(await self.on_store(lambda: self.history.losses(self._catch_up())))

    def _report(self, losses: list[Loss]) -> None:
        self._counted = len(self.history.gaps), len(self.history.acceptances)
        self._unaccepted = [loss for loss in self.history.with_acceptance(losses) if not loss.accepted]
        self._observer.unaccepted_losses(unaccepted_count(self._unaccepted))

    # Entering

    async def enter(self, *notices: Notice) -> None:
        await self.on_store(partial(self._journal.add_notices, notices))
        await self.read_news()

    async def enter_source(self, notice: Notice) -> None:
        await self.enter(notice)
        if old := notice.data.get("replaces"):
            self._observer.stream_replaced(notice.data["stream"], old["why"])

    async def enter_healing(self, generation: Generation, sequences: list[Range], *, restored: bool) -> None:
        about = {"stream": generation.stream, "generation": generation.id, "restored": restored}
        if new := ranges.without(sequences, self.history.unfinished_healing(generation)):
            await self.enter(*(Notice.of(HEALING, **about, sequences=piece) for piece in in_pieces(new)))

    async def enter_mark(self, generation: Generation, mark: Mark, losses: list[Loss]) -> None:
        def enter() -> list[Loss]:
            """Read first, so that a repeat enters no gap twice. Two workers can, in the same instant."""
            sizes = self._catch_up().sizes
            if mark.through < generation.mark.through:
                return []
            settled = [(1, generation.mark.through), *self.history.in_gaps(generation)] if losses else []
            new = [rest for loss in losses if (rest := loss.without(settled)).sequences]
            self._journal.add_notices([*(notice for loss in new for notice in loss.gap_notices()), mark.notice(sizes)])
            return new

        for loss in await self.on_store(enter):
            self._observer.gap(loss.stream, loss.sequences, exact=loss.exact)
        await self.read_news()
