"""Admits deliveries. Under a backlog, worker processes take a share.

A worker only computes. Each delivery stays in the daemon until it is answered, and is admitted there if no answer
comes. So losing workers costs only speed.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Coroutine, Iterable
from typing import Any

from msgspec import msgpack

from nats_sinks.admission.admit import Admission
from nats_sinks.daemon.artifacts import Manifests
from nats_sinks.daemon.in_flight import Group, InFlight
from nats_sinks.daemon.workers import SLOT_BYTES, Forker, Worker, usable_cores
from nats_sinks.records.batch import Batch, Derive
from nats_sinks.records.envelope import Delivery
from nats_sinks.records.record import Record

# Large enough to share the cost of each step, and small enough to stay in the processor's cache.
_ADMITTED_AT_ONCE = 32
# A read with fewer is a trickle, or has large messages, which cost as much to hand over as to admit.
_MIN_JOB = 16
_MAX_JOB = 320
# The daemon's own share of the work keeps no more than this busy, and each costs memory.
_MAX_WORKERS = 4
_PATIENCE_SECONDS = 0.5
_FROZEN_SECONDS = 3.0
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 30.0

_encode = msgpack.Encoder().encode
_decode_job = msgpack.Decoder(list[Delivery]).decode
_decode_answer = msgpack.Decoder(Batch).decode

logger = logging.getLogger(__name__)


def worker_count() -> int:
    """Return one for each core besides the daemon's, and at least one."""
    return max(1, min(usable_cores() - 1, _MAX_WORKERS))


class AdmissionPool:
    def __init__(self, admission: Admission, derive: Derive, in_flight: InFlight, workers: int) -> None:
        """With `workers`, make it before `admission` is used, so that each process draws its own salts and keys."""
        self._admission, self._derive, self._in_flight = admission, derive, in_flight
        self.manifests: Manifests | None = None
        self._sent: dict[Worker, deque[Group]] = {}
        """The unanswered groups of each worker that is taking jobs."""
        self._forker: Forker | None = None
        if workers:
            try:
                self._forker = Forker(self._answer, workers)
            except OSError as error:
                logger.warning("Cannot start helper processes (%s), so a backlog will drain more slowly.", error)

    def take(self, deliveries: list[Delivery]) -> None:
        for start in range(0, len(deliveries), _MAX_JOB):
            group = self._in_flight.receive(deliveries[start : start + _MAX_JOB])
            if not self._hand_over(group):
                self._admit_here([group])

    def _admit(self, deliveries: list[Delivery]) -> Batch:
        batch = self._admit_at_once(deliveries[:_ADMITTED_AT_ONCE])
        for start in range(_ADMITTED_AT_ONCE, len(deliveries), _ADMITTED_AT_ONCE):
            batch.extend(self._admit_at_once(deliveries[start : start + _ADMITTED_AT_ONCE]))
        return batch

    def _admit_at_once(self, deliveries: list[Delivery]) -> Batch:
        records = self._admission.admit_all(deliveries)
        if self.manifests:
            deliveries, records = self.manifests.take_out(deliveries, records)
        return Batch.of(records, self._derive, deliveries)

    def _admit_here(self, groups: Iterable[Group]) -> None:
        for group in groups:
            if group.deliveries:
                self._in_flight.admitted(group, self._admit(group.deliveries))

    def _answer(self, job: memoryview) -> bytes:
        """Do one job. It runs in a worker."""
        batch = self._admit(_decode_job(job))
        if Record in map(type, batch.derived):  # Those cannot cross processes, so the destination parses the lines.
            batch.derived = [None] * len(batch)
        return _encode(batch)

    def _hand_over(self, group: Group) -> bool:
        free = [worker for worker in self._sent if worker.has_room]
        if not free or len(group.deliveries) < _MIN_JOB or len(job := _encode(group.deliveries)) > SLOT_BYTES // 2:
            return False
        worker = min(free, key=lambda worker: worker.unanswered)
        worker.send(job)
        self._sent[worker].append(group)
        return True

    def keepers(self) -> list[Coroutine[Any, Any, None]]:
        """Return a coroutine for each worker, which starts it, takes its answers and replaces it."""
        forker = self._forker
        return [self._keep(forker, number) for number in range(forker.count)] if forker else []

    async def _keep(self, forker: Forker, number: int) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            try:
                worker, started_at = forker.start_worker(number), time.monotonic()
            except OSError:
                logger.warning("Cannot start a helper process. Until a restart, a backlog will drain more slowly.")
                return
            with worker:
                logger.warning("A helper process %s. Starting another.", await self._collect(worker))
            if time.monotonic() - started_at > _LONGEST_PAUSE_SECONDS:
                pause = _FIRST_PAUSE_SECONDS
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    async def _collect(self, worker: Worker) -> str:
        """Take a worker's answers for as long as it gives them, and return why it no longer does."""
        sent = self._sent[worker] = deque()
        silent_seconds = 0.0
        while silent_seconds < _FROZEN_SECONDS:
            had_work = bool(sent)
            try:
                answers = await worker.receive(_PATIENCE_SECONDS)
            except EOFError:
                self._pass_over(worker)
                return "has ended"
            if answers:
                silent_seconds, self._sent[worker] = 0.0, sent
                for answer in answers:
                    self._take_answer(sent.popleft(), answer)
            elif answers is None and had_work:
                silent_seconds += _PATIENCE_SECONDS
                self._pass_over(worker)
        return "is frozen"

    def _take_answer(self, group: Group, answer: memoryview) -> None:
        if answer and group.deliveries:
            self._in_flight.admitted(group, _decode_answer(answer))
        else:
            self._admit_here([group])

    def _pass_over(self, worker: Worker) -> None:
        """Do a worker's jobs here, and give it no more until it answers."""
        self._admit_here(self._sent.pop(worker, ()))

    def close(self) -> None:
        if self._forker:
            self._forker.close()
