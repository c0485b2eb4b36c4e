"""Reads a store as it was at one moment, and gives out only lines that a signed commit vouches for."""

from collections.abc import Collection, Iterator, Sequence
from enum import Enum, auto
from itertools import chain, compress
from typing import NamedTuple, Self

from msgspec.structs import replace

from nats_sinks.common import ranges
from nats_sinks.errors import CustodyError, IntegrityError
from nats_sinks.ledger.commit import HINT_SIZE, Commit, decode_commit
from nats_sinks.ledger.note import UnknownKey, Verifier
from nats_sinks.ledger.tree import Tree
from nats_sinks.records.record import NOTICE_PREFIX, Entry, Notice, Record, Ref, decode_entry
from nats_sinks.store.checks import SoundBatch, check_batch, contradiction, hash_lines, read_batch, tree_before
from nats_sinks.store.receipts import TombstoneCheck
from nats_sinks.store.storage import END, RawBatch, Span, Storage, Wanted

VERIFY_ADVICE = "`nats-sink verify CONFIG` says more"

# A trickle makes a commit for each message. One signature then serves a group of them, since each extends the last.
_GROUP_LINES = 512
_GROUP_BYTES = 2**20
# A span of more subtrees than this is quicker to read by whole batches.
_MAX_SUBTREES = 32
_MAX_SUBTREE_BYTES = 2**23  # A larger one is read a batch at a time.
_MAX_PROBLEMS = 5
_MAX_WINDOW = 2**18


class OnDamage(Enum):
    RAISE = auto()
    SKIP = auto()
    """Leave damaged batches out, and note that in `problems`."""
    SALVAGE = auto()
    """The same, but keep those of their lines that look unchanged. Those are not checked."""


class Run(NamedTuple):
    """Consecutive checked lines."""

    first: int
    lines: list[bytes]

    @property
    def stop(self) -> int:
        return self.first + len(self.lines)

    def within(self, start: int, stop: int) -> list[bytes]:
        return self.lines[max(0, start - self.first) : max(0, stop - self.first)]


class Reader:
    """Use it in a `with` block: the end of the block finishes the checks, and raises IntegrityError for any problem.

    With no trusted key, lines are checked against their commits, but no signature is.
    """

    def __init__(
        self,
        storage: Storage,
        trusted: Sequence[Verifier],
        on_damage: OnDamage = OnDamage.RAISE,
        excused: Collection[str] = (),
    ) -> None:
        """Damage in the `excused` logs is known, and is passed over in silence."""
        self.storage, self.trusted, self._on_damage, self.excused = storage, trusted, on_damage, excused
        self.problems: list[str] = []
        self.heads = {log: head for log in storage.logs() if (head := storage.head(log))}
        """The last commit of each log when the reader was made. It reads nothing beyond them."""
        self.pinned: set[str] = set()
        """Logs under a lost key, for whose head a signed discontinuity vouches."""
        self.store_names: dict[str, str] = {}
        """Where a config has several stores, the name of each log's."""
        self.tombstones = TombstoneCheck(self.receipt)
        self._recent: dict[str, Run] = {}
        self._roots: dict[str, dict[int, bytes]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        if kind is None or kind is CustodyError:  # "No such record" must not hide the damage that caused it.
            self.finish()

    def check_tombstones(self) -> None:
        for ref in self.tombstones.uncovered():
            self.report(ref.log, f"Entry {ref} was erased without a receipt")

    def finish(self) -> None:
        self.check_tombstones()
        if self.problems:
            raise IntegrityError("".join(f"{each}.\n" for each in self.problems) + f"{VERIFY_ADVICE}.")

    def report(self, log: str, problem: str) -> None:
        """Raise, or note the problem and go on, as `on_damage` says."""
        if log in self.excused:
            return
        if self._on_damage is OnDamage.RAISE:
            raise IntegrityError(f"{problem}. {VERIFY_ADVICE}.")
        if problem not in self.problems and len(self.problems) < _MAX_PROBLEMS:
            self.problems.append(problem)

    @property
    def sizes(self) -> dict[str, int]:
        return {log: head.size for log, head in self.heads.items()}

    # Signatures

    def check_heads(self) -> None:
        """Report each head that no trusted key signed, unless a discontinuity closed its log there."""
        faults = {log: fault for log, head in self.heads.items() if (fault := self._signature_fault(log, head))}
        if not faults:
            return
        signed = Reader(self.storage, self.trusted, OnDamage.SKIP)
        closed_at = {notice.data.get("found") for _, notice in signed.notices("discontinuity")}
        for log, fault in faults.items():
            if self.heads[log].checkpoint not in closed_at:
                self.report(log, f"The head of log {log} fails: {fault}")
            elif isinstance(fault, UnknownKey):
                self.pinned.add(log)

    def signed_heads(self) -> dict[str, Commit]:
        """Return the heads that may be given out as evidence."""
        return {log: head for log, head in self.heads.items() if not self._signature_fault(log, head)}

    def _signature_fault(self, log: str, commit: Commit) -> ValueError | None:
        try:
            if self.trusted:
                commit.verify(log, self.trusted)
        except ValueError as error:
            return error
        return None

    def _is_signed(self, log: str, commit: Commit) -> bool:
        fault = self._signature_fault(log, commit)
        return fault is None or (log in self.pinned and isinstance(fault, UnknownKey))

    # Reading in order

    def scan(self, log: str, start: int = 0, stop: int = END) -> Iterator[list[bytes]]:
        """Yield the lines of the entries from `start` up to `stop`, a batch or so at a time."""
        stop = min(stop, self.heads[log].size)
        for run in self._runs(log, start, stop):
            yield run.within(start, stop)

    def batches(self, log: str, after: Commit | None = None) -> Iterator[SoundBatch]:
        """Yield the batches that follow a commit, each checked against its own signature. Any damage raises."""
        if log in self.pinned:  # Only the head vouches for these, so all must be seen to lead to it first.
            for _ in self._each_batch(log, after):
                pass
        for sound in self._each_batch(log, after):
            self.tombstones.add(log, sound.hashed.tombstones)
            yield sound

    def _each_batch(self, log: str, after: Commit | None) -> Iterator[SoundBatch]:
        tree, head = after.tree() if after else Tree(), self.heads[log]
        for batch in self.storage.batches(log, tree.size, head.size) if tree.size < head.size else ():
            commit = decode_commit(batch.commit or b"")
            if commit and commit.first < tree.size:  # It begins within a run of erased records.
                commit = replace(commit, hints=commit.hints[(tree.size - commit.first) * HINT_SIZE :])
            sound = check_batch(tree, batch.lines, commit)
            if not (sound and sound.hashed.has_hints(sound.commit.hints) and self._is_signed(log, sound.commit)):
                break
            yield sound
            tree = sound.commit.tree()
            if tree.size >= head.size:
                break
        # An erasure since this reader was made can have joined the head's batch to later ones.
        if tree != head.tree() and (tree.size <= head.size or contradiction(self.storage, log, head.checkpoint)):
            place = f"log {log} in {self.storage.describe()}"
            raise IntegrityError(f"The batch from entry {tree.size} of {place} is damaged or absent. {VERIFY_ADVICE}.")

    def _runs(self, log: str, start: int, stop: int) -> Iterator[Run]:
        if start >= stop:
            return
        tree = tree_before(self.storage, log, start)
        for group in _groups(self.storage.batches(log, tree.size, stop), stop - tree.size):
            if len(group) > 1 and (sound := self._checked(log, tree, group)):
                yield Run(tree.size, sound.lines)
                tree = sound.commit.tree()
            else:
                for batch in group:
                    run, tree = self._check_alone(log, tree, batch)
                    yield run
            if tree.size >= stop:
                return
        self.report(log, f"Entries {tree.size}-{stop - 1} of log {log} are absent")

    def _checked(self, log: str, before: Tree, batches: list[RawBatch]) -> SoundBatch | None:
        lines = list(chain.from_iterable(batch.lines for batch in batches))
        sound = check_batch(before, lines, decode_commit(batches[-1].commit or b""))
        if not (sound and self._is_signed(log, sound.commit)):
            return None
        self.tombstones.add(log, sound.hashed.tombstones)
        return sound

    def _check_alone(self, log: str, before: Tree, batch: RawBatch) -> tuple[Run, Tree]:
        """Return what may be read of one batch, and the tree to go on from."""
        if sound := self._checked(log, before, [batch]):
            return Run(before.size, sound.lines), sound.commit.tree()
        commit, leaves = decode_commit(batch.commit or b""), hash_lines(batch.lines).leaves
        after = commit.tree() if commit else before.extended(leaves)
        entries = ranges.describe([(before.size, max(before.size, after.size - 1))])
        self.report(log, f"Entries {entries} of log {log} are damaged or absent, at {batch.place(0)}")
        if not (commit and self._on_damage is OnDamage.SALVAGE):
            return Run(after.size, []), after
        hints = {commit.hints[at : at + HINT_SIZE] for at in range(0, len(commit.hints), HINT_SIZE)}
        unchanged = [line for line, leaf in zip(batch.lines, leaves, strict=True) if leaf[:HINT_SIZE] in hints]
        return Run(commit.first, unchanged), after

    # Reading a few entries

    def read(self, span: Span) -> Iterator[list[bytes]]:
        """Yield the lines of a span, hashing as little around them as the store allows."""
        if span.log not in self.heads:
            return
        log, start, stop = span.log, span.start, min(span.stop, self.heads[span.log].size)
        if stop - start > _MAX_SUBTREES << self.storage.part_with(log).subtree_height:
            yield from self.scan(log, start, stop)
            return
        while start < stop:
            run = self._recent.get(log)
            if not (run and run.first <= start < run.stop) and not (run := self._subtree(log, start)):
                for run in self._runs(log, start, stop):
                    self._recent[log] = run
                    yield run.within(start, stop)
                return
            self._recent[log] = run
            yield run.within(start, stop)
            start = run.stop

    def _subtree(self, log: str, index: int) -> Run | None:
        """Read and check the subtree of one entry. None if that fails, which proves nothing: its root is a hint."""
        height, head = self.storage.part_with(log).subtree_height, self.heads[log]
        number = index >> height
        span = Span(log, number << height, (number + 1) << height)
        if span.stop > head.size:
            span = span._replace(stop=head.size)
            expected = head.tree().split(height)[1] if self._is_signed(log, head) else None
        else:
            if number not in self._roots.get(log, ()):
                self._roots[log] = self._signed_roots(log, span.stop - 1)
            root = self._roots[log].get(number)
            expected = Tree(1 << height, (root,)) if root else None
        lines = self.storage.part_with(log).few_lines(span, _MAX_SUBTREE_BYTES) if expected is not None else None
        if lines is None:
            return None
        hashed = hash_lines(lines)
        if Tree().extended(hashed.leaves) != expected:
            return None
        self.tombstones.add(log, hashed.tombstones)
        return Run(span.start, lines)

    def _signed_roots(self, log: str, index: int) -> dict[int, bytes]:
        """Return, by number, the roots of the subtrees that the batch of that entry completed."""
        kept = self.storage.subtrees(log, index)
        commit = self.storage.commit_before(log, kept.stop) if kept else None
        if not (kept and commit and self._is_signed(log, commit)):
            return {}
        height = self.storage.part_with(log).subtree_height
        before, _ = tree_before(self.storage, log, kept.start).split(height)
        after, _ = commit.tree().split(height)
        return dict(enumerate(kept.roots, before.size)) if before.extended(kept.roots) == after else {}

    def line(self, ref: Ref) -> bytes:
        if ref.log not in self.heads or not 0 <= ref.index < self.heads[ref.log].size:
            raise CustodyError(f"There is no entry {ref} in {self.storage.describe()}. Check its name.")
        for line in chain.from_iterable(self.read(Span(ref.log, ref.index, ref.index + 1))):
            return line
        raise IntegrityError(f"The batch of entry {ref} is damaged. {VERIFY_ADVICE}.")

    def receipt(self, ref: Ref) -> Entry | None:
        """Read an erasure's receipt, which may be newer than this reader. None unless it is verified."""
        batch = read_batch(self.storage, ref.log, ref.index) if ref.log in self.storage.logs() else None
        if not (batch and ref.index >= 0 and self._is_signed(ref.log, batch.commit)):
            return None
        return decode_entry(batch.lines[ref.index - batch.before.size])

    def decode(self, log: str, lines: list[bytes]) -> list[tuple[bytes, Entry]]:
        return list(zip(*self.decode_apart(log, lines), strict=True))

    def decode_apart(self, log: str, lines: list[bytes]) -> tuple[list[bytes], list[Entry]]:
        """Return the lines that can be read, and their entries."""
        decoded = list(map(decode_entry, lines))
        if len(entries := list(filter(None, decoded))) < len(lines):
            self.report(log, f"Log {log} has an entry that this version cannot read")
            lines = list(compress(lines, decoded))
        return lines, entries

    # Looking things up. The store's index names the candidates, and `verify` checks that it hides none.

    def candidates(
        self,
        field: str,
        values: Sequence[str],
        after: Ref | None = None,
        wanted: Wanted = Wanted(),  # noqa: B008
    ) -> Iterator[tuple[str, list[bytes]]]:
        """Yield logs and lines, in the order of storing, among them every record indexed under one of the values."""
        for span in self.storage.wanted_candidates(field, values, after, wanted):
            for lines in self.read(span):
                yield span.log, lines

    def find(self, field: str, *values: str) -> Iterator[tuple[Ref, Record]]:
        """Yield the records that were indexed under one of the values, in the order of storing."""
        wanted = set(values)
        for log, lines in self.candidates(field, values):
            for _, entry in self.decode(log, lines):
                if type(entry) is Record and not wanted.isdisjoint(entry.values(field)):
                    yield Ref(log, entry.log_index), entry

    def notices(self, *kinds: str, within: Span | None = None) -> Iterator[tuple[Ref, Notice]]:
        """Yield the notices of these kinds, in the order of storing."""
        for span in self.storage.notice_candidates(kinds, within):
            yield from self._notices_in(span, kinds)

    def notices_backwards(self, kind: str, within: Span) -> Iterator[tuple[Ref, Notice]]:
        """Yield notices from the last to the first. The first few cost little, however many there are."""
        for span in windows_backwards(within):
            yield from reversed(list(self.notices(kind, within=span)))

    def last_notices(self, *kinds: str) -> list[tuple[Ref, Notice]]:
        """Return the last notice of these kinds, and any that were read with it."""
        for log, start, stop in self.storage.notice_candidates_backwards(kinds):
            for span in windows_backwards(Span(log, start, min(stop, self.sizes.get(log, 0)))):
                if found := list(self._notices_in(span, kinds)):
                    return found
        return []

    def last_notice(self, *kinds: str) -> Notice | None:
        return found[-1][1] if (found := self.last_notices(*kinds)) else None

    def _notices_in(self, span: Span, kinds: Sequence[str]) -> Iterator[tuple[Ref, Notice]]:
        is_alone = span.stop == span.start + 1 and span.log in self.heads  # Its own batch is then the least to read.
        for lines in self.scan(*span) if is_alone else self.read(span):
            yield from self.notices_among(span.log, lines, kinds)

    def notices_among(self, log: str, lines: list[bytes], kinds: Sequence[str]) -> Iterator[tuple[Ref, Notice]]:
        marks = [b'"kind":"%b"' % kind.encode() for kind in kinds]
        # A receipt is large, so only the start of a notice is searched, and only those wanted are parsed.
        notices = [line for line in lines if line.startswith(NOTICE_PREFIX)]
        for _, entry in self.decode(log, [line for line in notices if any(mark in line[:128] for mark in marks)]):
            if isinstance(entry, Notice) and entry.kind in kinds:
                yield Ref(log, entry.log_index), entry


def windows_backwards(span: Span) -> Iterator[Span]:
    """Cut a span into parts, from its end: small ones first, as what is sought is usually near."""
    stop, size = span.stop, 16
    while stop > span.start:
        yield Span(span.log, start := max(span.start, stop - size), stop)
        stop, size = start, min(4 * size, _MAX_WINDOW)


def _groups(batches: Iterator[RawBatch], wanted: int) -> Iterator[list[RawBatch]]:
    """Join small batches. A group ends once `wanted` lines were seen, since a writer may be adding the next."""
    group: list[RawBatch] = []
    lines = size = 0
    for batch in batches:
        group.append(batch)
        lines += len(batch.lines)
        size += sum(map(len, batch.lines))
        if lines >= min(wanted, _GROUP_LINES) or size >= _GROUP_BYTES:
            yield group
            group, wanted, lines, size = [], wanted - lines, 0, 0
    if group:
        yield group
