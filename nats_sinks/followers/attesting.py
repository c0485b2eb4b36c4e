"""Has each log's head cosigned or timestamped, and enters that in the log. Its notices are its cursor."""

import asyncio
import time
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from nats_sinks.audit.witnessing.alarms import saved_alarms
from nats_sinks.audit.witnessing.entries import Attestations, Standing
from nats_sinks.audit.witnessing.remote import NotEnrolled, Rollback, Witness, timestamped
from nats_sinks.common.retry import Retrier
from nats_sinks.config.followers import origin_of_url
from nats_sinks.config.model import Config
from nats_sinks.config.witnesses import WitnessConfig
from nats_sinks.errors import CustodyError, IntegrityError
from nats_sinks.followers.follower import FollowerLoop
from nats_sinks.ledger.commit import Commit
from nats_sinks.records.record import Notice, Ref
from nats_sinks.store.state import Alarm

_USUAL_SECONDS = 60.0
_MOST_SAVED_UP = 10.0
_OTHERS_LOG_SECONDS = 70.0
"""Another worker's log is left to that worker for this long."""


class Hooks(NamedTuple):
    """What the attesters of one store share."""

    enter: Callable[[Notice], Awaitable[Ref]]
    turn: asyncio.Lock
    """Each notice names the latest of the others, so one is made and entered at a time."""
    report: Callable[[Standing, bool], None]
    """Told how things stand, and whether there is an alarm."""


class _Pace:
    """Allows an attestation a minute, which are kept for ever. A quiet log saves some up, and so need not wait."""

    def __init__(self) -> None:
        self._used_until = float("-inf")

    def allows(self) -> bool:
        return self._used_until <= time.monotonic()

    def use(self) -> None:
        self._used_until = max(self._used_until, time.monotonic() - _MOST_SAVED_UP * _USUAL_SECONDS) + _USUAL_SECONDS


class AttestingFollower(FollowerLoop):
    poll_seconds = 2.0

    def __init__(self, by: str, config: Config, retrier: Retrier, hooks: Hooks) -> None:
        super().__init__(by, by, config, retrier)
        self._hooks, self._store = hooks, self._tail.store
        self._paces: dict[str, _Pace] = {}
        self._own_log: str | None = None
        self._is_ending = False
        self._alarmed: set[str] = set()
        self._left_alone: set[str] = set()
        """Closed logs that the attester will not sign."""
        self._done_at: dict[str, int] | None = None
        """The sizes of the logs when nothing was waiting."""

    @abstractmethod
    def _attest(self, log: str, head: Commit, known: Attestations) -> str:
        """Return a note of that head or a later one, with the attester's signature."""

    def _compare(self, log: str, head: Commit, known: Attestations) -> None:
        """Raise if the attester contradicts a log that needs no signature now."""

    async def drain(self) -> None:
        self._is_ending = True
        await self.catch_up()

    async def _deliver_all(self) -> dict[str, int]:
        return await self._retry(self._attest_each_log)

    async def _attest_each_log(self) -> dict[str, int]:
        reader = await self._thread.once(self._tail.reader)
        if reader.sizes == self._done_at:
            return reader.sizes
        known, faults = await self._thread.once(partial(Attestations, reader)), list[CustodyError]()
        standing = await self._report(known)
        for log, head in reader.signed_heads().items():
            try:
                note = await self._thread.once(partial(self._attest_if_due, log, head, known))
            except (IntegrityError, NotEnrolled) as error:  # It must not hold the other logs up.
                faults.append(error)
                continue
            if note:
                known = await self._enter(log, note)
        if faults or known.sizes != reader.sizes:
            await self._report(known)
        if faults:
            raise min(faults, key=lambda fault: not isinstance(fault, Rollback))
        self._done_at = None if standing.waiting_entries else reader.sizes
        return reader.sizes

    async def _report(self, known: Attestations) -> Standing:
        sizes = {log: known.size(self.name, log) for log in known.sizes if log not in self._left_alone}
        standing = await self._thread.once(partial(known.standing, self.name, sizes))
        self._hooks.report(standing, bool(self._alarmed))
        return standing

    def _attest_if_due(self, log: str, head: Commit, known: Attestations) -> str | None:
        if log in self._left_alone:
            return None
        try:
            if self._is_due(log, known):
                return self._attest(log, known.head_to_attest(log), known)
            self._compare(log, head, known)
        except (Rollback, NotEnrolled) as error:
            if log in self._store.closed_logs():  # Its break was accepted, and `verify` reports it for ever.
                self._left_alone.add(log)
                return None
            if isinstance(error, Rollback):
                self._alarmed.add(log)
                self._store.state.raise_alarm(Alarm(log, self.name, error.why))
            raise
        return None

    def _is_due(self, log: str, known: Attestations) -> bool:
        standing = known.standing(self.name, {log: known.size(self.name, log)})
        if not standing.waiting_entries:
            return False
        may_be_ours = self._own_log in (None, log) or standing.waiting_seconds >= _OTHERS_LOG_SECONDS
        return self._is_ending or (may_be_ours and self._paces.setdefault(log, _Pace()).allows())

    async def _enter(self, log: str, note: str) -> Attestations:
        def read() -> Attestations:
            return Attestations(self._tail.reader())

        async with self._hooks.turn:
            known = await self._thread.once(read)
            self._own_log = (await self._hooks.enter(known.notice(self.name, log, note))).log
        self._paces.setdefault(log, _Pace()).use()
        return await self._thread.once(read)


class WitnessFollower(AttestingFollower):
    def __init__(self, witness: WitnessConfig, config: Config, retrier: Retrier, hooks: Hooks) -> None:
        super().__init__(witness.verifier.label, config, retrier, hooks)
        self._witness = Witness(witness, self._store.storage)
        self._compared: set[str] = set()

    def _attest(self, log: str, head: Commit, known: Attestations) -> str:
        note = self._witness.cosign(log, head, known.size(self.name, log))
        self._agreed(log)
        return note

    def _compare(self, log: str, head: Commit, known: Attestations) -> None:
        if log not in self._compared or log in self._alarmed:
            self._witness.compare(log, head, known.size(self.name, log))
            self._agreed(log)

    def _agreed(self, log: str) -> None:
        self._compared.add(log)
        self._alarmed.discard(log)
        self._store.state.clear_alarm(log, self.name)

    async def _report(self, known: Attestations) -> Standing:
        """An alarm from before a restart stands while the witness is out of reach."""
        saved = await self._thread.once(partial(saved_alarms, self._store))
        self._alarmed |= {alarm.log for alarm in saved if alarm.by == self.name}
        return await super()._report(known)


class TimestampFollower(AttestingFollower):
    def __init__(self, url: str, config: Config, retrier: Retrier, hooks: Hooks) -> None:
        super().__init__(origin_of_url(url), config, retrier, hooks)
        self._url = url

    def _attest(self, log: str, head: Commit, known: Attestations) -> str:
        return timestamped(self._url, head.checkpoint)
