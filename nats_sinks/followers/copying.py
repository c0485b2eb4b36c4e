"""Makes one store a replica of another, or brings it up to date.

There is no cursor: the replica's heads say how far it has got. That is enough because of the order of writing.

1. An artifact is durable before the record that names it.
2. A batch is written only once its signature and its tombstones' receipts were checked.
3. Records that the replica had already are erased before it gets the notice that ends their erasure.

So whatever a crash leaves undone lies beyond those heads, where the next run meets it again.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from pathlib import Path

from nats_sinks.audit.retention.book import END
from nats_sinks.audit.retention.eraser import Doomed, is_named
from nats_sinks.audit.search import Progress, no_progress
from nats_sinks.common import ranges
from nats_sinks.common.durable import sync_found
from nats_sinks.errors import ConfigError, CustodyError, IntegrityError
from nats_sinks.records.record import Artifact, Entry, Notice, Record, Ref, Tombstone, decode_entry
from nats_sinks.store import receipts
from nats_sinks.store.artifact_files import ArtifactFiles, Download, Removal
from nats_sinks.store.checks import SoundBatch, contradiction, read_batch
from nats_sinks.store.identity import identify, was_written_at
from nats_sinks.store.log import Erasure
from nats_sinks.store.reader import VERIFY_ADVICE, Reader
from nats_sinks.store.replica import BatchRefused, CopiedBatch, Replica
from nats_sinks.store.storage import Span, Storage
from nats_sinks.store.store import Store

# Batches are joined into writes of about this size, since a trickle makes a commit for each message.
_WRITE_LINES = 2048
_WRITE_BYTES = 4 * 2**20

Written = Callable[[str, int], None]
"""Is told a log and its size in the replica, after each durable write."""


@dataclass
class Copied:
    """What one run did."""

    is_new: bool = False
    entries: int = 0
    artifacts: int = 0
    erased: int = 0
    """Records that the replica had, and that the source has erased since."""
    size: int = 0
    """The replica's entries in all."""
    unfinished: list[str] = field(default_factory=list)
    """What the replica may still have of erased records."""
    cut_short: dict[str, int] = field(default_factory=dict)
    """The closed logs that are damaged in the source, each with the size at which it ends in the replica."""


class _SourceChanged(Exception):
    """A record was erased after it was read."""


def copy(source: Store, target: Store, progress: Progress = no_progress) -> Copied:
    """Copy all that the source has now."""
    with copying(source, target, progress) as copier:
        copier.catch_up(partial(_open_source, source))
        return copier.finish()


def _open_source(source: Store) -> Reader:
    """What is absent from a closed log shows when the copy comes to it."""
    reader = source.deciding_reader(excused=source.closed_logs())
    reader.excused = ()
    return reader


@contextmanager
def copying(source: Store, target: Store, progress: Progress = no_progress) -> Iterator[Copier]:
    """Check the target, and hold its lock. One that is refused is left as it was."""
    source.require_logs()
    target.ignore_cold_copy()
    source.is_copy = source.is_copy or source.storage.is_replica()
    _refuse_same_place(source, target)
    _check_target(source, target)  # Before the lock, which makes a directory or tables.
    replica = target.make_replica()
    with replica.locked():
        _check_target(source, target)
        target.storage.close()
        yield Copier(source, replica, target.artifacts, progress)


def probe(source: Store, target: Store) -> str:
    """Raise if `copying` or a write would fail, else say what was found. It changes nothing."""
    target.ignore_cold_copy()
    _refuse_same_place(source, target)
    found = target.make_replica().probe()
    if source.storage.exists() and source.storage.logs():
        _check_target(source, target)
    elif target.storage.exists() and target.storage.logs():
        raise IntegrityError(f"{target.describe()} holds another store. Copy to an empty place.")
    return found


class Copier:
    """Writes to a locked replica. After an error, leave `copying` and start again."""

    def __init__(self, source: Store, replica: Replica, files: ArtifactFiles | None, progress: Progress) -> None:
        self.source, self.replica, self.progress = source, replica, progress
        self.result = Copied(is_new=not replica.storage.is_replica())
        replica.begin()
        _require_whole_ends(replica.storage)
        self._size_before = sum(Reader(replica.storage, ()).sizes.values())
        self.artifacts = _Artifacts(source, files)
        self._finished: tuple[int, int] | None = None
        """The size and the count of erasures at the last `finish`."""
        self._traces: list[str] = []

    def catch_up(self, read: Callable[[], Reader], written: Written = lambda log, size: None) -> dict[str, int]:
        """Copy what the source's reader has, and return the sizes. It may go on after `written` has raised."""
        while not _Pass(reader := read(), self, written).run():
            pass
        return reader.sizes

    def finish(self) -> Copied:
        """Bring what is derived up to date. Copying may go on afterwards."""
        result, storage = self.result, self.replica.storage
        result.size = sum(Reader(storage, ()).sizes.values())
        if self._finished == (result.size, result.erased):
            return result
        self.replica.finish()
        reader = Reader(storage, ())
        result.entries, result.artifacts = result.size - self._size_before, self.artifacts.copied
        result.unfinished = self.artifacts.remove_unnamed(reader)
        if self._finished:
            may_have_traces = result.erased > self._finished[1]
        else:
            may_have_traces = bool(result.erased or next(reader.notices(receipts.KIND), None))
        if may_have_traces:
            self._traces = self.replica.traces_of_erasure()
        result.unfinished += self._traces
        self._finished = result.size, result.erased
        return result


# Whether the target may be written


def _refuse_same_place(source: Store, target: Store) -> None:
    if any(map(target.storage.is_at, source.storage.locations())):
        raise ConfigError(f"Both configs name {source.describe()}. Give the target another `sink`.")
    # A database's location is no absolute path.
    ours, theirs = Path(source.storage.locations()[0]), Path(target.storage.locations()[0])
    state = source.state.directory.resolve()
    if theirs.is_absolute() and (ours.is_relative_to(theirs) or theirs.is_relative_to(ours)):
        raise ConfigError(f"Of {ours} and {theirs}, one is inside the other. Give the target another `sink`.")
    if theirs.is_absolute() and (state.is_relative_to(theirs) or theirs.is_relative_to(state / "logs")):
        raise ConfigError(f"{theirs} would overlap the source's state directory. Give the target another `sink`.")


def _check_target(source: Store, target: Store) -> None:
    _open_source(source)
    storage, store_id = target.storage, source.known_id()
    logs = storage.logs() if storage.exists() else []
    ours = source.storage.logs()

    def refusal(why: str, advice: str = "Copy to an empty place") -> IntegrityError:
        return IntegrityError(f"Nothing was copied, since {storage.describe()} {why}. {advice}.")

    swapped = "The source comes first: check the order of the configs, or copy to an empty place"
    if target.config.is_replica:
        swapped = (
            "If the store was restored from an older backup, this may have records that it lacks. Keep it, "
            f"and give {target.config.store_key} an empty place"
        )
    if logs and set(logs).isdisjoint(ours) and (store_id is None or identify(storage, {}).id != store_id):
        raise refusal("holds another store")
    for log in logs:
        if log not in ours:
            raise refusal(f"has the log {log}, which the source lacks, so it is ahead or has diverged", swapped)
        head, last = storage.head(log), source.storage.head(log)
        if head and last and contradiction(source.storage, log, head.checkpoint):
            if head.size > last.size and not contradiction(storage, log, last.checkpoint):
                raise refusal(f"is ahead: it has {head.size} entries of log {log}, the source {last.size}", swapped)
            raise refusal(f"has diverged from the source in log {log}")
    if storage.is_replica():
        return
    if logs:
        # An earlier place of the store may become its replica, but only where the move is known.
        written_here = target.saved_here() or any(was_written_at(storage, each) for each in source.saved_here())
        if written_here or source.storage.is_replica() or not source.saved_here():
            raise refusal("is no replica, and may be the store that is written", swapped)
    elif any(saved.log not in ours and saved.store != store_id for saved in target.saved_here()):
        raise refusal(f"is the place of another store, as {target.state.directory} says")
    elif storage.exists() and (strays := storage.strays()):
        raise refusal(f"is not empty: it has {strays[0]}")


def _require_whole_ends(replica: Storage) -> None:
    """Refuse damage that shows without a full read, such as a deleted segment or a truncated table."""
    for log, head in Reader(replica, ()).heads.items():
        if replica.absent(log) or not read_batch(replica, log, head.size - 1):
            raise IntegrityError(
                f"The replica in {replica.describe()} has lost or changed entries of log {log}. "
                f"{VERIFY_ADVICE}. Put them back, or copy to an empty place."
            )


# Copying


class _Pass:
    """Copies the source as it is at one moment."""

    def __init__(self, reader: Reader, copier: Copier, written: Written) -> None:
        self._reader, self._replica, self._artifacts = reader, copier.replica, copier.artifacts
        self._result, self._progress, self._written = copier.result, copier.progress, written
        self._source = copier.source
        self._had = Reader(copier.replica.storage, ()).heads
        self._open_receipts: set[Ref] = set()
        self._is_whole = True

    def run(self) -> bool:
        """Return False if an erasure overtook it, so that the replica needs another pass."""
        try:
            for log in self._reader.heads:
                if log not in self._result.cut_short:
                    self._copy_log(log)
            self._follow(self._open_receipts)
        except _SourceChanged:
            return False
        except BatchRefused:
            # A record may claim the identity of an erased one whose receipt comes later, or in another log.
            if not self._follow(self._new_receipts()):
                raise
            return False
        return self._is_whole

    def _start_of(self, log: str) -> int:
        return self._had[log].size if log in self._had else 0

    def _new_receipts(self) -> Iterator[Ref]:
        for log, size in self._reader.sizes.items():
            for ref, notice in self._reader.notices(receipts.KIND, END, within=Span(log, self._start_of(log), size)):
                yield from map(Ref.parse, notice.data["receipts"]) if notice.kind == END else [ref]

    def _batches(self, log: str) -> Iterator[SoundBatch]:
        """Damage ends a closed log, since that may never be mended and must not hold the others up."""
        size = self._start_of(log)
        try:
            for sound in self._reader.batches(log, self._had.get(log)):
                yield sound
                size = sound.commit.size
        except IntegrityError:
            if log not in self._source.closed_logs():
                raise
            self._result.cut_short[log] = size

    def _copy_log(self, log: str) -> None:
        group: list[CopiedBatch] = []
        lines = size = 0
        for sound in self._batches(log):
            batch = CopiedBatch(sound, self._entries(log, sound.before.size, sound.lines))
            if (due := self._receipts_due(log, batch.entries)) and self._had:
                self._write(log, group)
                group, lines, size = [], 0, 0
                self._follow(due)
            group.append(batch)
            lines += len(sound.lines)
            size += sum(map(len, sound.lines))
            if lines >= _WRITE_LINES or size >= _WRITE_BYTES:
                self._write(log, group)
                group, lines, size = [], 0, 0
        self._write(log, group)

    def _entries(self, log: str, first: int, lines: list[bytes]) -> list[Entry]:
        entries = []
        for index, entry in enumerate(map(decode_entry, lines), first):
            if entry is None or entry.log_index != index:
                raise IntegrityError(f"Entry {log}:{index} is not one that this version can read. {VERIFY_ADVICE}.")
            entries.append(entry)
        return entries

    def _write(self, log: str, group: list[CopiedBatch]) -> None:
        if not group:
            return
        self._reader.finish()  # It raises for a tombstone that no receipt covers.
        for batch in group:
            for entry in batch.entries:
                if isinstance(entry, Tombstone):
                    self._note_tombstone(entry)
                elif type(entry) is Record and entry.artifact and entry.status != "quarantined":
                    self._artifacts.copy(Ref(log, entry.log_index), entry.artifact, entry.stored_at_ns)
        self._replica.append(log, group)
        self._progress(sum(len(batch.entries) for batch in group))
        self._written(log, group[-1].sound.commit.size)

    def _note_tombstone(self, tombstone: Tombstone) -> None:
        head = self._reader.heads.get(tombstone.receipt.log)
        if head is None or tombstone.receipt.index >= head.size:
            self._is_whole = False

    # Erasures

    def _receipts_due(self, log: str, entries: list[Entry]) -> list[Ref]:
        """Return the receipts to follow before these entries are written."""
        due: list[Ref] = []
        for notice in (entry for entry in entries if type(entry) is Notice):
            if notice.kind == END:
                due += map(Ref.parse, notice.data["receipts"])
            elif notice.kind == receipts.KIND and "seen" in notice.data:
                self._open_receipts.add(Ref(log, notice.log_index))
            elif notice.kind == receipts.KIND:  # Nothing ends a receipt of version 1.
                due.append(Ref(log, notice.log_index))
        self._open_receipts.difference_update(due)
        return due

    def _follow(self, refs: Iterable[Ref]) -> int:
        """Erase what these receipts name, as far as the source has erased it. Returns how many records that was."""
        before, pending = self._result.erased, list[tuple[str, Erasure]]()
        for ref in refs if self._had else ():
            pending += self._erasures(ref)
            if len(pending) >= 8 * _WRITE_LINES:  # A file store rewrites a segment for each call.
                self._erase(pending)
                pending = []
        self._erase(pending)
        return self._result.erased - before

    def _erasures(self, ref: Ref) -> Iterator[tuple[str, Erasure]]:
        receipt = self._reader.receipt(ref)
        if not isinstance(receipt, Notice):
            raise IntegrityError(f"The receipt {ref} is damaged or absent. {VERIFY_ADVICE}.")
        log = receipt.data["log"]
        # Later entries are read in this pass, so they come as tombstones if they are any.
        indexes = [item.log_index for item in receipts.items_of(receipt, log) if item.log_index < self._start_of(log)]
        spans = [Span(log, first, last + 1) for first, last in ranges.from_numbers(indexes)]
        tombstones = {each.log_index: each for _, each in _read(self._reader, spans) if isinstance(each, Tombstone)}
        self._reader.finish()
        for line, entry in _read(Reader(self._replica.storage, ()), spans if tombstones else []):
            if type(entry) is Record and (tombstone := tombstones.get(entry.log_index)):
                self._note_tombstone(tombstone)
                yield log, Doomed.of(log, line, entry, "").erasure(receipts.Item.of(tombstone), tombstone.receipt)

    def _erase(self, pending: list[tuple[str, Erasure]]) -> None:
        # Two receipts can name one record.
        by_place = {(log, each.record.log_index): each for log, each in pending}
        for log, places in groupby(sorted(by_place), lambda place: place[0]):
            erasures = [by_place[place] for place in places]
            self._artifacts.condemn(each.record for each in erasures)
            self._replica.erase(log, erasures)
            self._result.erased += len(erasures)


def _read(reader: Reader, spans: list[Span]) -> Iterator[tuple[bytes, Entry]]:
    for span in spans:
        for lines in reader.read(span):
            yield from reader.decode(span.log, lines)


class _Artifacts:
    """The replica's artifacts. Where both configs name one directory, it is the source's, and is only read."""

    def __init__(self, source: Store, files: ArtifactFiles | None) -> None:
        self._source, self._files, self._store_id = source, files, source.known_id()
        self._own: ArtifactFiles | None = None
        self.copied = self._condemned = 0
        if files and not (source.artifacts and files.directory.resolve() == source.artifacts.directory.resolve()):
            self._own = files
            files.prepare()
            if self._store_id:
                files.register(self._store_id)

    def copy(self, ref: Ref, artifact: Artifact, stored_at_ns: int) -> None:
        if self._files is None:
            raise ConfigError(f"Record {ref} names an artifact, and the target's config has no `artifacts`. Add it.")
        if self._files.local_fault(artifact) is None:
            sync_found(self._files.path(artifact.sha256))
            return
        if (theirs := self._source.artifacts) is None:
            raise ConfigError(f"Record {ref} names an artifact, and the source's config has no `artifacts`. Add it.")
        if not self._own and self._files.fault(artifact) is None:  # The two share a bucket too.
            return
        if self._own and _copy_artifact(theirs, self._own, artifact.sha256, stored_at_ns):
            self.copied += 1
        elif isinstance(decode_entry(_open_source(self._source).line(ref)), Tombstone):
            raise _SourceChanged
        else:
            path = theirs.path(artifact.sha256)
            raise CustodyError(f"The artifact of record {ref} is missing or was changed. Put {path} back.")

    def condemn(self, records: Iterable[Record]) -> None:
        for record in records:
            if record.artifact and record.status != "quarantined":
                if self._files is None:
                    raise ConfigError("An erased record names an artifact, and the target's config has no `artifacts`.")
                if self._own:
                    self._own.condemn(record.artifact.sha256, record.stored_at_ns)
                    self._condemned += 1

    def remove_unnamed(self, replica: Reader) -> list[str]:
        """Delete the artifacts of erased records. Returns a sentence for each kind that had to stay."""
        if self._own is None:
            return []
        removal = Removal(waiting=self._condemned)  # Without an identity, the directory may be another store's too.
        if self._store_id:
            removal = self._own.remove_condemned(self._store_id, partial(is_named, replica))
        kept = {
            "another store uses it too": removal.shared,
            "they may be in use; a later copy tries again": removal.waiting,
        }
        place = self._own.directory
        return [
            f"{count} artifacts of erased records are still in {place}: {why}." for why, count in kept.items() if count
        ]


def _copy_artifact(source: ArtifactFiles, target: ArtifactFiles, sha256: str, stored_at_ns: int) -> bool:
    """Return False if the source's file is missing or has another digest."""
    try:
        chunks = source.chunks(sha256)
    except FileNotFoundError:
        return False
    # Until its record is written: after a crash, that may come as a tombstone, which names no artifact.
    target.condemn(sha256, stored_at_ns)
    with Download(target) as download:
        for chunk in chunks:
            download.write([chunk])
        if not download.keep(sha256):
            return False
    os.utime(target.path(sha256), ns=(stored_at_ns, stored_at_ns))  # A later time would count as a new claim.
    return True
