"""The faults. Each strikes while traffic flows, and mends what it broke."""

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from random import Random

from campaign.full.marked import ROUTE_SETS
from campaign.full.operator import Command, Operator
from campaign.full.site import Site
from campaign.leg import ACK_WAIT_SECONDS, refusing
from campaign.waiting import until

_DELIVERY_BYTES = 130


@dataclass
class Turn:
    site: Site
    operator: Operator
    random: Random
    messages: int

    def traffic(self) -> None:
        """Start this turn's traffic, and return part of the way through its deliveries."""
        link = self.site.links["nats"]
        wanted = link.bytes_received + _DELIVERY_BYTES * self.messages * self.random.uniform(0.05, 0.6)
        self.site.publish(self.messages)
        until(lambda: link.bytes_received >= wanted, 3, 0.01)

    def pause(self) -> None:
        """Sleep, mostly briefly, and sometimes long enough for redeliveries."""
        is_long = self.random.random() < 0.1
        time.sleep(self.random.uniform(1, 1.5) * ACK_WAIT_SECONDS if is_long else self.random.uniform(0.05, 0.5))

    def change_routes(self) -> None:
        others = [each for each in range(len(ROUTE_SETS)) if each != self.site.periods[-1].route_set]
        self.site.configure(self.random.choice(others))

    def restart_with_other_routes(self) -> None:
        with self.site.daemon.killed():
            self.change_routes()
            self.site.end_earlier_routes()

    def kill_at_work(self, command: Command, sign: str) -> bool:
        """Kill a command soon after a store has a file that shows such work, or else at some other point."""

        def is_time() -> bool:
            return not command.is_alive() or any(self.site.directory.glob(f"*/store/{sign}"))

        self.traffic()
        until(is_time, self.random.uniform(1, 5), 0.01)
        time.sleep(self.random.uniform(0, 0.05))
        return command.kill()


def kill(turn: Turn) -> None:
    turn.traffic()
    with turn.site.daemon.killed():
        pass


def terminate(turn: Turn) -> None:
    turn.traffic()
    turn.site.daemon.terminate()


def freeze(turn: Turn) -> None:
    turn.traffic()
    process = turn.site.daemon.process
    process.send_signal(signal.SIGSTOP)
    turn.pause()
    process.send_signal(signal.SIGCONT)


def server_kill(turn: Turn) -> None:
    turn.traffic()
    turn.site.server.process.kill()
    turn.site.server.process.wait()
    turn.site.server.start()


def bucket_kill(turn: Turn) -> None:
    link = turn.site.links["bucket"]
    sent = link.bytes_sent
    turn.traffic()
    until(lambda: link.bytes_sent > sent, 1, 0.005)
    turn.site.minio.kill()
    turn.site.minio.start()


def database_kill(turn: Turn) -> None:
    turn.traffic()
    turn.site.database.kill()
    turn.site.database.start()


def _cut(link: str, turn: Turn) -> None:
    turn.traffic()
    with refusing([turn.site.links[link]]):
        turn.pause()


def _stall(link: str, turn: Turn) -> None:
    turn.traffic()
    turn.site.links[link].stall()
    turn.pause()
    turn.site.links[link].resume()


def _reply_lost(link: str, request: bytes, turn: Turn) -> bool:
    proxy = turn.site.links[link]
    proxy.drop_reply_after(request)
    turn.traffic()
    return bool(proxy.tripped.wait(2))


def disk_full(turn: Turn) -> None:
    with turn.site.store_outage(of_database=False):
        turn.traffic()
        turn.pause()


def http_refuses(turn: Turn) -> None:
    turn.site.receiver.refusing = True
    turn.traffic()
    turn.pause()
    turn.site.receiver.refusing = False


def retention_with_followers_down(turn: Turn) -> None:
    """Records expire that no follower has."""
    with refusing([link for name, link in turn.site.links.items() if name in ("http", "replica")]):
        turn.traffic()
        time.sleep(1.5)
        turn.operator.running("retention apply", "--yes").join(4)


def retention_killed(turn: Turn) -> bool:
    return turn.kill_at_work(turn.operator.running("retention apply", "--yes"), "*.erasing")


def archive_killed(turn: Turn) -> bool:
    return turn.kill_at_work(turn.operator.running("archive"), "*.partial")


def hold_killed(turn: Turn) -> bool:
    """It is killed once it has reached one store, and perhaps not the others."""
    copies = partial((turn.site.directory / "state/holds").glob, "*/*.json")
    before, command = set(copies()), turn.operator.release_hold() or turn.operator.add_hold()
    turn.traffic()
    until(lambda: set(copies()) != before or not command.is_alive(), 10, 0.01)
    return command.kill() and "Placed" not in command.output


def reroute_by_reload(turn: Turn) -> bool:
    """Traffic trickles while the daemon checks the new config, so that some is in hand when it takes effect."""
    daemon, deadline, left = turn.site.daemon, time.monotonic() + 60, turn.messages
    said = turn.site.log.stat().st_size
    turn.change_routes()
    daemon.ready = False
    daemon.process.send_signal(signal.SIGHUP)
    while not daemon.ready and time.monotonic() < deadline:
        if b"Refused the new config" in turn.site.log.read_bytes()[said:]:
            daemon.ready = True
            return False
        turn.site.publish(left // 20)
        left -= left // 20
        time.sleep(0.1)
    if daemon.ready:
        turn.site.end_earlier_routes()
    return daemon.ready


def reroute_by_restart(turn: Turn) -> None:
    turn.traffic()
    turn.restart_with_other_routes()


def reroute_with_acks_lost(turn: Turn) -> None:
    """What is stored comes again, and the new routes name another store for it."""
    turn.site.links["nats"].drop_request(b"$JS.ACK.ALPHA.")
    turn.site.publish(turn.messages)
    turn.site.links["nats"].tripped.wait(10)
    turn.restart_with_other_routes()


def reroute_in_outage(turn: Turn) -> None:
    """The daemon dies with one share of its batches stored, and another not."""
    with turn.site.store_outage(of_database=turn.random.random() < 0.6):
        turn.traffic()
        time.sleep(0.5)
        turn.restart_with_other_routes()
        turn.pause()


Fault = Callable[[Turn], bool | None]
"""Returns False if it did not take effect, and is then not counted."""

# Starting a process costs as much as several thousand messages, so the faults that need one are rarer.
_PLAIN: dict[Fault, int] = {
    kill: 6,
    terminate: 1,
    freeze: 8,
    server_kill: 2,
    bucket_kill: 2,
    disk_full: 5,
    http_refuses: 6,
    retention_with_followers_down: 1,
    retention_killed: 3,
    archive_killed: 2,
    hold_killed: 2,
    reroute_by_reload: 2,
    reroute_by_restart: 1,
    reroute_with_acks_lost: 2,
    reroute_in_outage: 1,
}
ANY_SITE: dict[str, tuple[Fault, int]] = {
    **{fault.__name__: (fault, weight) for fault, weight in _PLAIN.items()},
    "nats_cut": (partial(_cut, "nats"), 6),
    "nats_stall": (partial(_stall, "nats"), 7),
    "bucket_cut": (partial(_cut, "bucket"), 6),
    "bucket_stall": (partial(_stall, "bucket"), 4),
    "upload_reply_lost": (partial(_reply_lost, "bucket", b"NCZ1"), 3),
    "http_cut": (partial(_cut, "http"), 5),
    "http_reply_lost": (partial(_reply_lost, "http", b"POST /"), 5),
}
ALL: dict[str, tuple[Fault, int]] = {
    **ANY_SITE,
    "database_kill": (database_kill, 1),
    "database_cut": (partial(_cut, "database"), 5),
    "database_stall": (partial(_stall, "database"), 4),
    "commit_reply_lost": (partial(_reply_lost, "database", b"COMMIT\0"), 4),
    "replica_cut": (partial(_cut, "replica"), 4),
    "replica_reply_lost": (partial(_reply_lost, "replica", b"COMMIT\0"), 2),
}
