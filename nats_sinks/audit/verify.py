"""Checks every line of every log against its signed checkpoints, a batch at a time.

A long log is cut into pieces, which several processes check. What they find is put together in the order of the log.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from operator import itemgetter
from typing import Any, NamedTuple, Protocol

from msgspec import Struct, field
from msgspec.structs import replace

from nats_sinks.audit.checkpoints import log_of_note, share_out
from nats_sinks.audit.damage import locate
from nats_sinks.audit.retention import review
from nats_sinks.audit.retention.book import KINDS, Book
from nats_sinks.audit.search import Progress, no_progress
from nats_sinks.common import cores, ranges
from nats_sinks.common.ranges import Range
from nats_sinks.errors import CustodyError
from nats_sinks.ledger.commit import Commit, decode_commit
from nats_sinks.ledger.note import UnknownKey, Verifier, verify_note
from nats_sinks.ledger.tree import Tree
from nats_sinks.records.record import Artifact, Entry, Notice, Record, Ref, Tombstone, decode_entry
from nats_sinks.store.artifact_files import ArtifactFiles
from nats_sinks.store.checks import check_batch, contradiction, hash_lines, tree_before
from nats_sinks.store.identity import describe_foreign
from nats_sinks.store.reader import OnDamage, Reader
from nats_sinks.store.receipts import TombstoneCheck, without_records
from nats_sinks.store.storage import END, RawBatch, Span, Storage, in_parts
from nats_sinks.store.store import Store

NO_EARLIER_CHECKPOINT = "There is no earlier checkpoint to compare with, so entries cut off the end would not show."
MAX_FAULTS = 10_000
_WRITER_GRACE_SECONDS = 1.5
_PIECE_ENTRIES = 30_000
"""The least that is worth a process. Each piece also has some fixed work, so a huge log gets larger ones."""
_ENOUGH_PIECES = 512
_MAX_PIECE_ENTRIES = 200_000  # What is found in a piece is held in memory.
_MAX_PROCESSES = 16
_REMARKS = ("set_aside", "discontinuity")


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


class Witnessed(Struct):
    """How much of a store one witness or timestamp authority has yet to sign."""

    store: str
    by: str
    entries: int
    waiting_entries: int
    waiting_seconds: float
    checked: bool = False
    """Whether its signatures were checked. If not, this is the log's own word."""
    last_at_ns: int | None = None


class Verification(Struct):
    ok: bool = True
    records: int = 0
    erased: int = 0
    erasing: int = 0
    """Records whose erasure is under way, or was interrupted."""
    artifacts: int = 0
    set_aside: int = 0
    checkpoints_matched: int = 0
    logs: list[LogSummary] = field(default_factory=list)
    faults: list[Fault] = field(default_factory=list)
    faults_not_listed: int = 0
    discontinuities: list[dict[str, Any]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    witnessed: list[Witnessed] = field(default_factory=list)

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

    def take(self, other: Verification) -> None:
        """Add the result for another store, or for a piece of a log."""
        self.ok = self.ok and other.ok
        for name in set(self.__struct_fields__) - {"ok"}:
            setattr(self, name, getattr(self, name) + getattr(other, name))


class Prior(Struct):
    """What earlier runs established. With none of it, a run checks everything."""

    sizes: Mapping[str, int] = {}
    """How far each log was read."""
    notices: Mapping[Ref, Notice] = {}
    """What `StoreCheck.essentials` gave then."""
    again: Mapping[str, Sequence[Range]] = {}
    """The entries below those sizes that are to be checked again."""
    skips_strays: bool = False


class Counting(Protocol):
    """Counts the entries that pass, so that its owner need not read them again. A part can be pickled."""

    def new_part(self) -> Any: ...

    def add(self, part: Any, log: str, entries: list[Entry]) -> None:
        """It runs in any process, so it may change only the part."""

    def take(self, part: Any) -> None:
        """It is given each log's parts in their order."""


class _Piece(NamedTuple):
    span: Span
    before: Tree | None
    after: Tree | None
    """The log's tree at each end that is a seam with another piece."""


class _Findings(Struct):
    """What the check of a piece hands back."""

    summary: LogSummary
    result: Verification = field(default_factory=Verification)
    checked: Range = (0, -1)
    suspect: list[Range] = []
    signers: set[str] = set()
    notices: list[Notice] = []
    untrusted: Fault | None = None
    """Batches that are whole, but signed by a key that we do not know."""
    untrusted_discontinuities: list[dict[str, Any]] = []
    covered: Counter[Ref] = field(default_factory=Counter)
    """How many tombstones each receipt covers."""
    uncovered: list[Ref] = []
    counted: Any = None


class StoreCheck:
    """One run, and what the checks of all its logs share."""

    def __init__(
        self,
        store: Store,
        keys: Sequence[Verifier] = (),
        artifacts: ArtifactFiles | None = None,
        prior: Prior | None = None,
        counting: Counting | None = None,
    ) -> None:
        self._store, self.storage, self.prior = store, store.storage, prior or Prior()
        self.trusted, self.artifacts = keys or store.trusted_keys(), artifacts or store.artifacts
        self.result, self.book = Verification(), Book(None)
        self.counting = counting
        self._covered: Counter[Ref] = Counter()
        self._uncovered: list[Ref] = []
        self._unsigned, self._signed = self.reader(), Reader(self.storage, self.trusted, OnDamage.SKIP)
        self._remarks: dict[Ref, Notice] = {}
        self.checked: defaultdict[str, list[Range]] = defaultdict(list)
        self.suspect: defaultdict[str, list[Range]] = defaultdict(list)
        """The entries whose check would find this run's faults again."""
        self.signers: set[str] = set()
        self.untrusted_logs: set[str] = set()
        self.strays: list[str] = []

    def run(self, progress: Progress = no_progress, checkpoints: Sequence[str] = ()) -> Verification:
        result, store = self.result, self._store
        for note in checkpoints:
            _compare_with_checkpoint(self.storage, note, self.trusted, result)
        _compare_with_state(store, result)
        for ref, notice in self.prior.notices.items():
            self.take_notice(ref, notice)
        checks = self._check_logs(progress)
        result.logs += (check.summary for check in checks)
        self._check_erasures()
        self._check_discontinuities(checks)
        if result.artifacts and not self.artifacts:
            result.notes.append(f"{result.artifacts} artifacts were not checked, as the config has no `artifacts`.")
        result.set_aside = sum(notice.kind == "set_aside" for notice in self._remarks.values())
        if result.set_aside:
            result.notes.append(f"Unsigned tails that recovery moved out of a log, to set-aside/: {result.set_aside}.")
        self.strays = [] if self.prior.skips_strays else self.storage.strays()
        for stray in self.strays:
            result.add(Fault(None, stray, "belongs to no log. Move it out of the store"))
        if not checks and result.ok:
            what = f"holds no log. Check the config's `{store.config.store_key}`, or run the daemon first"
            result.add(Fault(None, store.describe(), what))
        return result

    def _check_logs(self, progress: Progress) -> list[_Findings]:
        """Return, for each log, its summary and what an unknown key signed."""
        logs = {log: _Findings(LogSummary(log)) for log in self.storage.logs()}
        pieces = [piece for log in logs for piece in self._pieces(log)]
        sizes = self._unsigned.sizes
        entries = sum(min(span.stop, sizes.get(span.log, 0)) - span.start for span, _, _ in pieces)
        processes = 1
        if any(piece.after for piece in pieces):
            processes = max(1, min(cores.forkable_cores(), _MAX_PROCESSES, len(pieces), entries // _PIECE_ENTRIES))
        if processes > 1:
            self.storage.close()
        with closing(cores.spread(self._check_piece, pieces, processes, progress)) as findings:
            for found in findings:
                self._take(found, logs[found.summary.log])
        return list(logs.values())

    def _pieces(self, log: str) -> Iterator[_Piece]:
        prior, storage, size = self.prior, self.storage, self._unsigned.sizes.get(log, 0)
        wanted = ranges.merge([*prior.again.get(log, ()), (prior.sizes.get(log, 0), END - 1)])
        # Each span starts a batch early, so that nothing can hide between two that different runs checked.
        early = [(tree_before(storage, log, max(0, first - 1)).size, last) for first, last in wanted]
        for first, last in ranges.merge(early):
            span, before = Span(log, first, min(last + 1, size)), None
            step = max(_PIECE_ENTRIES, min((span.stop - span.start) // _ENOUGH_PIECES, _MAX_PIECE_ENTRIES))
            for seam in storage.seams(span, step):
                if (after := tree_before(storage, log, seam)).size == seam:
                    yield _Piece(Span(log, first, seam), before, after)
                    first, before = seam, after
            yield _Piece(Span(log, first, last + 1), before, None)

    def _check_piece(self, piece: _Piece, progress: Progress) -> _Findings:
        return _PieceCheck(self, piece).run(progress)

    def _take(self, found: _Findings, whole: _Findings) -> None:
        log, faults, found.result.faults = found.summary.log, found.result.faults, []
        self.result.take(found.result)
        for fault in faults:
            self.result.add(fault)
        self.checked[log].append(found.checked)
        self.suspect[log] += found.suspect
        self.signers |= found.signers
        self._covered.update(found.covered)
        self._uncovered += found.uncovered
        for notice in found.notices:
            self.take_notice(Ref(log, notice.log_index), notice)
        if self.counting:
            self.counting.take(found.counted)
        if found.summary.checkpoint:
            whole.summary = found.summary
        if found.untrusted:
            whole.untrusted = replace(whole.untrusted or found.untrusted, last=found.untrusted.last)
        whole.untrusted_discontinuities += found.untrusted_discontinuities

    def take_notice(self, ref: Ref, notice: Notice) -> None:
        # A tail that was set aside stays reported, or a restart would hush up lines that someone appended.
        if notice.kind in _REMARKS:
            self._remarks[ref] = notice
        if notice.kind in KINDS:
            self.book.take(ref, notice)

    def essentials(self) -> dict[Ref, Notice]:
        """Return the notices that a later run needs, if it is not to read them again."""
        return self._remarks | self.book.essentials()

    def _check_discontinuities(self, checks: list[_Findings]) -> None:
        result = self.result
        result.discontinuities += (_as_listed(each) for each in self._remarks.values() if each.kind == "discontinuity")
        # After a lost key, a discontinuity under the new key vouches for where the old log ended.
        pinned = {each["found"] for each in result.discontinuities}
        for check in checks:
            log = check.summary.log
            if check.untrusted:
                self.untrusted_logs.add(log)
                if check.summary.checkpoint in pinned:
                    result.notes.append(f"Log {log} is whole only as of its discontinuity: its key is unknown.")
                    result.discontinuities += check.untrusted_discontinuities
                else:
                    result.add(check.untrusted)
        result.discontinuities.sort(key=itemgetter("accepted_at_ns"))

    def reader(self) -> Reader:
        """Open a reader of the store as it is now. Signatures and damage are for the check of each log to report."""
        return Reader(self.storage, (), OnDamage.SKIP)

    def read_receipt(self, ref: Ref) -> Entry | None:
        is_newer_than_this_run = ref.index >= self._unsigned.sizes.get(ref.log, 0)
        return (self._signed if is_newer_than_this_run else self._unsigned).receipt(ref)

    def _fault(self, ref: Ref, what: str, found_by: Ref) -> None:
        self.result.add(Fault(ref.log, f"log {ref.log}", what, ref.index, ref.index))
        _add_range(self.suspect[found_by.log], (found_by.index, found_by.index))

    def _check_erasures(self) -> None:
        result, prior = self.result, self.prior
        was_read = (ref for ref in self.book.receipts if ref.index < prior.sizes.get(ref.log, 0))
        self.book.end(str(ref) for ref in was_read if ref not in prior.notices)
        for ref in self._uncovered:
            self._fault(ref, "erased without a receipt", ref)
        for ref, holds in review.holds_left_out(self.book):
            self._fault(ref, f"this erasure left out {', '.join(holds)}, which was in force", ref)
        for each in review.leftovers(self.reader(), self.book, self._covered):
            if each.was_put_back:
                what = "in the store, though a receipt says erased. `nats-sink recover CONFIG` finishes that erasure"
                self._fault(Ref(each.log, each.item.log_index), what, each.receipt)
            else:
                result.erasing += 1
        if result.erasing:
            advice = "If none is running, `nats-sink recover CONFIG` finishes it"
            result.notes.append(f"An erasure of {result.erasing} records is not finished. {advice}.")
        if self.book.holds and (old := sum(receipt.seen is None for receipt in self.book.receipts.values())):
            result.notes.append(f"{old} receipts are of version 1, so they were not checked against the holds.")


def _as_listed(discontinuity: Notice) -> dict[str, Any]:
    return {**discontinuity.data, "accepted_at_ns": discontinuity.stored_at_ns}


def _add_range(found: list[Range], entries: Range) -> None:
    found[-1:] = ranges.merge([*found[-1:], entries])


class _PieceCheck:
    """It may run in another process, so it changes nothing but its findings."""

    def __init__(self, verifier: StoreCheck, piece: _Piece) -> None:
        log, start, stop = piece.span
        self._verifier, self._storage, self._log, self._seam = verifier, verifier.storage, log, piece.after
        self._tree = piece.before or tree_before(self._storage, log, start)  # An erasure may have joined batches.
        self._batch_start, self._span = self._tree.size, Span(log, self._tree.size, stop)
        self._cross_check = self._storage.cross_check(self._span)
        self._tombstones = TombstoneCheck(verifier.read_receipt)
        self._signers: set[Verifier] = set()
        self._found = _Findings(LogSummary(log), counted=verifier.counting and verifier.counting.new_part())
        self._result = self._found.result

    def _fault(self, place: str, what: str, first: int | None = None, last: int | None = None) -> None:
        self._result.add(Fault(self._log, place, what, first, last))
        _add_range(self._found.suspect, (self._batch_start, max(self._batch_start, self._tree.size - 1)))

    def run(self, progress: Progress) -> _Findings:
        span, found = self._span, self._found
        unsigned: RawBatch | None = None
        for batch in self._cross_check.batches():
            if unsigned:
                self._unsigned(unsigned)
            if (unsigned := None if batch.commit is not None else batch) is None:
                self._check(batch)
                self._batch_start = self._tree.size
            progress(len(batch.lines))
            if self._tree.size >= span.stop and not self._seam:
                break
        if unsigned and (self._seam or not self._being_written()):
            self._unsigned(unsigned)
        if self._tree.size < span.stop < END:
            self._tree = Tree(span.stop, ())
            self._fault(f"log {self._log}", "removed", self._batch_start, span.stop - 1)
        elif self._seam and self._tree != self._seam and self._result.ok:
            self._batch_start = span.start
            self._fault(f"log {self._log}", "what follows does not grow from this entry", span.stop - 1, span.stop - 1)
        found.checked, self._batch_start = (span.start, self._tree.size - 1), span.start
        for what in self._cross_check.finish():
            self._fault(f"log {self._log}", what)
        found.uncovered, found.covered = self._tombstones.uncovered(), self._tombstones.covered
        found.signers = set(map(str, self._signers))
        return found

    def _being_written(self) -> bool:
        deadline = time.monotonic() + _WRITER_GRACE_SECONDS
        while not ((head := self._storage.head(self._log)) and head.size > self._tree.size):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        return True

    def _unsigned(self, batch: RawBatch) -> None:
        cause = "They were added, or a crash cut a batch short, which the next start sets aside"
        self._fault(batch.place(0), f"no checkpoint signs the {len(batch.lines)} lines from here on. {cause}")

    def _check(self, batch: RawBatch) -> None:
        before, start, commit = self._tree, self._tree.size, decode_commit(batch.commit or b"")
        commit_place = batch.place(len(batch.lines))
        try:
            if commit is None:
                raise ValueError("it is malformed")
            trusted = self._is_trusted(commit, commit_place)
        except ValueError as error:
            self._tree = before.extended(hash_lines(batch.lines).leaves)
            self._fault(commit_place, f"the commit fails: {error}", start, max(start, self._tree.size - 1))
            return
        # Carry on from the signed tree, so that damage here hides none further on.
        self._tree = commit.tree()
        self._found.summary = LogSummary(self._log, commit.size, commit.checkpoint)
        if not (sound := check_batch(before, batch.lines, commit)):
            for damage in locate(batch, hash_lines(batch.lines).leaves, commit, start):
                self._fault(damage.place, damage.what, damage.first, damage.last)
            return
        self._tombstones.add(self._log, sound.hashed.tombstones)
        if commit.first > start and commit.hints and sound.hashed.has_hints(commit.hints, commit.first - start):
            place = f"before {batch.place(commit.first - start)}"
            self._fault(place, "their commit was removed", start, commit.first - 1)
        elif not sound.hashed.has_hints(commit.hints):
            self._fault(commit_place, "the commit was edited", start, commit.size - 1)
        for at, lines in in_parts(batch.lines):
            entries = self._read(batch, start, at, lines, trusted)
            for what in self._cross_check.check(batch, at, entries):
                self._fault(f"log {self._log}", what)
            if self._verifier.counting:
                self._verifier.counting.add(self._found.counted, self._log, entries)

    def _is_trusted(self, commit: Commit, place: str) -> bool:
        try:
            self._signers.add(commit.verify(self._log, self._verifier.trusted))
        except UnknownKey as error:
            fault = self._found.untrusted or Fault(self._log, place, f"the commit fails: {error}", commit.first)
            self._found.untrusted = replace(fault, last=commit.size - 1)
            return False
        return True

    def _read(self, batch: RawBatch, start: int, at: int, lines: list[bytes], trusted: bool) -> list[Entry]:
        entries: list[Entry] = []
        for index, entry in enumerate(map(decode_entry, lines), start + at):
            if entry is None or entry.log_index != index:
                self._fault(batch.place(index - start), "not an entry that this version can read", index, index)
                continue
            entries.append(entry)
            if isinstance(entry, Notice):
                self._take_notice(entry, trusted)
                continue
            self._result.records += 1
            if isinstance(entry, Tombstone):
                self._result.erased += 1
            elif entry.artifact and entry.status != "quarantined":
                self._scrub(entry.artifact, index)
        return entries

    def _take_notice(self, notice: Notice, trusted: bool) -> None:
        if notice.kind == "discontinuity" and not trusted:
            self._found.untrusted_discontinuities.append(_as_listed(notice))
        elif notice.kind in KINDS or notice.kind in _REMARKS:
            self._found.notices.append(without_records(notice))

    def _scrub(self, artifact: Artifact, index: int) -> None:
        self._result.artifacts += 1
        artifacts = self._verifier.artifacts
        if artifacts and (what := artifacts.fault(artifact)) and not self._erased_since(index):
            self._fault(str(artifacts.path(artifact.sha256)), f"its artifact {what}", index, index)

    def _erased_since(self, index: int) -> bool:
        """Say whether retention took the record, and so its artifact, after we read the record."""
        try:
            with Reader(self._storage, self._verifier.trusted) as reader:
                return not isinstance(decode_entry(reader.line(Ref(self._log, index))), Record)
        except CustodyError:
            return False


def verify(
    store: Store,
    keys: Sequence[Verifier] = (),
    progress: Progress = no_progress,
    artifacts: ArtifactFiles | None = None,
    checkpoints: Sequence[str] = (),
    counting: Counting | None = None,
) -> Verification:
    """Check the whole store. It trusts `keys` alone if there are any, else the config's and the state directory's."""
    shares, unclaimed = share_out(store, checkpoints)
    result = Verification()
    for member in store.members:
        check = StoreCheck(member, keys, artifacts, counting=counting)
        result.take(check.run(progress, shares[member.config.store_name]))
    for note in () if store.out_of_reach else unclaimed:  # It may be of one that could not be asked.
        result.add(unclaimed_fault(note))
    return result


def unclaimed_fault(note: str) -> Fault:
    log = log_of_note(note)
    return Fault(log, f"log {log}", "no store of the config has it, and a checkpoint of it was given")


def _compare_with_checkpoint(storage: Storage, note: str, trusted: Sequence[Verifier], result: Verification) -> None:
    """Every batch is checked against the one before it, so a match shows that the log only grew since."""
    log = log_of_note(note)
    try:
        verify_note(note, trusted)
    except ValueError as error:
        return result.add(Fault(log, f"the checkpoint of log {log}", str(error)))
    if why := contradiction(storage, log, note):
        return result.add(Fault(log, f"log {log}", f"{why}, by the checkpoint that was given"))
    result.checkpoints_matched += 1
    return None


def _compare_with_state(store: Store, result: Verification) -> None:
    identity = store.identity()
    for log, why in identity.foreign.items():
        result.add(Fault(None, store.describe(), describe_foreign(log, why)))
    rollbacks = dict(identity.rollbacks(store.storage, copy=store.is_copy))
    for log, why in rollbacks.items():
        what = f"{why}, by the checkpoint in {store.state.directory}"
        if identity.elsewhere and not store.is_copy:
            what += ". If this is an older copy of the store, add --copy"
        result.add(Fault(log, f"log {log}", what))
    for log, why in identity.rollbacks(store.storage) if store.is_copy else ():
        if log not in rollbacks:
            result.notes.append(f"This is a copy of {identity.saved[log].locations[0]}. In log {log}, {why}.")
    compared = result.checkpoints_matched or any(saved.checkpoint for saved in identity.saved.values())
    if store.storage.logs() and not compared:
        result.notes.append(NO_EARLIER_CHECKPOINT)
