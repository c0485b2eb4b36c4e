"""Settles what the consumer has passed: looks it up, asks the other workers, heals, and enters gaps and a watermark."""

import asyncio
import time
from functools import partial

from nats_sinks.accounting.tail import Tail
from nats_sinks.common import ranges
from nats_sinks.common.ranges import Range
from nats_sinks.daemon.books import Books
from nats_sinks.daemon.healing import Healer
from nats_sinks.daemon.in_flight import InFlight
from nats_sinks.daemon.mark_pace import MarkPace
from nats_sinks.daemon.peers import Peers
from nats_sinks.errors import CustodyError, Denied
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.streams import removed_sequences, stream_info

_IN_TRANSIT_SECONDS = 0.1
_NEWS_SECONDS = 0.9
_OUTAGE_SECONDS = 5.0


class Settlement:
    """It lasts while the generation, the consumer and the scope stay the same."""

    def __init__(self, connection: Connection, in_flight: InFlight, books: Books, healer: Healer, tail: Tail) -> None:
        self._connection, self._in_flight, self._books, self._healer = connection, in_flight, books, healer
        self.tail, self._generation = tail, tail.generation
        self._peers = Peers(books.history, books.worker_logs, tail.generation.id, tail.look.consumer.ack_wait_seconds)
        self._pace = MarkPace()
        self._to_heal_again = books.history.unfinished_healing(tail.generation)
        self._news_at = time.monotonic()

    async def begin(self) -> None:
        await self._books.count_losses()
        if self._books.has_peers:
            await self._books.enter(self._peers.greeting())

    async def say_farewell(self) -> None:
        if self._books.has_peers and not self._in_flight.unsettled():
            await self._books.enter(self._peers.farewell())

    async def settle(self, *, is_last: bool) -> bool:
        """Returns whether nothing was left for later."""
        tail, epoch = self.tail, self._connection.epoch
        await self._hear_news(now=is_last)
        is_due = self._pace.is_due(tail, is_last=is_last)
        if not (is_due or self._cannot_wait()):
            return True
        through, losses = self._own_through(), []
        if has_absent := bool(self._to_heal_again or self._absent(through)):
            await self._look_up(through)
            through, removed = await self._heal(await self._held_by_nobody(through))
            exact, possible = tail.lost(self._absent(through), removed)
            for sequences in filter(None, (exact, possible)):
                dating = partial(tail.loss, sequences=sequences, exact=sequences is exact)
                losses.append(await self._books.ask(self._generation, dating))
        is_worth_a_mark = (is_due or has_absent) if through > tail.floor else (is_due and through == tail.passed)
        if is_worth_a_mark and epoch == self._connection.epoch:
            await self._books.enter_mark(self._generation, tail.mark(through), losses)
            self._pace.entered()
            tail.forget_below_mark()
        return through >= tail.passed

    def _cannot_wait(self) -> bool:
        """Whether something may need an answer before the next watermark is due."""
        tail, stream, is_alone = self.tail, self.tail.look.stream, not self._books.has_peers
        if self._to_heal_again or tail.floor < tail.unwatched_through:
            return True
        if not tail.scope.complete:
            return tail.has_doubts or (is_alone and tail.unexplained > 0)
        # Other workers store most sequences, and looking them up can wait while the stream has them all.
        return is_alone or stream.has_holes or tail.floor < stream.first - 1

    def _own_through(self) -> int:
        """Return how far the consumer has passed, short of anything that we hold."""
        held = self._in_flight.unsettled()
        return max(self.tail.floor, min(self.tail.passed, min(held) - 1) if held else self.tail.passed)

    def _absent(self, through: int) -> list[Range]:
        absent = self.tail.absent(through)
        return ranges.without(absent, self._books.history.in_gaps(self._generation)) if absent else []

    async def _look_up(self, through: int) -> None:
        tail = self.tail
        if not (absent := self._absent(through)):
            return
        first, last = absent[0][0], absent[-1][1]
        if not tail.scope.complete and tail.must_search_stream:  # All that the consumer has counted.
            first, last = tail.floor + 1, max(last, tail.look.consumer.delivered_through)
        highest = tail.latest.sequence if tail.latest else 0
        tail.found(await self._books.stored(self._generation, first, last, likely_through=highest))

    async def _removed(self) -> list[Range]:
        stream = self.tail.look.stream
        listed = await removed_sequences(self._connection, stream) if self.tail.scope.complete else None
        return [(1, stream.first - 1)] if listed is None else listed

    # Workers

    async def _hear_news(self, *, now: bool) -> None:
        waited = time.monotonic() - self._news_at
        if self._books.may_get_news and (now or waited >= _NEWS_SECONDS):
            await self._books.read_news()
            if time.monotonic() - self._news_at > _OUTAGE_SECONDS:
                self._peers.start_waiting_anew()
            self._news_at = time.monotonic()
        self.tail.forget_below_mark()
        if self._books.has_peers and self._peers.is_asked(self._own_through()):
            await self._books.enter(self._peers.answer(await self._own_through_once_all_is_here()))

    async def _own_through_once_all_is_here(self) -> int:
        """A delivery can be on its way to us while the server says that the message is gone."""
        await asyncio.sleep(_IN_TRANSIT_SECONDS)
        await self._connection.flush()
        return self._own_through()

    async def _held_by_nobody(self, through: int) -> int:
        """Lower `through` to below whatever is absent and may yet be committed."""
        if not (self.tail.scope.complete or self.tail.has_doubts) or not self._absent(through):
            return through
        through = min(through, await self._own_through_once_all_is_here())
        if not self._books.has_peers:
            return through
        exact, possible = self.tail.lost(self._absent(through), await self._removed())
        if not (gone := ranges.merge(exact + possible)):
            return through
        if question := self._peers.question(gone[-1][1]):
            await self._books.enter(question)
        clear = self._peers.clear_through()
        await self._look_up(through)  # Again, since they committed before they answered.
        held = ranges.without(self.tail.not_stored(gone), [(1, clear)])
        return held[0][0] - 1 if held else through

    # Healing

    async def _heal(self, through: int) -> tuple[int, list[Range]]:
        """Heal what can be. Returns how far that leaves nothing to do, and what the stream no longer holds."""
        tail, absent = self.tail, self._absent(through)
        if not (absent or self._to_heal_again):
            return through, []
        removed, wanted = await self._removed(), self._to_heal_again
        if tail.scope.complete or tail.must_search_stream:
            skipped = self._generation.first_source.get("stream_last", 0) if tail.look.skips_superseded else 0
            wanted = [*wanted, *ranges.without(absent, [(1, skipped)])]
        wanted, is_needed = ranges.without(wanted, removed), tail.has_sign_of_passing_over
        fetched = await self._fetch(wanted, is_needed=is_needed) if wanted else []
        if fetched is None:
            return min(through, wanted[0][0] - 1), removed
        self._to_heal_again = []
        if is_needed and not tail.scope.complete:  # The stream may have dropped some before we came to them.
            stream = await stream_info(self._connection, self._generation.stream)
            tail.doubt(ranges.within(absent, [(1, min(stream.first - 1, tail.unwatched_through))]))
        if let_go := tail.not_stored(fetched):
            through = min(through, let_go[0][0] - 1)
        return through, [*removed, *ranges.without(wanted, fetched)]

    async def _fetch(self, wanted: list[Range], *, is_needed: bool) -> list[Range] | None:
        announce = partial(self._books.enter_healing, self._generation, restored=self.tail.store_seems_restored)
        try:
            return await self._healer.heal(wanted, self.tail.scope.filters, announce)
        except Denied as error:
            if not is_needed:
                return []
            which = f"{self._generation.stream} {ranges.describe(wanted)}"
            raise CustodyError(
                f"The consumer has passed messages that no log has, among {which}, and we may not fetch them. {error}"
            ) from None
