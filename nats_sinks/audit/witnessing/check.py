"""The part of `verify` that asks what outsiders have signed."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from nats_sinks.audit.verify import Fault, Verification, Witnessed
from nats_sinks.audit.witnessing.alarms import ask_witnesses, each_once, saved_alarms
from nats_sinks.audit.witnessing.entries import Attestations
from nats_sinks.audit.witnessing.remote import ROLLBACK_ADVICE
from nats_sinks.errors import CustodyError
from nats_sinks.ledger.attestation import Attester, WitnessKey
from nats_sinks.store.reader import OnDamage, Reader
from nats_sinks.store.state import Alarm
from nats_sinks.store.store import Store

QUIET_SECONDS = 3.0
"""A daemon attests a log within this time of its last entry, unless the log has been busy."""
_BUSY_SECONDS = 75.0


class WitnessCheck:
    """Make it before the store is verified: the entries that are there then must be attested."""

    def __init__(self, store: Store, required: Sequence[Attester]) -> None:
        self._store, self._required = store, required
        self._due: Mapping[str, int] = self._reader().sizes if required else {}

    def _reader(self) -> Reader:
        return Reader(self._store.storage, self._store.trusted_keys(), OnDamage.SKIP)

    def add_to(self, result: Verification) -> None:
        alarms = saved_alarms(self._store)
        if self._required:
            known = self._wait_for_daemon()
            for attester in self._required:
                self._require(attester, known, result)
            alarms += self._ask(known, result)
        else:
            with suppress(CustodyError):  # Nothing rests on it, and damage is reported already.
                known = Attestations(self._reader())
                for by in dict.fromkeys([*self._store.config.ledger.attesters, *known.attesters]):
                    result.witnessed.append(Witnessed(self._store.config.store_name, *known.standing(by)))
        for alarm in each_once(*alarms):
            result.add(Fault(alarm.log, f"log {alarm.log}", f"{alarm.why}. {ROLLBACK_ADVICE}"))

    def _wait_for_daemon(self) -> Attestations:
        """While the store is being written, give its daemon the time that it takes to attest what is due."""
        started_at = grown_at = time.monotonic()
        known = Attestations(self._reader())
        while self._may_come_soon(known):
            if time.monotonic() > min(grown_at + QUIET_SECONDS, started_at + _BUSY_SECONDS):
                break
            time.sleep(0.25)
            if (reader := self._reader()).sizes != known.sizes:
                known, grown_at = Attestations(reader), time.monotonic()
        return known

    def _may_come_soon(self, known: Attestations) -> bool:
        for attester in self._required:
            sizes, _ = _signed_by(attester, known)
            late = {log: size for log, size in sizes.items() if known.first_waiting(log, size) < self._due.get(log, 0)}
            if late and known.standing(attester.label, late).waiting_seconds < 2 * _BUSY_SECONDS:
                return True
        return False

    def _require(self, attester: Attester, known: Attestations, result: Verification) -> None:
        sizes, at_ns = _signed_by(attester, known)
        standing = known.standing(attester.label, sizes)
        result.witnessed.append(Witnessed(self._store.config.store_name, *standing, checked=True, last_at_ns=at_ns))
        for each, why in known.contradicted:
            is_behind = self._store.is_copy and each.size > known.sizes.get(each.log, 0)
            if not is_behind and attester.attested_at_ns(each.note) is not None:
                result.add(Fault(each.log, f"log {each.log}", f"{why}, by what {attester.label} has signed"))
        for log, size in self._due.items():
            if log in sizes and (first := known.first_waiting(log, sizes[log])) < size:
                advice = "Check what you gave for it; `nats-sink status CONFIG` says if the daemon is behind"
                result.add(Fault(log, f"log {log}", f"not signed by {attester.label}. {advice}", first, size - 1))

    def _ask(self, known: Attestations, result: Verification) -> list[Alarm]:
        """What is in the store cannot show that the store was cut back to it. Only the witness knows."""
        store = self._store
        keys = {str(each): each.label for each in self._required if isinstance(each, WitnessKey)}
        witnesses = [] if store.is_copy else [each for each in store.config.ledger.witnesses if each.key in keys]
        answers = ask_witnesses(store, self._reader(), known, witnesses)
        for key, by in keys.items():
            if by in answers.unasked or key not in (each.key for each in witnesses):
                why = "This is a copy." if store.is_copy else "It is not in ledger.witnesses."
                result.notes.append(
                    f"{by} was not asked for its latest checkpoint, so it may have seen entries that were cut off "
                    f"the end since. {answers.unasked.get(by, why)}"
                )
        return answers.alarms


def _signed_by(attester: Attester, known: Attestations) -> tuple[dict[str, int], int | None]:
    """Return how far it has signed each log, and when it last signed."""
    sizes, times = dict.fromkeys(known.sizes, 0), []
    for each in known.latest.values():
        if (at_ns := attester.attested_at_ns(each.note)) is not None:
            sizes[each.log] = max(sizes[each.log], each.size)
            times.append(at_ns)
    return sizes, max(times, default=None)
