"""Keeps a replica up to date. Its own heads say how far it has got: the cursors only tell retention and `status`."""

import logging
import time
from contextlib import ExitStack

from nats_sinks.common.retry import Retrier
from nats_sinks.config.model import Config
from nats_sinks.errors import StoreInUse, StoreUnavailable
from nats_sinks.followers.copying import Copier, copying
from nats_sinks.followers.follower import FollowerLoop
from nats_sinks.records.record import Ref
from nats_sinks.store.cursors import Refusal, cursors_of
from nats_sinks.store.plugins import open_store
from nats_sinks.store.reader import Reader
from nats_sinks.store.store import Store

_STEP_SECONDS = 1.0
_FINISH_SECONDS = 2.0
_BUSY_SECONDS = 1.0
_DAMAGED = "it is damaged or absent, in a log that `recover --accept` has closed, so the replica's ends here"

logger = logging.getLogger(__name__)


class _StepIsOver(Exception):
    """Copying goes in short steps, so that neither a stop nor the news of a recovery waits for a backlog."""


def refuse_vanished(replica: Store) -> None:
    """A place that had the replica and is empty may be an unmounted disk. Filling it would pass for a copy."""
    config = replica.config
    cursors = cursors_of(config, config.stands_for)[config.store_name]
    if cursors.has_moved() and not (replica.storage.exists() and replica.storage.logs()):
        raise StoreUnavailable(
            f"The replica {replica.describe()} is gone. Mount it or move it back. "
            f"To make it anew, delete {cursors.directory}."
        )


class ReplicaFollower(FollowerLoop):
    """It holds the replica's lock until a fault, and then starts again with all the checks of `copy`."""

    def __init__(self, name: str, config: Config, retrier: Retrier) -> None:
        super().__init__(name, config.followers[name].target, config, retrier)
        self._config = config.for_store(name)
        self._held = ExitStack()
        self._copier: Copier | None = None
        self._step_at = self._finished_at = self._busy_at = -float("inf")
        self._said: list[str] = []

    async def _deliver_all(self) -> dict[str, int]:
        while (sizes := await self._in_thread(self._step)) is None:
            pass
        return sizes

    def _step(self) -> dict[str, int] | None:
        """Return the source's sizes once there is no more to do for them."""
        copier, self._copier = self._copier, None
        with self._held as held:
            if not (copier := copier or self._begin(held)):
                return self._tail.reader().sizes
            self._step_at = time.monotonic()
            try:
                sizes = copier.catch_up(self._tail.reader, self._written)
                self._list_damage(copier, sizes)
                self._note_sizes(sizes)
            except _StepIsOver:
                sizes = None
            if time.monotonic() - self._finished_at >= _FINISH_SECONDS:
                self._finish(copier)
            self._copier, self._held = copier, held.pop_all()
        return sizes

    def _begin(self, held: ExitStack) -> Copier | None:
        """Return None while another worker, or `copy`, is writing to the replica."""
        if time.monotonic() - self._busy_at < _BUSY_SECONDS:
            return None
        target = held.enter_context(open_store(self._config))
        refuse_vanished(target)
        target.make_replica().probe()  # While it is down, this spares the source its checks.
        try:
            copier = held.enter_context(copying(self._tail.store, target))
        except StoreInUse:
            if not target.storage.is_replica():
                raise
            copier, self._busy_at = None, time.monotonic()
        if copier and copier.result.is_new:
            logger.info("The follower %s made a new replica in %s.", self.name, target.describe())
        sizes = Reader(target.storage, ()).sizes
        target.storage.close()
        self._note_sizes({log: sizes.get(log, 0) for log in self._tail.store.storage.logs()})
        return copier

    def _list_damage(self, copier: Copier, sizes: dict[str, int]) -> None:
        for log, size in copier.result.cut_short.items():
            if self._cursors.size(log) < sizes[log]:
                self._cursors.add_refusals(log, [Refusal(str(Ref(log, size)), None, None, _DAMAGED, time.time_ns())])
                logger.warning("The follower %s has passed entry %s: %s.", self.name, Ref(log, size), _DAMAGED)

    def _note_sizes(self, sizes: dict[str, int]) -> None:
        for log, size in sizes.items():
            self._cursors.move(log, size, also_back=True)

    def _written(self, log: str, size: int) -> None:
        self._move_cursor(log, size)
        if time.monotonic() - self._step_at >= _STEP_SECONDS:
            raise _StepIsOver

    def _finish(self, copier: Copier) -> None:
        unfinished = copier.finish().unfinished
        for sentence in unfinished:
            if sentence not in self._said:
                logger.warning("The follower %s: %s", self.name, sentence)
        self._said, self._finished_at = unfinished, time.monotonic()

    def _release(self) -> None:
        with self._held as held:
            held.callback(super()._release)
            if self._copier:
                self._finish(self._copier)
