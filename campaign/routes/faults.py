"""The faults. Each strikes while traffic flows, and mends what it broke."""

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from random import Random

from campaign.leg import ACK_WAIT_SECONDS, refusing
from campaign.routes.marked import ROUTE_SETS
from campaign.routes.site import Site
from campaign.waiting import until


@dataclass
class Turn:
    site: Site
    random: Random
    messages: int

    def traffic(self) -> None:
        """Start this turn's traffic, and return part of the way through its deliveries."""
        wanted = self.site.deliveries() + 1 + int(self.messages * self.random.uniform(0, 0.6))
        self.site.publish(self.messages)
        until(lambda: self.site.deliveries() >= wanted, 3, 0.01)

    def pause(self) -> None:
        is_long = self.random.random() < 0.25
        time.sleep(self.random.uniform(1, 2) * ACK_WAIT_SECONDS if is_long else self.random.uniform(0.1, 1))

    def change_routes(self) -> None:
        self.site.configure(self.random.choice([n for n in range(len(ROUTE_SETS)) if n != self.site.route_set]))


def kill(turn: Turn) -> None:
    turn.traffic()
    with turn.site.daemon.killed():
        pass


def server_restart(turn: Turn) -> None:
    turn.traffic()
    turn.site.server.stop()
    turn.pause()
    turn.site.server.start()


def nats_cut(turn: Turn) -> None:
    turn.traffic()
    with refusing([turn.site.proxy]):
        turn.pause()


def store_outage(turn: Turn) -> None:
    with turn.site.store_outage(of_database=turn.random.random() < 0.6):
        turn.traffic()
        turn.pause()


def follower_outage(turn: Turn) -> None:
    turn.site.receiver.refusing = True
    kill(turn)
    turn.pause()
    turn.site.receiver.refusing = False


def reroute_by_reload(turn: Turn) -> bool:
    """Traffic trickles while the daemon checks the new config, so that some is in hand when it takes effect."""
    daemon, deadline = turn.site.daemon, time.monotonic() + 60
    turn.change_routes()
    daemon.ready = False
    daemon.process.send_signal(signal.SIGHUP)
    while not daemon.ready and time.monotonic() < deadline:
        turn.site.publish(max(2, turn.messages // 30))
        time.sleep(0.1)
    return daemon.ready


def reroute_by_restart(turn: Turn) -> None:
    turn.traffic()
    with turn.site.daemon.killed():
        turn.change_routes()


def reroute_with_acks_lost(turn: Turn) -> None:
    """What is stored comes again, and the new routes name another store for it."""
    turn.site.proxy.drop_request(b"$JS.ACK.")
    turn.site.publish(turn.messages)
    turn.site.proxy.tripped.wait(10)
    with turn.site.daemon.killed():
        turn.change_routes()


def reroute_in_outage(turn: Turn) -> None:
    """The daemon dies with one share of its batches stored, and another not."""
    with turn.site.store_outage(of_database=turn.random.random() < 0.6):
        turn.traffic()
        time.sleep(0.5)
        with turn.site.daemon.killed():
            turn.change_routes()
        turn.pause()


Fault = Callable[[Turn], bool | None]
"""Returns False if it did not take effect, which fails the run."""

ALL: dict[str, Fault] = {
    fault.__name__: fault
    for fault in (
        kill,
        server_restart,
        nats_cut,
        store_outage,
        follower_outage,
        reroute_by_reload,
        reroute_by_restart,
        reroute_with_acks_lost,
        reroute_in_outage,
    )
}
