"""The table of the messages that the server is waiting to hear about. No I/O.

    received -> ADMITTING ------------------> READY -> STORING ---------------------> ACK
                    '--> FETCHING (manifest) ---^         '--> REJECTED (for the DLQ) -^

ADMITTING  It, or a message ahead of it, is with an admission worker.
FETCHING   Its object is not durable yet.
READY      It is encoded, and waits for the store to be free.
STORING    It is in the one batch that is being appended and acknowledged.
REJECTED   Its record is durable, and the DLQ has not confirmed its letter.

Invariants:

1. A message is here from its arrival until its ACK was tried, unless 4 lets it go. So progress ACKs, giving back at
   a stop, and accounting need ask nowhere else.
2. ADMITTING, READY and STORING are the main path. It keeps the order of arrival, and works on whole groups.
3. There is one budget, with a share for the main path (two batches), one for FETCHING and one for REJECTED. Pulls
   stop while the main path's share is full, or REJECTED's while the DLQ works.
4. An outage of the artifacts or the DLQ holds only its own messages. It never stops the pulls: a message that does
   not fit in its share is let go without an ACK, and so comes again.
5. FETCHING and REJECTED each hold a delivery once, however often it comes.
"""

import asyncio
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate, chain, islice
from typing import NamedTuple

from nats_sinks.config.transport import DeliveryConfig
from nats_sinks.records.batch import Batch
from nats_sinks.records.envelope import Delivery
from nats_sinks.records.record import DeliveryId, Record, delivery_id
from nats_sinks.store.contract import Outcome

_BATCHES_HELD = 2
_OVERHEAD_BYTES = 2048
"""For the objects of a message that is held by itself."""


class _Share(Enum):
    MAIN = auto()
    FETCHING = auto()
    REJECTED = auto()


@dataclass(slots=True, eq=False)
class Group:
    """Deliveries that are admitted together. It has none once they are."""

    deliveries: list[Delivery]
    batch: Batch | None = None


class Reject(NamedTuple):
    message: Batch
    """Of this one message."""
    outcome: Outcome
    whole: Record | None
    """For an excluded message, whose own record has none of it."""

    @property
    def id(self) -> DeliveryId:
        return next(iter(self.message.delivery_ids()))

    @property
    def size(self) -> int:
        return sum(_sizes(self.message)) + _OVERHEAD_BYTES


def _wire_size(delivery: Delivery) -> int:
    return len(delivery.headers) + len(delivery.body)


def _manifest_size(delivery: Delivery) -> int:
    return _wire_size(delivery) + 2 * _OVERHEAD_BYTES  # It has a task too.


def _sizes(batch: Batch) -> list[int]:
    sizes = list(map(len, batch.lines))
    if any(batch.excluded):
        for position, delivery in enumerate(batch.excluded):
            if delivery:
                sizes[position] += _wire_size(delivery)
    return sizes


class InFlight:
    def __init__(self, config: DeliveryConfig) -> None:
        self._config = config
        self._admitting: deque[Group] = deque()
        self._fetching: dict[DeliveryId, Delivery] = {}
        self._ready, self._storing = Batch(), Batch()
        self._rejected: dict[DeliveryId, Reject] = {}
        self._budget = {
            _Share.MAIN: _BATCHES_HELD * config.batch_bytes,
            _Share.FETCHING: 32 * 2**20,
            _Share.REJECTED: 8 * 2**20,
        }
        """The bytes that are left of each share."""
        self._storing_bytes = 0
        self.on_main_path = 0
        self._some_ready, self._some_rejected = asyncio.Event(), asyncio.Event()

    # The whole table

    def has_room(self, *, dlq_is_down: bool) -> bool:
        """Whether to pull more."""
        if self._budget[_Share.REJECTED] <= 0 and not dlq_is_down:
            return False
        return self.on_main_path < _BATCHES_HELD * self._config.batch_size and self._budget[_Share.MAIN] > 0

    @property
    def has_rejects(self) -> bool:
        return bool(self._rejected)

    def unsettled(self) -> list[int]:
        """Return the sequences that are not committed yet, and those of healed messages whose letters are not out."""
        batches = [self._storing, self._ready, *(group.batch for group in self._admitting if group.batch)]
        batches += [reject.message for reject in self._rejected.values() if not reject.message.replies[0]]
        encoded = chain.from_iterable(batch.sequences for batch in batches)
        return [*encoded, *(delivery.stream_sequence for delivery in self._deliveries())]

    def __len__(self) -> int:
        return self.on_main_path + len(self._fetching) + len(self._rejected)

    def replies(self, received_before_ns: float = float("inf")) -> list[bytes]:
        held = [(delivery.reply, delivery.received_at_ns) for delivery in self._deliveries()]
        for batch in self._batches():
            held += zip(batch.replies, batch.received_times, strict=True)
        return [reply for reply, received_at_ns in held if received_at_ns < received_before_ns]

    def _batches(self) -> Iterator[Batch]:
        yield from (self._storing, self._ready)
        yield from (group.batch for group in self._admitting if group.batch)
        yield from (reject.message for reject in self._rejected.values())

    def _deliveries(self) -> Iterator[Delivery]:
        return chain(self._fetching.values(), *(group.deliveries for group in self._admitting))

    # The main path

    def receive(self, deliveries: list[Delivery]) -> Group:
        self._admitting.append(group := Group(deliveries))
        self.on_main_path += len(deliveries)
        return group

    def admitted(self, group: Group, batch: Batch) -> None:
        """ADMITTING -> READY, as soon as all groups ahead are. The batch lacks the group's manifests."""
        self.on_main_path += len(batch) - len(group.deliveries)
        self._budget[_Share.MAIN] -= sum(_sizes(batch))
        group.deliveries, group.batch = [], batch
        while self._admitting and (first := self._admitting[0]).batch is not None:
            if self._ready:
                self._ready.extend(first.batch)
            else:
                self._ready = first.batch
            self._admitting.popleft().batch = None  # A frozen worker's groups are kept until it answers.
            self._some_ready.set()

    async def next_batch(self) -> Batch:
        """READY -> STORING, for whatever arrived during the last commit. No timer delays a lone message."""
        while not self._ready:
            self._some_ready.clear()
            await self._some_ready.wait()
        sizes = _sizes(self._ready)[: self._config.batch_size]
        if sum(sizes) > self._config.batch_bytes:
            del sizes[max(1, bisect_right(list(accumulate(sizes)), self._config.batch_bytes)) :]
        count, self._storing_bytes = len(sizes), sum(sizes)
        if count == len(self._ready):
            self._storing, self._ready = self._ready, Batch()
        else:
            self._storing, self._ready = self._ready[:count], self._ready[count:]
        return self._storing

    def batch_done(self) -> None:
        self.on_main_path -= len(self._storing)
        self._budget[_Share.MAIN] += self._storing_bytes
        self._storing = Batch()

    # Manifests

    def hold_manifest(self, delivery: Delivery) -> bool:
        """ADMITTING -> FETCHING. Returns False if it is let go."""
        if delivery_id(delivery) in self._fetching or self._budget[_Share.FETCHING] <= 0:
            return False
        self._fetching[delivery_id(delivery)] = delivery
        self._budget[_Share.FETCHING] -= _manifest_size(delivery)
        return True

    def fetched(self, delivery: Delivery, batch: Batch) -> None:
        """FETCHING -> READY."""
        del self._fetching[delivery_id(delivery)]
        self._budget[_Share.FETCHING] += _manifest_size(delivery)
        self.admitted(self.receive([delivery]), batch)

    # Rejects

    def hold_reject(self, reject: Reject, *, dlq_is_down: bool) -> None:
        """STORING -> REJECTED, unless it is let go."""
        if reject.id in self._rejected or (dlq_is_down and self._budget[_Share.REJECTED] <= 0):
            return
        self._rejected[reject.id] = reject
        self._budget[_Share.REJECTED] -= reject.size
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
        for key in messages.delivery_ids():
            self._budget[_Share.REJECTED] += self._rejected.pop(key).size
