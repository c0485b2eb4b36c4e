"""Whether a writer may carry on from what a store holds. It must never sign over damage, a rollback or a copy."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from nats_sinks.errors import IntegrityError, StoreInUse
from nats_sinks.ledger.commit import Commit
from nats_sinks.ledger.note import Verifier
from nats_sinks.records.record import NOTICE_PREFIX, Notice
from nats_sinks.store.checks import read_batch
from nats_sinks.store.identity import Identity, describe_foreign, identify, is_table
from nats_sinks.store.state import SavedCheckpoint, State
from nats_sinks.store.storage import Storage

_DISPLACED = "a place that another store has taken"

_LAST_BATCHES = 8


class Break(NamedTuple):
    log: str
    why: str
    expected: str | None
    """The checkpoint in the state directory."""
    found: str | None
    """The last checkpoint in the store."""


@dataclass(frozen=True)
class Consent:
    """What the operator has allowed, with `recover`."""

    accept: bool = False
    """Close broken logs, and go on in a new one."""
    moved: bool = False
    """This place is the store from now on, even if the last one still has it."""
    damaged: frozendict[str, str] = frozendict()
    """Logs to close because old entries are damaged for good, each with its first fault."""


class Continuity:
    """The checks before a writer's first commit. Making one changes nothing."""

    def __init__(self, storage: Storage, state: State, consent: Consent = Consent()) -> None:
        self.storage, self.state, self._consent = storage, state, consent
        self.identity: Identity = identify(storage, state.saved_checkpoints())
        self._accepted = {log for log, saved in self.identity.saved.items() if saved.closed}
        self.closed = self._accepted | self.identity.closed
        """No writer adds to these. Only the state directory's word spares one its checks."""
        for log, why in self.identity.foreign.items():
            raise IntegrityError(f"Cannot write to {storage.describe()}. {describe_foreign(log, why)}.")
        if not consent.moved:
            self._refuse_copy()
        elif self.identity.elsewhere and self.identity.id and state.is_running(self.identity.id):
            raise StoreInUse(
                f"A daemon still writes to this store in {self.identity.elsewhere[0].locations[0]}, so the two would "
                f"grow apart. Stop it, bring {storage.describe()} up to date, and run this again."
            )

    def _refuse_copy(self) -> None:
        """Writing to a copy would fork the signed log, and make the original look rolled back."""
        if self.storage.is_replica():
            raise IntegrityError(
                f"{self.storage.describe()} is a replica, and only `nats-sink copy` writes to it. "
                "If it is to replace the original, run `nats-sink recover CONFIG --moved`."
            )
        for saved in self.identity.elsewhere:
            original = saved.locations[0]
            is_there = self.storage.has_log_at(original, saved.log)
            if is_there is None and original != _DISPLACED:  # What cannot be seen from here may still be there.
                is_there = saved.store is not None or is_table(original)
            if is_there:
                raise IntegrityError(
                    f"{self.storage.describe()} is a copy of the store in {original}, and a copy is never written. "
                    "If it is that store under another name, or is to replace it, run "
                    "`nats-sink recover CONFIG --moved`."
                )

    def breaks(self, known: Sequence[tuple[str, str]] = ()) -> list[Break]:
        """Return the broken logs if the operator accepts them, and otherwise raise for the first.

        `known` has logs that the caller found broken, each with why.
        """
        reasons = dict(self.identity.rollbacks(self.storage)) | dict(known)
        heads = {log: self.storage.head(log) for log in self.storage.logs()}
        # The keys are read last: a worker that starts with us makes its key before its first commit.
        trusted, has_key = self.state.trusted_keys(), self.state.signer() is not None
        for log, head in heads.items():
            if head and log not in reasons and log not in self._accepted:
                lost_key = f"its signing key, {self.state.key_file}, is missing"
                if why := self._head_fault(log, head, trusted) if has_key else lost_key:
                    reasons[log] = why
        # A witness's word alone stops no writer, or any witness could stop the daemon.
        for alarm in self.state.alarms() if self._consent.accept else ():
            if alarm.log in heads and alarm.log not in self.closed:
                reasons.setdefault(alarm.log, alarm.why)
        if reasons and not self._consent.accept:
            raise self.refusal(*min(reasons.items()))
        breaks = []
        for log, why in sorted({**self._consent.damaged, **reasons}.items()):
            saved, head = self.identity.saved.get(log), heads.get(log)
            breaks.append(Break(log, why, saved.checkpoint if saved else None, head.checkpoint if head else None))
        return breaks

    def require_sound_head(self, log: str, head: Commit) -> None:
        if why := self._head_fault(log, head, self.state.trusted_keys()):
            raise self.refusal(log, why)

    def _head_fault(self, log: str, head: Commit, trusted: list[Verifier]) -> str | None:
        try:
            head.verify(log, trusted)
        except ValueError as error:
            return f"its last commit fails: {error}"
        # A clean stop ends with notices, so go back to the last messages.
        commit: Commit | None = head
        for _ in range(_LAST_BATCHES):
            if commit is None:
                break
            batch = read_batch(self.storage, log, commit.size - 1)
            if batch is None or batch.commit != commit:
                return f"its last batch, up to entry {commit.size - 1}, does not match its checkpoint"
            ends_in_notice = batch.before.size and batch.lines[-1].startswith(NOTICE_PREFIX)
            commit = self.storage.commit_before(log, batch.before.size) if ends_in_notice else None
        return None

    def refusal(self, log: str, why: str) -> IntegrityError:
        return IntegrityError(
            f"Cannot go on with log {log} in {self.storage.describe()}: {why}. Put back the right store, key or state "
            f"directory ({self.state.directory}); `nats-sink verify CONFIG` shows more. After a deliberate restore "
            "or a lost key, run `nats-sink recover CONFIG --accept`."
        )

    def opening_notices(self, log: str, store_id: str, breaks: list[Break]) -> list[Notice]:
        """Return what the writer of `log` commits first. Discontinuities go into a new log, never a broken one."""
        notices = []
        if log not in self.identity.named:
            others = [each for each in self.storage.logs() if each != log]
            notices.append(Notice.of("store", id=store_id, adopts=others))
        return notices + [Notice.of("discontinuity", **each._asdict()) for each in breaks]

    def settle(self, store_id: str, breaks: list[Break]) -> list[str]:
        """Save where the store is and which logs are closed. Call it once the opening notices are committed.

        Returns what to tell the operator.
        """
        locations, done = self.storage.locations(), []
        # Another store that was here may live on elsewhere, so its checkpoints stay, and only lose their place.
        displaced = {log: saved for log, saved in self.identity.saved.items() if saved.store not in (None, store_id)}
        for saved in displaced.values():
            self.state.save_checkpoint(replace(saved, locations=(_DISPLACED,)))
        for each in breaks:
            if each.log not in displaced:
                self.state.save_checkpoint(SavedCheckpoint(each.log, store_id, locations, each.found, closed=True))
            done.append(f"Closed log {each.log} and recorded the discontinuity: {each.why}.")
        for log, saved in self.state.saved_checkpoints().items():
            is_ours = log in self.identity.saved and log not in displaced
            if is_ours and (saved.store, saved.locations) != (store_id, locations):
                self.state.save_checkpoint(replace(saved, store=store_id, locations=locations))
        if self.identity.elsewhere:
            before = self.identity.elsewhere[0].locations[0]
            done.append(f"The store is now in {self.storage.describe()}, and no longer in {before}.")
        return done
