"""Tells whether another worker may still hold a message that has left the stream. No I/O.

The server forgets a delivery when it drops the message, so workers ask each other through their logs. A `worker`
notice says: I hold nothing up to `through`. The others then say the same as soon as they can. Nobody says more
than was asked, since a message that the stream still holds may yet be healed.
"""

import time
from collections import deque
from collections.abc import Callable

from nats_sinks.accounting.generations import line_of
from nats_sinks.accounting.history import WORKER, History
from nats_sinks.records.record import Notice
from nats_sinks.store.storage import END

_LEAST_PATIENCE_SECONDS = 10.0


class Peers:
    def __init__(
        self, history: History, logs: Callable[[], list[str]], generation: str, ack_wait_seconds: float
    ) -> None:
        self._history, self._logs, self._generation = history, logs, generation
        self._patience = max(_LEAST_PATIENCE_SECONDS, 2 * ack_wait_seconds)
        self._said_through = 0
        self._asked: deque[tuple[float, int]] = deque()
        self._waited_through = 0

    def _notice(self, through: int, *, stopped: bool = False) -> Notice:
        self._said_through = through
        return Notice.of(WORKER, generation=self._generation, through=through, stopped=stopped)

    def greeting(self) -> Notice:
        return self._notice(0)

    def farewell(self) -> Notice:
        return self._notice(0, stopped=True)

    def question(self, needed: int) -> Notice | None:
        """Ask the others about the sequences up to `needed`, unless we have."""
        if needed <= (self._asked[-1][1] if self._asked else self._waited_through):
            return None
        self._asked.append((time.monotonic(), needed))
        return self._notice(max(needed, self._said_through))

    def _wanted(self) -> int:
        ours = (each.data for each in self._history.workers.values() if each.data["generation"] == self._generation)
        return max((data["through"] for data in ours if not data["stopped"]), default=0)

    def is_asked(self, own_through: int) -> bool:
        return self._said_through < min(self._wanted(), own_through)

    def answer(self, own_through: int) -> Notice:
        return self._notice(min(self._wanted(), own_through))

    def start_waiting_anew(self) -> None:
        """After an outage, which has kept the others from committing too."""
        self._asked = deque((time.monotonic(), through) for _, through in self._asked)

    def clear_through(self) -> int:
        """Return the sequence up to which no worker holds anything. One that stays silent is taken for dead."""
        while self._asked and time.monotonic() - self._asked[0][0] >= self._patience:
            _, self._waited_through = self._asked.popleft()
        return max(self._waited_through, min(map(self._clear_through, self._logs())))

    def _clear_through(self, log: str) -> int:
        if not (notice := self._history.workers.get((log, line_of(self._generation)))):
            return 0
        if notice.data["stopped"]:
            return END
        through: int = notice.data["through"]
        return through if notice.data["generation"] == self._generation else 0
