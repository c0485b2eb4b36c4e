"""Splits what the socket read into deliveries, pull statuses and everything else. No I/O.

Framing a whole read here costs a tenth of nats-py's per-message path, which also alters or drops odd headers.
"""

import re
from itertools import repeat
from typing import NamedTuple

from nats_sinks.records.envelope import Delivery

SLOT_PREFIX = b"p"
"""Our pull subscriptions have the ids p0, p1 and so on. nats-py's are plain numbers."""

# Data has a $JS.ACK reply subject and a status has none, whatever headers a publisher sets.
_DATA = re.compile(rb"H?MSG ([^ ]+) (p[0-9]) (\$JS\.ACK\.[^ ]+) ([0-9]+)(?: ([0-9]+))?\r\n")
_OTHER_MESSAGE = re.compile(rb"H?MSG ([^ ]+) ([^ ]+) (?:.* )?([0-9]+)\r\n")
_STATUS_LINE = re.compile(rb"NATS/1\.0 +([0-9]{3}) *([^\r]*)")
_MAX_CONTROL_LINE = 2**20


class Status(NamedTuple):
    inbox: bytes
    code: int
    description: str


class Frames(NamedTuple):
    deliveries: list[Delivery]
    slots: list[bytes]
    """The subscription of each delivery."""
    statuses: list[Status]
    other: list[bytes]
    """Whole frames for nats-py."""


class Framer:
    """Frames one connection's reads. Raises ValueError on bytes that no NATS server sends."""

    def __init__(self, stream: str, consumer: str) -> None:
        self._stream, self._consumer = stream, consumer
        self.reset()

    def reset(self) -> None:
        self._partial: list[bytes] = []
        self._lacking = 0

    def feed(self, data: bytes, now_ns: int) -> Frames:
        frames = deliveries, slots, _, _ = Frames([], [], [], [])
        self._partial.append(data)
        self._lacking -= len(data)
        if self._lacking > 0:
            return frames  # Joining at every read would take quadratic time for a large message.
        data = b"".join(self._partial)
        stream, consumer, match_data = self._stream, self._consumer, _DATA.match
        at, size, needed = 0, len(data), 0
        while at < size:
            if line := match_data(data, at):
                subject, slot, reply, first, second = line.groups()
                start = line.end()
                middle = start + int(first) if second else start
                end = start + int(second or first)
                if (needed := end + 2) > size:
                    break
                if middle > end:
                    raise ValueError("a message is shorter than its headers")
                # With 11 tokens or more, a domain and an account hash come first.
                tokens = reply.split(b".")
                sequence, consumer_sequence, time = tokens[5:8] if len(tokens) == 9 else tokens[7:10]
                deliveries.append(
                    Delivery(
                        subject,
                        data[start:middle],
                        data[middle:end],
                        stream,
                        int(sequence),
                        int(time),
                        consumer,
                        int(consumer_sequence),
                        now_ns,
                        reply,
                    )
                )
                slots.append(slot)
            elif (needed := _other_frame(data, at, frames)) > size:
                break
            at = needed
        self._partial, self._lacking = [data[at:]] if at < size else [], needed - size
        return frames


def delivery_counts(reply: bytes) -> tuple[int, int]:
    """From a reply subject: how often the message was delivered, and how many were waiting behind it."""
    if not reply:  # It was read from the stream, and not delivered.
        return 0, 0
    tokens = reply.split(b".")
    deliveries, _, _, _, pending = tokens[4:9] if len(tokens) == 9 else tokens[6:11]
    return int(deliveries), int(pending)


def not_delivered_once(replies: list[bytes]) -> set[int]:
    """Return the positions of one consumer's messages that came again, or that were read from the stream."""
    tokens = replies[0].split(b".") if replies else []
    first_delivery = b".".join([*tokens[: 4 if len(tokens) == 9 else 6], b"1."])
    if all(map(bytes.startswith, replies, repeat(first_delivery))):
        return set()
    return {at for at, reply in enumerate(replies) if delivery_counts(reply)[0] != 1}


def _other_frame(data: bytes, at: int, frames: Frames) -> int:
    """Take the frame at `at` if it is whole. Returns where it ends."""
    end = data.find(b"\r\n", at) + 2
    if end < 2:
        if len(data) - at > _MAX_CONTROL_LINE:
            raise ValueError("a protocol line has no end")
        return len(data) + 1
    if not (line := _OTHER_MESSAGE.fullmatch(data, at, end)):
        frames.other.append(data[at:end])
    elif (end := end + int(line[3]) + 2) <= len(data):
        if not line[2].startswith(SLOT_PREFIX):
            frames.other.append(data[at:end])
        elif status := _STATUS_LINE.match(data, line.end(), end):
            frames.statuses.append(Status(line[1], int(status[1]), status[2].decode(errors="replace")))
    return end
