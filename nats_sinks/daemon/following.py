"""Runs a daemon's followers, and reports how far behind they are."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from nats_sinks.audit.followers import LagMeter
from nats_sinks.audit.witnessing.remote import Rollback
from nats_sinks.common.call_thread import CallThread
from nats_sinks.common.retry import Retrier
from nats_sinks.config.followers import CHECKPOINTS, origin_of_url
from nats_sinks.config.model import Config
from nats_sinks.daemon.observer import Observer
from nats_sinks.daemon.outlet import Outlet, retrier_for
from nats_sinks.daemon.reporter import describe_error
from nats_sinks.daemon.tasks import Tasks, all_of
from nats_sinks.errors import ConfigError, LeftBehind
from nats_sinks.followers.attesting import AttestingFollower, Hooks, TimestampFollower, WitnessFollower
from nats_sinks.followers.checkpoints import CheckpointPublisher
from nats_sinks.followers.follower import FollowerLoop
from nats_sinks.followers.kinds import make_follower, refuse_shared_places
from nats_sinks.jetstream.connection import Connection
from nats_sinks.records.record import Notice, Ref
from nats_sinks.store.plugins import open_store

FAILING_SECONDS = 20.0
"""A drain gives up on a follower that fails and has got no further for this long."""
SILENT_SECONDS = 120.0
"""The same, for one that does not answer."""

_MEASURE_SECONDS = 1.0


class Followers:
    def __init__(self, config: Config, observer: Observer) -> None:
        self._config, self._observer = config, observer
        refuse_shared_places(config)
        self._awaited = [
            make_follower(name, config, retrier_for(f"follower {name}", config, observer)) for name in config.followers
        ]
        """Those that a commit wakes."""
        self._all = list(self._awaited)
        self._attesting: list[AttestingFollower] = []
        followed = dict.fromkeys(follower.store for follower in config.followers.values())
        retrier = retrier_for("lag", config, observer)
        self._measured = {CallThread("lag", retrier): open_store(config.for_store(name)) for name in followed}
        for store in self._measured.values():
            store.ignore_cold_copy()

    def start(self, tasks: Tasks, connection: Connection, outlets: Sequence[Outlet]) -> None:
        """Call it once every store has a log."""
        config = self._config
        if subject := config.ledger.checkpoint_subject:
            retrier = retrier_for(CHECKPOINTS, config, self._observer)
            stores = map(config.for_store, config.store_names)
            self._all += (CheckpointPublisher(connection, subject, store, retrier) for store in stores)
        self._attesting += (follower for outlet in outlets for follower in _attesters_of(outlet, self._observer))
        self._all += self._attesting
        tasks.start(*(follower.follow() for follower in self._all))
        tasks.start(*(self._measure(thread, LagMeter(store)) for thread, store in self._measured.items()))

    def wake(self, store: str) -> None:
        for follower in self._awaited:
            if follower.store_name == store:
                follower.wake()

    async def _measure(self, thread: CallThread, meter: LagMeter) -> None:
        """It has a thread of its own, since the lag matters most when a follower's hangs."""
        while True:
            with suppress(Exception):  # Whoever needs the store or the cursors reports their fault.
                for lag in await thread.once(meter.lags):
                    self._observer.follower(lag)
            await asyncio.sleep(_MEASURE_SECONDS)

    async def drain(self) -> None:
        """Wait until each has all that the logs have now. Raises at the end if any stayed out of reach."""
        faults = dict(zip(self._all, await asyncio.gather(*map(_drain, self._all)), strict=True))
        # Attestations are entries too, which the others are to pass on.
        again = [each for each in self._all if self._attesting and not (faults[each] or each in self._attesting)]
        if said := list(filter(None, [*faults.values(), *await asyncio.gather(*map(_drain, again))])):
            raise LeftBehind("\n".join(dict.fromkeys(said)))

    async def finish(self) -> None:
        """Let each that works catch up. The caller limits the time."""
        working = [follower for follower in self._all if not follower.retrier.holding]
        if working:
            await all_of(*(each.drain() if each in self._attesting else each.catch_up() for each in working))
        if self._attesting and (others := [each for each in working if each not in self._attesting]):
            await all_of(*(each.catch_up() for each in others))

    async def close(self) -> None:
        closing = [thread.close(store.stop) for thread, store in self._measured.items()]
        await asyncio.gather(*closing, *(follower.close() for follower in self._all))


def _attesters_of(outlet: Outlet, observer: Observer) -> Iterator[AttestingFollower]:
    config, store = outlet.config, outlet.store
    if store is None:
        return

    async def enter(notice: Notice) -> Ref:
        await outlet.opened.wait()
        [ref] = await outlet.thread.until_done(partial(store.log.add_notices, [notice]))
        outlet.committed()
        return ref

    def retrier(by: str) -> Retrier:
        of_store = f" of the store {outlet.name}" if config.whole.stores else ""
        return retrier_for(f"witness {by}{of_store}", config, observer)

    hooks = Hooks(enter, asyncio.Lock(), lambda found, alarm: observer.witnessed(outlet.name, found, rollback=alarm))
    for witness in config.ledger.witnesses:
        yield WitnessFollower(witness, config, retrier(witness.verifier.label), hooks)
    if url := config.ledger.timestamp_url:
        yield TimestampFollower(url, config, retrier(origin_of_url(url)), hooks)


async def _drain(follower: FollowerLoop) -> str | None:
    """Return why the follower is not up to date, if it is not."""
    started_at, draining = time.monotonic(), asyncio.create_task(follower.drain())
    try:
        while not (await asyncio.wait([draining], timeout=0.1))[0]:
            fault = follower.fault if follower.retrier.holding else None
            waited = time.monotonic() - max(started_at, follower.progress_at)
            if isinstance(fault, ConfigError | Rollback) or waited > (FAILING_SECONDS if fault else SILENT_SECONDS):
                cause = describe_error(fault) if fault else "It does not answer."
                role = "witness" if isinstance(follower, AttestingFollower) else "follower"
                return f"The messages are stored, but the {role} {follower.name} stays behind. {cause}"
        draining.result()
        return None
    finally:
        draining.cancel()
