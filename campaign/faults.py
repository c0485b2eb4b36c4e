"""The faults. Each starts a slice of traffic, strikes while that flows, and mends what it broke."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from random import Random
from typing import Any

from campaign.daemons import Daemon
from campaign.leg import ACK_WAIT_SECONDS, CONSUMER, Leg, refusing
from campaign.waiting import until


@dataclass
class Turn:
    leg: Leg
    random: Random
    messages: int

    def traffic(self, *, partway: bool = True) -> None:
        """Start this turn's traffic, and return part of the way through its deliveries, or else at the first."""
        delivered = self.leg.witness.delivered
        share = self.random.uniform(0, 0.7)
        wanted = delivered.count + 1 + (int(self.messages * share) if partway else 0)
        self.leg.publisher.target += self.messages
        until(lambda: delivered.count >= wanted, 10 if partway else 3, 0.005)

    def pause(self) -> None:
        """Sleep, mostly briefly, and sometimes long enough for redeliveries and timeouts."""
        long = self.random.random() < 0.25
        time.sleep(self.random.uniform(1, 3) * ACK_WAIT_SECONDS if long else self.random.uniform(0.1, 1))

    def daemon(self) -> Daemon:
        return self.random.choice(self.leg.daemons)


def kill(turn: Turn) -> None:
    turn.traffic()
    with turn.daemon().killed():
        pass


def terminate(turn: Turn) -> None:
    turn.traffic()
    turn.daemon().terminate()


def freeze(turn: Turn) -> None:
    turn.traffic()
    process = turn.daemon().process
    process.send_signal(signal.SIGSTOP)
    turn.pause()
    process.send_signal(signal.SIGCONT)


def helper_lost(turn: Turn) -> bool:
    """A daemon's workers and their forker freeze with work in hand, and then each goes on or dies."""
    helpers = turn.daemon().helpers()
    for pid in helpers:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGSTOP)
    turn.traffic()
    turn.pause()
    for pid in helpers:
        with suppress(ProcessLookupError):
            os.kill(pid, turn.random.choice([signal.SIGCONT, signal.SIGKILL]))
    return bool(helpers)


def power_cut(turn: Turn) -> None:
    turn.traffic()
    with turn.daemon().killed():
        turn.leg.disk.drop_unsynced(turn.leg.notes, turn.random)


def disk_full(turn: Turn) -> None:
    turn.traffic()
    with turn.leg.store_outage():
        turn.pause()


def kill_in_outage(turn: Turn) -> None:
    """The daemons die holding what they could not store, so an early ACK is sure to lose it."""
    with turn.leg.store_outage():
        turn.traffic(partway=False)
        time.sleep(1)
        for daemon in turn.leg.daemons:
            with daemon.killed():
                pass


def stream_leader(turn: Turn) -> bool:
    turn.traffic()
    return turn.leg.rig.cluster.insist(f"STREAM.LEADER.STEPDOWN.{turn.leg.stream}")


def consumer_leader(turn: Turn) -> bool:
    turn.traffic()
    return turn.leg.rig.cluster.insist(f"CONSUMER.LEADER.STEPDOWN.{turn.leg.stream}.{CONSUMER}")


def rolling_restart(turn: Turn) -> None:
    turn.traffic()
    turn.leg.rig.cluster.roll()


def nats_cut(turn: Turn) -> None:
    turn.traffic()
    with refusing(turn.leg.proxies):
        turn.pause()


def nats_stall(turn: Turn) -> None:
    _stall(turn, turn.leg.proxies)


def database_cut(turn: Turn) -> None:
    turn.traffic()
    with refusing([turn.leg.database_proxy]):
        turn.pause()


def database_stall(turn: Turn) -> None:
    _stall(turn, [turn.leg.database_proxy])


def commit_reply_lost(turn: Turn) -> bool:
    proxy = turn.leg.database_proxy
    proxy.drop_reply_after(b"COMMIT\0")
    turn.traffic(partway=False)
    return bool(proxy.tripped.wait(10))


def database_kill(turn: Turn) -> None:
    turn.traffic()
    with turn.leg.rig.database_restart:
        turn.leg.rig.database.kill()
        turn.leg.rig.database.start()


def _stall(turn: Turn, proxies: list[Any]) -> None:
    turn.traffic()
    for proxy in proxies:
        proxy.stall()
    turn.pause()
    for proxy in proxies:
        proxy.resume()


Fault = Callable[[Turn], bool | None]
"""Returns False if it did not take effect, and is then not counted."""

# Restarts of the cluster and the database hold up every leg, so they are rarer.
_ANY_STORE: dict[Fault, int] = {
    kill: 12,
    kill_in_outage: 4,
    terminate: 3,
    freeze: 8,
    helper_lost: 3,
    stream_leader: 6,
    consumer_leader: 6,
    nats_cut: 8,
    nats_stall: 8,
    rolling_restart: 1,
}
_WEIGHTS: dict[str, dict[Fault, int]] = {
    "file": {**_ANY_STORE, power_cut: 8, disk_full: 8},
    "postgres": {**_ANY_STORE, database_cut: 5, database_stall: 5, commit_reply_lost: 5, database_kill: 3},
}
NAMES = sorted({fault.__name__ for weights in _WEIGHTS.values() for fault in weights})


def plan(random: Random, store: str, count: int, only: list[str]) -> list[Fault]:
    """Choose the faults: each kind once, so that a short run has them all, and then by weight."""
    weights = {fault: weight for fault, weight in _WEIGHTS[store].items() if not only or fault.__name__ in only}
    kinds = list(weights)
    drawn = random.choices(kinds, list(weights.values()), k=count) if kinds else []
    return (random.sample(kinds, len(kinds)) + drawn)[:count]
