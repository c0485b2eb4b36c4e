"""Admits deliveries. Under a backlog, worker processes take a share.

A worker only computes. Each delivery stays in the daemon until it is answered, and is admitted there if no answer
comes. So losing workers costs only speed.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Coroutine, Iterable, Sequence
from typing import Any, NamedTuple

from msgspec import msgpack

from nats_sinks.admission.routes import Router
from nats_sinks.common.cores import usable_cores
from nats_sinks.daemon.artifacts import Manifests
from nats_sinks.daemon.in_flight import Group, InFlight
from nats_sinks.daemon.workers import SLOT_BYTES, Forker, Worker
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
_decode_answer = msgpack.Decoder(list[Batch]).decode

logger = logging.getLogger(__name__)


def worker_count() -> int:
    """Return one for each core besides the daemon's, and at least one."""
    return max(1, min(usable_cores() - 1, _MAX_WORKERS))


class Intake(NamedTuple):
    """Where one source's messages go once they are admitted."""

    in_flight: InFlight
    manifests: list[Manifests]
    """For each store, if artifacts are kept."""


class _Job(NamedTuple):
    group: Group
    intake: Intake


class AdmissionPool:
    def __init__(self, router: Router, derives: Sequence[Derive], workers: int) -> None:
        """With `workers`, make it before `router` is used, so that each process draws its own salts and keys."""
        self._router, self._derives = router, derives
        self._sent: dict[Worker, deque[_Job]] = {}
        """The unanswered jobs of each worker that is taking any."""
        self._forker: Forker | None = None
        if workers:
            try:
                self._forker = Forker(self._answer, workers)
            except OSError as error:
                logger.warning("Cannot start helper processes (%s), so a backlog will drain more slowly.", error)

    def take(self, deliveries: list[Delivery], intake: Intake) -> None:
        for start in range(0, len(deliveries), _MAX_JOB):
            job = _Job(intake.in_flight.receive(deliveries[start : start + _MAX_JOB]), intake)
            if not self._hand_over(job):
                self._admit_here([job])

    def _admit(self, deliveries: list[Delivery], manifests: Sequence[Manifests] = ()) -> list[Batch]:
        """Return a batch for each store."""
        at_once = _ADMITTED_AT_ONCE * min(len(self._derives), 2)  # Routes split a group.
        batches = self._admit_at_once(deliveries[:at_once], manifests)
        for start in range(at_once, len(deliveries), at_once):
            more = self._admit_at_once(deliveries[start : start + at_once], manifests)
            for batch, its_more in zip(batches, more, strict=True):
                batch.extend(its_more)
        return batches

    def _admit_at_once(self, deliveries: list[Delivery], manifests: Sequence[Manifests]) -> list[Batch]:
        shares = self._router.admit_all(deliveries)
        if manifests:
            shares = [each.take_out(*share) for each, share in zip(manifests, shares, strict=True)]
        return [Batch.of(records, derive, own) for (own, records), derive in zip(shares, self._derives, strict=True)]

    def _admit_here(self, jobs: Iterable[_Job]) -> None:
        for group, intake in jobs:
            if group.deliveries:
                intake.in_flight.admitted(group, *self._admit(group.deliveries, intake.manifests))

    def _answer(self, job: memoryview) -> bytes:
        """Do one job. It runs in a worker."""
        batches = self._admit(_decode_job(job))
        for batch in batches:
            if Record in map(type, batch.derived):  # Those cannot cross processes, so the sink's lines are parsed.
                batch.derived = [None] * len(batch)
        return _encode(batches)

    def _hand_over(self, job: _Job) -> bool:
        free, deliveries = [worker for worker in self._sent if worker.has_room], job.group.deliveries
        if not free or len(deliveries) < _MIN_JOB or len(encoded := _encode(deliveries)) > SLOT_BYTES // 2:
            return False
        worker = min(free, key=lambda worker: worker.unanswered)
        worker.send(encoded)
        self._sent[worker].append(job)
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

    def _take_answer(self, job: _Job, answer: memoryview) -> None:
        if answer and job.group.deliveries:
            job.intake.in_flight.admitted(job.group, *_decode_answer(answer))
        else:
            self._admit_here([job])

    def _pass_over(self, worker: Worker) -> None:
        """Do a worker's jobs here, and give it no more until it answers."""
        self._admit_here(self._sent.pop(worker, ()))

    def close(self) -> None:
        if self._forker:
            self._forker.close()
