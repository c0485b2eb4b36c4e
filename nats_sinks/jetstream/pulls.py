"""Keeps pull requests in flight while there is room for what they bring.

Each slot is one subscription with at most one open pull, so every message is counted against its own pull. A message
that is too large for a pull is fetched by a wide one, which goes alone.
"""

import asyncio
import math
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from nats_sinks.common.strictjson import encode
from nats_sinks.config.transport import DeliveryConfig
from nats_sinks.errors import CustodyError, NatsUnavailable
from nats_sinks.jetstream.connection import Connection
from nats_sinks.jetstream.consumer import Consumer
from nats_sinks.jetstream.framing import SLOT_PREFIX, Frames, Status
from nats_sinks.records.envelope import Delivery

_SLOTS = 2
_EXPIRES_NS = 10 * 10**9
_HEARTBEAT_NS = 10**9
_SILENCE_SECONDS = 3.5
_WATCH_SECONDS = 0.1
_BURST_SECONDS = 0.25
_FROZEN_SECONDS = 1.0
_ENVELOPE_BYTES = 2**16
"""The server counts a message's subjects too."""


@dataclass
class PullSlot:
    id: bytes
    inbox: bytes = b""
    """The open pull's, or empty. Each pull has its own, so that a late status cannot end the next."""
    asked: int = 0
    asked_bytes: int = 0
    received: int = 0
    heard_at: float = 0.0


@dataclass
class _Wide:
    """The size of pulls from a refusal until the large messages have passed.

    Their bytes must allow for any message. So their count is what keeps smaller messages to the usual budget.
    """

    max_bytes: int
    until: float
    """Another worker may take the message. But server 2.9 offers a refused redelivery again only after `ack_wait`."""
    messages: int = 1
    has_brought_one: bool = False

    def note(self, deliveries: list[Delivery], usual_bytes: int) -> None:
        largest = max(len(each.subject) + len(each.reply) + len(each.headers) + len(each.body) for each in deliveries)
        self.messages = max(1, _SLOTS * usual_bytes // largest)
        if largest > usual_bytes:
            self.has_brought_one = True
        elif self.has_brought_one:
            self.until = 0


class _RateBudget:
    """A token bucket. Messages are paid for as they arrive, so an open pull on a quiet stream costs nothing."""

    def __init__(self, per_second: float) -> None:
        self._per_second, self._paid_until = per_second, time.monotonic()

    def spend(self, messages: int) -> None:
        self._paid_until = max(self._paid_until, time.monotonic() - _BURST_SECONDS) + messages / self._per_second

    def allows_a_pull(self) -> bool:
        return self._paid_until <= time.monotonic()


class Puller:
    def __init__(
        self,
        connection: Connection,
        consumer: Consumer,
        config: DeliveryConfig,
        take: Callable[[list[Delivery]], None],
        has_room: Callable[[], bool],
        busy_sources: Callable[[], int],
    ) -> None:
        self._busy_sources = busy_sources
        self._connection, self._consumer, self._take, self._has_room = connection, consumer, take, has_room
        self._messages = math.ceil(config.batch_size / _SLOTS)
        self._budget = None
        if rate := connection.config.max_messages_per_second:
            self._budget = _RateBudget(rate)
            self._messages = min(self._messages, math.ceil(rate * _WATCH_SECONDS))
        self._bytes = config.batch_bytes // _SLOTS
        self._wide: _Wide | None = None
        self._slots = [PullSlot(b"%b%d" % (SLOT_PREFIX, number)) for number in range(_SLOTS)]
        # With as many tokens as the inbox for answers, so that one permission serves both.
        self._inbox = f"{connection.inbox_prefix}.{secrets.token_hex(12)}".encode()
        self._subject = f"{connection.api_prefix}.CONSUMER.MSG.NEXT.{consumer.stream}.{consumer.name}".encode()
        self._numbers = count()
        self._epoch = -1
        self._in_doubt = False
        self._stopped = False
        self._failure: Exception | None = None
        self._data_at = 0.0
        self.lapses = 0
        """Rises whenever there may have been a while with no pull open."""
        connection.on_frames = self._on_frames

    def refill(self) -> None:
        """Open a pull on each free slot. Call it whenever there may be room again."""
        if self._stopped or self._in_doubt or self._failure or not self._subscribed():
            return
        if self._wide and time.monotonic() > self._wide.until:
            self._wide = None
        for slot in self._slots:
            if self._wide and any(each.inbox for each in self._slots):
                return  # Two could outgrow what the server holds for a connection, and it would drop ours.
            if not slot.inbox and self._has_room() and (self._budget is None or self._budget.allows_a_pull()):
                self._pull(slot)

    def _subscribed(self) -> bool:
        if self._epoch != self._connection.epoch:
            inboxes = {slot.id: b"%b%b.*" % (self._inbox, slot.id) for slot in self._slots}
            if not self._connection.subscribe(inboxes):
                return False
            self._epoch = self._connection.epoch
            for slot in self._slots:
                slot.inbox = b""
        return True

    def _pull(self, slot: PullSlot) -> None:
        limit = self._consumer.info.limit
        expires = limit("max_expires", _EXPIRES_NS)
        share = self._messages if self._budget else math.ceil(self._messages / self._busy_sources())
        messages = min(share, self._wide.messages) if self._wide else share
        slot.asked = limit("max_batch", limit("max_ack_pending", messages))
        slot.asked_bytes = limit("max_bytes", self._wide.max_bytes if self._wide else self._bytes)
        request = encode(
            {
                "batch": slot.asked,
                "max_bytes": slot.asked_bytes,
                "expires": expires,
                "idle_heartbeat": min(_HEARTBEAT_NS, expires // 3),
            }
        )
        slot.inbox = b"%b%b.%d" % (self._inbox, slot.id, next(self._numbers))
        slot.received, slot.heard_at = 0, time.monotonic()
        self._connection.send(b"PUB %b %b %d\r\n%b\r\n" % (self._subject, slot.inbox, len(request), request))

    def _on_frames(self, frames: Frames) -> None:
        """Take what the socket read. It runs in nats-py's reader, which would swallow an exception and die."""
        try:
            now = time.monotonic()
            for slot in self._slots:
                if arrived := frames.slots.count(slot.id):
                    slot.received += arrived
                    slot.heard_at = self._data_at = now
                    if slot.received >= slot.asked:
                        slot.inbox = b""
                for status in frames.statuses:
                    if status.inbox == slot.inbox:
                        slot.heard_at = now
                        self._on_status(slot, status)
            if self._budget:
                self._budget.spend(len(frames.deliveries))
            if not self._wide:
                self.refill()  # First, so that the server works while we do.
            if frames.deliveries and not self._failure:
                self._take(frames.deliveries)
            if self._wide:
                if frames.deliveries:
                    self._wide.note(frames.deliveries, self._bytes)
                self.refill()  # Last, since one such message can take all the room.
        except Exception as error:
            self._failure = self._failure or error

    def _on_status(self, slot: PullSlot, status: Status) -> None:
        if status.code == 100:
            return
        slot.inbox, text = b"", status.description.lower()
        if "consumer deleted" in text:
            raise self._consumer.deleted()
        if status.code == 400 or "push based" in text:
            raise CustodyError(f"The consumer {self._consumer.name} refuses our pulls: {status.description}.")
        if "size exceeds" in text:
            if not slot.received:
                self._widen(slot.asked_bytes)
        elif status.code not in (404, 408) and "batch completed" not in text and "leadership" not in text:
            self._in_doubt = True  # No leader, or a limit has changed: look at the consumer before pulling again.

    def _widen(self, refused_bytes: int) -> None:
        info = self._consumer.info
        if info.limit("max_bytes", refused_bytes + 1) <= refused_bytes:
            advice = "Raise or remove that setting"
            raise CustodyError(
                f"The next message is larger than max_bytes of consumer {self._consumer.name}. {advice}."
            )
        # The stream can hold messages from when the server's limit was higher.
        max_bytes = max(self._connection.max_payload + _ENVELOPE_BYTES, 2 * refused_bytes)
        self._wide = _Wide(max_bytes, until=time.monotonic() + 2 * info.ack_wait_seconds)

    async def watch(self) -> None:
        """Pull until cancelled. Raises if pulling can never work again."""
        while not self._failure:
            self.refill()
            slept_at = time.monotonic()
            if not any(slot.inbox for slot in self._slots):
                self.lapses += 1
            await asyncio.sleep(_WATCH_SECONDS)
            if time.monotonic() - slept_at > _FROZEN_SECONDS or not self._connection.connected:
                self.lapses += 1
            await self._connection.heal()
            for slot in self._slots:
                if slot.inbox and time.monotonic() - slot.heard_at > _SILENCE_SECONDS:
                    slot.inbox, self._in_doubt = b"", True
            if self._in_doubt:
                self.lapses += 1
                with suppress(NatsUnavailable):
                    await self._consumer.refresh()
                    self._in_doubt = False
        raise self._failure

    async def stop(self) -> None:
        """Stop pulling. Open pulls run dry first: what the server sends to a closed inbox waits out `ack_wait`."""
        self._stopped = True
        deadline = time.monotonic() + 1
        while time.monotonic() < min(deadline, self._data_at + 0.05) and any(slot.inbox for slot in self._slots):
            await asyncio.sleep(0.01)
        self._connection.send(b"".join(b"UNSUB %b\r\n" % slot.id for slot in self._slots))
        await self._connection.flush()
        # A lookup makes the server forget our closed pulls. 2.9 would spend a message that we give back on one.
        with suppress(CustodyError, TimeoutError):
            async with asyncio.timeout(2):
                await self._consumer.lookup()
