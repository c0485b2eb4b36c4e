"""The table of the messages that the server is waiting to hear about. No I/O.

    received -> ADMITTING ------------------> READY -> STORING ---------------------> ACK
                    '--> FETCHING (manifest) ---^         '--> REJECTED (for the DLQ) -^

ADMITTING  It, or a message ahead of it, is with an admission worker.
FETCHING   Its object is not durable yet.
READY      It is encoded, and waits for the store to be free.
STORING    It is in the one batch that is being appended to its store, and acknowledged.
REJECTED   Its record is durable, and the DLQ has not confirmed its letter.

Invariants:

1. A message is here from its arrival until its ACK was tried, unless 4 lets it go. So progress ACKs, giving back at
   a stop, and accounting need ask nowhere else.
2. ADMITTING, READY and STORING are the main path. It keeps the order of arrival, and works on whole groups.
3. There is one budget, with a share for the main path (two batches), one for FETCHING and one for REJECTED. Pulls
   stop while the main path's share is full, or REJECTED's while the DLQ works.
4. An outage of the artifacts, the DLQ, or one store of several holds only its own messages. It never stops the pulls:
   a message that does not fit in its share is let go without an ACK, and so comes again.
5. FETCHING and REJECTED each hold a delivery once, however often it comes.
"""

import asyncio
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import accumulate, chain, compress, islice
from typing import Any

from msgspec import Struct

from nats_sinks.config.transport import DeliveryConfig
from nats_sinks.records.batch import Batch
from nats_sinks.records.envelope import Delivery
from nats_sinks.records.record import DeliveryId, Record, delivery_id
from nats_sinks.store.contract import Outcome

_BATCHES_HELD = 2
_OVERHEAD_BYTES = 1024
"""For the objects of a message that is held by itself."""


class _Share(Enum):
    FETCHING = auto()
    REJECTED = auto()


@dataclass(slots=True, eq=False)
class Group:
    """Deliveries that are admitted together. It has none once they are."""

    deliveries: list[Delivery]
    batches: Sequence[Batch] = ()
    """One for each store."""


@dataclass(slots=True, eq=False)
class _Lane:
    """The messages that are READY or STORING for one store. Its counts take in admitted ones that wait their turn."""

    is_down: Callable[[], bool]
    ready: Batch = field(default_factory=Batch)
    storing: Batch = field(default_factory=Batch)
    count: int = 0
    size: int = 0
    storing_size: int = 0
    some_ready: asyncio.Event = field(default_factory=asyncio.Event)


class Reject(Struct, gc=False):
    id: DeliveryId
    line: bytes
    reply: bytes
    size: int
    row: tuple[Any, ...]
    """From `Batch.rows`."""
    outcome: Outcome
    whole: Record | None
    """For an excluded message, whose own record has none of it."""


def rejects_of(batch: Batch, outcomes: Iterable[Outcome], wholes: Iterable[Record | None]) -> Iterator[Reject]:
    sizes = [size + _OVERHEAD_BYTES for size in _sizes(batch)]
    return map(
        Reject, batch.delivery_ids(), batch.lines, batch.replies, sizes, batch.rows(), outcomes, wholes, strict=True
    )


def _wire_size(delivery: Delivery) -> int:
    return len(delivery.headers) + len(delivery.body)


def _manifest_size(delivery: Delivery) -> int:
    return _wire_size(delivery) + 4 * _OVERHEAD_BYTES  # It has a task too.


def _sizes(batch: Batch) -> list[int]:
    sizes = list(map(len, batch.lines))
    if any(batch.excluded):
        for position, delivery in enumerate(batch.excluded):
            if delivery:
                sizes[position] += _wire_size(delivery)
    return sizes


class InFlight:
    def __init__(
        self, config: DeliveryConfig, stores_are_down: Sequence[Callable[[], bool]] = (lambda: False,)
    ) -> None:
        self._config = config
        self._admitting: deque[Group] = deque()
        self._fetching: dict[DeliveryId, Delivery] = {}
        self._lanes = list(map(_Lane, stores_are_down))
        self._rejected: dict[DeliveryId, Reject] = {}
        self._budget = {_Share.FETCHING: 32 * 2**20, _Share.REJECTED: 8 * 2**20}
        """The bytes that are left of each share."""
        self.on_main_path = 0
        self._some_rejected = asyncio.Event()

    # The whole table

    def has_room(self, *, dlq_is_down: bool, busy_sources: int = 1) -> bool:
        """Whether to pull more. The sources that have messages in hand share one budget equally."""
        if self._budget[_Share.REJECTED] <= 0 and not dlq_is_down:
            return False
        down = self._lanes_set_aside()
        count = self.on_main_path - sum(lane.count for lane in down)
        size = sum(lane.size for lane in self._lanes) - sum(lane.size for lane in down)
        return self._fits(count * busy_sources, size * busy_sources)

    def _fits(self, count: int, size: int) -> bool:
        return count < _BATCHES_HELD * self._config.batch_size and size < _BATCHES_HELD * self._config.batch_bytes

    def _lanes_set_aside(self) -> list[_Lane]:
        """Return those whose store is down, as long as another is not. Each then has a share of its own."""
        down = [lane for lane in self._lanes if lane.is_down()] if len(self._lanes) > 1 else []
        return down if len(down) < len(self._lanes) else []

    def waiting_for(self, stores: Sequence[bool]) -> int:
        """Count the admitted messages of the stores that are marked."""
        return sum(lane.count for lane in compress(self._lanes, stores))

    @property
    def has_rejects(self) -> bool:
        return bool(self._rejected)

    def unsettled(self) -> list[int]:
        """Return the sequences that are not committed yet, and those of healed messages whose letters are not out."""
        batches = list(self._main_batches())
        batches.append(Batch.of_rows(reject.row for reject in self._rejected.values() if not reject.reply))
        encoded = chain.from_iterable(batch.sequences for batch in batches)
        return [*encoded, *(delivery.stream_sequence for delivery in self._deliveries())]

    def __len__(self) -> int:
        return self.on_main_path + len(self._fetching) + len(self._rejected)

    def replies(self, received_before_ns: float = float("inf")) -> list[bytes]:
        held = [(delivery.reply, delivery.received_at_ns) for delivery in self._deliveries()]
        for batch in self._batches():
            held += zip(batch.replies, batch.received_times, strict=True)
        return [reply for reply, received_at_ns in held if received_at_ns < received_before_ns]

    def _main_batches(self) -> Iterator[Batch]:
        for lane in self._lanes:
            yield from (lane.storing, lane.ready)
        for group in self._admitting:
            yield from group.batches

    def _batches(self) -> Iterator[Batch]:
        return chain(self._main_batches(), [Batch.of_rows(reject.row for reject in self._rejected.values())])

    def _deliveries(self) -> Iterator[Delivery]:
        return chain(self._fetching.values(), *(group.deliveries for group in self._admitting))

    # The main path

    def receive(self, deliveries: list[Delivery]) -> Group:
        self._admitting.append(group := Group(deliveries))
        self.on_main_path += len(deliveries)
        return group

    def admitted(self, group: Group, *batches: Batch) -> None:
        """ADMITTING -> READY, as soon as all groups ahead are. There is a batch for each store, without manifests."""
        full = [lane for lane in self._lanes_set_aside() if not self._fits(lane.count, lane.size)]
        group.batches = [Batch() if lane in full else batch for lane, batch in zip(self._lanes, batches, strict=True)]
        self.on_main_path += sum(map(len, group.batches)) - len(group.deliveries)
        group.deliveries = []
        for lane, batch in zip(self._lanes, group.batches, strict=True):
            lane.count += len(batch)
            lane.size += sum(_sizes(batch))
        while self._admitting and (first := self._admitting[0]).batches:
            for lane, batch in zip(self._lanes, first.batches, strict=True):
                if lane.ready:
                    lane.ready.extend(batch)
                elif batch:
                    lane.ready = batch
                    lane.some_ready.set()
            self._admitting.popleft().batches = ()  # A frozen worker's groups are kept until it answers.

    async def next_batch(self, store: int = 0) -> Batch:
        """READY -> STORING, for whatever arrived during the last commit. No timer delays a lone message."""
        lane = self._lanes[store]
        while not lane.ready:
            lane.some_ready.clear()
            await lane.some_ready.wait()
        sizes = _sizes(lane.ready)[: self._config.batch_size]
        if sum(sizes) > self._config.batch_bytes:
            del sizes[max(1, bisect_right(list(accumulate(sizes)), self._config.batch_bytes)) :]
        count, lane.storing_size = len(sizes), sum(sizes)
        if count == len(lane.ready):
            lane.storing, lane.ready = lane.ready, Batch()
        else:
            lane.storing, lane.ready = lane.ready[:count], lane.ready[count:]
        return lane.storing

    def batch_done(self, store: int = 0) -> None:
        lane = self._lanes[store]
        self.on_main_path -= len(lane.storing)
        lane.count -= len(lane.storing)
        lane.size -= lane.storing_size
        lane.storing = Batch()

    # Manifests

    def hold_manifest(self, delivery: Delivery) -> bool:
        """ADMITTING -> FETCHING. Returns False if it is let go."""
        if delivery_id(delivery) in self._fetching or self._budget[_Share.FETCHING] <= 0:
            return False
        self._fetching[delivery_id(delivery)] = delivery
        self._budget[_Share.FETCHING] -= _manifest_size(delivery)
        return True

    def fetched(self, delivery: Delivery, batch: Batch, store: int = 0) -> None:
        """FETCHING -> READY."""
        del self._fetching[delivery_id(delivery)]
        self._budget[_Share.FETCHING] += _manifest_size(delivery)
        batches = (batch if number == store else Batch() for number in range(len(self._lanes)))
        self.admitted(self.receive([delivery]), *batches)

    # Rejects

    def hold_rejects(self, rejects: Iterable[Reject], *, dlq_is_down: bool) -> None:
        """STORING -> REJECTED, but for those that are let go."""
        left = self._budget[_Share.REJECTED]
        for reject in rejects:
            if reject.id not in self._rejected and (left > 0 or not dlq_is_down):
                self._rejected[reject.id] = reject
                left -= reject.size
        self._budget[_Share.REJECTED] = left
        self._some_rejected.set()

    async def next_rejects(self, most: int) -> list[Reject]:
        """Wait for rejects, and return those that have waited longest. They stay REJECTED."""
        while not self._rejected:
            self._some_rejected.clear()
            await self._some_rejected.wait()
        return list(islice(self._rejected.values(), most))

    def postpone(self, reject: Reject) -> None:
        """Move it behind the other rejects."""
        self._rejected[reject.id] = self._rejected.pop(reject.id)

    def rejects_done(self, messages: Batch) -> None:
        self._budget[_Share.REJECTED] += sum(self._rejected.pop(key).size for key in messages.delivery_ids())
