"""Admits deliveries into the intake, in order. Under a backlog, a helper process takes a share.

The helper only computes. Each delivery stays here until it is answered, and is admitted here if no answer comes.
"""

import asyncio
import logging
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from msgspec import msgpack

from nats_sinks.admission.admit import Admission
from nats_sinks.config.model import Config
from nats_sinks.daemon.artifacts import Manifests
from nats_sinks.daemon.helper import SLOT_BYTES, SLOTS, Helper
from nats_sinks.daemon.intake import Intake
from nats_sinks.records.envelope import Delivery
from nats_sinks.records.packed import Packed, pack

# Large enough to share the cost of each step, and small enough to stay in the processor's cache.
_GROUP = 32
# A read with fewer is a trickle, or has large messages, which cost as much to hand over as to admit.
_MIN_JOB = 16
_MAX_JOB = 320
_MAX_QUEUED = 3 * SLOTS
_PATIENCE_SECONDS = 0.5

_encode = msgpack.Encoder().encode
_decode_job = msgpack.Decoder(list[Delivery]).decode
_decode_answer = msgpack.Decoder(list[Packed]).decode

logger = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class _Job:
    deliveries: list[Delivery]
    result: list[Packed] | None = None


class AdmissionPool:
    def __init__(self, config: Config, digest_key: bytes | None, intake: Intake, *, with_helper: bool) -> None:
        self.admission = Admission(config, digest_key)
        self.manifests: Manifests | None = None
        self._intake = intake
        self._queue: deque[_Job] = deque()
        self._sent: deque[_Job] = deque()
        self._helper: Helper | None = None
        if with_helper and not config.artifacts:  # Manifests wait in this process for their objects.
            try:
                # Before anything is admitted, so that each process draws its own salts and data keys.
                self._helper = Helper(lambda job: _encode(self._admit(_decode_job(job))))
            except OSError as error:
                logger.warning("Cannot start the helper process (%s), so a backlog will drain more slowly.", error)

    def take(self, deliveries: list[Delivery]) -> None:
        for start in range(0, len(deliveries), _MAX_JOB):
            self._queue.append(job := _Job(deliveries[start : start + _MAX_JOB]))
            if not self._hand_over(job):
                job.result = self._admit(job.deliveries)
            self._pass_on(leaving=_MAX_QUEUED)

    def held(self) -> list[Delivery]:
        return [delivery for job in self._queue for delivery in job.deliveries]

    def count(self) -> int:
        return sum([len(job.deliveries) for job in self._queue])

    def _admit(self, deliveries: list[Delivery]) -> list[Packed]:
        packed: list[Packed] = []
        for start in range(0, len(deliveries), _GROUP):
            records = self.admission.admit_all(group := deliveries[start : start + _GROUP])
            packed += pack(*self.manifests.take_out(group, records)) if self.manifests else pack(group, records)
        return packed

    def _hand_over(self, job: _Job) -> bool:
        if not (self._helper and self._helper.has_room and len(job.deliveries) >= _MIN_JOB):
            return False
        if len(data := _encode(job.deliveries)) > SLOT_BYTES // 2:
            return False
        self._helper.send(data)
        self._sent.append(job)
        return True

    def _pass_on(self, *, leaving: int) -> None:
        """Move what is ready to the intake, and wait for no more jobs than `leaving`."""
        while self._queue and (self._queue[0].result is not None or len(self._queue) > leaving):
            job = self._queue[0]
            self._intake.add(self._admit(job.deliveries) if job.result is None else job.result)
            self._queue.popleft()
            job.deliveries, job.result = [], None  # A stalled helper's jobs are kept until it answers.

    async def collect(self) -> None:
        """Take the helper's answers for as long as it lives."""
        if (helper := self._helper) is None:
            return
        loop, answered = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(helper.answers, answered.set)
        try:
            while True:
                await self._collect_some(helper, answered)
        except EOFError:
            logger.warning("The helper process has ended. Until a restart, a backlog will drain more slowly.")
        finally:
            loop.remove_reader(helper.answers)
        self.close()
        self._pass_on(leaving=0)

    async def _collect_some(self, helper: Helper, answered: asyncio.Event) -> None:
        oldest = self._queue[0] if self._queue else None
        with suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                await answered.wait()
        timed_out = not answered.is_set()
        answered.clear()
        for answer in helper.receive():
            job = self._sent.popleft()
            job.result = _decode_answer(answer) if answer else self._admit(job.deliveries)
        stalled = timed_out and oldest in self._queue
        self._pass_on(leaving=0 if stalled else _MAX_QUEUED)

    def close(self) -> None:
        if helper := self._helper:
            self._helper = None
            helper.close()
