"""Finds out whether the stream is still the one that the logs know, and makes `source` notices."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from nats_sinks.accounting.generations import SOURCE, Cut, Generation, Message, Sizes, first_id
from nats_sinks.accounting.look import Look, same_consumer
from nats_sinks.accounting.stored import Latest, Stored
from nats_sinks.common.times import parse_time
from nats_sinks.errors import Denied
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.streams import StreamInfo, next_message
from nats_sinks.records.record import Notice
from nats_sinks.store.storage import END

OnStore = Callable[[Callable[[], Any]], Awaitable[Any]]
"""Makes a call where the store may be used: in the daemon, on its thread."""


class Fork(NamedTuple):
    """The stream was recreated or restored."""

    shared_through: int
    """Up to here, its messages are those of the generation before."""
    unsure_through: int
    """They may be up to here. 0 if `shared_through` is certain."""
    why: str
    surely_shared_through: int = END
    """Lower than `shared_through`, if even that is an estimate."""


async def _first_from(connection: Connection, stream: StreamInfo, sequence: int) -> Message | None:
    """Return the first message from that sequence on, if there is one and we may read it."""
    try:
        found = await next_message(connection, stream.name, sequence)
    except Denied:
        return None
    return Message(found.stream_sequence, found.jetstream_at_ns) if found else None


async def still_has(connection: Connection, stream: StreamInfo, known: Message) -> bool | None:
    """Say whether that sequence still names that message. None if the stream cannot tell us."""
    if known in ((stream.last, stream.last_at_ns), (stream.first, stream.first_at_ns)):
        return True
    if not stream.first <= known.sequence <= stream.last:
        return None
    if (found := await _first_from(connection, stream, known.sequence)) and found.sequence == known.sequence:
        return found == known
    is_there = known.sequence == stream.last and stream.last_at_ns and not stream.has_holes
    return False if is_there and not stream.skips_sequences else None


class ForkCheck:
    def __init__(
        self,
        connection: Connection,
        look: Look,
        generation: Generation,
        latest: Latest,
        stored: Stored,
        on_store: OnStore,
    ) -> None:
        self._connection, self._look, self._stream = connection, look, look.stream
        self._generation, self._latest, self._stored, self._on_store = generation, latest, stored, on_store
        self._top = max(generation.mark.through, latest.message.sequence if latest.message else 0)
        self._same_consumer = same_consumer(look.consumer.created, generation.source["created"])

    async def fork(self) -> Fork | None:
        if self._stream.last < self._top:
            return await self._where(f"it ends at #{self._stream.last}, and had reached #{self._top}")
        mark = self._generation.mark
        for known in sorted(filter(None, {self._latest.message, mark.stream_last}), reverse=True):
            if (same := await still_has(self._connection, self._stream, known)) is not None:
                return None if same else await self._where(f"its #{known.sequence} is another message now")
        # It no longer holds a message that we know, or we may not read it.
        # A crash sets a consumer back too. A work queue with no limit would still have any new messages.
        may_have_dropped = self._stream.keeps_acknowledged or self._stream.has_limits
        if self._same_consumer and self._went_back and may_have_dropped:
            return await self._where("its consumer went back, and no message shows that the stream did not")
        if not self._same_consumer and self._top and self._made_after_consumer and not await self._first_is_stored():
            return await self._where("it was made after the last consumer, and has no message that we know")
        return None

    @property
    def _went_back(self) -> bool:
        return self._look.consumer.delivered < self._latest.delivered

    @property
    def _made_after_consumer(self) -> bool:
        return (self._stream.created_ns or 0) > parse_time(self._generation.source["created"])

    async def _is_stored(self, message: Message) -> bool:
        return bool(await self._on_store(lambda: self._stored.has(message)))

    async def _first_is_stored(self) -> bool:
        return await self._is_stored(Message(self._stream.first, self._stream.first_at_ns or 0))

    async def _next(self, sequence: int) -> Message | None:
        return await _first_from(self._connection, self._stream, sequence)

    async def _where(self, why: str) -> Fork:
        stream, top = self._stream, min(self._top, self._stream.last)
        if stream.last_at_ns and await self._is_stored(Message(stream.last, stream.last_at_ns)):
            return Fork(stream.last, 0, why)
        shared = await self._last_shared(top)
        if shared and (following := await self._next(shared + 1)) and following.sequence == shared + 1:
            return Fork(shared, 0, why)  # Else what follows may be old too, and have left a work queue.
        if not self._same_consumer:
            if shared:
                return Fork(shared, top, why)
            overlaps = stream.first <= top or stream.last < self._top
            return Fork(0, 0 if overlaps and not await self._first_is_stored() else top, why)
        # A restore brought the consumer back too. What it had passed by then is old.
        position = min(self._look.consumer.done_through, top)
        if not self._went_back:
            position = min(position, stream.first - 1)
        elif position < stream.first:  # It has jumped over what the stream dropped since.
            known = await self._on_store(lambda: self._stored.position_after(self._look.consumer.delivered))
            known = min(position, max(known, self._generation.first_sequence - 1))
            # Healed messages were not delivered, so the count of deliveries says nothing of them.
            marked = await self._on_store(lambda: self._stored.watermark_after(self._look.consumer.delivered))
            likely = min(position, max(marked, self._generation.first_source.get("consumer_through", 0)))
            return Fork(max(known, likely), top, why, surely_shared_through=known)
        return Fork(max(shared, position), top, why)

    async def _last_shared(self, top: int) -> int:
        """Bisect for the last message that the stream and the logs both have. One that was never ours lowers it."""
        low, high, shared = self._stream.first, top, 0
        while low <= high:
            middle = (low + high) // 2
            found = await self._next(middle)
            if found and found.sequence <= high and await self._is_stored(found):
                shared, low = found.sequence, found.sequence + 1
            else:
                high = middle - 1
        return shared


def _about(look: Look, consumer: str, generation: str, sizes: Sizes) -> dict[str, Any]:
    return {
        "version": 2,
        "stream": look.stream.name,
        "consumer": consumer,
        "created": look.consumer.created,
        **look.scope._asdict(),
        "generation": generation,
        "sizes": sizes,
    }


def _start(look: Look) -> dict[str, Any]:
    return {
        "stream_first": look.stream.first,
        "stream_first_at_ns": look.stream.first_at_ns or look.at_ns,
        "stream_last": look.stream.last,
        "acknowledged": look.acknowledged,
    }


def first_source(look: Look, consumer: str, sizes: Sizes, *, takes_over: bool, stream_is_known: bool) -> Notice:
    """Begin to answer for a stream. A store that takes over another's consumer answers for all that is left in it."""
    wants_all = takes_over and look.consumer.config["deliver_policy"] == "all"
    first = look.stream.first if wants_all else look.passed + 1
    start = _start(look)
    # Records that another consumer stored may be from an earlier life of the stream.
    since_ns = start["stream_first_at_ns"] if stream_is_known else 0
    about = _about(look, consumer, first_id(look.stream.name, consumer), sizes)
    return Notice.of(SOURCE, **about, **start, first_sequence=first, cuts=[Cut(0, {})], since_ns=since_ns)


def source_after_fork(look: Look, consumer: str, sizes: Sizes, old: Generation, fork: Fork, end: Message) -> Notice:
    """`end` is the last message up to which the old generation is known to be whole."""
    cuts = [*(cut for cut in old.cuts if cut.above < fork.shared_through), Cut(fork.shared_through, sizes)]
    start = _start(look) | {"stream_first_at_ns": min(end.at_ns, look.stream.first_at_ns or look.at_ns)}
    beyond = (
        min(end.sequence, fork.surely_shared_through)
        if fork.surely_shared_through < fork.shared_through
        else end.sequence
    )
    ended = {"beyond": beyond, "after_ns": end.at_ns, "before_ns": look.at_ns}
    return Notice.of(
        SOURCE,
        **_about(look, consumer, old.next_id, sizes),
        **start,
        first_sequence=min(old.mark.through, fork.shared_through) + 1,
        cuts=cuts,
        since_ns=old.since_ns if fork.shared_through else 0,
        unsure_through=fork.unsure_through,
        consumer_through=look.consumer.done_through,
        replaces={"generation": old.id, "why": fork.why, **ended},
    )


def source_if_changed(look: Look, consumer: str, sizes: Sizes, generation: Generation) -> Notice | None:
    """Name a new consumer, or new filters, on the same stream."""
    about = _about(look, consumer, generation.id, sizes)
    is_same = all(generation.source[key] == about[key] for key in ("consumer", "complete", "filters"))
    if is_same and same_consumer(generation.source["created"], about["created"]):
        return None
    return Notice.of(SOURCE, **about)
