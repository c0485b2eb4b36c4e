"""Checks every line of every log against its signed checkpoints, a batch at a time."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from operator import itemgetter
from typing import Any

from msgspec import Struct, field

from nats_sinks.audit import receipts
from nats_sinks.audit.damage import locate
from nats_sinks.audit.logs import LogReader
from nats_sinks.errors import CustodyError, IntegrityError, StoreUnavailable
from nats_sinks.ledger.commit import Commit, decode_commit, hints_of, log_of
from nats_sinks.ledger.note import Checkpoint, UnknownKey, Verifier, verify_note
from nats_sinks.ledger.tree import Tree
from nats_sinks.records.record import Artifact, Entry, Notice, Record, Ref, Tombstone, decode_entry
from nats_sinks.store.artifact_files import ArtifactFiles
from nats_sinks.store.continuity import contradiction, leaves_of
from nats_sinks.store.contract import Batch, Store

NO_EARLIER_CHECKPOINT = "There is no earlier checkpoint to compare with, so entries cut off the end would not show."
MAX_FAULTS = 10_000
_WRITER_GRACE_SECONDS = 1.5


class Fault(Struct):
    log: str | None
    place: str
    what: str
    first: int | None = None
    last: int | None = None
    """The entries that are affected, if it is known which."""

    def __str__(self) -> str:
        entries = f"entry {self.first}" if self.first == self.last else f"entries {self.first}-{self.last}"
        return f"{self.place}: {self.what}" if self.first is None else f"{self.place}: {entries}: {self.what}"


class LogSummary(Struct):
    log: str
    entries: int = 0
    checkpoint: str | None = None


class Verification(Struct):
    ok: bool = True
    records: int = 0
    erased: int = 0
    artifacts: int = 0
    set_aside: int = 0
    checkpoints_matched: int = 0
    logs: list[LogSummary] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    faults_not_listed: int = 0
    discontinuities: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def add(self, fault: Fault) -> None:
        """The same fault in neighbouring entries is one range."""
        self.ok = False
        before = self.faults[-1] if self.faults else None
        if before and (before.log, before.what) == (fault.log, fault.what) and before.last is not None:  # noqa: SIM102
            if fault.first in (before.last, before.last + 1):
                before.last = fault.last
                return
        if len(self.faults) < MAX_FAULTS:
            self.faults.append(fault)
        else:
            self.faults_not_listed += 1


class _LogCheck:
    def __init__(
        self,
        store: Store,
        log: str,
        trusted: Sequence[Verifier],
        result: Verification,
        artifacts: ArtifactFiles | None,
        logs: list[str],
    ) -> None:
        self._artifacts = artifacts
        self._store, self._log, self._trusted, self._result = store, log, trusted, result
        self._tree = Tree()
        self._reader, self._logs = LogReader(store), logs
        self._receipt = lru_cache(16)(self._read_receipt)
        self._cross_check = store.cross_check(log)
        self.summary = LogSummary(log)
        self.untrusted: Fault | None = None
        """Batches that are whole, but signed by a key that we do not know."""
        self.untrusted_discontinuities: list[dict[str, Any]] = []

    def _fault(self, place: str, what: str, first: int | None = None, last: int | None = None) -> None:
        self._result.add(Fault(self._log, place, what, first, last))

    def run(self, progress: Callable[[int], None]) -> None:
        unsigned: Batch | None = None
        for batch in self._store.batches(self._log):
            if unsigned:
                self._unsigned(unsigned)
            if (unsigned := None if batch.commit is not None else batch) is None:
                self._check(batch)
            progress(len(batch.lines))
        if unsigned and not self._being_written():
            self._unsigned(unsigned)
        for what in self._cross_check.finish():
            self._fault(f"log {self._log}", what)

    def _being_written(self) -> bool:
        deadline = time.monotonic() + _WRITER_GRACE_SECONDS
        while not ((head := self._store.head(self._log)) and head.size > self._tree.size):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        return True

    def _unsigned(self, batch: Batch) -> None:
        cause = "They were added, or a crash cut a batch short, which the next start sets aside"
        self._fault(batch.place(0), f"no checkpoint signs the {len(batch.lines)} lines from here on. {cause}")

    def _check(self, batch: Batch) -> None:
        start, leaves = self._tree.size, leaves_of(batch.lines)
        grown = self._tree.extended(leaves)
        commit = decode_commit(batch.commit or b"")
        commit_place = batch.place(len(batch.lines))
        try:
            if commit is None:
                raise ValueError("it is malformed")
            trusted = self._is_trusted(commit, commit_place)
        except ValueError as error:
            self._fault(commit_place, f"the commit fails: {error}", start, max(start, grown.size - 1))
            self._tree = grown
            return
        # Carry on from the signed tree, so that damage here hides none further on.
        self._tree = commit.tree()
        self.summary.entries, self.summary.checkpoint = commit.size, commit.checkpoint
        if grown != self._tree or not leaves:
            for damage in locate(batch, leaves, commit, start):
                self._fault(damage.place, damage.what, damage.first, damage.last)
            return
        if commit.first > start and commit.hints and commit.hints == hints_of(leaves[commit.first - start :]):
            place = f"before {batch.place(commit.first - start)}"
            self._fault(place, "their commit was removed", start, commit.first - 1)
        elif commit.hints != hints_of(leaves):
            self._fault(commit_place, "the commit was edited", start, commit.size - 1)
        for at, lines in batch.parts():
            for what in self._cross_check.check(batch, at, self._read(batch, start, at, lines, trusted)):
                self._fault(f"log {self._log}", what)

    def _is_trusted(self, commit: Commit, place: str) -> bool:
        try:
            commit.verify(self._log, self._trusted)
        except UnknownKey as error:
            self.untrusted = self.untrusted or Fault(self._log, place, f"the commit fails: {error}", commit.first)
            self.untrusted.last = commit.size - 1
            return False
        return True

    def _read(self, batch: Batch, start: int, at: int, lines: list[bytes], trusted: bool) -> list[Entry]:
        entries: list[Entry] = []
        for index, entry in enumerate(map(decode_entry, lines), start + at):
            if entry is None or entry.log_index != index:
                self._fault(batch.place(index - start), "not an entry that this version can read", index, index)
                continue
            entries.append(entry)
            if type(entry) is not Notice:
                self._result.records += 1
                if type(entry) is Tombstone:
                    self._result.erased += 1
                    if not receipts.is_covered(
                        self._receipt(entry.receipt), self._log, entry, batch.lines[index - start]
                    ):
                        self._fault(batch.place(index - start), "erased without a receipt", index, index)
                elif type(entry) is Record and entry.artifact and entry.status != "quarantined":
                    self._scrub(entry.artifact, index)
            elif entry.kind == "set_aside":  # Else a restart would hush up lines that someone appended.
                self._result.set_aside += 1
            elif entry.kind == "discontinuity":
                found = self._result.discontinuities if trusted else self.untrusted_discontinuities
                found.append({**entry.data, "accepted_at_ns": entry.stored_at_ns})
        return entries

    def _read_receipt(self, ref: Ref) -> receipts.Covered:
        """Its log may be newer than this run, so its signature is checked here."""
        try:
            batch = self._reader.batch_of(ref)
            with suppress(*[UnknownKey] * (ref.log in self._logs)):  # That log's own check judges its key.
                batch.commit.verify(ref.log, self._trusted)
        except StoreUnavailable:
            raise
        except (CustodyError, ValueError):
            return frozenset()
        return receipts.covered_by(decode_entry(self._reader.line(ref)))

    def _scrub(self, artifact: Artifact, index: int) -> None:
        self._result.artifacts += 1
        if self._artifacts and (what := self._artifacts.fault(artifact)) and not self._erased_since(index):
            self._fault(str(self._artifacts.path(artifact.sha256)), f"its artifact {what}", index, index)

    def _erased_since(self, index: int) -> bool:
        """Retention may have taken the record and its artifact after we read the record."""
        try:
            entry = decode_entry(line := LogReader(self._store).line(Ref(self._log, index)))
        except IntegrityError:
            return False
        return type(entry) is Tombstone and receipts.is_covered(self._receipt(entry.receipt), self._log, entry, line)


def verify(
    store: Store,
    keys: Sequence[Verifier] = (),
    progress: Callable[[int], None] = lambda entries: None,
    artifacts: ArtifactFiles | None = None,
    checkpoints: Sequence[str] = (),
) -> Verification:
    """Trusts `keys` alone if there are any, else those of the config and the state directory."""
    result = Verification()
    trusted = list(keys) or store.state.trusted_keys()
    for note in checkpoints:
        _compare_with_checkpoint(store, note, trusted, result)
    _compare_with_state(store, result)
    logs = store.logs()
    checks = [_LogCheck(store, log, trusted, result, artifacts, logs) for log in logs]
    for check in checks:
        check.run(progress)
        result.logs.append(check.summary)
    # After a lost key, a discontinuity under the new key vouches for where the old log ended.
    pinned = {each["found"] for each in result.discontinuities}
    for check in checks:
        if check.untrusted and check.summary.checkpoint in pinned:
            result.notes.append(f"Log {check.summary.log} is whole only as of its discontinuity: its key is unknown.")
            result.discontinuities += check.untrusted_discontinuities
        elif check.untrusted:
            result.add(check.untrusted)
    result.discontinuities.sort(key=itemgetter("accepted_at_ns"))
    if result.artifacts and not artifacts:
        result.notes.append(f"{result.artifacts} artifacts were not checked, as the config has no `artifacts`.")
    if result.set_aside:
        result.notes.append(f"Unsigned tails that recovery moved out of a log, to set-aside/: {result.set_aside}.")
    for stray in store.strays():
        result.add(Fault(None, stray, "belongs to no log. Move it out of the store"))
    if not checks and result.ok:
        result.add(Fault(None, store.describe(), "holds no log. Check the config's `sink`, or run the daemon first"))
    return result


def _compare_with_checkpoint(store: Store, note: str, trusted: Sequence[Verifier], result: Verification) -> None:
    """Every batch is checked against the one before it, so a match shows that the log only grew since."""
    log = log_of(Checkpoint.parse(note).origin)
    try:
        verify_note(note, trusted)
    except ValueError as error:
        return result.add(Fault(log, f"the checkpoint of log {log}", str(error)))
    if why := contradiction(store, log, note):
        return result.add(Fault(log, f"log {log}", f"{why}, by the checkpoint that was given"))
    result.checkpoints_matched += 1
    return None


def _compare_with_state(store: Store, result: Verification) -> None:
    try:
        remembered = store.state.remembered()
    except PermissionError:
        remembered = {}
    present, compared = store.logs(), bool(result.checkpoints_matched)
    for log, kept in remembered.items():
        ours = kept.store == store.describe()
        if kept.checkpoint and (ours or log in present):
            compared = True
            if why := contradiction(store, log, kept.checkpoint):
                what = f"{why}, by the checkpoint in {store.state.directory}"
                # A copy elsewhere is behind as soon as the daemon goes on, but it may not differ.
                head = store.head(log)
                if ours or (head and head.size >= Checkpoint.parse(kept.checkpoint).size):
                    result.add(Fault(log, f"log {log}", what))
                else:
                    result.notes.append(f"This is a copy of {kept.store}. In log {log}, {what}.")
    if present and not compared:
        result.notes.append(NO_EARLIER_CHECKPOINT)
