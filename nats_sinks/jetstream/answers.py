"""Collects the answers to many requests at once. Through nats-py, each would cost a task, a timer and a callback."""

import asyncio
import re
import secrets
from itertools import count

SUBSCRIPTION = b"a0"

_ANSWER = re.compile(rb"(?:MSG \S+\.([0-9]+) a0 |HMSG \S+\.([0-9]+) a0 (?:.* )?([0-9]+) ).*\r\n")


class Round:
    """Requests that were sent together, each with the number that ends its reply subject."""

    def __init__(self, numbers: list[int]) -> None:
        self.numbers, self.bodies = numbers, dict[int, bytes]()
        self.complete = asyncio.Event()


class Answers:
    def __init__(self) -> None:
        self.token = secrets.token_hex(12)
        self._numbers = count()
        self._waiting: dict[int, Round] = {}

    def expect(self, requests: int) -> Round:
        expected = Round([next(self._numbers) for _ in range(requests)])
        self._waiting.update(dict.fromkeys(expected.numbers, expected))
        return expected

    def forget(self, expected: Round) -> None:
        for number in expected.numbers if not expected.complete.is_set() else ():
            self._waiting.pop(number, None)

    def take(self, frames: list[bytes]) -> list[bytes]:
        """Take the first answer to each request, and drop later ones. Returns the frames that are no answers."""
        others = []
        for frame in frames:
            if not (line := _ANSWER.match(frame)):
                others.append(frame)
            elif expected := self._waiting.pop(number := int(line[1] or line[2]), None):
                expected.bodies[number] = frame[line.end() + int(line[3] or 0) : -2]
                if len(expected.bodies) == len(expected.numbers):
                    expected.complete.set()
        return others
